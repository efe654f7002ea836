"""The comparisons that every other test leans on."""

import numpy as np
import pytest

from cukern.testing.compare import same_bits, ulps
from cukern.values import FLOAT32, FLOATS


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ulps(dtype):
    one, zero = np.ones(1, dtype), np.zeros(1, dtype)
    above_one, tiny = np.nextafter(one, one + one)[0], np.nextafter(zero, one)[0]
    a = np.array([1, 1, 0.0, tiny, np.nan, np.nan, 1], dtype)
    b = np.array([1, above_one, -0.0, -tiny, -np.nan, 1, np.nan], dtype)
    assert ulps(a, b).tolist() == [0, 1, 0, 2, 0, np.inf, np.inf]
    agree = [same_bits(a[i : i + 1], b[i : i + 1]) for i in range(len(a))]
    assert agree == [True, False, False, False, True, False, False]


def test_shapes_and_dtypes_must_match():
    ones = np.ones(2, FLOAT32)
    for other in (np.ones(1, FLOAT32), np.ones(2, np.float16)):
        assert not same_bits(ones, other)
        with pytest.raises(AssertionError):
            ulps(ones, other)
