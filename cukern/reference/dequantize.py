import math

import numpy as np
from numpy.typing import DTypeLike

from cukern.quantized import QuantizedArray
from cukern.tables import BITS


@np.errstate(all="ignore")
def dequantize(q: QuantizedArray, *, dtype: DTypeLike | None = None) -> np.ndarray:
    """The values of a host array: each step rounded to float32, and the last to `dtype`."""
    values: np.ndarray
    codes, scales = codes_of(q), scales_of(q)
    if q.format == "int8":
        values = _scaled(codes.astype(np.float32), scales, q.block_size) * np.float32(1 / 127)
    else:
        values = _scaled(q.table[codes], scales, q.block_size)
    return values.astype(q.dtype if dtype is None else dtype).reshape(q.shape)


def codes_of(q: QuantizedArray) -> np.ndarray:
    """One for each element."""
    if BITS[q.format] == 4:
        return np.stack([q.codes >> 4, q.codes & 15], axis=-1).ravel()[: math.prod(q.shape)]
    return np.asarray(q.codes)


@np.errstate(all="ignore")
def scales_of(q: QuantizedArray) -> np.ndarray:
    """One for each block, in float32."""
    if not q.nested:
        return np.asarray(q.scales)
    scales = _scaled(q.nested_table[q.scales], q.nested_scales, q.nested_block_size)
    return np.asarray(scales + q.nested_offset)


def _scaled(values: np.ndarray, scales: np.ndarray, block_size: int) -> np.ndarray:
    return np.asarray(values * np.repeat(scales, block_size)[: values.size])
