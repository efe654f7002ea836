"""The comparisons that every other test leans on."""

import numpy as np
import pytest

from cukern import CukernError
from cukern.testing.compare import assert_close, mismatch, same_bits, ulps
from cukern.testing.pattern import describe_places
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS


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


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_every_16_bit_value_against_float64(dtype):
    infinity = int(np.array(np.inf, dtype).view(np.uint16))
    values = np.arange(infinity + 1, dtype=np.uint16).view(dtype)
    wide = values.astype(np.float64)
    wide[-1] = 2 * wide[-2] - wide[-3]  # the next value, if the exponent could grow
    for sign in (1, -1):
        low, high = values[:-1] * dtype.type(sign), values[1:] * dtype.type(sign)
        for share in (0, 0.25, 0.5 - 2**-30, 0.5, 0.5 + 2**-30):
            exact = sign * (wide[:-1] + share * np.diff(wide))
            assert (ulps(low, exact) == share).all()
            assert (ulps(high, exact) == 1 - share).all()
            up = np.arange(infinity) % 2 == 1 if share == 0.5 else share > 0.5
            assert_close(np.where(up, high, low), exact)
            assert mismatch(np.where(up, low, high), exact).startswith(f"{infinity} of {infinity}")


def test_nan_and_infinity_against_float64():
    actual = np.array([np.inf, np.inf, np.nan, 1, -np.inf], FLOAT32)
    exact = np.array([np.inf, 1e300, np.nan, np.nan, np.inf])
    assert ulps(actual, exact).tolist() == [0, 0, 0, np.inf, 2 * 0x7F800000]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64", "float64", "bool"])
def test_distances_do_not_wrap(dtype):
    if dtype in ("float64", "bool"):
        ends, distance = ([-np.inf, np.inf], 2 * 0x7FF << 52) if dtype != "bool" else ([0, 1], 1)
    else:
        ends, distance = [np.iinfo(dtype).min, np.iinfo(dtype).max], 2 ** np.iinfo(dtype).bits - 1
    array = np.array(ends, dtype)
    assert ulps(array, array[::-1]).tolist() == [float(distance)] * 2
    assert mismatch(array, array[::-1]).startswith("2 of 2")


def test_tolerances():
    expected = np.array([1, 1024, 0], FLOAT16)
    actual = np.array([1 + 2**-9, 1025, 0], FLOAT16)
    for enough in ({"ulps": 2}, {"atol": 1}, {"ulps": 1, "atol": 0.002}, {"atol": [0.002, 1, 0]}):
        assert_close(actual, expected, **enough)
    assert_close(actual, expected, ulps={"float16": 2})
    for short in ({}, {"ulps": 1.9}, {"atol": 0.9}, {"ulps": {FLOAT32: 9}}, {"atol": np.inf}):
        with pytest.raises(AssertionError, match="of 3 float16 elements"):
            assert_close(actual, expected, **short)
    for bad in ({"ulps": -1}, {"ulps": np.nan}, {"ulps": "1"}, {"atol": -1}, {"atol": [1, 2]}):
        with pytest.raises(CukernError, match=f"^{next(iter(bad))}: "):
            assert_close(actual, actual, **bad)
    with pytest.raises(AssertionError, match="zeros of the other sign"):
        assert_close(-expected[2], expected[2])
    assert_close(-expected[2], expected[2], ulps=0.5)
    with pytest.raises(AssertionError, match="NaN"):
        assert_close(expected * np.nan, expected, ulps=1e9, atol=1e30)


def test_the_report():
    expected = np.ones((4, 35), BFLOAT16)
    actual = expected.copy()
    actual[:, 32:], actual[2, 33] = 0.75, 0.5
    assert mismatch(actual, expected, 1).splitlines() == [
        "12 of 140 bfloat16 elements are more than 1 ulp off",
        "  worst: [2, 33] is 0.5, expected 1 (128 ulp)",
        "  where: all of [:, 32:35], the last 3 of axis 1",
        "  what:  too small in magnitude",
    ]
    square = np.arange(9, dtype=FLOAT32).reshape(3, 3)
    assert "the right values in the wrong places" in mismatch(square.T, square)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda r, c: r >= 0, "everywhere"),
        (lambda r, c: r == 0, "all of [0, :], the first 1 of axis 0"),
        (lambda r, c: (r == 2) & (c == 7), "all of [2, 7]"),
        (lambda r, c: c % 8 == 7, "all of [:, 7:96:8]"),
        (lambda r, c: c % 32 >= 16, "all of [:, 16:32 of every 32]"),
        (lambda r, c: 100 * r + c >= 384, "the last 116 elements, in row-major order"),
        (lambda r, c: c == r * r + 3, "within [:, {3, 4, 7, 12, ...}]"),
        (lambda r, c: c % 5 == r, "scattered"),
    ],
)
def test_patterns(wrong, words):
    assert describe_places(np.fromfunction(wrong, (5, 100))) == words
