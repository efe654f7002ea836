import numpy as np


@np.errstate(all="ignore")
def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """x @ weight.T + bias in float64, rounded to x's dtype."""
    y = np.tensordot(x.astype(np.float64, order="C"), weight.astype(np.float64, order="C"), (-1, 1))
    if bias is not None:
        y += bias.astype(np.float64)
    return y.astype(x.dtype)
