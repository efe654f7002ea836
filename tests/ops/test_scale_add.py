import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing.data import random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, get, put


def test_a_gate_for_each_sequence(xp):
    arrays = [[[1, 2]], [[3, 4]]], [[[10, -1]], [[0, 0.5]]], [[[1, 1]], [[7, 7]]]
    result = cukern.scale_add(*(put(xp, np.array(each, BFLOAT16)) for each in arrays))
    assert get(result).tolist() == [[[11, -1]], [[7, 9]]]


def test_the_product_is_not_rounded_to_16_bits(xp):
    x, residual = (put(xp, np.full(8, value, BFLOAT16)) for value in (129, -129 * 128))
    assert (get(cukern.scale_add(x, x, residual)) == 129).all()


@pytest.mark.against_reference
def test_has_the_bits_of_the_reference(check):
    def array(shape, dtype=FLOATS):
        return testing.arrays(shape, dtype, values=("normal", "bits"), layouts=LAYOUTS)

    def broadcast(shape):
        outer = st.tuples(*(st.sampled_from([1, size]) for size in shape[:-1]))
        return (st.just(()) | outer).map(lambda each: (*each, shape[-1]))

    width = testing.sizes(1, 700) | testing.sizes(8, 3000, multiple_of=8)
    arguments = {
        "x": array((st.integers(1, 3), st.integers(1, 3), st.integers(0, 9), width)),
        "scale": lambda x: array(broadcast(x.shape), [x.dtype, FLOAT32]),
        "residual": lambda x: array(x.shape, x.dtype),
        "out": lambda x: testing.outputs(x.shape, x.dtype, layouts=WRITABLE),
    }
    check(cukern.scale_add, reference.scale_add, arguments)


@pytest.mark.parametrize("overwritten", [0, 2], ids=["x", "residual"])
def test_in_place(xp, overwritten):
    host = random_floats((3, 70, 384))
    arrays = list(put(xp, host))
    cukern.scale_add(*arrays, out=arrays[overwritten])
    assert_same_bits(arrays[overwritten], reference.scale_add(*host))


@pytest.mark.parametrize(
    ("name", "array", "error", "message"),
    [
        ("x", np.ones((2, 8)), TypeError, "float64"),
        ("scale", np.ones((2, 1), FLOAT16), ValueError, r"shape \(8,\)"),
        ("scale", np.ones((3, 8), FLOAT16), ValueError, r"broadcast to \(2, 8\)"),
        ("scale", np.ones(8, BFLOAT16), TypeError, "float16 or float32"),
        ("residual", np.ones(8, FLOAT16), ValueError, r"\(2, 8\)"),
        ("residual", np.ones((2, 8), FLOAT32), TypeError, "float16"),
    ],
)
def test_bad_arguments(xp, name, array, error, message):
    call = dict.fromkeys(("x", "scale", "residual"), np.ones((2, 8), FLOAT16)) | {name: array}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        cukern.scale_add(**{name: put(xp, each) for name, each in call.items()})
