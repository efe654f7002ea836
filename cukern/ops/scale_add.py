"""A residual connection with a factor for each column: a gate of adaLN-Zero, or LayerScale."""

from typing import Any

from cukern import reference
from cukern.geometry import ceil_div, require
from cukern.runtime.broadcast import BroadcastRows, require_broadcast_rows
from cukern.runtime.declaration import Launch, built_in, mixed_precisions
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs, Scratch
from cukern.runtime.operands import Operand
from cukern.values import FLOAT32, FLOATS, Array, require_dtype


def scale_add(
    x: Array, scale: Array, residual: Array, *, out: Array | None = None, stream: Any = None
) -> Array:
    """x * scale + residual, in float32, rounded once to x's dtype.

    `scale` has x's columns, broadcasts over its rows, and is in x's dtype or float32. `out` may be
    `x` or `residual`.
    """
    return _OP.run([x, scale, residual, out], (), stream)[0]


def _check(x: Layout, scale: Layout, residual: Layout) -> Outputs:
    require_dtype("x", x.dtype, *FLOATS)
    require_dtype("scale", scale.dtype, x.dtype, FLOAT32)
    require_broadcast_rows("scale", scale, x.shape)
    require_dtype("residual", residual.dtype, x.dtype)
    require("residual", x.shape, residual.shape)
    return [(x.shape, x.dtype)]


def _plan(
    x: Rows, scale: BroadcastRows, residual: Rows, out: Rows, scratch: Scratch
) -> list[Launch]:
    copies: list[Launch] = []
    factors = scale.to(x.shape, scratch, copies)
    launch = _KERNEL.variant(T=x.dtype, W=factors.dtype).launch(
        grid=ceil_div(out.size, _THREADS * per_vector(out.dtype)),
        block=_THREADS,
        x=x,
        scale=factors,
        residual=residual,
        out=out,
        vectored=all(each.aligned for each in (x, factors, residual, out)),
    )
    return [*copies, launch]


_THREADS = 256  # kThreads
_KERNEL = built_in(
    "scale_add.cu",
    "scale_add",
    "Rows<const T> x; Rows<const W> scale; Rows<const T> residual; Rows<T> out; bool vectored",
    mixed_precisions(),
)
_OP = Op(
    _KERNEL,
    [
        Operand("x", row_axis=-1, in_place=True),
        Operand("scale", view=BroadcastRows.of),
        Operand("residual", row_axis=-1, in_place=True),
    ],
    [Operand("out", row_axis=-1)],
    check=_check,
    plan=_plan,
    reference=reference.scale_add,
)
