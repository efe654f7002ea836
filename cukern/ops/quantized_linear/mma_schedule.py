"""Tile sizes and split-K for the mma kernel. This is pure, and needs no GPU.

cuda_src/linear/quantized_linear_mma.cu explains the words. Of the configurations that fit, the one
with the least estimated time is taken. `python -m benchmarks.schedules` tries the others too.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.quantized_linear.decoders import Decoder
from cukern.ops.quantized_linear.jobs import (
    NO_WORK,
    FusedWork,
    Jobs,
    partial_bytes,
    rounded,
    slowest,
)
from cukern.ops.quantized_linear.tiles import LINE_BYTES, TILE_COLUMNS, Tiles
from cukern.runtime.target import Target
from cukern.tracing import decision

# The (tokens, strips) that a warp may take. One strip suits a layer with few of them.
WARP_TILES = [(tokens, 1) for tokens in (1, 8, 16, 32)]
WARP_TILES += [(tokens, 2) for tokens in (8, 16, 24, 32, 48, 64, 96, 128)]
_SPILLING = {  # for each decoder, the warp tiles with which it would spill registers
    **{name: [(128, 2)] for name in ("Affine4", "Int6", "Fp8")},
    "Affine5": [(8, 2), (16, 2), (128, 2)],
    "Affine8": [(8, 2), (16, 2), (24, 2), (32, 2), (96, 2), (128, 2)],
}
_SPILLING_IF_GROUPED = {"Int6": [(16, 2)], "Plain": [(8, 2), (16, 2), (32, 2), (64, 2)]}
GROUPED_WIDTHS = (8, 16, 32, 48, 64)

_MOST_SHARED_BYTES = 99 * 1024  # as on sm_86. With more, a GPU has less L1 for the tiles in flight
_DRIVER_BYTES = 1024  # of shared memory, that the driver keeps for each block
_SINGLE_TOKEN_BYTES = 1024  # of static shared memory, with the padding after it
_SCHEDULERS = 4  # of a multiprocessor


class Config(NamedTuple):
    tokens: int
    strips: int
    """Of a warp."""
    team_warps: int
    teams: int
    """Split-K among a block's warps."""


def _most_warps(tokens: int, strips: int) -> int:
    """most_threads() in the kernel."""
    return 16 if tokens * strips <= 32 else 12 if tokens * strips <= 64 else 8


class Schedule:
    """All that follows from a configuration."""

    def __init__(
        self, config: Config, tiles: Tiles, tokens: int, target: Target, work: FusedWork = NO_WORK
    ) -> None:
        self.config, self._tiles, self._tokens, self._target = config, tiles, tokens, target
        self._in_a_model = work.in_a_model
        self._steps = 2 if target.has_mma else tiles.decoder.span  # kSteps
        self.jobs = Jobs.covering(tiles, tokens, config.team_warps * config.strips, config.tokens)
        self.token_columns = 0
        """A SingleToken's padded ones, or 0 if x comes in stages."""
        x_bytes = config.teams * 2 * self._steps * config.tokens * LINE_BYTES
        if config.tokens == 1:
            lines = ceil_div(tiles.per_strip, self._steps) * self._steps
            self.token_columns = lines * TILE_COLUMNS
            x_bytes = lines * LINE_BYTES + work.norm_weight_bytes
        self.shared_bytes = max(
            tiles.decoder.shared_bytes + x_bytes,
            (config.teams - 1) * self.jobs.strips * partial_bytes(config.tokens),
        )

    @property
    def fits(self) -> bool:
        tokens, strips, team_warps, teams = self.config
        room = min(self._target.block_shared_bytes, _MOST_SHARED_BYTES)
        return (
            team_warps * teams <= _most_warps(tokens, strips)
            and tokens <= 16 * team_warps
            and self.shared_bytes + _SINGLE_TOKEN_BYTES * (tokens == 1) <= room
        )

    @property
    def resident_warps(self) -> int:
        """Those that a multiprocessor surely has the registers and the shared memory for."""
        tokens, strips, team_warps, teams = self.config
        by_memory = self._target.processor_shared_bytes // (self.shared_bytes + _DRIVER_BYTES)
        warps = team_warps * teams
        return warps * min(_most_warps(tokens, strips) // warps, by_memory)

    @property
    def cost(self) -> float:
        """Roughly nanoseconds, with one block on a multiprocessor at a time.

        The figures were fitted on an H100, only to rank schedules. The rates are each GPU's own.
        """
        tokens, strips, team_warps, teams = self.config
        if tokens == 1:
            return self._single_token_cost
        tiles, steps, processors = self._tiles, self._steps, self._target.processors
        rates = self._target.rates
        warps, waves = team_warps * teams, ceil_div(self.jobs.total, processors)
        turns = waves * ceil_div(tiles.per_strip, teams * steps)
        one_turn = steps * strips * (31 + 4400 * tokens / rates.mma_flops) + 71  # of a warp
        step_bytes = self.jobs.strips * tiles.tile_bytes + min(tokens, self._tokens) * LINE_BYTES

        limits = (
            turns * ceil_div(warps, _SCHEDULERS) * one_turn,  # a scheduler and its tensor core
            turns * steps * warps * (14.4 * strips + 0.68 * tokens),  # shared memory
            turns * (300 + one_turn * 2 / steps),  # a warp's chain of waits
            turns * teams * steps * step_bytes / 84,  # L2
            tiles.nbytes / processors / rates.memory_bytes / 1.75,  # memory
        )
        ending = 1.9 * tokens * strips * (teams - 1 + team_warps)  # the reduction and the epilogue
        return slowest(*limits) + waves * (1080 + ending)

    @property
    def _single_token_cost(self) -> float:
        """The figures were fitted to layers timed inside a model.

        The exception is a turn's latency in a call with no fused form, which was fitted to one
        layer called back to back.
        """
        _, _, team_warps, teams = self.config
        tiles, target, warps = self._tiles, self._target, team_warps * teams
        blocks = ceil_div(self.jobs.total, target.processors)  # on the busiest multiprocessor
        by_memory = target.processor_shared_bytes // (self.shared_bytes + 2 * _DRIVER_BYTES)
        by_registers = _most_warps(1, 1) * (2 if tiles.decoder.has_few_registers else 1) // warps
        waves = ceil_div(blocks, max(min(by_memory, by_registers), 1))
        turns = waves * ceil_div(tiles.per_strip, teams * self._steps)
        limits = (
            blocks * team_warps * tiles.per_strip * 18,  # shared memory
            turns * (380 if self._in_a_model else 550),  # a warp's chain of waits
            tiles.nbytes / target.processors / target.rates.memory_bytes / 2.9,  # memory
        )
        prologue = (tiles.columns + 16384) / warps / 29
        return slowest(*limits) + waves * (680 + prologue + 5 * teams) + blocks * 190


def warp_tiles_for(decoder: Decoder) -> list[tuple[int, int]]:
    return [each for each in WARP_TILES if each not in _SPILLING.get(decoder.name, ())]


def grouped_strips(decoder: Decoder, tokens: int) -> int:
    """Those of a warp in a grouped product, for one of the GROUPED_WIDTHS."""
    spilling = (each.get(decoder.name, ()) for each in (_SPILLING, _SPILLING_IF_GROUPED))
    return 1 if any((tokens, 2) in each for each in spilling) else 2


def candidates(
    tiles: Tiles, tokens: int, target: Target, work: FusedWork = NO_WORK
) -> Iterator[Schedule]:
    """Those that fit, and that are not plainly too wide, too small or too little split."""
    keeps_token = tokens == 1 and target.has_mma  # in Turing's code, the variant for 8 is quicker
    for width, strips in warp_tiles_for(tiles.decoder):
        if width > max(1.5 * tokens, 8) or (width == 1 and not keeps_token):
            continue
        most = _most_warps(width, strips)
        for team_warps in range(1, most + 1):
            jobs = Jobs.covering(tiles, tokens, team_warps * strips, width).total
            is_small = width < min(tokens, 64) or 4 * team_warps < most
            if is_small and jobs > 2 * target.processors:
                continue
            configs = [Config(width, strips, team_warps, n + 1) for n in range(most // team_warps)]
            schedules = [Schedule(config, tiles, tokens, target, work) for config in configs]
            fitting = [each for each in schedules if each.fits]
            yield from fitting[(len(fitting) - 1) // 2 :]


def choose(tiles: Tiles, tokens: int, target: Target, work: FusedWork = NO_WORK) -> Schedule:
    return Schedule(_quickest(tiles, rounded(tokens), target, work), tiles, tokens, target, work)


@decision
def _quickest(tiles: Tiles, tokens: int, target: Target, work: FusedWork) -> Config:
    """A single token takes its own variant wherever that is a candidate."""
    every = candidates(tiles, tokens, target, work)
    return min(every, key=lambda each: (not each.token_columns, each.cost)).config
