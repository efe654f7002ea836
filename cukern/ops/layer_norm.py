"""Layer normalisation, alone and after a residual addition."""

from typing import Any, NamedTuple

from cukern import reference
from cukern.errors import wrong_value
from cukern.ops import norms
from cukern.runtime.declaration import Launch
from cukern.runtime.heads import steps_of
from cukern.runtime.layout import Layout, Rows, broadcasts
from cukern.runtime.op import Op, Outputs, Scratch
from cukern.runtime.operands import Operand
from cukern.runtime.restride import plan_copy
from cukern.runtime.target import Target
from cukern.runtime.team_rows import RowKernel
from cukern.values import FLOAT32, Array, Shape, finite, require_dtype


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


class _Parameter(NamedTuple):
    """A weight or a bias, before it is broadcast to the shape of x."""

    layout: Layout
    slot: int

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "_Parameter | None":
        return cls(layout, slot) if layout.rows(-1, slot) else None

    def broadcast(self, shape: Shape) -> Layout:
        strides = (0,) * (len(shape) - len(self.layout.shape)) + steps_of(self.layout)
        return self.layout._replace(shape=shape, strides=strides)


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
        if each and not (broadcasts(each.shape, x.shape) and each.shape[-1:] == x.shape[-1:]):
            expected = f"shape {x.shape[-1:]}, or such rows that broadcast to {x.shape}"
            raise wrong_value(name, expected, each.shape)
    return results


def _plan(
    target: Target,
    x: Rows,
    residual: Rows | None,
    weight: _Parameter | None,
    bias: _Parameter | None,
    out: Rows,
    residual_out: Rows | None,
    eps: float,
    weight_shift: float,
    scratch: Scratch,
) -> list[Launch]:
    copies = []

    def for_each_row(parameter: _Parameter) -> Rows:
        """The parameter with a row for each of x: a view, or a copy if Rows cannot address it."""
        layout = parameter.broadcast(x.shape)
        if rows := layout.rows(-1, parameter.slot):
            return rows
        rows = scratch(x.shape, layout.dtype)
        copies.append(
            plan_copy(layout, parameter.slot, Layout.dense(x.shape, layout.dtype), rows.slot)
        )
        return rows

    weights, biases = (for_each_row(each) if each else None for each in (weight, bias))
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
    parameters = [Operand(name, optional=True, view=_Parameter.of) for name in ("weight", "bias")]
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
