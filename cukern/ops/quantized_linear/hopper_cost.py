"""The time that a schedule of Hopper's kernel takes, in rough nanoseconds.

The figures were fitted on an H100, only to rank schedules. Those for mma.sync come from decoders'
layers, each timed both inside its model and in a run of its own calls: see benchmarks/schedules.py.
"""

from typing import TYPE_CHECKING

from cukern.geometry import ceil_div
from cukern.ops.quantized_linear.jobs import slowest

if TYPE_CHECKING:
    from cukern.ops.quantized_linear.hopper_schedule import Schedule

BESIDE_ATTENTION = 0.8
"""The share of the multiprocessors that have room for a block while attention still runs."""


def estimated_time(schedule: "Schedule") -> float:
    cost = _Cost(schedule)
    return cost.by_mma() if schedule.by_mma else cost.by_wgmma()


class _Cost:
    def __init__(self, schedule: "Schedule") -> None:
        config, target = schedule.config, schedule.target
        blocks = schedule.jobs.total * config.block_splits
        self._schedule = schedule
        self._mean_blocks = blocks / target.processors  # on a multiprocessor
        self._most_blocks = ceil_div(blocks, target.usable_processors(config.block_splits))
        self._waves = ceil_div(self._most_blocks, config.resident)
        self._stages = schedule.block_stages
        self._bytes = schedule.tiles.nbytes / target.processors
        # How much of the next kernel finds no room to start early.
        self._crowding = min(max(2 - config.resident / self._mean_blocks, 0), 1)

    def by_mma(self) -> float:
        schedule, turns = self._schedule, self._waves * self._stages
        tokens, strips, warp_splits, steps, split, resident = schedule.config
        decoder, in_a_model = schedule.tiles.decoder, schedule.work.in_a_model
        stage_tiles = schedule.tiles_deep * strips
        warps = self._most_blocks * ceil_div(strips * warp_splits, 4)  # of the busiest scheduler
        issuing = (
            warps * self._stages * (steps * (0.988 * decoder.instructions + 0.612 * tokens) + 65.6)
        )
        per_tile = 4.84 + 3.74 * bool(decoder.shared_bytes) + 0.212 * tokens  # in shared memory
        working = slowest(issuing, self._most_blocks * self._stages * stage_tiles * per_tile)
        copying_x = 0 if schedule.token_bytes else 6.36
        # Two blocks may land on a multiprocessor that was to have one: see Schedule.spreads.
        may_double = resident == 2 and self._most_blocks == 1 and not schedule.spreads
        # In a run of such calls, the next one's early loads hold up this one's x.
        early_tiles = min(schedule.stages, self._stages) * stage_tiles * (resident == 2)
        # A norm, or the attention before the layer, hides some of the wait for the first stage.
        after_attention = schedule.work.follows_attention
        first_stage = stage_tiles * (37.6 if schedule.token_bytes or after_attention else 98)
        reduction = (split > 1) * 151 + 560 * schedule.received + 154 * (warp_splits - 1)
        return (
            slowest(
                working,
                turns * (steps * 1.41 * decoder.instructions + 348),  # a warp's chain of waits
                turns * 1690 / max(schedule.stages - 1, 2),  # the latency that the pipeline hides
                turns * schedule.tiles_deep * copying_x,
                self._bytes / 97.2,
            )
            + working * may_double * (0.717 if in_a_model else 0.0536)
            + (0 if in_a_model else early_tiles * schedule.tiles.tile_bytes * 0.00688)
            + first_stage
            + 1600 * (after_attention and self._mean_blocks > BESIDE_ATTENTION)
            + 4520 * (0 if schedule.persistent else self._waves - 1)
            + self._mean_blocks * (396 if in_a_model else 2590)
            + 1930 * self._crowding
            + 2120 * (resident == 1)
            + self._waves * reduction
        )

    def by_wgmma(self) -> float:
        schedule, turns = self._schedule, self._waves * self._stages
        tokens, strips, warp_splits, steps, split, resident = schedule.config
        tiles = self._most_blocks * self._stages * schedule.tiles_deep * strips
        reduction = (split > 1) * 100 + tokens * (4.1 * schedule.received + 5.9 * (warp_splits - 1))
        return (
            slowest(
                tiles * (19 + 0.17 * tokens),  # shared memory
                turns * (steps * (140 + 0.54 * tokens) + 100),  # a warp's chain of waits
                turns * 890 / (schedule.stages - 1),  # the latency that the pipeline hides
                self._bytes / 47,
            )
            + 1000 * (1 if schedule.persistent else self._waves)
            + 260 * self._mean_blocks
            + 570 * self._crowding
            + 220 * (resident == 1)
            + self._waves * reduction
            + 0.28 * self._most_blocks * tokens * strips  # the epilogue
        )
