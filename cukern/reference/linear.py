import numpy as np

from cukern.fusion import LoRA, RMSNorm
from cukern.reference.gated_activation import activate, gated_activation
from cukern.reference.rms_norm import normalized, rounded_sum


@np.errstate(all="ignore")
def linear(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    norm: RMSNorm | None = None,
    lora: LoRA | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: np.ndarray | None = None,
) -> np.ndarray:
    """x @ weight.T + bias in float64, rounded to x's dtype; and the ops that are fused with it."""
    x = normalized(x, norm)
    sums = _product(x, weight)
    if bias is not None:
        sums += bias.astype(np.float64)
    if lora:
        sums += np.float32(lora.scale) * _product(linear(x, lora.a), lora.b)
    y = sums.astype(x.dtype)
    if activation and gated:
        y = gated_activation(*np.split(y, 2, axis=-1), activation=activation)
    elif activation:
        y = activate(y, activation)
    return y if residual is None else rounded_sum(y, residual)


def _product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    x, weight = (each.astype(np.float64, order="C") for each in (x, weight))
    return np.asarray(np.tensordot(x, weight, (-1, 1)))
