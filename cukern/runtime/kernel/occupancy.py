"""How many of a kernel's blocks a multiprocessor holds at once. This needs no GPU."""

from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.runtime.target import AMPERE, Target
from cukern.runtime.team import WARP
from cukern.toolchain.compiler import Resources

_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 16384  # a warp's registers all belong to one scheduler
_REGISTER_UNIT = 256
_MOST_BLOCKS = {75: 16, 80: 32, 86: 16, 87: 16, 90: 32, 100: 32, 103: 32}  # others hold 24


class Occupancy(NamedTuple):
    """A kernel's `Resources`, and what they allow at one size of block."""

    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int
    blocks: int
    """On each multiprocessor."""
    occupancy: float
    """Their warps, as a share of the most that a multiprocessor can hold."""


def occupancy(used: Resources, target: Target, threads: int, dynamic_bytes: int) -> Occupancy:
    warps, most_warps = ceil_div(threads, WARP), target.processor_threads // WARP
    warp_registers = _rounded_up(max(used.registers, 1) * WARP, _REGISTER_UNIT)
    reserved = target.processor_shared_bytes - target.block_shared_bytes  # by the driver
    unit = 128 if target.gpu >= AMPERE else 256
    shared = _rounded_up(used.shared_bytes + dynamic_bytes + reserved, unit)
    blocks = min(
        _MOST_BLOCKS.get(target.gpu, 24),
        most_warps // warps,
        _SCHEDULER_REGISTERS // warp_registers * _SCHEDULERS // warps,
        target.processor_shared_bytes // max(shared, 1),
    )
    return Occupancy(*used, blocks, blocks * warps / most_warps)


def _rounded_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
