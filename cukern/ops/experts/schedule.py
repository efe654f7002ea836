"""Token blocks and tile sizes for the grouped products. This is pure, and needs no GPU.

The host knows only how many choices there are, so it plans as if each expert were equally likely.
Any other routing is as right: a busy expert just has more token blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.linear.product import STRIP_ROWS
from cukern.ops.quantized_linear import hopper_schedule, mma_schedule
from cukern.ops.quantized_linear.hopper_cost import estimated_time
from cukern.ops.quantized_linear.jobs import FusedWork
from cukern.ops.quantized_linear.tiles import Tiles
from cukern.runtime.grouping import Routing
from cukern.runtime.target import Target
from cukern.tracing import decision

_SORT_CLOCKS = 5000  # what the sort and the gather add to a call with few tokens
_MOST_UNSORTED = 256  # choices
# A token block has room for an expert's mean count of choices, plus so many standard deviations.
_SPARE_DEVIATIONS = 2.5
# From so many strips for each multiprocessor, the jobs take several waves, and the host cannot tell
# how full the last one is. Small thread blocks, several to a multiprocessor, lose the least then.
_MANY_STRIPS = 36
_LEAST_JOB_TILES = 96  # that a job of such a small thread block should have on Hopper
_IN_A_MODEL = FusedWork(in_a_model=True)
_NARROW_STAGES = 3  # pipeline stages, for token blocks of up to 8


class ExpertLoad(NamedTuple):
    """How a call's choices are likely to fall into token blocks."""

    sorts: bool
    width: int
    """The most rows of a token block."""
    blocks: int
    one_block_each: bool
    """Whether most of the chosen experts have a single one."""

    def most_blocks(self, routing: Routing) -> int:
        """For any routing."""
        choices, chosen = routing.choice_count, min(routing.choice_count, routing.experts)
        return chosen + (choices - chosen) // self.width if self.sorts else choices


def widths_of_tiled_kernel(target: Target) -> Sequence[int]:
    return hopper_schedule.GROUPED_WIDTHS if target.has_wgmma else mma_schedule.GROUPED_WIDTHS


@decision
def likely_load(
    choices: int,
    experts: int,
    k: int,
    widest: int,
    expert_bytes: int,
    must_sort: bool,
    target: Target,
) -> ExpertLoad:
    """It skips the sort where reading an expert once for each of its choices is quicker."""
    chosen = experts * (1 - max(1 - k / experts, 0) ** (choices / k))
    reread_bytes = (choices - chosen) * expert_bytes
    sort_bytes = _SORT_CLOCKS * target.rates.memory_bytes * target.processors
    if not must_sort and choices <= _MOST_UNSORTED and reread_bytes < sort_bytes:
        return ExpertLoad(False, min(widths_of_tiled_kernel(target)), choices, True)
    mean = choices / chosen
    widths = [each for each in widths_of_tiled_kernel(target) if 8 <= each <= widest]
    width = min([widths[-1], *(n for n in widths if n >= mean + _SPARE_DEVIATIONS * mean**0.5)])
    blocks_each = max(mean / width + 0.5, 1)
    return ExpertLoad(True, width, _rounded(chosen * blocks_each), blocks_each < 1.2)


def _rounded(blocks: float) -> int:
    """To three significant bits, so that similar calls share a plan."""
    grain = 2 ** max(int(blocks).bit_length() - 3, 0)
    return int(grain * max(round(blocks / grain), 1))


def on_hopper(
    tiles: Tiles, load: ExpertLoad, blocks: int, target: Target
) -> hopper_schedule.Schedule:
    """For one expert's `tiles`, with jobs for so many token blocks."""
    config = _quickest_on_hopper(tiles, load, target)
    schedule = hopper_schedule.Schedule(config, tiles, blocks * config.tokens, target)
    # Loads beyond those that keep memory busy only delay the first stage, so there is no L2
    # prefetch, and few tokens get a short pipeline.
    schedule.prefetch_stages = 0
    schedule.stages = _NARROW_STAGES if config.tokens <= 8 else schedule.stages
    return schedule


def by_mma(tiles: Tiles, load: ExpertLoad, blocks: int, target: Target) -> mma_schedule.Schedule:
    """The same for the other tiled kernel."""
    config = _quickest_by_mma(tiles, load, target)
    return mma_schedule.Schedule(config, tiles, blocks * config.tokens, target)


@decision
def _quickest_on_hopper(tiles: Tiles, load: ExpertLoad, target: Target) -> hopper_schedule.Config:
    def schedules(blocks: list[tuple[int, int, int, int]]) -> list[hopper_schedule.Schedule]:
        configs = (hopper_schedule.Config(load.width, n, k, s, 1, r) for n, k, s, r in blocks)
        every = (
            hopper_schedule.Schedule(
                each, _as_dense(tiles, load, each.strips), load.width, target, _IN_A_MODEL
            )
            for each in configs
        )
        return [each for each in every if each.fits]

    if load.width <= 8 and _has_many_strips(tiles, load, target):
        strips = 4 if 4 * tiles.per_strip >= _LEAST_JOB_TILES else 8
        return schedules([(strips, 1, 4, 2), (strips, 1, 2, 2)])[0].config
    blocks = hopper_schedule.grouped_blocks_for(tiles.decoder, load.width)
    fitting = schedules([(*block, resident) for block in blocks for resident in (2, 1)])
    # With split-K a block has a single job, so the grid must have room for any routing.
    usable = [
        each for each in fitting if each.persistent or not _has_many_strips(tiles, load, target)
    ]
    return min(usable, key=estimated_time).config


@decision
def _quickest_by_mma(tiles: Tiles, load: ExpertLoad, target: Target) -> mma_schedule.Config:
    strips = mma_schedule.grouped_strips(tiles.decoder, load.width)

    def schedules(blocks: list[tuple[int, int]]) -> list[mma_schedule.Schedule]:
        every = (
            mma_schedule.Schedule(
                mma_schedule.Config(load.width, strips, team_warps, teams),
                _as_dense(tiles, load, team_warps * strips),
                load.width,
                target,
            )
            for team_warps, teams in blocks
        )
        return [each for each in every if each.fits]

    if _has_many_strips(tiles, load, target):
        return max(schedules([(4, 1), (8, 1)]), key=lambda each: each.resident_warps).config
    blocks = [(team_warps, n + 1) for team_warps in range(1, 17) for n in range(16 // team_warps)]
    return min(schedules(blocks), key=lambda each: each.cost).config


def _has_many_strips(tiles: Tiles, load: ExpertLoad, target: Target) -> bool:
    return load.blocks * tiles.strips >= _MANY_STRIPS * target.processors


def _as_dense(tiles: Tiles, load: ExpertLoad, strips: int) -> Tiles:
    """The tiles of a dense product that has as many jobs of `strips` strips as the load."""
    return tiles._replace(rows=load.blocks * ceil_div(tiles.strips, strips) * strips * STRIP_ROWS)
