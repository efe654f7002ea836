import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


@np.errstate(all="ignore")
def activate(x: np.ndarray, activation: str) -> np.ndarray:
    """activation(x) in float64, rounded to x's dtype."""
    wide = x.astype(np.float64, order="C")
    if activation == "relu":
        return np.where(wide <= 0, 0, wide).astype(x.dtype)
    if activation == "silu":
        share = _sigmoid(wide)
    elif activation == "quick_gelu":
        share = _sigmoid(1.702 * wide)
    elif activation == "gelu":
        share = _erfc(-wide / math.sqrt(2)) / 2
    else:  # (1 + tanh(u)) / 2, without its cancellation
        share = _sigmoid(2 * math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
    return np.asarray(wide * share).astype(x.dtype)


@np.errstate(all="ignore")
def gated_activation(gate: np.ndarray, up: np.ndarray, *, activation: str = "silu") -> np.ndarray:
    """activation(gate) * up in float64, rounded to their dtype."""
    x, y = gate.astype(np.float64), up.astype(np.float64)
    if activation == "clamped_swiglu":
        x, y, activation = np.minimum(x, 7), np.clip(y, -7, 7) + 1, "quick_gelu"
    return np.asarray(activate(x, activation) * y).astype(gate.dtype, order="C")


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x)))
