import numpy as np

from cukern.fusion import RMSNorm


@np.errstate(all="ignore")
def rms_norm(
    x: np.ndarray,
    weight: np.ndarray | None = None,
    *,
    eps: float = 1e-6,
    weight_shift: float = 0.0,
    cast_before_weight: bool = False,
) -> np.ndarray:
    """x / sqrt(mean(x², -1) + eps) * (weight + weight_shift).

    The quotient is found in float64, so that it has no order of summation, and rounded to float32.
    """
    wide = x.astype(np.float64, order="C")
    variance = np.mean(wide * wide, axis=-1, keepdims=True) + np.float32(eps)
    normed: np.ndarray = (wide / np.sqrt(variance)).astype(np.float32)
    if cast_before_weight:
        normed = normed.astype(x.dtype).astype(np.float32)
    if weight is not None:
        normed *= weight.astype(np.float32) + np.float32(weight_shift)
    return normed.astype(x.dtype)


@np.errstate(all="ignore")
def add_rms_norm(
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray | None = None,
    *,
    eps: float = 1e-6,
    weight_shift: float = 0.0,
    cast_before_weight: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """(rms_norm(summed), summed), where summed is x + residual rounded to their dtype."""
    summed = rounded_sum(x, residual)
    normed = rms_norm(
        summed, weight, eps=eps, weight_shift=weight_shift, cast_before_weight=cast_before_weight
    )
    return normed, summed


def normalized(x: np.ndarray, norm: RMSNorm | None) -> np.ndarray:
    """x, after any norm that an op is given to fuse."""
    return rms_norm(x, **norm._asdict()) if norm else x


def rounded_sum(x: np.ndarray, residual: np.ndarray) -> np.ndarray:
    return (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype, order="C")
