"""RMS normalisation, alone and after a residual addition."""

from typing import Any

from cukern import reference
from cukern.geometry import require
from cukern.ops import norms
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.runtime.team_rows import RowKernel
from cukern.values import Array, finite, flag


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


def _check(
    x: Layout, residual: Layout | None, weight: Layout | None, weight_shift: float
) -> Outputs:
    results = norms.check(x, residual, weight, weight_shift)
    if weight:
        require("weight", x.shape[-1:], weight.shape)
    return results


def plan(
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
    return _KERNEL.launch(
        target,
        {"T": x.dtype, "W": weight.dtype if weight else x.dtype, "kAdd": residual is not None},
        x=x,
        residual=residual,
        weight=weight,
        out=out,
        summed=residual_out,
        eps=eps,
        weight_shift=weight_shift if weight else 1,  # a missing weight reads as zeros
        cast_before_weight=cast_before_weight,
    )


def _op(add: bool) -> Op:
    return Op(
        _KERNEL.declaration,
        [*norms.inputs(add), Operand("weight", optional=True)],
        norms.OUTPUTS,
        options={"eps": norms.not_negative, "weight_shift": finite, "cast_before_weight": flag},
        check=_check,
        plan=plan,
        reference=reference.add_rms_norm if add else reference.rms_norm,
    )


_KERNEL = RowKernel(
    "rms_norm.cu",
    "rms_norm",
    """float eps, weight_shift; bool cast_before_weight; const W* weight;
    Rows<const T> x, residual; Rows<T> out, summed""",
    norms.CHOICES,
    optional=("residual", "weight", "summed"),
)
_RMS_NORM = _op(add=False)
_ADD_RMS_NORM = _op(add=True)
