"""The arguments by which an op takes on the work of another. The op checks them."""

from typing import NamedTuple

from cukern.values import Array


class RMSNorm(NamedTuple):
    """An `rms_norm` with these arguments, which an op applies to its input first."""

    weight: Array | None = None
    eps: float = 1e-6
    weight_shift: float = 0.0
    cast_before_weight: bool = False


class LoRA(NamedTuple):
    """An adapter, which adds scale * (x @ a.T) @ b.T to a linear layer's product.

    `a` is (rank, K) and `b` is (N, rank), both in x's dtype. PEFT's scale is lora_alpha / rank.
    """

    a: Array
    b: Array
    scale: float = 1.0
