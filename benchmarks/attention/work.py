"""A call of attention to be timed, and its random arrays."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.measure import random


class Work(NamedTuple):
    title: str
    batch: int
    tokens: int
    slots: int
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    value_width: int = 0
    """If it is not the width."""
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    bias: bool = False
    """A term for each head, query and key, as in T5."""
    page_size: int = 0
    packed: Sequence[int] = ()
    """The sequences' lengths."""
    dtype: Any = torch.bfloat16

    @property
    def both_widths(self) -> int:
        return self.width + (self.value_width or self.width)

    @property
    def nbytes(self) -> int:
        keys = min(self.slots, (self.window or self.slots) + self.tokens - 1)
        heads = keys * self.kv_heads + self.tokens * self.heads
        return int(self.batch * heads * self.both_widths * self.dtype.itemsize)

    @property
    def flops(self) -> int:
        """Of both products, for the keys that each query sees."""
        sequences = [(n, n) for n in self.packed] or [(self.tokens, self.slots)] * self.batch
        seen = sum(
            min(slots - later * self.causal, self.window or slots)
            for tokens, slots in sequences
            for later in range(tokens)
        )
        return 2 * seen * self.heads * self.both_widths

    def arrays(self) -> dict[str, Any]:
        """The tensors among cukern's arguments. Those that torch can use lie in its order."""

        def heads(outer: int, tokens: int, count: int, width: int) -> Any:
            if self.page_size or self.packed:
                return random(outer, tokens, count, width, dtype=self.dtype)
            return random(outer, count, tokens, width, dtype=self.dtype).transpose(1, 2)

        integers: dict[str, Any] = {"dtype": torch.int32, "device": "cuda"}
        arrays = {"lengths": torch.full((self.batch,), self.slots, **integers)}
        outer = self.batch, self.slots
        if self.page_size:
            outer = self.batch * self.slots // self.page_size, self.page_size
            arrays["pages"] = torch.randperm(outer[0], **integers).view(self.batch, -1)
        if self.packed:
            arrays["starts"] = torch.tensor([0, *itertools.accumulate(self.packed)], **integers)
        if self.sinks:
            arrays["sinks"] = random(self.heads)
        if self.bias:
            arrays["mask"] = random(1, self.heads, self.tokens, self.slots)
        return arrays | {
            "q": heads(self.batch, self.tokens, self.heads, self.width),
            "k": heads(*outer, self.kv_heads, self.width),
            "v": heads(*outer, self.kv_heads, self.value_width or self.width),
        }
