"""RMS normalisation, alone and after a residual addition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.runtime.declaration import Declaration, Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.runtime.team import INDEXES, Team, index_for
from cukern.values import FLOAT32, FLOATS, Array, DType, Shape, finite, flag, require_dtype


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
    scalars = (eps, weight_shift, cast_before_weight)
    return _RMS_NORM.run([x, None, weight, out, None], scalars, stream)[0]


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
    scalars = (eps, weight_shift, cast_before_weight)
    normed, summed = _ADD_RMS_NORM.run([x, residual, weight, out, residual_out], scalars, stream)
    return normed, summed


class Options(NamedTuple):
    eps: float
    weight_shift: float
    cast_before_weight: bool


def _settle(eps: Any, weight_shift: Any, cast_before_weight: Any) -> Options:
    if finite("eps", eps) < 0:
        raise wrong_value("eps", "a number that is not negative", eps)
    shift = finite("weight_shift", weight_shift)
    return Options(float(eps), shift, flag("cast_before_weight", cast_before_weight))


def _check(
    x: Layout,
    residual: Layout | None,
    weight: Layout | None,
    out: Layout | None,
    summed: Layout | None,
    options: Options,
) -> list[tuple[Shape, DType]]:
    require_dtype("x", x.dtype, *FLOATS)
    if not x.shape or not x.shape[-1]:
        raise wrong_value("x", "at least one column", f"shape {x.shape}")
    if residual:
        require("residual", x.shape, residual.shape)
        require_dtype("residual", residual.dtype, x.dtype)
    if weight:
        require("weight", x.shape[-1:], weight.shape)
        require_dtype("weight", weight.dtype, x.dtype, FLOAT32)
    elif options.weight_shift:
        raise wrong_value(
            "weight_shift", "0 when there is no weight to shift", options.weight_shift
        )
    return [(x.shape, x.dtype)] * (2 if residual else 1)


def _reference(
    x: Array, residual: Array, weight: Array, out: Array, summed: Array, options: Options
) -> Sequence[Array]:
    if residual is None:
        return reference.rms_norm(x, weight, **options._asdict()), None
    return reference.add_rms_norm(x, residual, weight, **options._asdict())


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
    summed: Rows | None,
    options: Options,
) -> Launch:
    team, vectors = _team(target, x.columns, x.dtype)
    types = {"T": x.dtype, "W": weight.dtype if weight else x.dtype, "kAdd": residual is not None}
    aligned = all(rows.aligned for rows in (x, residual, weight, out, summed) if rows)
    if aligned and vectors in _HELD_VECTORS:
        variant = _HELD.variant(**types, kVectors=vectors)
    else:
        variant = _STREAMED.variant(**types, Index=index_for(x.columns))
    return variant.launch(
        **team.geometry(x.number),
        x=x,
        residual=residual,
        weight=weight,
        out=out,
        summed=summed,
        eps=options.eps,
        weight_shift=options.weight_shift if weight else 1,  # a missing weight reads as zeros
        cast_before_weight=options.cast_before_weight,
    )


def _declare(name: str, **more: Sequence[Any]) -> Declaration:
    choices = combinations(T=FLOATS, W=FLOATS, kAdd=(False, True), **more)
    return built_in(
        "rms_norm.cu",
        name,
        {
            "eps": "float",
            "weight_shift": "float",
            "cast_before_weight": "bool",
            "weight": "const W*",
            "x": "Rows<const T>",
            "residual": "Rows<const T>",
            "out": "Rows<T>",
            "summed": "Rows<T>",
        },
        variants=[choice for choice in choices if choice["W"] in (choice["T"], FLOAT32)],
        optional=("residual", "weight", "summed"),
        overlaps=True,
    )


def _op(add: bool) -> Op:
    inputs = [
        Operand("x", row_axis=-1, in_place=True),
        Operand("residual", row_axis=-1, in_place=True, optional=not add),
        Operand("weight", optional=True),
    ]
    outputs = [Operand("out", row_axis=-1), Operand("residual_out", row_axis=-1)]
    return Op(Signature(_HELD, inputs, outputs, _settle, _check, _plan, _reference))


_HELD = _declare("rms_norm_held", kVectors=_HELD_VECTORS)
_STREAMED = _declare("rms_norm_streamed", Index=INDEXES)
_RMS_NORM = _op(add=False)
_ADD_RMS_NORM = _op(add=True)
