"""Token blocks and tile sizes for the grouped products. This is pure, and needs no GPU.

The host knows only how many choices there are, so it plans for what is likely.
"""

import functools
import math
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.experts.stack import Form
from cukern.ops.linear import STRIP_ROWS
from cukern.ops.quantized_linear import hopper_schedule, mma_schedule
from cukern.ops.quantized_linear.decoders import Decoder
from cukern.ops.quantized_linear.hopper_cost import Cost
from cukern.ops.quantized_linear.tiles import Tiles
from cukern.runtime.grouping import Routing
from cukern.runtime.target import Target
from cukern.tracing import decision

_SORT_CLOCKS = 5000  # what the sort and the gather add to a call with few tokens


class Likely(NamedTuple):
    sorts: bool
    width: int
    blocks: int
    one_each: bool


class Load(NamedTuple):
    """How a call's choices fall into token blocks."""

    choices: int
    most_blocks: int
    sorts: bool
    width: int
    """The most rows of a token block."""
    likely_blocks: int
    one_each: bool

    @classmethod
    def of(
        cls, routing: Routing, widest: int, expert_bytes: int, target: Target, must_sort: bool
    ) -> "Load":
        choices, experts = routing.choice_count, routing.experts
        likely = _likely(choices, experts, routing.k, widest, expert_bytes, target, must_sort)
        chosen = min(choices, experts)
        most = chosen + (choices - chosen) // likely.width if likely.sorts else choices
        return cls(choices, most, *likely)


def expert_bytes(form: Form) -> int:
    bits = form.format.bits if form.format else 8 * form.dtype.itemsize
    return form.shape[1] * form.shape[2] * bits // 8


def most_tokens(decoder: Decoder, target: Target) -> int:
    return 128 if target.has_wgmma else 64


@decision
def _likely(
    choices: int, experts: int, k: int, widest: int, nbytes: int, target: Target, must_sort: bool
) -> Likely:
    shift = max(choices.bit_length() - 5, 0)
    choices = choices >> shift << shift
    chosen = experts * (1 - max(1 - k / experts, 0) ** (choices / k))
    read_again = (choices - chosen) * nbytes / (target.rates.memory_bytes * target.processors)
    if read_again < _SORT_CLOCKS and choices <= 256 and not must_sort:
        return Likely(False, 8, choices, True)
    mean = choices / chosen
    widths = [each for each in (8, 16, 32, 64, 128) if each <= widest]
    width = next((each for each in widths if each >= mean + 3 * math.sqrt(mean)), widths[-1])
    each = max(mean / width + 0.5, 1)
    return Likely(True, width, round(chosen * each), each < 1.2)


def on_hopper(tiles: Tiles, load: Load, target: Target) -> hopper_schedule.Schedule:
    """`tiles` are one expert's."""
    config = _quickest_on_hopper(tiles, load.width, load.likely_blocks, target)
    return hopper_schedule.Schedule(config, tiles, load.most_blocks * config.tokens, target)


def by_mma(tiles: Tiles, load: Load, target: Target) -> mma_schedule.Schedule:
    """`tiles` are one expert's."""
    config = _quickest_by_mma(tiles, load.width, load.likely_blocks, target)
    return mma_schedule.Schedule(config, tiles, load.most_blocks * config.tokens, target)


def _as_one_matrix(tiles: Tiles, blocks: int, strips: int) -> Tiles:
    """A dense product with these tiles has as many jobs, and reads as much."""
    return tiles._replace(rows=blocks * ceil_div(tiles.strips, strips) * strips * STRIP_ROWS)


def hopper_candidates(tiles, width, blocks, target):
    for block in hopper_schedule.blocks_for(tiles.decoder, width):
        for resident in (2, 1):
            config = hopper_schedule.Config(width, *block, 1, resident)
            dense = _as_one_matrix(tiles, blocks, config.strips)
            if (each := hopper_schedule.Schedule(config, dense, width, target)).fits:
                yield each


def mma_candidates(tiles, width, blocks, target):
    for tokens, strips in mma_schedule.grouped_warp_tiles_for(tiles.decoder):
        for team_warps in range(1, 17 * (tokens == width)):
            for teams in range(1, 16 // team_warps + 1):
                config = mma_schedule.Config(tokens, strips, team_warps, teams)
                dense = _as_one_matrix(tiles, blocks, team_warps * strips)
                if (each := mma_schedule.Schedule(config, dense, width, target)).fits:
                    yield each


@functools.lru_cache(maxsize=1024)
def _quickest_on_hopper(
    tiles: Tiles, width: int, blocks: int, target: Target
) -> hopper_schedule.Config:
    return min(
        hopper_candidates(tiles, width, blocks, target), key=lambda s: Cost(s).in_a_model()
    ).config


@functools.lru_cache(maxsize=1024)
def _quickest_by_mma(tiles: Tiles, width: int, blocks: int, target: Target) -> mma_schedule.Config:
    return min(mma_candidates(tiles, width, blocks, target), key=lambda s: s.cost).config
