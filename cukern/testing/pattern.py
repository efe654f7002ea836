"""Words for where the wrong elements of an array lie, and for what they have in common."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_LISTED = 4
_NO_ACCIDENT = 8
_PERIODS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def listed(index: Iterable[Any]) -> str:
    return "[" + ", ".join(map(str, index)) + "]"


def describe_places(wrong: np.ndarray) -> str:
    """`wrong` is a mask with at least one True."""
    if wrong.all():
        return "everywhere"
    axes = range(wrong.ndim)
    hit = [np.flatnonzero(wrong.any(tuple(a for a in axes if a != axis))) for axis in axes]
    whole = wrong[np.ix_(*hit)].all()
    flat = np.flatnonzero(wrong)
    if not whole and (end := _end(flat, wrong.size)):
        return f"{end} elements, in row-major order"
    if not whole and all(each.size == n for each, n in zip(hit, wrong.shape, strict=True)):
        return "scattered"
    text = listed(map(_indexes, hit, wrong.shape))
    ends = [f"{e} of axis {axis}" for axis in axes if (e := _end(hit[axis], wrong.shape[axis]))]
    return ("all of " if whole else "within ") + ", ".join([text, *ends])


def describe_values(actual: np.ndarray, expected: np.ndarray, ulps: np.ndarray) -> str | None:
    """The arguments have the wrong elements alone."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if np.isnan(actual).all():
        return "NaN"
    if np.isinf(actual).all():
        return "infinities"
    if not actual.any():
        return "zeros" if expected.any() else "zeros of the other sign"
    if np.array_equal(np.sort(actual), np.sort(expected), equal_nan=True):
        return "the right values in the wrong places"
    if actual.size >= _NO_ACCIDENT and (abs(actual) < abs(expected)).all():
        if (ulps <= 1).all():
            return "one step nearer to zero, as from a cast that truncates"
        return "too small in magnitude"
    return None


def _end(indexes: np.ndarray, size: int) -> str | None:
    count = indexes.size
    if count < size and indexes[0] == size - count:
        return f"the last {count}"
    return f"the first {count}" if count < size and indexes[-1] == count - 1 else None


def _indexes(indexes: np.ndarray, size: int) -> str:
    first, last, steps = indexes[0], indexes[-1], set(np.diff(indexes).tolist())
    if indexes.size == size:
        return ":"
    if indexes.size == 1:
        return str(first)
    if steps == {1}:
        return f"{first}:{last + 1}"
    if len(steps) == 1 and indexes.size > 2:
        return f"{first}:{last + 1}:{steps.pop()}"
    for period in (each for each in _PERIODS if 2 * each <= size):
        phases = np.unique(indexes % period)
        if np.isin(np.arange(size) % period, phases).sum() == indexes.size:
            return f"{_indexes(phases, period)} of every {period}"
    more = ", ..." if indexes.size > _LISTED else ""
    return "{" + ", ".join(map(str, indexes[:_LISTED])) + more + "}"
