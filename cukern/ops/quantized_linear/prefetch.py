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
from cukern.values import Array

_LINE_BYTES, _RUN_LINES, _THREADS = 128, 16, 256
_SHORTEST_PERIOD = 4  # in runs. With more of it in L2, a layer is bound by its decoder
_IDLE_CLOCKS = 7000  # of memory, during a short attention and the kernels around it
_PROCESSORS_PER_BLOCK = 8  # more requests at once would hold up the other kernels' loads

_PREFETCH = built_in(
    "linear/prefetch.cu", "prefetch", "const u8* tiles; u64 period; u32 runs", overlaps=False
)


def enqueue(tiles: Array, stream: Any) -> None:
    """`stream` is the current one. Unless it is being captured, this does nothing."""
    if stream.is_capturing():
        cache_bytes = import_extra("cupy").cuda.Device().attributes["L2CacheSize"]
        capture.on_a_branch(stream, lambda: OP.run([tiles], (cache_bytes,), None))


def _plan(target: Target, tiles: Rows, cache_bytes: int) -> list[Launch]:
    """As much as memory can deliver meanwhile, but at most a quarter of L2."""
    deliverable = int(_IDLE_CLOCKS * target.processors * target.rates.memory_bytes)
    run_bytes, nbytes = _RUN_LINES * _LINE_BYTES, tiles.size * tiles.dtype.itemsize
    wanted = min(deliverable, cache_bytes // 4)
    period = run_bytes * max(ceil_div(nbytes, wanted), _SHORTEST_PERIOD)
    if not (runs := nbytes // period):
        return []
    grid = ceil_div(target.processors, _PROCESSORS_PER_BLOCK)
    block = (_RUN_LINES, _THREADS // _RUN_LINES)
    arguments = {"tiles": tiles, "period": period, "runs": runs}
    return [_PREFETCH.variant().launch(grid=grid, block=block, **arguments)]


OP = Op(
    _PREFETCH,
    [Operand("tiles", private=True)],
    [],
    options={"cache_bytes": unchecked},
    check=lambda: [],
    plan=_plan,
    skips_empty=False,
)
