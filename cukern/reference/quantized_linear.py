import numpy as np

from cukern.quantized import QuantizedArray
from cukern.reference.dequantize import dequantize
from cukern.reference.linear import linear


class QuantizedLinear:
    """x @ W.T + bias in float64, on the weight's float32 values, rounded to x's dtype."""

    def __init__(self, weight: QuantizedArray, bias: np.ndarray | None = None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return linear(x, dequantize(self.weight, dtype=np.float32), self.bias)
