"""The router of a mixture of experts."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, integer
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.grouping import MAX_EXPERTS
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, FLOATS, INT32, Array, flag, one_of, require_dtype


def route(
    logits: Array, k: int, *, scoring: str = "softmax", normalize: bool = True, stream: Any = None
) -> tuple[Array, Array]:
    """Each token's `k` best experts, best first: their float32 weights, and their int32 indices.

    `logits` is (..., experts). A weight is the expert's "softmax" or "sigmoid" score, divided by
    the sum of the k if `normalize`. A tie goes to the lower index.
    """
    weights, experts = _OP.run([logits, None, None], (k, scoring, normalize), stream)
    return weights, experts


def _check(logits: Layout, k: int) -> Outputs:
    require_dtype("logits", logits.dtype, *FLOATS)
    if not logits.shape or logits.shape[-1] > MAX_EXPERTS:
        raise wrong_value("logits", f"a last axis of up to {MAX_EXPERTS} experts", logits.shape)
    if k > logits.shape[-1]:
        raise wrong_value("k", f"at most the {logits.shape[-1]} experts", k)
    shape = (*logits.shape[:-1], k)
    return [(shape, FLOAT32), (shape, INT32)]


def _plan(
    logits: Rows, weights: Rows, experts: Rows, k: int, scoring: str, normalize: bool
) -> Launch:
    per_lane = next(each for each in _PER_LANE if each * WARP >= logits.columns)
    return _KERNEL.variant(T=logits.dtype, kPerLane=per_lane).launch(
        grid=ceil_div(logits.count, _WARPS),
        block=(WARP, _WARPS),
        logits=logits,
        k=k,
        by_sigmoid=scoring == "sigmoid",
        normalize=normalize,
        weights=weights,
        experts=experts,
    )


_WARPS = 4  # kWarps
_PER_LANE = (1, 4, 12, 32)
_KERNEL = built_in(
    "route.cu",
    "route",
    "Rows<const T> logits; int k; bool by_sigmoid, normalize; float* weights; int* experts",
    combinations(T=FLOATS, kPerLane=_PER_LANE),
)
_OP = Op(
    _KERNEL,
    [Operand("logits", row_axis=-1)],
    [Operand("weights"), Operand("experts")],
    options={
        "k": lambda name, value: integer(name, value, 1, MAX_EXPERTS),
        "scoring": lambda name, value: one_of(name, value, ("softmax", "sigmoid")),
        "normalize": flag,
    },
    check=_check,
    plan=_plan,
    reference=reference.route,
)
