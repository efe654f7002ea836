"""How the tiled kernel cuts a product up. This is pure, and needs no GPU.

cuda_src/quantized_linear.cu explains the words. Each cut that fits gets an estimate of its time,
and the quickest is taken. `python -m benchmarks.cuts` times them all, to show how well that works.
"""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.tiles import STRIP_ROWS, TILE_COLUMNS, Tiles
from cukern.runtime.team import usable_processors

# For each number of tokens in a job, the blocks worth having: (strips, layers, steps).
BLOCKS = {
    8: [(4, 2, 2), (4, 2, 4), (4, 3, 2), (8, 1, 2), (8, 1, 4), (12, 1, 2)],
    16: [(4, 2, 2), (8, 1, 2), (8, 1, 4), (12, 1, 2)],
    32: [(4, 2, 2), (4, 3, 1), (4, 3, 2), (8, 1, 2), (12, 1, 1), (12, 1, 2), (16, 1, 2)],
    64: [(4, 2, 1), (4, 2, 2), (4, 4, 1), (8, 1, 1), (8, 1, 2), (8, 2, 2), (12, 1, 2), (16, 1, 2)],
    96: [(8, 1, 2), (12, 1, 2)],
    128: [(8, 1, 2), (12, 1, 2)],
    192: [(8, 1, 1)],
    256: [(8, 1, 1)],
}
_SPLITS = (1, 2, 3, 4, 6, 8)

_SHARED_BYTES = 228 * 1024  # of a multiprocessor
_FIXED_BYTES = 2 * 1024  # of a block: what the driver keeps, and the barriers
_TABLE_BYTES = 32 * 1024  # Decoder::kSharedBytes
_FEWEST_STAGES, _MOST_STAGES = 3, 12  # the second is kMaxStages
_MOST_WORKERS = 65535
_LARGE_BYTES = 12_000_000


class Cut(NamedTuple):
    tokens: int
    strips: int
    layers: int
    steps: int
    split: int
    """The blocks of a cluster."""
    resident: int
    """The blocks that fit a multiprocessor. A second may be the next kernel's, starting early."""

    @property
    def threads(self) -> int:
        return 32 * self.strips * self.layers + (128 if self.tokens == 256 else 32)

    @property
    def most_threads(self) -> int:
        """most_threads() in the kernel: as many as a multiprocessor has registers for."""
        if self.tokens > 64:
            return 384 if self.tokens > 128 else 512
        return 896 if self.tokens <= 16 or self.tokens * self.steps <= 32 else 640


class Schedule:
    """All that follows from a cut. Its bytes are the kernel's struct of the same name."""

    def __init__(self, cut: Cut, tiles: Tiles, tokens: int, processors: int) -> None:
        self.cut, self._tiles, self._processors = cut, tiles, processors
        self.tiles_deep = cut.layers * cut.steps
        self.row_blocks = ceil_div(tiles.strips, cut.strips)
        self.token_blocks = ceil_div(tokens, cut.tokens)
        self.depth = ceil_div(tiles.per_strip, self.tiles_deep)
        self.jobs = self.row_blocks * self.token_blocks
        # Gathering a split job overwrites the table and the ring, so it is a block's only one.
        self.persistent = cut.split == cut.layers == 1
        self.workers = min(self.jobs, processors * cut.resident) if self.persistent else self.jobs

        x_bytes, tile_bytes = 2 * cut.tokens * TILE_COLUMNS, cut.strips * tiles.tile_bytes
        self.stage_bytes = 1024 * ceil_div(self.tiles_deep * (x_bytes + tile_bytes), 1024)
        # All of its share, or two of the kernel's blocks might crowd one multiprocessor.
        self.shared_bytes = _SHARED_BYTES // cut.resident - _FIXED_BYTES
        ring_bytes = self.shared_bytes - _TABLE_BYTES * bool(tiles.scales)
        self.stages = min(ring_bytes // self.stage_bytes, _MOST_STAGES)
        self.ahead = 2 if 2 * x_bytes <= tile_bytes else 0  # it helps only if memory is the limit

    def __bytes__(self) -> bytes:
        blocks = (self.cut.strips, self.cut.layers, self.row_blocks, self.token_blocks)
        return struct.pack("8I", *blocks, self.depth, self.stages, self.stage_bytes, self.ahead)

    @property
    def fits(self) -> bool:
        cut = self.cut
        return (
            cut.threads * cut.resident <= cut.most_threads
            and self.stages >= _FEWEST_STAGES
            and cut.split <= self.depth
            and self.workers <= _MOST_WORKERS
            and (cut.strips * (cut.layers - 1) + self._received) * cut.tokens * STRIP_ROWS * 4
            <= self.shared_bytes
        )

    @property
    def cost(self) -> float:
        """Roughly nanoseconds. The figures were fitted on an H100, to rank cuts and no more."""
        tokens, strips, layers, steps, split, resident = self.cut
        blocks, processors = self.jobs * split, self._processors
        busiest = ceil_div(blocks, usable_processors(processors, split))
        waves, stages = ceil_div(busiest, resident), ceil_div(self.depth, split)

        limits = (
            busiest * stages * self.tiles_deep * strips * (19 + 0.17 * tokens),  # shared memory
            waves * stages * (steps * (140 + 0.54 * tokens) + 100),  # a warp's chain of waits
            waves * stages * 890 / (self.stages - 1),  # the latency that the ring hides
            self._tiles.nbytes / processors / 47,  # memory
        )
        gathering = (split > 1) * 100 + tokens * (4.1 * self._received + 5.9 * (layers - 1))
        crowding = min(max(2 - resident * processors / blocks, 0), 1)  # of the next kernel
        return float(
            sum(limit**4 for limit in limits) ** 0.25
            + 1000 * (1 if self.persistent else waves)
            + 260 * blocks / processors
            + 570 * crowding
            + 220 * (resident == 1)
            + waves * gathering
            + 0.28 * busiest * tokens * strips  # the stores
        )

    @property
    def cost_in_a_model(self) -> float:
        """While decoding, blocks start wherever the last layer's have ended, which is uneven.

        A cut that counts on a multiprocessor for each block then takes up to twice as long. One
        with two blocks on most of them does not, so a large layer prefers that.
        """
        doubled = self.cut.resident == 2 and self.jobs * self.cut.split > 1.4 * self._processors
        exposed = self.cut.tokens == 8 and self._tiles.nbytes > _LARGE_BYTES and not doubled
        return self.cost * (1.3 if exposed else 1)

    @property
    def _received(self) -> int:
        """The most parts that a block gets from the others of its cluster."""
        return ceil_div(self.cut.strips, self.cut.split) * (self.cut.split - 1)


def candidates(tiles: Tiles, tokens: int, processors: int) -> Iterator[Schedule]:
    """Those that fit, and that are not plainly too wide, too narrow or too finely split."""
    widest = next((each for each in BLOCKS if each >= tokens), max(BLOCKS))
    for width in (each for each in BLOCKS if min(widest, 32) <= each <= widest):
        for strips, layers, steps in BLOCKS[width]:
            jobs = ceil_div(tiles.strips, strips) * ceil_div(tokens, width)
            if width < min(widest, 128) and jobs > 4 * processors:
                continue
            for resident in (2, 1):
                for split in _SPLITS:
                    if split > 1 and jobs * split > processors * (2.5 if split == 2 else resident):
                        break
                    cut = Cut(width, strips, layers, steps, split, resident)
                    if (schedule := Schedule(cut, tiles, tokens, processors)).fits:
                        yield schedule


def choose(tiles: Tiles, tokens: int, processors: int) -> Schedule:
    grain = 8 if tokens <= 32 else 32  # no schedule tells closer numbers apart
    return _choose(tiles, grain * ceil_div(tokens, grain), processors)


@functools.lru_cache(maxsize=1024)
def _choose(tiles: Tiles, tokens: int, processors: int) -> Schedule:
    return min(candidates(tiles, tokens, processors), key=lambda each: each.cost_in_a_model)
