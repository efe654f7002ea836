"""Which attention kernel runs, and how its work is divided.

Only shapes and the target decide, never strides: so any layout gives the same bits.
"""

import functools
import math
from typing import Any

from cukern.geometry import ceil_div
from cukern.runtime.declaration import Declaration, Launch, built_in, combinations
from cukern.runtime.heads import Heads, Indexes
from cukern.runtime.layout import per_vector
from cukern.runtime.op import Scratch
from cukern.runtime.structs import declare_struct
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.runtime.tensor_map import MAX_STRIDE, TensorMap
from cukern.tracing import decision
from cukern.values import BFLOAT16, FLOAT16, FLOATS, UINT8

MAX_WIDTH = 512

_WIDTHS = (64, 128, 256)  # of the tensor-core kernels, which pad a narrower head with zeros
_WARPS = 8  # in a block of any kernel, besides Hopper's producers
_DECODE_ROWS, _PREFILL_ROWS = 8, 128
_DECODE_KEYS = 16 * _WARPS  # that a block takes at a time
_PARTIAL_COLUMNS, _PARTIAL_BYTES = 8, 48
_MOST_CLUSTERS = 16  # whose results one thread merges without a long wait
_STAGE_BYTES = 32768  # Stage::kBytes
_BAND_BYTES = 16 * 2**20


def _for_tensor_cores(heads: Heads) -> bool:
    width = heads.shape[-1]
    return heads.dtype.itemsize == 2 and width % per_vector(heads.dtype) == 0 and width <= 256


def can_address(heads: Heads) -> bool:
    return heads.aligned or not _for_tensor_cores(heads)


def can_stream(cache: Heads) -> bool:
    """For K and V, which TMA may have to read."""
    mappable = all(0 <= stride * cache.dtype.itemsize < MAX_STRIDE for stride in cache.strides)
    return (cache.aligned and mappable) or not _for_tensor_cores(cache)


declare_struct(
    "Problem",
    """SmallDivisor group, kv_heads; int tokens, slots, width, job_rows, row_tiles, caches, band;
    float scale; bool causal""",
)


class Problem:
    """The sizes of a call, for jobs of `job_rows` rows: see cuda_src/attention/problem.cuh."""

    def __init__(self, q: Heads, k: Heads, causal: bool, scale: float, job_rows: int) -> None:
        batch, self.tokens, heads, self.width = q.shape
        self.slots, self.kv_heads = k.shape[1:3]
        self.group, self.caches = heads // self.kv_heads, batch * self.kv_heads
        self.job_rows, self.row_tiles = job_rows, ceil_div(self.tokens * self.group, job_rows)
        self.jobs = self.caches * self.row_tiles
        cache_bytes = 2 * max(self.slots, 1) * self.width * k.dtype.itemsize
        self.band = min(max(_BAND_BYTES // cache_bytes, 4), self.caches)
        self.causal, self.scale = causal, scale * math.log2(math.e)


@decision
def split_for(target: Target, jobs: int, steps: int) -> tuple[int, int]:
    """Split-KV: how many clusters share a job's keys, and the blocks in each.

    One cluster needs no scratch and no second launch, but may leave too many multiprocessors idle
    to keep memory busy. The weights of that choice were measured on an H100. One block would take
    `steps` steps over all the keys.
    """

    def room(size: int) -> int:
        """The blocks that a job can have, in clusters of that size, with all running at once."""
        return min(target.usable_processors(size) // jobs, steps) // size * size

    sizes = range(1, target.cluster_blocks + 1)
    single = max(size for size in sizes if size == 1 or room(size))
    size = next((size for size in sizes[1:] if room(size) <= _MOST_CLUSTERS * size), sizes[-1])
    if room(size) > single and steps / single > 1.5 * ceil_div(steps, room(size)) + 3:
        return room(size) // size, size
    return 1, single


def plan(
    target: Target,
    q: Heads,
    k: Heads,
    v: Heads,
    lengths: Indexes | None,
    out: Heads,
    causal: bool,
    scale: float | None,
    scratch: Scratch,
) -> Launch | list[Launch]:
    problem = functools.partial(Problem, q, k, causal, scale or q.shape[-1] ** -0.5)
    arrays: dict[str, Any] = {"lengths": lengths, "q": q, "k": k, "v": v, "out": out}
    if not (target.has_mma and _for_tensor_cores(q) and k.shape[1]):
        columns, single = next(n for n in _COLUMNS if n * WARP >= q.shape[-1]), problem(1)
        variant = _GENERAL.variant(T=q.dtype, kColumns=columns)
        return variant.launch(grid=single.jobs, block=_WARPS * WARP, problem=single, **arrays)

    width = next(width for width in _WIDTHS if width >= q.shape[-1])
    # Each warp has Partials for every row. The cluster's inbox and q take less than two more.
    row_bytes = (_WARPS + 2) * width // _PARTIAL_COLUMNS * _PARTIAL_BYTES
    rows_fit = _DECODE_ROWS * row_bytes <= target.block_shared_bytes
    decode = problem(_DECODE_ROWS if rows_fit else _DECODE_ROWS // 2)
    if decode.row_tiles == 1 or decode.jobs <= target.processors:
        return _decode(target, decode, width, arrays, scratch)
    prefill, block = problem(_PREFILL_ROWS), _WARPS * WARP
    if target.has_wgmma:
        return _prefill_on_hopper(target, prefill, width, arrays)
    return _PREFILL.variant(T=q.dtype, kWidth=width).launch(
        grid=prefill.jobs, block=block, shared_bytes=2 * _STAGE_BYTES, problem=prefill, **arrays
    )


def _decode(
    target: Target, problem: Problem, width: int, arrays: dict[str, Any], scratch: Scratch
) -> list[Launch]:
    clusters, blocks = split_for(target, problem.jobs, ceil_div(problem.slots, _DECODE_KEYS))
    per_row, lengths, out = width // _PARTIAL_COLUMNS, arrays["lengths"], arrays["out"]
    items = min(problem.tokens * problem.group, problem.job_rows) * per_row
    inbox = ceil_div(items, blocks) * blocks * (blocks > 1)
    shape = (problem.jobs, clusters, _DECODE_ROWS * per_row, _PARTIAL_BYTES)
    partials = scratch(shape, UINT8) if clusters > 1 else None
    common: dict[str, Any] = {"block": _WARPS * WARP, "problem": problem, "partials": partials}
    first = _DECODE.variant(T=out.dtype, kWidth=width).launch(
        grid=(problem.jobs, clusters * blocks),
        cluster=(1, blocks),
        shared_bytes=(items * _WARPS + inbox) * _PARTIAL_BYTES,
        blocks=blocks,
        **common,
        **arrays,
    )
    if not partials:
        return [first]
    common |= {"grid": problem.jobs, "clusters": clusters, "lengths": lengths, "out": out}
    return [first, _MERGE.variant(T=out.dtype, kWidth=width).launch(**common)]


def _prefill_on_hopper(
    target: Target, problem: Problem, width: int, arrays: dict[str, Any]
) -> Launch:
    keys = 128 if width < 256 else 64  # kKeys

    def mapped(cache: Heads) -> TensorMap:
        batch, slots, heads, columns = cache.shape
        strides = (2 * cache.token_stride, 2 * cache.head_stride, 2 * cache.batch_stride)
        shape, box = (columns, slots, heads, batch), (64, keys, 1, 1)
        return TensorMap(cache.data.slot, 2, shape, strides, box, swizzled=True)

    arrays = arrays | {name: mapped(arrays[name]) for name in "kv"}
    return HOPPER.variant(T=arrays["q"].dtype, kWidth=width).launch(
        grid=min(problem.jobs, target.processors),
        block=(_WARPS + 4) * WARP,
        shared_bytes=6 * keys * width * 2,  # tiles: of the two pipelines, and any of q
        problem=problem,
        **arrays,
    )


def _declare(stem: str, parameters: str, name: str = "", **more: Any) -> Declaration:
    variants = combinations(T=(BFLOAT16, FLOAT16), kWidth=_WIDTHS)
    more = {"variants": variants, "optional": ("lengths", "partials")} | more
    return built_in(f"attention/{stem}.cu", name or stem, parameters, **more)


_COLUMNS = (4, MAX_WIDTH // WARP)
_ARRAYS = "Indexes lengths; Heads<const T> q, k, v; Heads<T> out"
_PLAIN = f"Problem problem; {_ARRAYS}"
_GENERAL = _declare("attention_general", _PLAIN, variants=combinations(T=FLOATS, kColumns=_COLUMNS))
_DECODE = _declare("attention", f"Problem problem; SmallDivisor blocks; {_ARRAYS}; void* partials")
_MERGE = _declare(
    "attention",
    "Problem problem; int clusters; Indexes lengths; const void* partials; Heads<T> out",
    name="attention_merge",
)
_PREFILL = _declare("attention_prompt", _PLAIN)
HOPPER = _declare(
    "attention_hopper",
    "TensorMap k, v; Problem problem; Indexes lengths; Heads<const T> q; Heads<T> out",
    specialized=True,
)
