"""Distances between arrays, in units in the last place."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from cukern.devices import download
from cukern.errors import wrong_value
from cukern.testing.pattern import describe_places, describe_values, listed
from cukern.values import FLOAT8S, FLOATS, Array, DType, real

Ulps: TypeAlias = float | Mapping[Any, float]
"""A limit for every dtype, or one for each."""
_NARROW: dict[DType, tuple[DType, ...]] = {
    np.dtype(np.float64): (*FLOATS, *FLOAT8S.values()),
    np.dtype(np.complex128): (np.dtype(np.complex64),),
}
"""The dtypes whose exact values a wide one may stand for."""


def ulps(actual: Array, expected: Array) -> np.ndarray:
    """For each element, how many values of `actual`'s dtype apart the two arrays are.

    They have one dtype; or `expected` is float64, and the distance has a fraction. Two NaNs are 0
    apart, whatever their payloads, and so are the two zeros. A NaN is infinitely far from a number.
    Complex numbers are as far apart as the further of their two parts.
    """
    actual, expected = _comparable(actual, expected)
    if actual.dtype.kind == "c":
        return np.asarray(ulps(_parts(actual), _parts(expected)).max(-1))
    ranks = _rank(actual, actual.dtype), _rank(expected, actual.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.maximum(*ranks) - np.minimum(*ranks)
    if distance.dtype == np.int64:  # it may have wrapped
        distance = distance.view(np.uint64)
    nan, expected_nan = _is_nan(actual), _is_nan(expected)
    return np.where(nan | expected_nan, np.where(nan & expected_nan, 0, np.inf), distance)


def same_bits(actual: Array, expected: Array) -> bool:
    """Whether the arrays are equal bit for bit, but for the sign and payload of their NaNs."""
    actual, expected = download(actual), download(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return not _differ(_parts(actual), _parts(expected)).any()


def assert_close(actual: Array, expected: Array, *, ulps: Ulps = 0, atol: ArrayLike = 0) -> None:
    """Raise an AssertionError unless every element is within `ulps` or `atol` of its expected one.

    With neither, it must have the same bits; or, if `expected` is float64, those of the nearest
    value. The message has the worst element and the pattern of the wrong ones.
    """
    __tracebackhide__ = True
    if report := mismatch(actual, expected, ulps, atol):
        raise AssertionError(report)


@np.errstate(all="ignore")
def mismatch(actual: Array, expected: Array, limit: Ulps = 0, atol: ArrayLike = 0) -> str | None:
    """What `assert_close` would say."""
    try:
        actual, expected = _comparable(actual, expected)
    except AssertionError as error:
        return str(error)
    limit, atol = _limit_for(actual.dtype, limit), _absolute(atol, actual.shape)
    if actual.dtype.kind == "c":
        return mismatch(_parts(actual), _parts(expected), limit, atol[..., None])
    nearest = _round(expected, actual.dtype)
    if not (wrong := _differ(actual, nearest)).any():
        return None
    given, wanted, allowed = actual[wrong], expected[wrong], atol[wrong]  # seldom many
    distance = ulps(given, wanted)
    near = (allowed > 0) & (abs(given.astype(np.float64) - wanted.astype(np.float64)) <= allowed)
    if limit:
        near |= distance <= limit
    if near.all():
        return None
    wrong[wrong.copy()], distance = ~near, distance[~near]
    worst = np.unravel_index(np.flatnonzero(wrong)[np.argmax(distance)], wrong.shape)
    bound = f"are more than {limit:g} ulp off" if limit else "differ"
    lines = [
        f"{wrong.sum()} of {wrong.size} {actual.dtype} elements {bound}",
        f"worst: {listed(worst)} is {_number(actual[worst])}, expected {_number(expected[worst])} "
        f"({distance.max():.6g} ulp)",
        f"where: {describe_places(wrong)}",
    ]
    if values := describe_values(actual[wrong], nearest[wrong], distance):
        lines.append(f"what:  {values}")
    return "\n  ".join(lines)


def _comparable(actual: Array, expected: Array) -> tuple[np.ndarray, np.ndarray]:
    a, b = download(actual), download(expected)
    exact = a.dtype in _NARROW.get(b.dtype, ())
    if a.shape != b.shape or not (a.dtype == b.dtype or exact):
        raise AssertionError(f"expected {b.dtype}{b.shape}, got {a.dtype}{a.shape}")
    return a, b


def _parts(array: np.ndarray) -> np.ndarray:
    """Complex numbers as pairs, on a new last axis."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _limit_for(dtype: DType, limit: Ulps) -> float:
    if isinstance(limit, Mapping):
        limit = {np.dtype(key): each for key, each in limit.items()}.get(dtype, 0)
    if not 0 <= real("ulps", limit) < np.inf:
        raise wrong_value("ulps", "a finite number that is not negative", limit)
    return limit


def _absolute(atol: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """A bound that is not finite, as from a row with an infinity, allows nothing."""
    try:
        bounds = np.asarray(atol, np.float64)
        finite = np.broadcast_to(np.where(np.isfinite(bounds), bounds, 0), shape)
    except (TypeError, ValueError):
        raise wrong_value("atol", f"numbers that broadcast to {shape}", f"{atol!r:.80}") from None
    if (bounds < 0).any():
        raise wrong_value("atol", "no negative number", bounds.min())
    return finite


def _differ(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.asarray((_bits(actual) != _bits(expected)) & ~(_is_nan(actual) & _is_nan(expected)))


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.dtype.itemsize}")


def _rank(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Numbers that count the values of `dtype` in order, with fractions for those in between."""
    if dtype.kind in "iub":
        return array.astype(np.int64 if dtype.kind == "i" else np.uint64)
    if array.dtype == dtype:
        bits = _bits(array)
        magnitude = (bits & np.iinfo(bits.dtype).max).astype(np.int64)
        return np.asarray(np.where(bits < 0, -magnitude, magnitude))
    info = ml_dtypes.finfo(dtype)
    magnitude = np.minimum(abs(array), 2.0**info.maxexp)  # the infinity stands in that one's place
    exponent = _exponent(magnitude, dtype)
    rank = (exponent - info.minexp) * 2.0**info.nmant + np.ldexp(magnitude, info.nmant - exponent)
    return np.asarray(np.copysign(rank, array))


def _round(array: np.ndarray, dtype: DType) -> np.ndarray:
    """In one step: ml_dtypes casts float64 through float32, which may round it onto a tie."""
    if array.dtype == dtype or dtype in (np.float16, np.float32):
        return array.astype(dtype, copy=False)
    single = array.astype(np.float32)
    may_tie = single.view(np.uint32) & 0x7FFF == 0
    shift = ml_dtypes.finfo(dtype).nmant - _exponent(array[may_tie], dtype)
    single[may_tie] = np.ldexp(np.rint(np.ldexp(array[may_tie], shift)), -shift)
    return single.astype(dtype)


def _exponent(array: np.ndarray, dtype: DType) -> np.ndarray:
    """That of each value in `dtype`, where the subnormals share the lowest."""
    lowest = 2.0 ** ml_dtypes.finfo(dtype).minexp
    return np.asarray(np.frexp(np.maximum(abs(array), lowest))[1] - 1)


@np.errstate(invalid="ignore")
def _is_nan(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.isnan(array))


def _number(value: Any) -> str:
    return str(value) if value.dtype.kind in "iub" else f"{float(value):.9g}"
