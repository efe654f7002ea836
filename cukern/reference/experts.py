from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from cukern.quantized import QuantizedArray
from cukern.reference.dequantize import dequantize
from cukern.reference.gated_activation import gated_activation
from cukern.reference.linear import linear
from cukern.reference.rms_norm import rounded_sum

Matrices = np.ndarray | QuantizedArray | Sequence[np.ndarray] | Sequence[QuantizedArray]


@dataclass(eq=False)
class Experts:
    """For each token, the sum over its experts of weight * down(activation(gate) * up).

    All is in float64. The input of `down`, its result and the sum are rounded to x's dtype.
    """

    gate_up: Matrices
    down: Matrices
    _: KW_ONLY
    activation: str = "silu"
    gate_up_bias: np.ndarray | None = None
    down_bias: np.ndarray | None = None
    interleaved: bool | None = None

    @np.errstate(all="ignore")
    def __call__(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        experts: np.ndarray,
        *,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        count = self.down.shape[0] if isinstance(self.down, QuantizedArray) else len(self.down)
        results = np.full((*experts.shape, x.shape[-1]), np.nan)
        inputs = np.broadcast_to(x[..., None, :], results.shape)
        for expert in np.unique(experts[(experts >= 0) & (experts < count)]):
            results[experts == expert] = self._mlp(expert, inputs[experts == expert])
        total = np.asarray((weights.astype(np.float64)[..., None] * results).sum(-2), x.dtype)
        return total if residual is None else rounded_sum(total, residual)

    def _mlp(self, expert: int, x: np.ndarray) -> np.ndarray:
        both = _product(x.astype(np.float64), self.gate_up, self.gate_up_bias, expert)
        interleaved = has_interleaved_rows(self.activation, self.interleaved)
        gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else np.split(both, 2, axis=1)
        inner = gated_activation(gate, up, activation=self.activation).astype(x.dtype)
        return _product(inner, self.down, self.down_bias, expert)


def has_interleaved_rows(activation: str, interleaved: bool | None) -> bool:
    """By default, gpt-oss's activation comes with its order of rows."""
    return activation == "clamped_swiglu" if interleaved is None else interleaved


def _product(x: np.ndarray, matrices: Matrices, bias: np.ndarray | None, expert: int) -> np.ndarray:
    if isinstance(weight := matrices[expert], QuantizedArray):
        weight = dequantize(weight, dtype=np.float32)
    return linear(x, weight, None if bias is None else bias[expert])
