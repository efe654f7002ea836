import numpy as np
from numpy.typing import DTypeLike


@np.errstate(all="ignore")
def softmax(
    x: np.ndarray, *, scale: float = 1.0, log: bool = False, dtype: DTypeLike | None = None
) -> np.ndarray:
    """softmax(x * scale) over the last axis, or its logarithm, in float64, rounded to `dtype`.

    In a row of nothing but -inf, every probability is 0.
    """
    scaled = x.astype(np.float64, order="C") * np.float32(scale)
    peak = scaled.max(axis=-1, keepdims=True)
    logs = scaled - peak
    logs -= np.log(np.exp(logs).sum(axis=-1, keepdims=True))
    logs = np.where(peak == -np.inf, -np.inf, logs)
    return np.asarray(logs if log else np.exp(logs)).astype(x.dtype if dtype is None else dtype)
