import numpy as np

from cukern.quantized import QuantizedArray
from cukern.reference.dequantize import dequantize


class QuantizedLinear:
    """x @ W.T + bias in float64, on the weight's float32 values, rounded to x's dtype."""

    def __init__(self, weight: QuantizedArray, bias: np.ndarray | None = None) -> None:
        self.weight, self.bias = weight, bias

    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray) -> np.ndarray:
        weight = dequantize(self.weight, dtype=np.float32).astype(np.float64)
        y = np.tensordot(x.astype(np.float64), weight, axes=(-1, 1))
        if self.bias is not None:
            y += self.bias.astype(np.float64)
        return y.astype(x.dtype)
