"""Rows of a quantized array, which decode to the bits that they had in the whole."""

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from cukern.devices import download, upload
from cukern.errors import ArgumentIndexError
from cukern.geometry import ceil_div
from cukern.tables import BITS
from cukern.values import Array, Shape

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray


def select(q: "QuantizedArray", index: Any) -> dict[str, Any]:
    """The fields in which q[index] differs from q. Its parts are views wherever they can be."""
    first_row, shape = _locate(q.shape, index)
    size = math.prod(shape)
    start = first_row * shape[-1] if size else 0
    if q.format == "int8":
        scales = q.scales[first_row : first_row + math.prod(shape[:-1])]
        return {"shape": shape, "codes": q.codes[start : start + size], "scales": scales}
    return {"shape": shape, "codes": _codes(q, start, size), **_scales(q, start, size)}


def _locate(whole: Shape, index: Any) -> tuple[int, Shape]:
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


def _codes(q: "QuantizedArray", start: int, size: int) -> Array:
    per_byte = 8 // BITS[q.format]
    first, count = start // per_byte, ceil_div(size, per_byte)
    if start % per_byte == 0:
        return q.codes[first : first + count]
    pairs = np.append(download(q.codes[first : first + count + 1]), np.uint8(0))
    return _beside(q.codes, pairs[:count] << 4 | pairs[1 : count + 1] >> 4)


@np.errstate(all="ignore")
def _scales(q: "QuantizedArray", start: int, size: int) -> dict[str, Any]:
    first, skipped = divmod(start, q.block_size)
    blocks = slice(first, ceil_div(start + size, q.block_size))
    groups = slice(first // q.nested_block_size, ceil_div(blocks.stop, q.nested_block_size))
    if not skipped and not (q.nested and first % q.nested_block_size):
        nested_scales = q.nested_scales[groups] if q.nested else None
        return {"scales": q.scales[blocks], "nested_scales": nested_scales}

    # The rows start inside a block, or a nested one. So their scales are written out in full, for
    # blocks small enough to start where they do. On the host, where no subnormal is flushed.
    scales = download(q.scales[blocks])
    if q.nested:
        group = np.arange(blocks.start, blocks.stop) // q.nested_block_size - groups.start
        scales = download(q.nested_table)[scales] * download(q.nested_scales[groups])[group]
        scales += download(q.nested_offset)
    block_size = math.gcd(q.block_size, skipped)
    scales = scales.repeat(q.block_size // block_size)[skipped // block_size :]
    return {
        "block_size": block_size,
        "scales": _beside(q.codes, scales[: ceil_div(size, block_size)]),
        **dict.fromkeys(("nested_scales", "nested_table", "nested_offset")),
    }


def _beside(neighbour: Array, array: np.ndarray) -> Array:
    return array if isinstance(neighbour, np.ndarray) else upload(array, neighbour.device.id)
