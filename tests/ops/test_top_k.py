import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.ops import top_k as op
from cukern.testing.data import random_bits, random_floats
from cukern.testing.layouts import LAYOUTS
from cukern.values import FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_array, get, put
from tests.support.plans import TARGETS


def assert_right(xp, x, k):
    for pair in zip(cukern.top_k(put(xp, x), k), reference.top_k(x, k), strict=True):
        assert_same_array(*pair)


def hard_rows(width, dtype):
    """Orders and ties that defeat a floor taken from each thread's largest element."""
    noise, columns = random_floats((width,), FLOAT32), np.arange(width)
    rows = [noise, np.sort(noise), -np.sort(noise), 0 * noise, np.round(noise), noise * 1e-41]
    rows += [np.where(columns % 256 < 8, noise + 10, noise), np.where(noise > 3, noise, -np.inf)]
    rows += [np.where(noise > 2, np.nan, noise), np.full(width, np.nan), -abs(noise) * 1e-41]
    return np.concatenate([np.array(rows).astype(dtype), random_bits((1, width), dtype, 0)])


def test_reference_on_a_row_worked_by_hand():
    x = np.array([2, -0.0, np.inf, -np.nan, 2, 0.0, -np.inf, np.nan, -1], FLOAT32)
    values, indices = reference.top_k(x, 9)
    assert indices.tolist() == [3, 7, 2, 0, 4, 1, 5, 8, 6]
    assert_same_array(values, x[indices])


@pytest.mark.against_reference
def test_matches_the_reference(check):
    kinds = ["normal", "integers", "bits"]
    arguments = {
        "x": testing.arrays(testing.shapes((1, 2, 3)), values=kinds, layouts=LAYOUTS),
        "k": lambda x: st.integers(0, min(x.shape[-1], op.MAX_K)),
    }
    check(cukern.top_k, reference.top_k, arguments)


@pytest.mark.against_reference
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 60, 1000, 2049, 50257, 128256])
def test_hard_rows(xp, dtype, width):
    x = hard_rows(width, dtype)
    for k in {min(k, width) for k in (1, 8, 50, 128, 129, 1024, 1025, op.MAX_K)}:
        assert_right(xp, x, k)


@pytest.mark.gpu
def test_many_rows_get_smaller_teams_and_the_same_result(cupy):
    x = np.tile(hard_rows(40_000, FLOAT16), (30, 1))
    assert_right(cupy, x, 50)
    assert_right(cupy, x, 700)


@pytest.mark.gpu
def test_the_plan_for_gpus_without_clusters(cupy, plan_for):
    plan_for(op._OP, TARGETS[80])
    for k in (50, 1024):
        assert_right(cupy, hard_rows(128256, FLOAT32), k)


def test_no_rows_and_no_elements(xp):
    for shape, k in [((0, 5), 3), ((2, 5), 0)]:
        values, indices = map(get, cukern.top_k(put(xp, np.ones(shape, FLOAT16)), k))
        assert values.shape == indices.shape == (shape[0], k)
        assert (values.dtype, indices.dtype) == (FLOAT16, np.int64)


@pytest.mark.parametrize(
    ("x", "k", "error", "message"),
    [
        (np.ones((2, 8), FLOAT16), 9, ValueError, "k: .*8 columns, got 9"),
        (np.ones((2, 8), FLOAT16), -1, ValueError, "k: .*0 to 4096"),
        (np.ones(5000, FLOAT16), 4097, ValueError, "k: .*0 to 4096"),
        (np.ones((2, 8), FLOAT16), 2.0, TypeError, "k: .*integer"),
        (np.ones((), FLOAT16), 1, ValueError, "x: .*one column"),
        (np.ones(8, np.int32), 1, TypeError, "x: .*int32"),
    ],
)
def test_bad_arguments(xp, x, k, error, message):
    with pytest.raises(error, match=f"^{message}"):
        cukern.top_k(put(xp, x), k)
