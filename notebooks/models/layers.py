"""Linear layers, whether their weights are plain or quantized."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import cukern

from .device import Array

Weight = Any
"""A plain array or a QuantizedArray."""


def is_quantized(weight: Weight) -> bool:
    return isinstance(weight, cukern.QuantizedArray)


def kind_of(weight: Weight) -> object:
    """Weights of one kind can be joined."""
    if not is_quantized(weight):
        return weight.dtype
    groups = weight.parts.get("groups")  # shuffled, as by GPTQ's act-order
    return weight.format, weight.dtype, weight.block_size, groups is None or groups.tobytes()


def joined(weights: Sequence[Weight], xp: Any) -> Weight:
    if len(weights) == 1:
        return weights[0]
    return cukern.join_rows(weights) if is_quantized(weights[0]) else xp.concatenate(weights)


class Linear:
    """A call takes the fused forms: `norm`, `residual` and `out`."""

    def __init__(
        self,
        weight: Weight,
        bias: Array | None = None,
        lora: cukern.LoRA | None = None,
        **epilogue: Any,
    ) -> None:
        self.rows, self.lora = weight.shape[0], lora
        self.product: Any
        if is_quantized(weight):
            self.product = cukern.QuantizedLinear(weight, bias, **epilogue)
        else:
            self.product = functools.partial(cukern.linear, weight=weight, bias=bias, **epilogue)

    def __call__(self, x: Array, **fused: Any) -> Array:
        return self.product(x, lora=self.lora, **fused)

    def prefetch(self) -> None:
        if isinstance(self.product, cukern.QuantizedLinear):
            self.product.prefetch()


class SideBySide:
    """Layers of one input that cannot be joined, as in a GGUF file that mixes types."""

    def __init__(self, layers: Sequence[Linear], xp: Any, gate: str | None) -> None:
        self.layers, self.xp, self.gate = layers, xp, gate
        *self.cuts, self.rows = itertools.accumulate(layer.rows for layer in layers)

    def __call__(self, x: Array, out: Array | None = None, **fused: Any) -> Array:
        if out is None:
            out = self.xp.empty((*x.shape[:-1], self.rows), x.dtype)
        parts = self.xp.split(out, self.cuts, axis=-1)
        for layer, part in zip(self.layers, parts, strict=True):
            layer(x, out=part, **fused)
        return cukern.gated_activation(*parts, activation=self.gate) if self.gate else out

    def prefetch(self) -> None:
        self.layers[0].prefetch()


Layer = Linear | SideBySide
