"""From a checkpoint's tensors to layers. A tensor that no layer takes is refused."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import cukern

from .device import DEVICE, Array, array_module
from .layers import Layer, Linear, SideBySide, Weight, is_quantized, joined, kind_of

# Configs give the rotary frequencies, and cukern does not quantize activations or caches.
IGNORED = r"(inv_freq|rope_freqs\.weight|position_ids|\.(input|input_global|[kv])_scale)$"


class Weights:
    """`tensors` are on `device`. `to` is a format for the linear layers that are still plain."""

    def __init__(
        self,
        tensors: Mapping[str, Weight],
        dtype: Any = None,
        device: str = DEVICE,
        to: str | None = None,
    ) -> None:
        self.dtype, self.xp, self.to = dtype, array_module(device), to
        self.unused: dict[str, tuple[Mapping[str, Weight], str]] = {}
        self.add(tensors)

    def add(self, tensors: Mapping[str, Weight]) -> None:
        self.unused |= {name: (tensors, name) for name in tensors if not re.search(IGNORED, name)}

    def rename(self, replacements: Mapping[str, str]) -> None:
        """By regular expressions, in their order."""
        for pattern, new in replacements.items():
            self.unused = {re.sub(pattern, new, name): at for name, at in self.unused.items()}

    def keep(self, prefix: str) -> None:
        """Leaves only the names that start with this pattern, and drops it from them."""
        self.unused = {name: at for name, at in self.unused.items() if re.match(prefix, name)}
        self.rename({f"^{prefix}": ""})

    def skip(self, *prefixes: str) -> None:
        self.unused = {n: at for n, at in self.unused.items() if not n.startswith(prefixes)}

    def require_all_used(self) -> None:
        if self.unused:
            raise NotImplementedError(f"the tensor {min(self.unused)} is not implemented")

    def __contains__(self, name: str) -> bool:
        return name in self.unused

    def take(self, name: str, keep_float32: bool = False) -> Weight:
        """A plain array is cast to `dtype`. If there is none yet, the first tensor sets it."""
        tensors, stored_as = self.unused.pop(name)
        value = tensors[stored_as]
        self.dtype = np.dtype(self.dtype or value.dtype)
        if is_quantized(value) or (keep_float32 and value.dtype == np.float32):
            return value
        return value.astype(self.dtype, copy=False)

    def quantized(self, weight: Weight) -> Weight:
        return cukern.quantize(weight, self.to) if self.to and not is_quantized(weight) else weight

    def rms_norm(self, name: str, eps: float, **options: Any) -> cukern.RMSNorm:
        return cukern.RMSNorm(self.take(f"{name}.weight", keep_float32=True), eps, **options)

    def linear(self, *names: str, plain: bool = False, **epilogue: Any) -> Layer:
        """Layers that read the same input become one, where neighbours are of one kind.

        `plain` exempts them from `to`. `epilogue` may have an `activation`, and `gated`.
        """
        parts = {name: (self.take(f"{name}.weight"), self.bias(name)) for name in names}

        def layer(names: Sequence[str], **epilogue: Any) -> Linear:
            weights, biases = zip(*map(parts.__getitem__, names), strict=True)
            weight = joined(weights, self.xp)
            bias = None if biases[0] is None else self.xp.concatenate(biases)
            lora = self._adapter(names, [each.shape[0] for each in weights])
            return Linear(weight if plain else self.quantized(weight), bias, lora, **epilogue)

        kinds = itertools.groupby(names, lambda n: (kind_of(parts[n][0]), parts[n][1] is None))
        if len(runs := [list(run) for _, run in kinds]) == 1:
            return layer(names, **epilogue)
        return SideBySide([layer(run) for run in runs], self.xp, epilogue.get("activation"))

    def bias(self, layer: str) -> Array | None:
        return self.take(f"{layer}.bias") if f"{layer}.bias" in self else None

    def _adapter(self, names: Sequence[str], rows: Sequence[int]) -> cukern.LoRA | None:
        """That of joined layers has their `a`s stacked, and their `b`s along a diagonal."""
        a, b = [], []
        for name, count, end in zip(names, rows, itertools.accumulate(rows), strict=True):
            if f"{name}.lora_A.weight" in self:
                a.append(self.take(f"{name}.lora_A.weight"))
                b.append(self.xp.zeros((sum(rows), len(a[-1])), self.dtype))
                b[-1][end - count : end] = self.take(f"{name}.lora_B.weight")
        return cukern.LoRA(self.xp.concatenate(a), self.xp.concatenate(b, axis=1)) if a else None
