import math
from collections.abc import Sequence

import numpy as np

from cukern.geometry import ceil_div
from cukern.quantized import QuantizedArray
from cukern.reference.dequantize import codes_of, scales_of
from cukern.tables import BITS


def join_rows(arrays: Sequence[QuantizedArray]) -> QuantizedArray:
    """The rows of all the arrays: the same codes, and their scales in float32."""
    first, block_size = arrays[0], joined_block_size(arrays)
    codes = np.concatenate([codes_of(q) for q in arrays])
    if BITS[first.format] == 4:
        codes = np.pad(codes, (0, len(codes) % 2))
        codes = codes[::2] << 4 | codes[1::2]

    def scales(q: QuantizedArray) -> np.ndarray:
        if q.format == "int8":
            return scales_of(q)
        blocks = ceil_div(math.prod(q.shape), block_size)
        return scales_of(q).repeat(q.block_size // block_size)[:blocks]

    return QuantizedArray(
        format=first.format,
        shape=(sum(q.shape[0] for q in arrays), *first.shape[1:]),
        dtype=first.dtype,
        block_size=block_size,
        codes=codes,
        scales=np.concatenate([scales(q) for q in arrays]),
        table=None if first.table is None else first.table.copy(),
    )


def joined_block_size(arrays: Sequence[QuantizedArray]) -> int:
    """The largest with which no block has two scales."""
    return math.gcd(*(q.block_size for q in arrays), *(math.prod(q.shape) for q in arrays[:-1]))
