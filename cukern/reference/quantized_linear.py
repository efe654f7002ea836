import functools

import numpy as np

from cukern.fusion import LoRA, RMSNorm
from cukern.quantized import QuantizedArray
from cukern.reference.dequantize import dequantize
from cukern.reference.linear import linear


class QuantizedLinear:
    """`linear`, on the weight's float32 values."""

    activation: str | None = None  # a released pickle has neither
    gated = False

    def __init__(
        self,
        weight: QuantizedArray,
        bias: np.ndarray | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        self.weight, self.bias, self.activation, self.gated = weight, bias, activation, gated

    def __call__(
        self,
        x: np.ndarray,
        *,
        norm: RMSNorm | None = None,
        lora: LoRA | None = None,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        layer = functools.partial(linear, activation=self.activation, gated=self.gated)
        weight = dequantize(self.weight, dtype=np.float32)
        return layer(x, weight, self.bias, norm=norm, lora=lora, residual=residual)
