"""Layer normalisation, alone and after a residual addition."""

from typing import Any

from cukern import reference
from cukern.ops import norms
from cukern.runtime.broadcast import BroadcastRows, require_broadcast_rows
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs, Scratch
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.runtime.team_rows import RowKernel
from cukern.values import FLOAT32, Array, finite, require_dtype


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    weight_shift: float = 0.0,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * (weight + weight_shift) + bias, over the last axis.

    It is computed in float32 and rounded once. `weight` and `bias` have x's columns, broadcast over
    its rows, and are both in x's dtype or both in float32. `out` may be `x`.
    """
    return _LAYER_NORM.run([x, None, weight, bias, out, None], (eps, weight_shift), stream)[0]


def add_layer_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    weight_shift: float = 0.0,
    out: Array | None = None,
    residual_out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """(layer_norm(summed), summed), where summed is x + residual rounded to their dtype.

    `out` and `residual_out` may each be `x` or `residual`.
    """
    arrays = [x, residual, weight, bias, out, residual_out]
    normed, summed = _ADD_LAYER_NORM.run(arrays, (eps, weight_shift), stream)
    return normed, summed


def _check(
    x: Layout,
    residual: Layout | None,
    weight: Layout | None,
    bias: Layout | None,
    weight_shift: float,
) -> Outputs:
    results = norms.check(x, residual, weight, weight_shift)
    if bias:
        require_dtype("bias", bias.dtype, *([weight.dtype] if weight else [x.dtype, FLOAT32]))
    for name, each in (("weight", weight), ("bias", bias)):
        if each:
            require_broadcast_rows(name, each, x.shape)
    return results


def _plan(
    target: Target,
    x: Rows,
    residual: Rows | None,
    weight: BroadcastRows | None,
    bias: BroadcastRows | None,
    out: Rows,
    residual_out: Rows | None,
    eps: float,
    weight_shift: float,
    scratch: Scratch,
) -> list[Launch]:
    copies: list[Launch] = []
    weights, biases = (each and each.to(x.shape, scratch, copies) for each in (weight, bias))
    launch = _KERNEL.launch(
        target,
        {"T": x.dtype, "W": (weights or biases or x).dtype, "kAdd": residual is not None},
        eps=eps,
        weight_shift=weight_shift if weight else 1,  # a missing weight reads as zeros
        x=x,
        residual=residual,
        out=out,
        summed=residual_out,
        weight=weights,
        bias=biases,
    )
    return [*copies, launch]


def _op(add: bool) -> Op:
    parameters = [
        Operand(name, optional=True, view=BroadcastRows.of) for name in ("weight", "bias")
    ]
    return Op(
        _KERNEL.declaration,
        [*norms.inputs(add), *parameters],
        norms.OUTPUTS,
        options={"eps": norms.not_negative, "weight_shift": finite},
        check=_check,
        plan=_plan,
        reference=reference.add_layer_norm if add else reference.layer_norm,
    )


_KERNEL = RowKernel(
    "layer_norm.cu",
    "layer_norm",
    """float eps, weight_shift; Rows<const T> x, residual; Rows<T> out, summed;
    Rows<const W> weight, bias""",
    norms.CHOICES,
    held=(4,),  # with two, a thread needs nearly as many registers, and too few loads are in flight
    streamed=7,  # with fewer, its two sums and its weight and bias leave it instruction-bound
    optional=("residual", "summed", "weight", "bias"),
)
_LAYER_NORM = _op(add=False)
_ADD_LAYER_NORM = _op(add=True)
