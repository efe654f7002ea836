"""RMS normalisation, alone and after a residual addition."""

from collections.abc import Sequence
from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.runtime.declaration import Declaration, Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.runtime.team import INDEXES, Team, index_for
from cukern.values import FLOAT32, FLOATS, Array, DType, finite, flag, require_dtype


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_shift: float = 0.0,
    cast_before_weight: bool = False,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """x / sqrt(mean(x², -1) + eps) * (weight + weight_shift), in float32, rounded once.

    `weight` has one value a column, in x's dtype or float32. `cast_before_weight` rounds the
    quotient to x's dtype first, as Llama does. `out` may be `x`.
    """
    options = (eps, weight_shift, cast_before_weight)
    return _RMS_NORM.run([x, None, weight, out, None], options, stream)[0]


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_shift: float = 0.0,
    cast_before_weight: bool = False,
    out: Array | None = None,
    residual_out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """(rms_norm(summed), summed), where summed is x + residual rounded to their dtype.

    `out` and `residual_out` may each be `x` or `residual`.
    """
    options = (eps, weight_shift, cast_before_weight)
    normed, summed = _ADD_RMS_NORM.run([x, residual, weight, out, residual_out], options, stream)
    return normed, summed


def _not_negative(name: str, value: Any) -> float:
    if finite(name, value) < 0:
        raise wrong_value(name, "a number that is not negative", value)
    return float(value)


def _check(
    x: Layout, residual: Layout | None, weight: Layout | None, weight_shift: float
) -> Outputs:
    require_dtype("x", x.dtype, *FLOATS)
    if not x.shape or not x.shape[-1]:
        raise wrong_value("x", "at least one column", f"shape {x.shape}")
    if residual:
        require("residual", x.shape, residual.shape)
        require_dtype("residual", residual.dtype, x.dtype)
    if weight:
        require("weight", x.shape[-1:], weight.shape)
        require_dtype("weight", weight.dtype, x.dtype, FLOAT32)
    elif weight_shift:
        raise wrong_value("weight_shift", "0 when there is no weight to shift", weight_shift)
    return [(x.shape, x.dtype)] * (2 if residual else 1)


_HELD_VECTORS = (2, 4)
# Two vectors a thread has the lower latency, but keeps memory busy only where it fills its blocks.
_ROWS_OF_TWO_EACH = (1, 2, 4, 8, 16, 32, 64, 256, 384, 512)


def _team(target: Target, columns: int, dtype: DType) -> tuple[Team, int]:
    """The team for a row, and the vectors for each of its threads.

    Nothing but these arguments may decide them, since they decide the bits.
    """
    vectors = ceil_div(columns, per_vector(dtype))
    if columns % per_vector(dtype):
        each = min(4, ceil_div(vectors, 2))  # always streamed, so any number will do
    else:
        each = 2 if vectors in _ROWS_OF_TWO_EACH else 4
    team = Team.of(ceil_div(vectors, each), target)
    return team, max(each, ceil_div(vectors, team.threads * team.blocks))


def _plan(
    target: Target,
    x: Rows,
    residual: Rows | None,
    weight: Rows | None,
    out: Rows,
    residual_out: Rows | None,
    eps: float,
    weight_shift: float,
    cast_before_weight: bool,
) -> Launch:
    team, vectors = _team(target, x.columns, x.dtype)
    types = {"T": x.dtype, "W": weight.dtype if weight else x.dtype, "kAdd": residual is not None}
    aligned = all(rows.aligned for rows in (x, residual, weight, out, residual_out) if rows)
    if aligned and vectors in _HELD_VECTORS:
        variant = _HELD.variant(**types, kVectors=vectors)
    else:
        variant = _STREAMED.variant(**types, Index=index_for(x.columns))
    return variant.launch(
        **team.geometry(x.count),
        x=x,
        residual=residual,
        weight=weight,
        out=out,
        summed=residual_out,
        eps=eps,
        weight_shift=weight_shift if weight else 1,  # a missing weight reads as zeros
        cast_before_weight=cast_before_weight,
    )


def _declare(name: str, **more: Sequence[Any]) -> Declaration:
    choices = combinations(T=FLOATS, W=FLOATS, kAdd=(False, True), **more)
    return built_in(
        "rms_norm.cu",
        name,
        """float eps, weight_shift; bool cast_before_weight; const W* weight;
        Rows<const T> x, residual; Rows<T> out, summed""",
        [choice for choice in choices if choice["W"] in (choice["T"], FLOAT32)],
        optional=("residual", "weight", "summed"),
    )


def _op(add: bool) -> Op:
    return Op(
        _HELD,
        [
            Operand("x", row_axis=-1, in_place=True),
            Operand("residual", row_axis=-1, in_place=True, optional=not add),
            Operand("weight", optional=True),
        ],
        [Operand("out", row_axis=-1), Operand("residual_out", row_axis=-1)],
        options={"eps": _not_negative, "weight_shift": finite, "cast_before_weight": flag},
        check=_check,
        plan=_plan,
        reference=reference.add_rms_norm if add else reference.rms_norm,
    )


_HELD = _declare("rms_norm_held", kVectors=_HELD_VECTORS)
_STREAMED = _declare("rms_norm_streamed", Index=INDEXES)
_RMS_NORM = _op(add=False)
_ADD_RMS_NORM = _op(add=True)
