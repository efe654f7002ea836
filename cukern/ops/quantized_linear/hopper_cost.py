"""The time that a schedule of Hopper's kernel takes, in rough nanoseconds.

The figures were fitted on an H100, only to rank schedules.
"""

from typing import TYPE_CHECKING

from cukern.geometry import ceil_div
from cukern.ops.quantized_linear.jobs import slowest

if TYPE_CHECKING:
    from cukern.ops.quantized_linear.hopper_schedule import Schedule

_MANY_TILES = 22_000  # from which a layer counts as large: see in_a_model


class Cost:
    def __init__(self, schedule: "Schedule") -> None:
        config, target = schedule.config, schedule.target
        blocks = schedule.jobs.total * config.block_splits
        self._schedule = schedule
        self._mean_blocks = blocks / target.processors  # on a multiprocessor
        self._most_blocks = ceil_div(blocks, target.usable_processors(config.block_splits))
        self._waves = ceil_div(self._most_blocks, config.resident)
        self._stages = ceil_div(schedule.k_blocks, config.block_splits)  # of a block
        self._bytes = schedule.tiles.nbytes / target.processors
        # How much of the next kernel finds no room to start early.
        self._crowding = min(max(2 - config.resident / self._mean_blocks, 0), 1)

    def in_a_model(self, counts_as_large: bool = False) -> float:
        """While decoding, blocks start wherever the last kernel's have ended, which is uneven.

        A schedule that counts on a multiprocessor for each block then takes up to twice as long,
        or starts late if a block takes all of one. A schedule with two blocks on most of them does
        neither, so a large layer prefers that. `counts_as_large` gives a layer of any size that
        preference.
        """
        schedule, tiles = self._schedule, self._schedule.tiles
        if not schedule.by_mma:
            return self._by_wgmma()
        is_large = counts_as_large or tiles.strips * tiles.per_strip >= _MANY_TILES
        if not is_large or self._mean_blocks > 1.4:
            return self._by_mma()
        return self._by_mma() * (1.3 if schedule.config.resident == 2 else 1.13)

    def _by_mma(self) -> float:
        schedule, turns = self._schedule, self._waves * self._stages
        tokens, strips, warp_splits, steps, split, resident = schedule.config
        instructions = schedule.tiles.decoder.instructions
        warps = self._most_blocks * ceil_div(strips * warp_splits, 4)  # of the busiest scheduler
        issuing = warps * self._stages * (steps * (0.73 * instructions + 1.54 * tokens) + 11)
        reduction = (split > 1) * 205 + 160 * schedule.received + 27 * (warp_splits - 1)
        return (
            slowest(
                issuing,
                turns * (steps * 1.14 * instructions + 73),  # a warp's chain of waits
                turns * 1000 / (schedule.stages - 1),  # the latency that the pipeline hides
                turns * schedule.tiles_deep * (42 if schedule.ragged else 15.6),  # copying x
                self._bytes / 34.7,
            )
            + 790
            + 6400 * (0 if schedule.persistent else self._waves - 1)
            + 370 * self._mean_blocks
            + (445 + 0.04 * issuing) * self._crowding
            + 655 * (resident == 1)
            + self._waves * reduction
        )

    def _by_wgmma(self) -> float:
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
