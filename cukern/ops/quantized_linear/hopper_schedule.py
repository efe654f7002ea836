"""Tile sizes, split-K and pipeline depth for Hopper's kernel. This is pure, and needs no GPU.

cuda_src/linear/quantized_linear_hopper.cu explains the words. Of the configurations that fit, the
one with the least estimated time is taken. `python -m benchmarks.schedules` tries the others too.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.quantized_linear.decoders import Decoder
from cukern.ops.quantized_linear.hopper_cost import BESIDE_ATTENTION, estimated_time
from cukern.ops.quantized_linear.jobs import NO_WORK, FusedWork, Jobs, partial_bytes, rounded
from cukern.ops.quantized_linear.tiles import LINE_BYTES, TILE_COLUMNS, Tiles
from cukern.runtime.structs import declare_struct
from cukern.runtime.target import Target
from cukern.tracing import decision

# For each number of tokens in a job, the blocks worth having: (strips, warp_splits, steps).
_WGMMA_BLOCKS = {
    16: [(4, 2, 2), (8, 1, 2), (8, 1, 4), (12, 1, 2)],
    32: [(4, 2, 2), (4, 3, 1), (4, 3, 2), (8, 1, 2), (12, 1, 1), (12, 1, 2), (16, 1, 2)],
    64: [(4, 2, 1), (4, 2, 2), (4, 4, 1), (8, 1, 1), (8, 1, 2), (8, 2, 2), (12, 1, 2), (16, 1, 2)],
    96: [(8, 1, 2), (12, 1, 2)],
    128: [(8, 1, 2), (12, 1, 2)],
    192: [(8, 1, 1)],
    256: [(8, 1, 1)],
}
WIDTHS = (1, 8, *_WGMMA_BLOCKS)
GROUPED_WIDTHS = (1, 8, 16, 32, 64, 96)
_MOST_MMA_WARPS = 15  # with the producer, half of a multiprocessor's
_SPLITS = (1, 2, 3, 4, 6, 8)
# With no more tiles in a row, the 8-token variant is quicker for a single token too: the
# single-token variant's final shuffles cost more than its main loop saves.
_SHORT_ROW_TILES = 24

_FIXED_BYTES = 2 * 1024  # of a block: what the driver keeps, and the barriers
_PAST_HALF_BYTES = 1024  # see Schedule.spreads
_FEWEST_STAGES, _MOST_STAGES = 3, 12  # the second is kMaxStages
_MOST_WORKERS = 65535

declare_struct(
    "HopperSchedule",
    """Jobs jobs; u32 warp_splits, k_blocks, stages, stage_bytes, prefetch_stages, token_bytes,
    whole_k_blocks""",
)


class Config(NamedTuple):
    tokens: int
    strips: int
    warp_splits: int
    """Split-K among a block's warps."""
    steps: int
    block_splits: int
    """Split-K among the blocks of a cluster."""
    resident: int
    """The blocks that fit a multiprocessor. A second may be the next kernel's, starting early."""

    @property
    def threads(self) -> int:
        return 32 * self.strips * self.warp_splits + (128 if self.tokens == 256 else 32)

    @property
    def most_threads(self) -> int:
        """most_threads() in the kernel: as many as a multiprocessor has registers for."""
        if self.tokens <= 8:
            return 1024
        if self.tokens > 64:
            return 384 if self.tokens > 128 else 512
        return 896 if self.tokens <= 16 or self.tokens * self.steps <= 32 else 640


def by_mma(decoder: Decoder, tokens: int) -> bool:
    """kByMma: whether jobs of so many tokens take mma.sync, and not wgmma."""
    return tokens <= (8 if decoder.shared_bytes else 16)


class Schedule:
    """All that follows from a configuration."""

    def __init__(
        self, config: Config, tiles: Tiles, tokens: int, target: Target, work: FusedWork = NO_WORK
    ) -> None:
        self.config, self.tiles, self.target, self.work = config, tiles, target, work
        self.warp_splits = config.warp_splits
        self.tiles_deep = config.warp_splits * config.steps
        self.jobs = Jobs.covering(tiles, tokens, config.strips, config.tokens)
        self.k_blocks = ceil_div(tiles.per_strip, self.tiles_deep)
        self.ragged = tiles.columns % TILE_COLUMNS != 0
        self.whole_k_blocks = self.k_blocks - self.ragged
        self.by_mma = by_mma(tiles.decoder, config.tokens)
        # A split-K reduction overwrites the table and the stages, so it is a block's only one.
        self.persistent = config.block_splits == config.warp_splits == 1
        room = target.processors * config.resident
        self.workers = min(self.jobs.total, room) if self.persistent else self.jobs.total

        self.token_columns = self.token_bytes = 0
        """Those of a SingleToken, padded; or 0 if x comes in the stages."""
        x_bytes, tile_bytes = config.tokens * LINE_BYTES, config.strips * tiles.tile_bytes
        if work.normalizes and config.tokens == 1:
            lines, x_bytes = self.k_blocks * self.tiles_deep, 0
            self.token_columns = lines * TILE_COLUMNS
            self.token_bytes = _padded(lines * LINE_BYTES + work.norm_weight_bytes)
        self.stage_bytes = _padded(self.tiles_deep * (x_bytes + tile_bytes))
        # All of its share, so that no more than `resident` blocks crowd one multiprocessor.
        self.shared_bytes = target.processor_shared_bytes // config.resident - _FIXED_BYTES
        if self.by_mma and config.resident == 2:
            self.shared_bytes += _PAST_HALF_BYTES if self.spreads else -_PAST_HALF_BYTES
        pipeline_bytes = self.shared_bytes - tiles.decoder.shared_bytes - self.token_bytes
        self.most_stages = min(pipeline_bytes // self.stage_bytes, _MOST_STAGES)
        """Those that there is room for. The pipeline may use fewer."""
        self.stages = self.most_stages
        # A prefetch helps only if memory is the limit.
        self.prefetch_stages = 2 if 2 * x_bytes <= tile_bytes else 0
        if config.tokens == 1 and config.resident == 2:
            self._limit_early_loads()

    def _limit_early_loads(self) -> None:
        """A short call that asked for all its tiles early would hold up the last kernel's loads."""
        half = ceil_div(self.block_stages, 2)
        self.stages = min(self.stages, max(half, _FEWEST_STAGES))
        if self.token_bytes:  # the norm's loads of x would queue behind the tiles too
            self.stages = min(self.stages, max(ceil_div(self.block_stages, 3), 2))
            self.prefetch_stages = 1
        elif self.work.adds_residual:
            self.prefetch_stages = min(max(half - self.stages, 0), self.prefetch_stages)

    @property
    def block_stages(self) -> int:
        """Those that a block takes of a job."""
        return ceil_div(self.k_blocks, self.config.block_splits)

    @property
    def spreads(self) -> bool:
        """Whether a block takes just over half of a multiprocessor's shared memory.

        Blocks start wherever there is room, so two of them may share a multiprocessor while another
        has none. This rules that out, and leaves room for a block that takes just under half. So
        it suits a layer that adds a residual, whose neighbours in a model add none.
        """
        blocks = self.workers * self.config.block_splits
        shares = self.by_mma and self.config.resident == 2
        return shares and self.work.adds_residual and blocks <= self.target.processors

    @property
    def fits(self) -> bool:
        config, target = self.config, self.target
        partials = config.strips * (config.warp_splits - 1) + self.received
        return (
            config.threads * config.resident <= min(config.most_threads, target.processor_threads)
            and self.most_stages >= _FEWEST_STAGES
            and config.block_splits <= min(self.k_blocks, target.cluster_blocks)
            and self.workers <= _MOST_WORKERS
            and partials * partial_bytes(config.tokens) <= self.shared_bytes
        )

    @property
    def received(self) -> int:
        """The most partial sums that a block gets from the others of its cluster."""
        splits = self.config.block_splits
        return ceil_div(self.config.strips, splits) * (splits - 1)


def _padded(nbytes: int) -> int:
    """To where TMA's swizzle repeats."""
    return 1024 * ceil_div(nbytes, 1024)


def blocks_for(decoder: Decoder, tokens: int) -> list[tuple[int, int, int]]:
    """Each (strips, warp_splits, steps) that jobs of one of the WIDTHS may have."""
    if by_mma(decoder, tokens):
        return [block for n in range(_MOST_MMA_WARPS) for block in _mma_blocks(n + 1, tokens)]
    return sorted({(n, k, max(steps, decoder.span)) for n, k, steps in _WGMMA_BLOCKS[tokens]})


def grouped_blocks_for(decoder: Decoder, tokens: int) -> list[tuple[int, int, int]]:
    """`blocks_for`, in a grouped product with one of the GROUPED_WIDTHS.

    Above 8 tokens a warp always takes two steps, which saves variants. Above 16, the kernel has no
    split-K.
    """
    blocks = blocks_for(decoder, tokens)
    if tokens <= 8:
        return blocks
    return sorted({(n, k if tokens == 16 else 1, 2) for n, k, _ in [*blocks, (16, 1, 2)]})


def _mma_blocks(strips: int, tokens: int) -> list[tuple[int, int, int]]:
    warp_splits = {max(warps // strips, 1) for warps in (4, 8, 12, _MOST_MMA_WARPS)}
    steps = (2, 4) if tokens <= 8 else (2,)
    return [(strips, *each) for each in itertools.product(sorted(warp_splits), steps)]


def candidates(
    tiles: Tiles, tokens: int, target: Target, work: FusedWork = NO_WORK
) -> list[Schedule]:
    """Those that fit, and that are not plainly too wide, too narrow or too finely split."""
    is_short = tiles.per_strip <= _SHORT_ROW_TILES and not work.in_a_model
    narrowest = min(max(tokens, 8) if is_short else tokens, WIDTHS[-1])
    for widest in (each for each in WIDTHS if each >= narrowest):
        if by_mma(tiles.decoder, widest):
            configs = _mma_configs(tiles, widest, target, work)
        else:
            configs = _wgmma_configs(tiles, tokens, widest, target)
        every = (Schedule(each, tiles, tokens, target, work) for each in dict.fromkeys(configs))
        if fitting := [each for each in every if each.fits]:  # a long token may leave no room
            return fitting
    return []


def _mma_configs(tiles: Tiles, width: int, target: Target, work: FusedWork) -> Iterator[Config]:
    """The strips are dealt evenly, to one or two blocks on each multiprocessor, or on most.

    A share that is too large for one job becomes several, and then needs no split-K.
    """
    # For a multiprocessor: the blocks that it gets on average, and those that can be resident.
    occupancies: list[tuple[float, int]] = [(1, 2), (1, 1), (2, 2)]
    if work.follows_attention:
        occupancies.append((BESIDE_ATTENTION, 2))
    for split, (blocks, resident) in itertools.product(_SPLITS, occupancies):
        clusters = max(int(blocks * target.usable_processors(split)) // split, 1)
        share = ceil_div(tiles.strips, clusters)
        for jobs in (ceil_div(share, most) for most in (8, _MOST_MMA_WARPS)):
            if split == 1 or jobs == 1:
                for block in _mma_blocks(ceil_div(share, jobs), width):
                    yield Config(width, *block, split, resident)


def _wgmma_configs(tiles: Tiles, tokens: int, widest: int, target: Target) -> Iterator[Config]:
    processors = target.processors
    for width in (each for each in WIDTHS if min(widest, 32) <= each <= widest):
        for strips, warp_splits, steps in blocks_for(tiles.decoder, width):
            jobs = Jobs.covering(tiles, tokens, strips, width).total
            if width < min(widest, 128) and jobs > 4 * processors:
                continue
            for resident in (2, 1):
                for split in _SPLITS:
                    if split > 1 and jobs * split > processors * (2.5 if split == 2 else resident):
                        break
                    yield Config(width, strips, warp_splits, steps, split, resident)


def choose(tiles: Tiles, tokens: int, target: Target, work: FusedWork = NO_WORK) -> Schedule:
    return Schedule(_quickest(tiles, rounded(tokens), target, work), tiles, tokens, target, work)


@decision
def _quickest(tiles: Tiles, tokens: int, target: Target, work: FusedWork) -> Config:
    return min(candidates(tiles, tokens, target, work), key=estimated_time).config
