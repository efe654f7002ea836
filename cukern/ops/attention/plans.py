"""Which attention kernels run.

Only shapes and the target decide, never strides: so any layout gives the same bits.
"""

from cukern.ops.attention import grids, kernels
from cukern.ops.attention.problem import Arrays, Bias, Call, Mask, Problem, Segments
from cukern.runtime.declaration import Launch
from cukern.runtime.heads import Heads, Indexes, Pages, slots_of
from cukern.runtime.layout import per_vector
from cukern.runtime.op import Scratch
from cukern.runtime.target import Target
from cukern.runtime.tensor_map import MAX_STRIDE
from cukern.values import FLOAT32, INT32

_FEWEST_FFMA_ROWS = 8  # of a KV head


def _for_tensor_cores(heads: Heads) -> bool:
    width = heads.shape[-1]
    return heads.dtype.itemsize == 2 and width % per_vector(heads.dtype) == 0 and width <= 256


def can_address(heads: Heads) -> bool:
    return heads.aligned or not _for_tensor_cores(heads)


def can_stream(cache: Heads) -> bool:
    """For K and V, which TMA may have to read."""
    mappable = all(0 <= stride * cache.dtype.itemsize < MAX_STRIDE for stride in cache.strides)
    return (cache.aligned and mappable) or not _for_tensor_cores(cache)


def plan(
    target: Target,
    q: Heads,
    k: Heads,
    v: Heads,
    lengths: Indexes | None,
    sinks: Bias | None,
    mask: Bias | None,
    starts: Indexes | None,
    pages: Indexes | None,
    out: Heads,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    scratch: Scratch,
) -> list[Launch]:
    launches, segments, slots = [], None, slots_of(k, pages)
    if starts:
        boundaries = starts.shape[0] + 2
        segments = Segments(scratch((boundaries + 1, 2), INT32), boundaries)
        launches.append(grids.segments(starts, slots, segments))
    rule = Mask.of(causal, scale or q.shape[-1] ** -0.5, window, softcap, mask)
    call = Call(Arrays(q, k, v, out), slots, lengths, rule, sinks, segments, Pages.of(pages, k))
    variant, problem, launch = _choose(target, call)
    if problem.splits == 1:
        return [*launches, variant.launch(problem=problem, arrays=call.arrays, **launch)]

    partials = grids.partials_of(problem, out)
    arrays = Arrays(q, k, v, out, Heads.of(partials, scratch(partials.shape, FLOAT32).slot))
    launches.append(variant.launch(problem=problem, arrays=arrays, **launch))
    return [*launches, grids.merge(problem, arrays)]


def _choose(target: Target, call: Call) -> grids.Grid:
    k, v = call.arrays.k, call.arrays.v
    if not (target.has_mma and _for_tensor_cores(k) and _for_tensor_cores(v) and call.slots):
        tiled = Problem(call, 1).rows >= _FEWEST_FFMA_ROWS and k.shape[3] <= kernels.FFMA_WIDTHS[-1]
        return (grids.prefill_by_ffma if tiled else grids.general)(target, call)
    if not call.segments and (decoding := grids.decoding(target, call)):
        return decoding
    return (grids.prefill_on_hopper if target.has_wgmma else grids.prefill_by_mma)(target, call)
