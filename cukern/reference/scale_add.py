import numpy as np


@np.errstate(all="ignore")
def scale_add(x: np.ndarray, scale: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """x * scale + residual, with each step rounded to float32, and the result to x's dtype."""
    x32, scale32, residual32 = (each.astype(np.float32) for each in (x, scale, residual))
    return np.asarray(x32 * scale32 + residual32).astype(x.dtype, order="C")
