"""Which rows of a quantized array an index selects."""

import operator
from typing import Any

from cukern.errors import ArgumentIndexError
from cukern.values import Shape


def locate(whole: Shape, index: Any) -> tuple[int, Shape]:
    """The number of the first row, and the shape."""

    def refuse(expected: str) -> ArgumentIndexError:
        return ArgumentIndexError(f"index: expected {expected}, got {index!r} for shape {whole}")

    keys = index if isinstance(index, tuple) else (index,)
    if not whole or len(keys) > len(whole):
        raise refuse("no more indices than axes")
    picks: list[int | range] = [range(extent) for extent in whole]
    for axis, key in enumerate(keys):
        try:
            if isinstance(key, bool):
                raise TypeError
            picks[axis] = range(whole[axis])[key if isinstance(key, slice) else operator.index(key)]
        except IndexError:
            raise refuse("an index in range") from None
        except (TypeError, ValueError):
            raise refuse("integers and slices") from None

    first, rows, stride = 0, 1, 1
    for pick, extent in zip(picks[-2::-1], whole[-2::-1], strict=True):
        span = pick if isinstance(pick, range) else range(pick, pick + 1)
        if len(span) > 1 and rows and (span.step != 1 or rows != stride):
            raise refuse("rows that follow one another (dequantize to take others)")
        first, rows, stride = first + span.start * stride, rows * len(span), stride * extent
    if picks[-1] != range(whole[-1]):
        raise refuse("whole rows (dequantize to take part of one)")
    return first if rows else 0, tuple(len(pick) for pick in picks if isinstance(pick, range))
