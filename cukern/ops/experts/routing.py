"""The launches around the two products: the sort, the gather and the weighted sum."""

from cukern.geometry import ceil_div
from cukern.ops.experts.schedule import ExpertLoad
from cukern.runtime.declaration import Launch, built_in, combinations, mixed_precisions
from cukern.runtime.grouping import MAX_EXPERTS, Routing
from cukern.runtime.layout import Rows, per_vector
from cukern.runtime.op import Scratch
from cukern.runtime.team import WARP
from cukern.values import FLOATS, INT32, UINT32

_TOKEN_BLOCK_WORDS = 3  # kTokenBlockWords
_GATHER_WARPS = 8
_COMBINE_THREADS = 128  # kThreads


def plan_sort(
    unsorted: Routing, load: ExpertLoad, counts: Rows | None, scratch: Scratch
) -> tuple[Launch, Routing]:
    """The launch, and the routing that it gives. It also fills in any `counts`."""
    token_blocks = scratch((1 + _TOKEN_BLOCK_WORDS * load.most_blocks(unsorted),), UINT32)
    rows = scratch((unsorted.choice_count,), INT32)
    threads = min(max(unsorted.experts, unsorted.choice_count), MAX_EXPERTS)
    launch = _SORT.variant().launch(
        grid=1,
        block=WARP * ceil_div(threads, WARP),
        choices=unsorted.choices,
        choice_count=unsorted.choice_count,
        experts=unsorted.experts,
        width=load.width,
        token_blocks=token_blocks,
        rows=rows,
        counts=counts,
    )
    return launch, unsorted._replace(token_blocks=token_blocks, rows=rows)


def plan_gather(
    routing: Routing,
    x: Rows,
    x_has_tokens: bool,
    orders: Rows | None,
    gathered: Rows,
    token_factors: Rows | None,
) -> Launch:
    return _GATHER.variant(T=x.dtype).launch(
        grid=routing.choice_count,
        block=WARP * min(ceil_div(x.columns, 2 * WARP * per_vector(x.dtype)), _GATHER_WARPS),
        routing=routing,
        x=x,
        x_has_tokens=x_has_tokens,
        aligned=x.aligned,
        orders=orders,
        gathered=gathered,
        token_factors=token_factors,
    )


def plan_combine(
    routing: Routing, results: Rows, weights: Rows, residual: Rows | None, out: Rows
) -> Launch:
    return _COMBINE.variant(T=out.dtype, W=weights.dtype).launch(
        grid=(out.count, ceil_div(out.columns, _COMBINE_THREADS * per_vector(out.dtype))),
        block=_COMBINE_THREADS,
        routing=routing,
        results=results,
        weights=weights,
        residual=residual,
        out=out,
    )


_SORT = built_in(
    "experts/sort.cu",
    "sort_choices",
    "Indexes choices; u32 choice_count, experts, width; u32* token_blocks; int* rows; u32* counts",
    optional=("counts",),
)
_GATHER = built_in(
    "experts/gather.cu",
    "gather_choices",
    """Routing routing; Rows<const T> x; bool x_has_tokens, aligned; const u32* orders;
    Rows<T> gathered; float* token_factors""",
    combinations(T=FLOATS),
    optional=("orders", "token_factors"),
)
_COMBINE = built_in(
    "experts/combine.cu",
    "combine_choices",
    "Routing routing; Rows<const T> results; const W* weights; Rows<const T> residual; Rows<T> out",
    mixed_precisions(),
    optional=("residual",),
)
