import numpy as np
from numpy.typing import DTypeLike

from cukern.quantized import QuantizedArray
from cukern.reference.dequantize import dequantize


@np.errstate(all="ignore")
def embedding(
    table: np.ndarray | QuantizedArray, ids: np.ndarray, *, dtype: DTypeLike | None = None
) -> np.ndarray:
    """table[ids], rounded to `dtype`, with a row of NaN for each id that is outside the table."""
    dtype = table.dtype if dtype is None else dtype
    values = dequantize(table, dtype=dtype) if isinstance(table, QuantizedArray) else table
    inside = (ids >= 0) & (ids < len(values))
    rows = np.full((*ids.shape, values.shape[1]), np.nan, dtype)
    rows[inside] = values[ids[inside]].astype(dtype)
    return rows
