import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


@np.errstate(all="ignore")
def gated_activation(gate: np.ndarray, up: np.ndarray, *, activation: str = "silu") -> np.ndarray:
    """activation(gate) * up in float64, rounded to their dtype."""
    x = gate.astype(np.float64, order="C")
    if activation == "silu":
        share = 1 / (1 + np.exp(-x))
    elif activation == "gelu":
        share = _erfc(-x / math.sqrt(2)) / 2
    else:  # (1 + tanh(u)) / 2, without its cancellation
        u = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        share = 1 / (1 + np.exp(-2 * u))
    return np.asarray(x * share * up.astype(np.float64)).astype(gate.dtype, order="C")
