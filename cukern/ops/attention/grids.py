"""For each attention kernel: its variant, its grid and its shared memory."""

from typing import Any, NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.attention import kernels, splits
from cukern.ops.attention.problem import Arrays, Call, Problem, Segments
from cukern.runtime.declaration import Declaration, Launch, Variant
from cukern.runtime.heads import Heads, Indexes
from cukern.runtime.layout import Layout
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.runtime.tensor_map import TensorMap
from cukern.values import FLOAT32, DType

_SMALL_BLOCK = 128  # the threads of attention_ffma, attention_merge and attention_segments
_WARPS = 8  # of the other kernels at most, besides Hopper's producers
_DECODE_ROWS, _PREFILL_ROWS = 8, 128
_DECODE_KEYS = 16 * _WARPS  # that a block takes in a step
_LOOKAHEAD = 2  # steps, where a third of the multiprocessors or more have no block
_MOST_REPEATED_STEPS = 16  # of a multiprocessor, over keys that another job reads too
_STEP_KEYS, _SLOW_STEP_KEYS = 128, 32  # about a microsecond's, with tensor cores and without
_PARTIAL_COLUMNS, _PARTIAL_BYTES = 8, 48
_PANEL_COLUMNS = 64
_SECTOR_COLUMNS = 16  # in 32 bytes
_PAGE_BOX_KEYS, _PAIRED_WIDTH = 16, 96  # kPageBoxKeys, kMayPair
_MOST_CLAIMED = 8  # kMostClaimed
_LEAST_CLAIMS = 4  # times that an average block takes packed jobs; fewer would unbalance the load


class Grid(NamedTuple):
    variant: Variant
    problem: Problem
    launch: dict[str, Any]
    """The launch's dimensions, and any arguments besides the problem and the arrays."""


def decoding(target: Target, call: Call) -> Grid | None:
    """None if a KV head has so many rows that a prefill kernel is quicker."""
    variant, _, value_width = _variant(kernels.DECODE, kernels.DECODE_WIDTHS, call)
    per_row = value_width // _PARTIAL_COLUMNS
    # Each warp has Partials for every row. The cluster's inbox and q take less than two more.
    rows_fit = _DECODE_ROWS * (_WARPS + 2) * per_row * _PARTIAL_BYTES <= target.block_shared_bytes
    problem = Problem(call, _DECODE_ROWS if rows_fit else _DECODE_ROWS // 2)
    steps = ceil_div(problem.most_keys, _DECODE_KEYS)
    repeated = (problem.jobs - problem.caches) * steps > _MOST_REPEATED_STEPS * target.processors
    if problem.rows > _DECODE_ROWS and (problem.jobs > target.processors or repeated):
        return None

    problem.splits, blocks = splits.for_decoding(target, problem.jobs, steps)
    items = min(problem.rows, problem.job_rows) * per_row
    is_sparse = 3 * problem.jobs * problem.splits * blocks <= 2 * target.processors
    inbox = ceil_div(items, blocks) * blocks * (blocks > 1)
    launch = {
        "grid": (problem.jobs, problem.splits * blocks),
        "cluster": (1, blocks),
        "block": _WARPS * WARP,
        "shared_bytes": (items * _WARPS + inbox) * _PARTIAL_BYTES,
        "blocks": blocks,
        "lookahead": _LOOKAHEAD if is_sparse else 0,
    }
    return Grid(variant, problem, launch)


def prefill_on_hopper(target: Target, call: Call) -> Grid:
    variant, width, value_width = _variant(kernels.HOPPER, kernels.PREFILL_WIDTHS, call)
    keys, stages = 128 if value_width < 256 else 80, 3 if width <= 128 else 2  # kKeys, kStages
    stage_bytes = _tile_bytes(keys, width) + _tile_bytes(keys, value_width)
    problem = _split(call, _PREFILL_ROWS, target.processors)
    blocks = 2 if width == _PAIRED_WIDTH and _gains_by_pairs(problem, target) else 1
    if blocks == 2:
        problem = Problem(call, 2 * _PREFILL_ROWS)
    box_keys = keys // blocks  # that one copy by TMA takes
    if pages := call.pages:
        box_keys = _PAGE_BOX_KEYS if pages.count and pages.size % _PAGE_BOX_KEYS == 0 else 0
    jobs_a_claim = problem.jobs // (_LEAST_CLAIMS * target.processors)
    launch = {
        "grid": (min(problem.jobs, target.processors // blocks) * blocks, problem.splits),
        "cluster": blocks,
        "block": (_WARPS + 4) * WARP,
        "shared_bytes": _tile_bytes(_PREFILL_ROWS, width) + stages * stage_bytes,
        "k": _mapped(call.arrays.k, box_keys) if box_keys else None,
        "v": _mapped(call.arrays.v, box_keys) if box_keys else None,
        "has_maps": box_keys > 0,
        "most_claimed": min(max(jobs_a_claim, 1), _MOST_CLAIMED),
    }
    return Grid(variant, problem, launch)


def prefill_by_mma(target: Target, call: Call) -> Grid:
    variant, width, value_width = _variant(kernels.PROMPT, kernels.PREFILL_WIDTHS, call)
    keys, warps = 64 if width <= 128 else 32, 4 if value_width <= 128 else 8  # kKeys, kWarps
    shared_bytes = _tile_bytes(_PREFILL_ROWS + keys, width) + _tile_bytes(keys, value_width)
    return _block_for_each_job(target, call, variant, _PREFILL_ROWS, warps * WARP, shared_bytes)


def prefill_by_ffma(target: Target, call: Call) -> Grid:
    k, v = call.arrays.k, call.arrays.v
    width = next(each for each in kernels.FFMA_WIDTHS if each >= k.shape[3])
    rows, side = 64 if width <= 128 else 32, _PANEL_COLUMNS  # kJobRows, kSide
    shared_bytes = FLOAT32.itemsize * (side * side + rows * side + rows * width)
    variant = kernels.FFMA.variant(T=k.dtype, kWidth=width)
    grid = _block_for_each_job(target, call, variant, rows, _SMALL_BLOCK, shared_bytes)
    grid.launch["dense"] = k.aligned and v.aligned and not call.pages
    return grid


def general(target: Target, call: Call) -> Grid:
    k = call.arrays.k
    columns = next(n for n in kernels.GENERAL_COLUMNS if n * WARP >= k.shape[3])
    variant = kernels.GENERAL.variant(T=k.dtype, kColumns=columns, kExtended=call.extended)
    problem = _split(call, 1, 4 * target.processors)
    return Grid(variant, problem, {"grid": (problem.jobs, problem.splits), "block": _WARPS * WARP})


def segments(starts: Indexes, slots: int, table: Segments) -> Launch:
    variant = kernels.SEGMENTS.variant()
    return variant.launch(grid=1, block=_SMALL_BLOCK, starts=starts, slots=slots, segments=table)


def merge(problem: Problem, arrays: Arrays) -> Launch:
    items = problem.caches * problem.rows * ceil_div(problem.value_width, _PARTIAL_COLUMNS)
    variant, blocks = kernels.MERGE.variant(T=arrays.out.dtype), ceil_div(items, _SMALL_BLOCK)
    return variant.launch(
        grid=blocks, block=_SMALL_BLOCK, problem=problem, arrays=arrays, items=items
    )


def partials_of(problem: Problem, out: Heads) -> Layout:
    """A PartialRow for each split of each query."""
    batch, tokens, heads, width = out.shape
    floats = _PARTIAL_COLUMNS * (1 + ceil_div(width, _PARTIAL_COLUMNS))
    return Layout.dense((batch * problem.splits, tokens, heads, floats), FLOAT32)


def _variant(
    kernel: dict[DType, Declaration], widths: list[tuple[int, int]], call: Call
) -> tuple[Variant, int, int]:
    """The narrowest variant of a tensor-core kernel that will do, and its two widths."""
    k, v = call.arrays.k, call.arrays.v
    width, value_width = next((a, b) for a, b in widths if a >= k.shape[3] and b >= v.shape[3])
    template = {"kWidth": width, "kValueWidth": value_width, "kExtended": call.extended}
    return kernel[k.dtype].variant(T=k.dtype, **template), width, value_width


def _block_for_each_job(
    target: Target, call: Call, variant: Variant, job_rows: int, threads: int, shared_bytes: int
) -> Grid:
    """For a kernel whose threads take all the registers that they may, so that 8 warps fit."""
    resident = min(_WARPS * WARP // threads, target.processor_shared_bytes // shared_bytes)
    problem = _split(call, job_rows, resident * target.processors)
    launch = {
        "grid": (problem.jobs, problem.splits),
        "block": threads,
        "shared_bytes": shared_bytes,
    }
    return Grid(variant, problem, launch)


def _split(call: Call, job_rows: int, resident: int) -> Problem:
    """For a kernel that takes a split on each blockIdx.y, and has `resident` blocks at a time."""
    problem = Problem(call, job_rows)
    if problem.jobs < resident and not call.segments:
        split_bytes = partials_of(problem, call.arrays.out).size * FLOAT32.itemsize
        step_keys = _STEP_KEYS if job_rows == _PREFILL_ROWS else _SLOW_STEP_KEYS
        steps = ceil_div(problem.most_keys, step_keys)
        most = min(splits.MOST_SCRATCH_BYTES // split_bytes, steps)
        problem.splits = splits.for_prefill(resident, problem.jobs, steps, most)
    return problem


def _tile_bytes(rows: int, width: int) -> int:
    return rows * ceil_div(width, _PANEL_COLUMNS) * _PANEL_COLUMNS * 2


def _gains_by_pairs(problem: Problem, target: Target) -> bool:
    """Whether two of Hopper's blocks should share their loads: see paired() in the kernel.

    They must want the same keys, and the last pair must not be half idle in a short sequence.
    """
    see_all = min(problem.mask.ahead, problem.mask.behind) >= problem.slots
    return (
        problem.width % _SECTOR_COLUMNS != 0
        and see_all
        and not (problem.segments or problem.pages)
        and problem.jobs >= target.processors
        and (problem.row_tiles % 2 == 0 or problem.row_tiles > 16)
    )


def _mapped(cache: Heads, keys: int) -> TensorMap:
    """With the slots on two axes: see copy() in cuda_src/attention/hopper_block.cuh."""
    batch, slots, heads, columns = cache.shape
    strides = (*[2 * cache.token_stride] * 2, 2 * cache.head_stride, 2 * cache.batch_stride)
    shape, box = (columns, slots, slots, heads, batch), (_PANEL_COLUMNS, keys, 1, 1, 1)
    return TensorMap(cache.data.slot, 2, shape, strides, box, swizzled=True)
