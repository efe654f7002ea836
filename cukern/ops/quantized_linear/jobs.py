"""How the tiled kernels divide a product among blocks: see cuda_src/linear/jobs.cuh."""

from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.linear.product import STRIP_ROWS
from cukern.ops.quantized_linear.tiles import Tiles
from cukern.runtime.structs import declare_struct

declare_struct("Jobs", "u32 strips, row_blocks, token_blocks")


class Jobs(NamedTuple):
    strips: int
    """Of each."""
    row_blocks: int
    token_blocks: int

    @classmethod
    def covering(cls, tiles: Tiles, tokens: int, strips: int, width: int) -> "Jobs":
        """Those of `strips` strips and `width` tokens each."""
        return cls(strips, ceil_div(tiles.strips, strips), ceil_div(tokens, width))

    @property
    def total(self) -> int:
        return self.row_blocks * self.token_blocks


class FusedWork(NamedTuple):
    """What a schedule must know of a call's fused forms."""

    in_a_model: bool = False
    """Whether it has any. Its neighbours in the stream are then likely to be other kernels."""
    adds_residual: bool = False
    normalizes: bool = False
    """Whether the kernel should, if the call has a single token."""
    norm_weight_bytes: int = 0
    follows_attention: bool = False
    """Whether it looks like attention's output projection, for a single token."""


NO_WORK = FusedWork()


def partial_bytes(tokens: int) -> int:
    """Those of one strip's sums, in a split-K reduction."""
    return max(tokens, 8) * STRIP_ROWS * 4


def rounded(tokens: int) -> int:
    """No schedule tells closer numbers of tokens apart, so they share one in a cache."""
    grain = 1 if tokens == 1 else 8 if tokens <= 32 else 16 if tokens <= 64 else 32
    return grain * ceil_div(tokens, grain)


def slowest(*limits: float) -> float:
    """A smooth maximum of a schedule's times, since close limits get in each other's way."""
    return float(sum(limit**4 for limit in limits) ** 0.25)
