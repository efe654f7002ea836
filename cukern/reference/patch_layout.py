import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike


@np.errstate(all="ignore")
def patch_layout(x: np.ndarray, *, dtype: DTypeLike = bfloat16) -> np.ndarray:
    """(tokens, C, T, *area) to (tokens, T, *area, C), rounded to nearest even."""
    return np.moveaxis(x, 1, -1).astype(dtype, order="C")
