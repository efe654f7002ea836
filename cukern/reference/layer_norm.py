import numpy as np

from cukern.reference.rms_norm import rounded_sum


@np.errstate(all="ignore")
def layer_norm(
    x: np.ndarray,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    eps: float = 1e-5,
    weight_shift: float = 0.0,
) -> np.ndarray:
    """(x - mean) / sqrt(variance + eps) * (weight + weight_shift) + bias over the last axis.

    It is computed in float64, but for the shifted weight, and is rounded to x's dtype.
    """
    wide = x.astype(np.float64, order="C")
    wide -= wide.mean(axis=-1, keepdims=True)
    wide /= np.sqrt(np.mean(wide * wide, axis=-1, keepdims=True) + np.float32(eps))
    if weight is not None:
        wide *= weight.astype(np.float32) + np.float32(weight_shift)
    if bias is not None:
        wide += bias.astype(np.float64)
    return wide.astype(x.dtype)


@np.errstate(all="ignore")
def add_layer_norm(
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    eps: float = 1e-5,
    weight_shift: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """(layer_norm(summed), summed), where summed is x + residual rounded to their dtype."""
    summed = rounded_sum(x, residual)
    return layer_norm(summed, weight, bias, eps=eps, weight_shift=weight_shift), summed
