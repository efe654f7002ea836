"""Distances between floating-point arrays, in units in the last place."""

import numpy as np


def ulps(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each element, how many representable values apart the two arrays of one dtype are.

    Two NaNs are 0 apart, whatever their payloads; a NaN is infinitely far from a number. The two
    zeros are 0 apart.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"expected {expected.dtype}{expected.shape}, got {actual.dtype}{actual.shape}"
        )
    distance = np.abs(_rank(actual) - _rank(expected))
    nan, expected_nan = _is_nan(actual), _is_nan(expected)
    return np.where(nan | expected_nan, np.where(nan & expected_nan, 0, np.inf), distance)


def same_bits(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether the arrays are equal bit for bit, but for the sign and payload of their NaNs."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    differ = _bits(actual) != _bits(expected)
    return bool(np.all(_is_nan(actual[differ]) & _is_nan(expected[differ])))


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.dtype.itemsize}")


def _rank(array: np.ndarray) -> np.ndarray:
    """Sign and magnitude as integers, which count the floats in order."""
    bits = _bits(array)
    magnitude = (bits & np.iinfo(bits.dtype).max).astype(np.int64)
    return np.asarray(np.where(bits < 0, -magnitude, magnitude))


@np.errstate(invalid="ignore")
def _is_nan(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.isnan(array))
