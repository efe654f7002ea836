"""Tile sizes and split-K for the mma kernel. This is pure, and needs no GPU.

cuda_src/linear/quantized_linear_mma.cu explains the words. Of the configurations that fit, the one
with the least estimated time is taken. `python -m benchmarks.schedules` tries the others too.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.quantized_linear.jobs import Jobs, partial_bytes, rounded
from cukern.ops.quantized_linear.tiles import TILE_COLUMNS, Tiles
from cukern.runtime.target import Target

WARP_TILES = [
    (8, 1),
    (8, 2),
    (16, 1),
    (16, 2),
    (24, 2),
    (32, 1),
    (32, 2),
    (48, 2),
    (64, 2),
    (96, 2),
    (128, 2),
]
"""The tokens and the strips that a warp may take."""

_MOST_SHARED_BYTES = 99 * 1024


class Config(NamedTuple):
    tokens: int
    strips: int
    """Of a warp."""
    team_warps: int
    teams: int
    """Split-K among a block's warps."""

    @property
    def most_warps(self) -> int:
        """most_threads() in the kernel."""
        sums = self.tokens * self.strips
        return 16 if sums <= 32 else 12 if sums <= 64 else 8


class Schedule:
    """All that follows from a configuration."""

    def __init__(self, config: Config, tiles: Tiles, tokens: int, target: Target) -> None:
        self.config, self._tiles, self._tokens, self._target = config, tiles, tokens, target
        self.steps = 2 if target.has_mma else 1  # kSteps
        self.jobs = Jobs.covering(tiles, tokens, config.team_warps * config.strips, config.tokens)
        stage_bytes = self.steps * config.tokens * TILE_COLUMNS * 2
        self.shared_bytes = max(
            tiles.decoder.shared_bytes + config.teams * 2 * stage_bytes,
            (config.teams - 1) * self.jobs.strips * partial_bytes(config.tokens),
        )

    @property
    def fits(self) -> bool:
        config = self.config
        return (
            config.team_warps * config.teams <= config.most_warps
            and config.tokens <= 16 * config.team_warps
            and self.shared_bytes <= min(self._target.block_shared_bytes, _MOST_SHARED_BYTES)
        )

    @property
    def cost(self) -> float:
        tokens, strips, team_warps, teams = self.config
        turns = ceil_div(self._tiles.per_strip, teams * self.steps)
        return ceil_div(self.jobs.total, self._target.processors) * (
            2000
            + turns
            * (500 + ceil_div(team_warps * teams, 4) * strips * self.steps * (80 + 2 * tokens))
        )


def candidates(tiles: Tiles, tokens: int, target: Target) -> Iterator[Schedule]:
    for width, strips in WARP_TILES:
        for team_warps in range(1, 17):
            for teams in range(1, 16 // team_warps + 1):
                config = Config(width, strips, team_warps, teams)
                if (schedule := Schedule(config, tiles, tokens, target)).fits:
                    yield schedule


def choose(tiles: Tiles, tokens: int, target: Target) -> Schedule:
    return Schedule(_quickest(tiles, rounded(tokens), target), tiles, tokens, target)


@functools.lru_cache(maxsize=1024)
def _quickest(tiles: Tiles, tokens: int, target: Target) -> Config:
    return min(candidates(tiles, tokens, target), key=lambda each: each.cost).config
