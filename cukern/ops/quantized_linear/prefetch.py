"""A share of a layer's tiles into L2, on a branch of a graph: see cuda_src/linear/prefetch.cu."""

from typing import Any

from cukern.errors import import_extra
from cukern.geometry import ceil_div
from cukern.runtime import capture
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import Rows
from cukern.runtime.op import Op, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.values import Array

RUN_BYTES = WARP * 128  # a cache line for each lane

# These were tuned on an H100, inside decoders.
_IDLE_CLOCKS = 12_000  # for which memory is idle between a QKV projection and the MLP
_IDLE_CLOCKS_WITH_PDL = 4700  # with programmatic dependent launch, layers use some of that time
_SHARE_OF_L2, _SHARE_OF_BANDWIDTH = 0.4, 2 / 3
_SHORTEST_PERIOD = 3  # in runs. With a larger share in L2, dequantization limits a layer

_PREFETCH = built_in(
    "linear/prefetch.cu",
    "prefetch",
    "const u8* tiles; u64 period; u32 runs, interval",
    overlaps=False,
)


def enqueue(tiles: Array, stream: Any) -> None:
    """`stream` is the current one. Unless it is being captured, this does nothing."""
    if stream.is_capturing():
        cache_bytes = import_extra("cupy").cuda.Device().attributes["L2CacheSize"]
        capture.on_a_branch(stream, lambda: OP.run([tiles], (cache_bytes,), None))


def _plan(target: Target, tiles: Rows, cache_bytes: int) -> list[Launch]:
    """As much as memory can deliver while it would be idle, if L2 has the room."""
    bandwidth = target.processors * target.rates.memory_bytes  # bytes a clock
    idle_clocks = _IDLE_CLOCKS_WITH_PDL if target.has_dependent_launch else _IDLE_CLOCKS
    wanted = int(min(idle_clocks * bandwidth, _SHARE_OF_L2 * cache_bytes))
    if tiles.size < wanted:  # so short a layer would gain less than the branch costs
        return []
    period = RUN_BYTES * max(ceil_div(tiles.size, wanted), _SHORTEST_PERIOD)
    blocks = ceil_div(target.processors, 2)
    launch = _PREFETCH.variant().launch(
        grid=blocks,
        block=WARP,
        tiles=tiles,
        period=period,
        runs=tiles.size // period,
        interval=int(blocks * RUN_BYTES / (_SHARE_OF_BANDWIDTH * bandwidth)),
    )
    return [launch]


OP = Op(
    _PREFETCH,
    [Operand("tiles", private=True)],
    [],
    options={"cache_bytes": unchecked},
    check=lambda: [],
    plan=_plan,
    skips_empty=False,
)
