import math

import numpy as np
from numpy.typing import DTypeLike

from cukern.quantized import QuantizedArray
from cukern.tables import BITS


@np.errstate(all="ignore")
def dequantize(q: QuantizedArray, *, dtype: DTypeLike | None = None) -> np.ndarray:
    """The values of a host array: each step rounded to float32, and the last to `dtype`."""
    values: np.ndarray
    if q.format == "int8":
        values = _scaled(q.codes.astype(np.float32), q.scales, q.block_size) * np.float32(1 / 127)
    else:
        codes, scales = q.codes, q.scales
        if BITS[q.format] == 4:
            codes = np.stack([codes >> 4, codes & 15], axis=-1).ravel()[: math.prod(q.shape)]
        if q.nested:
            scales = _scaled(q.nested_table[scales], q.nested_scales, q.nested_block_size)
            scales += q.nested_offset
        values = _scaled(q.table[codes], scales, q.block_size)
    return values.astype(q.dtype if dtype is None else dtype).reshape(q.shape)


def _scaled(values: np.ndarray, scales: np.ndarray, block_size: int) -> np.ndarray:
    return np.asarray(values * np.repeat(scales, block_size)[: values.size])
