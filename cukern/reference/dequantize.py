import numpy as np
from numpy.typing import DTypeLike

from cukern.quantized import QuantizedArray


@np.errstate(all="ignore")
def dequantize(q: QuantizedArray, *, dtype: DTypeLike | None = None) -> np.ndarray:
    """The values of a host array: each step rounded to float32, and the last to `dtype`."""
    return q.spec.format.decode(q).astype(q.dtype if dtype is None else dtype).reshape(q.shape)
