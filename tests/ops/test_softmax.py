import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing import Guarded
from cukern.testing.data import random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, dtypes, get, layouts, put, seeds, widths

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
either_form = pytest.mark.parametrize("log", [False, True])
FLUSHED = 2e-38


def error_bound(x, scale=1.0, log=False, dtype=None):
    """Besides the last rounding. A logarithm's error is its probability's relative one."""
    logs = np.nan_to_num(reference.softmax(x, scale=scale, log=True, dtype=float), neginf=-1e30)
    error = 1e-6 + 2.5e-7 * abs(logs)
    return error if log else np.exp(logs) * error + FLUSHED


def assert_right(actual, x, **options):
    expected = reference.softmax(x, **options)
    testing.assert_close(actual, expected, ulps=1, atol=error_bound(x, **options))


def test_reference_on_a_row_worked_by_hand():
    x = np.array([math.log(1), -math.inf, math.log(3)]) / 4 + 100
    assert reference.softmax(x, scale=4) == pytest.approx([0.25, 0, 0.75])
    logs = [math.log(0.25), -math.inf, math.log(0.75)]
    assert reference.softmax(x, scale=4, log=True) == pytest.approx(logs)


@pytest.mark.against_reference
def test_matches_the_reference(check):
    arguments = {
        "x": testing.arrays(testing.shapes((1, 2, 3, 4)), scale=[1, 1e-3, 30], layouts=LAYOUTS),
        "scale": st.sampled_from([1.0, 0.125, 3.3]),
        "log": st.booleans(),
        "dtype": dtypes,
        "out": lambda x, dtype: testing.outputs(x.shape, dtype, layouts=WRITABLE),
    }
    check(cukern.softmax, reference.softmax, arguments, ulps=1, atol=error_bound)


@pytest.mark.against_reference
@every_dtype
@either_form
@pytest.mark.parametrize("width", [1, 46, 384, 4096, 4099, 50257, 131072, 151936, 600_001])
def test_awkward_and_wide_rows_with_masked_elements(xp, dtype, log, width):
    x = (random_floats((4, width), FLOAT32) * 3).astype(dtype)
    x[1, 1::3] = x[2, :-1] = x[3, width // 2 + 1 :] = -np.inf
    for result_dtype in dict.fromkeys([dtype, FLOAT32, BFLOAT16]):
        result = cukern.softmax(put(xp, x), log=log, dtype=result_dtype)
        assert_right(result, x, log=log, dtype=result_dtype)
        assert (get(result)[x == -np.inf] == (-np.inf if log else 0)).all()
        elsewhere = Guarded(xp, x, "offset", 0).array
        assert_same_bits(cukern.softmax(elsewhere, log=log, dtype=result_dtype), result)


@every_dtype
@either_form
@pytest.mark.parametrize("width", [8, 46, 4096, 4099, 151936])
def test_special_rows_stay_to_themselves(xp, dtype, log, width):
    x, most = random_floats((7, width), dtype), ml_dtypes.finfo(dtype).max
    expected = get(cukern.softmax(put(xp, x), log=log))
    x[1], x[2, -1], x[4, 0], x[5], x[6, 3] = -np.inf, np.nan, np.inf, -most, most
    expected[1], expected[[2, 4]] = -np.inf if log else 0, np.nan
    result = get(cukern.softmax(put(xp, x), log=log))
    assert_same_bits(result[:5], expected[:5])
    assert_right(result[5:], x[5:], log=log)


@given(dtypes, widths, st.integers(2, 40), seeds, layouts)
def test_a_row_has_the_same_bits_anywhere_and_in_place(xp, dtype, width, rows, seed, layout):
    x = random_floats((rows, width), dtype, seed)
    placed = Guarded(xp, x, layout)
    cukern.softmax(placed.array, out=placed.array)
    for row in (0, 1, rows - 1):
        assert_same_bits(cukern.softmax(put(xp, x[row])), placed.read()[row])


def test_out_decides_the_dtype(xp):
    x = random_floats((3, 40))
    out = cukern.softmax(put(xp, x), out=put(xp, np.empty(x.shape, FLOAT32)))
    assert_right(out, x, dtype=FLOAT32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((2, 0), FLOAT16)}, ValueError, "x: .*one column"),
        ({"x": np.ones((2, 8), np.int32)}, TypeError, "x: .*int32"),
        ({"scale": 0}, ValueError, "scale: .*1e-30"),
        ({"scale": -1.0}, ValueError, "scale: .*-1"),
        ({"log": 1}, TypeError, "log: .*True or False"),
        ({"dtype": float}, TypeError, "dtype: .*float64"),
        ({"out": np.ones((2, 8))}, TypeError, "out: .*float64"),
        ({"dtype": FLOAT32, "out": np.ones((2, 8), FLOAT16)}, TypeError, "out: .*float32"),
    ],
)
def test_bad_arguments(xp, change, error, message):
    call = {"x": np.ones((2, 8), FLOAT16)} | change
    with pytest.raises(error, match=f"^{message}"):
        cukern.softmax(**{n: put(xp, v) if type(v) is np.ndarray else v for n, v in call.items()})
