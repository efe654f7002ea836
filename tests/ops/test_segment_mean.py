import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing import Guarded, assert_close
from cukern.testing.data import random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, get, put


def means(xp, x, starts, **options):
    return get(cukern.segment_mean(put(xp, x), put(xp, np.array(starts)), **options))


def test_tokens_outside_every_sequence_do_not_count(xp):
    x = np.array([[np.nan, 0], [1, 2], [3, 8], [5, -1], [np.nan, 0]], BFLOAT16)
    assert means(xp, x, [1, 3, 3, 4]).tolist() == [[2, 5], [0, 0], [5, -1]]


@pytest.mark.parametrize("start", [-1, 7, 2**32 + 3, 2**63 - 1, -(2**63)])
def test_a_start_outside_gives_nan_on_both_sides(xp, start):
    result = means(xp, np.ones((6, 3), FLOAT16), [0, 2, start, 4, 6])
    assert np.isnan(result[1:3]).all()
    assert (result[[0, 3]] == 1).all()


@pytest.mark.against_reference
def test_matches_the_reference(check):
    """Whole numbers have exact sums, so only the quotient is rounded."""

    def starts(x):
        each = st.lists(st.integers(0, x.shape[0] + 1), min_size=1, max_size=9)
        lists = each | each.map(sorted)
        return st.builds(np.array, lists, st.sampled_from([np.int32, np.int64]))

    shape = testing.sizes(0, 400), testing.sizes(1, 400)
    arguments = {
        "x": testing.arrays(shape, FLOATS, values="integers", layouts=LAYOUTS),
        "starts": starts,
        "dtype": st.sampled_from(FLOATS),
        "out": lambda x, starts, dtype: testing.outputs(
            (len(starts) - 1, x.shape[1]), dtype, layouts=WRITABLE
        ),
    }
    check(cukern.segment_mean, reference.segment_mean, arguments, ulps=2, atol=2.0**-30)


@pytest.mark.against_reference
def test_a_long_sequence_is_as_accurate_as_a_short_one(xp):
    x, starts = 100 + random_floats((300_000, 3), FLOAT32), np.array([0, 5, 300_000])
    assert_close(means(xp, x, starts), reference.segment_mean(x, starts), ulps=4)


@pytest.mark.against_reference
@pytest.mark.parametrize("layout", WRITABLE)
def test_the_bits_of_a_mean_depend_on_its_tokens_alone(xp, layout):
    x = random_floats((200, 384))
    packed = Guarded(xp, x, layout).array, put(xp, np.array([0, 7, 200]))
    expected = means(xp, x[7:], [0, 193], dtype=FLOAT32)
    assert_same_bits(cukern.segment_mean(*packed, dtype=FLOAT32)[1:], expected)


@pytest.mark.parametrize(
    ("name", "array", "error", "message"),
    [
        ("x", np.ones((2, 8)), TypeError, "float64"),
        ("x", np.ones((1, 2, 8), FLOAT16), ValueError, r"\(tokens, width\)"),
        ("starts", np.ones(0, int), ValueError, r"sequences \+ 1"),
        ("starts", np.ones((1, 2), int), ValueError, r"sequences \+ 1"),
        ("starts", np.ones(2, FLOAT32), TypeError, "int32 or int64"),
    ],
)
def test_bad_arguments(xp, name, array, error, message):
    call = {"x": np.ones((2, 8), FLOAT16), "starts": np.arange(2)} | {name: array}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        cukern.segment_mean(**{name: put(xp, each) for name, each in call.items()})
