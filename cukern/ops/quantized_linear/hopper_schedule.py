"""Tile sizes, split-K and pipeline depth for Hopper's kernel. This is pure, and needs no GPU.

cuda_src/linear/quantized_linear_hopper.cu explains the words. Of the configurations that fit, the
one with the least estimated time is taken. `python -m benchmarks.schedules` tries the others too.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.quantized_linear.decoders import Decoder
from cukern.ops.quantized_linear.jobs import Jobs, partial_bytes, rounded
from cukern.ops.quantized_linear.tiles import LINE_BYTES, TILE_COLUMNS, Tiles
from cukern.runtime.structs import declare_struct
from cukern.runtime.target import Target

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
WIDTHS = (8, *_WGMMA_BLOCKS)
_MOST_MMA_WARPS = 15  # with the producer, half of a multiprocessor's
_SPLITS = (1, 2, 3, 4, 6, 8)

_FIXED_BYTES = 2 * 1024  # of a block: what the driver keeps, and the barriers
_FEWEST_STAGES, _MOST_STAGES = 3, 12  # the second is kMaxStages
_MOST_WORKERS = 65535
_MANY_TILES = 22_000

declare_struct(
    "HopperSchedule",
    "Jobs jobs; u32 warp_splits, k_blocks, stages, stage_bytes, prefetch_stages; bool ragged",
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
        if self.tokens == 8:
            return 1024
        if self.tokens > 64:
            return 384 if self.tokens > 128 else 512
        return 896 if self.tokens <= 16 or self.tokens * self.steps <= 32 else 640


def by_mma(decoder: Decoder, tokens: int) -> bool:
    """kByMma: whether jobs of so many tokens take mma.sync, and not wgmma."""
    return tokens <= (8 if decoder.shared_bytes else 16)


class Schedule:
    """All that follows from a configuration."""

    def __init__(self, config: Config, tiles: Tiles, tokens: int, target: Target) -> None:
        self.config, self._tiles, self._target = config, tiles, target
        self.warp_splits = config.warp_splits
        self.tiles_deep = config.warp_splits * config.steps
        self.jobs = Jobs.covering(tiles, tokens, config.strips, config.tokens)
        self.k_blocks = ceil_div(tiles.per_strip, self.tiles_deep)
        self.ragged = tiles.columns % TILE_COLUMNS != 0
        self._by_mma = by_mma(tiles.decoder, config.tokens)
        self._blocks = self.jobs.total * config.block_splits
        # A split-K reduction overwrites the table and the stages, so it is a block's only one.
        self.persistent = config.block_splits == config.warp_splits == 1
        room = target.processors * config.resident
        self.workers = min(self.jobs.total, room) if self.persistent else self.jobs.total

        x_bytes, tile_bytes = config.tokens * LINE_BYTES, config.strips * tiles.tile_bytes
        self.stage_bytes = 1024 * ceil_div(self.tiles_deep * (x_bytes + tile_bytes), 1024)
        # All of its share, or two of the kernel's blocks might crowd one multiprocessor.
        self.shared_bytes = target.processor_shared_bytes // config.resident - _FIXED_BYTES
        pipeline_bytes = self.shared_bytes - tiles.decoder.shared_bytes
        self.stages = min(pipeline_bytes // self.stage_bytes, _MOST_STAGES)
        # A prefetch helps only if memory is the limit.
        self.prefetch_stages = 2 if 2 * x_bytes <= tile_bytes else 0

    @property
    def fits(self) -> bool:
        config, target = self.config, self._target
        partials = config.strips * (config.warp_splits - 1) + self._received
        return (
            config.threads * config.resident <= min(config.most_threads, target.processor_threads)
            and self.stages >= _FEWEST_STAGES
            and config.block_splits <= min(self.k_blocks, target.cluster_blocks)
            and self.workers <= _MOST_WORKERS
            and partials * partial_bytes(config.tokens) <= self.shared_bytes
        )

    @property
    def cost(self) -> float:
        """Roughly nanoseconds. The figures were fitted on an H100, only to rank schedules."""
        split, resident = self.config.block_splits, self.config.resident
        busiest = ceil_div(self._blocks, self._target.usable_processors(split))
        waves, stages = ceil_div(busiest, resident), ceil_div(self.k_blocks, split)
        load = self._blocks / self._target.processors
        crowding = min(max(2 - resident / load, 0), 1)  # of the next kernel
        estimate = self._cost_by_mma if self._by_mma else self._cost_by_wgmma
        return estimate(busiest, waves, stages, load, crowding)

    @property
    def cost_in_a_model(self) -> float:
        """While decoding, blocks start wherever the last kernel's have ended, which is uneven.

        A schedule that counts on a multiprocessor for each block then takes up to twice as long.
        One with two blocks on most of them does not, so a large layer prefers that.
        """
        is_large = self._tiles.strips * self._tiles.per_strip > _MANY_TILES
        if not (self._by_mma and is_large) or self._blocks > 1.4 * self._target.processors:
            return self.cost
        return self.cost * (1.3 if self.config.resident == 2 else 1.12)

    def _cost_by_mma(
        self, busiest: int, waves: int, stages: int, load: float, crowding: float
    ) -> float:
        tokens, strips, warp_splits, steps, split, resident = self.config
        instructions, warps = self._tiles.decoder.instructions, strips * warp_splits
        a_stage = steps * (0.8 * instructions + 1.3 * tokens) + 21  # of a warp
        limits = (
            busiest * stages * ceil_div(warps, 4) * a_stage,  # a scheduler's issue slots
            waves * stages * (steps * 0.86 * instructions + 144),  # a warp's chain of waits
            waves * stages * 1340 / (self.stages - 1),  # the latency that the pipeline hides
            waves * stages * self.tiles_deep * 42,  # the copies of x
            self._tiles.nbytes / self._target.processors / 29,  # memory
        )
        return (
            _slowest(limits)
            + 800
            + 3900 * (0 if self.persistent else waves - 1)
            + 490 * load
            + (300 + 0.03 * limits[0]) * crowding
            + 420 * (resident == 1)
            + waves * ((split > 1) * 57 + 94 * self._received + 45 * (warp_splits - 1))
        )

    def _cost_by_wgmma(
        self, busiest: int, waves: int, stages: int, load: float, crowding: float
    ) -> float:
        tokens, strips, warp_splits, steps, split, resident = self.config
        limits = (
            busiest * stages * self.tiles_deep * strips * (19 + 0.17 * tokens),  # shared memory
            waves * stages * (steps * (140 + 0.54 * tokens) + 100),  # a warp's chain of waits
            waves * stages * 890 / (self.stages - 1),  # the latency that the pipeline hides
            self._tiles.nbytes / self._target.processors / 47,  # memory
        )
        reduction = (split > 1) * 100 + tokens * (4.1 * self._received + 5.9 * (warp_splits - 1))
        return (
            _slowest(limits)
            + 1000 * (1 if self.persistent else waves)
            + 260 * load
            + 570 * crowding
            + 220 * (resident == 1)
            + waves * reduction
            + 0.28 * busiest * tokens * strips  # the epilogue
        )

    @property
    def _received(self) -> int:
        """The most partial sums that a block gets from the others of its cluster."""
        splits = self.config.block_splits
        return ceil_div(self.config.strips, splits) * (splits - 1)


def _slowest(limits: Iterable[float]) -> float:
    """A smooth maximum, since limits that are close get in each other's way."""
    return float(sum(limit**4 for limit in limits) ** 0.25)


def blocks_for(decoder: Decoder, tokens: int) -> list[tuple[int, int, int]]:
    """Each (strips, warp_splits, steps) that jobs of one of the WIDTHS may have."""
    if by_mma(decoder, tokens):
        return [block for n in range(_MOST_MMA_WARPS) for block in _mma_blocks(n + 1, tokens)]
    return sorted({(n, k, max(steps, decoder.span)) for n, k, steps in _WGMMA_BLOCKS[tokens]})


def _mma_blocks(strips: int, tokens: int) -> list[tuple[int, int, int]]:
    warp_splits = {max(warps // strips, 1) for warps in (4, 8, 12, _MOST_MMA_WARPS)}
    steps = (2, 4) if tokens == 8 else (2,)
    return [(strips, *each) for each in itertools.product(sorted(warp_splits), steps)]


def candidates(tiles: Tiles, tokens: int, target: Target) -> Iterator[Schedule]:
    """Those that fit, and that are not plainly too wide, too narrow or too finely split."""
    widest = next((each for each in WIDTHS if each >= tokens), WIDTHS[-1])
    configs = _mma_configs if by_mma(tiles.decoder, widest) else _wgmma_configs
    for config in dict.fromkeys(configs(tiles, tokens, widest, target)):
        if (schedule := Schedule(config, tiles, tokens, target)).fits:
            yield schedule


def _mma_configs(tiles: Tiles, tokens: int, width: int, target: Target) -> Iterator[Config]:
    """The strips are dealt evenly, to one or two blocks on each multiprocessor."""
    for split, (each, resident) in itertools.product(_SPLITS, [(1, 2), (1, 1), (2, 2)]):
        share = ceil_div(tiles.strips, max(each * target.usable_processors(split) // split, 1))
        for most in (8, _MOST_MMA_WARPS):
            for block in _mma_blocks(ceil_div(share, ceil_div(share, most)), width):
                if split == 1 or share <= most:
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


def choose(tiles: Tiles, tokens: int, target: Target) -> Schedule:
    return _choose(tiles, rounded(tokens), target)


@functools.lru_cache(maxsize=1024)
def _choose(tiles: Tiles, tokens: int, target: Target) -> Schedule:
    return min(candidates(tiles, tokens, target), key=lambda each: each.cost_in_a_model)
