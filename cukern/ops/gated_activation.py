"""Activation functions: alone, and as the middle of a gated MLP."""

from typing import Any

from cukern import reference
from cukern.geometry import ceil_div, require
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.values import FLOATS, Array, one_of, require_dtype

ACTIVATIONS = {
    "silu": "Silu",
    "gelu": "Gelu",
    "gelu_tanh": "GeluTanh",
    "quick_gelu": "QuickGelu",
    "relu": "Relu",
}
"""Each with its struct in cuda_src/common/activations.cuh."""
GATED_ACTIVATIONS = ACTIVATIONS | {"clamped_swiglu": "ClampedSwiglu"}


def activate(x: Array, activation: str, *, out: Array | None = None, stream: Any = None) -> Array:
    """activation(x), in float32, rounded once: "silu", "gelu", "gelu_tanh", "quick_gelu" or "relu".

    `out` may be `x`.
    """
    return _ACTIVATE.run([x, out], (activation,), stream)[0]


def gated_activation(
    gate: Array,
    up: Array,
    *,
    activation: str = "silu",
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """activation(gate) * up, in float32, rounded once: any of `activate`'s, or "clamped_swiglu".

    The two may be the halves of a fused projection, which are read in place. `out` may be either.
    """
    return _GATED.run([gate, up, out], (activation,), stream)[0]


def _check(x: Layout) -> Outputs:
    require_dtype("x", x.dtype, *FLOATS)
    return [(x.shape, x.dtype)]


def _check_gated(gate: Layout, up: Layout) -> Outputs:
    require_dtype("gate", gate.dtype, *FLOATS)
    require_dtype("up", up.dtype, gate.dtype)
    require("up", gate.shape, up.shape)
    return [(gate.shape, gate.dtype)]


def plan_activate(x: Rows, out: Rows, activation: str) -> Launch:
    return _plan_gated(x, None, out, activation)


def _plan_gated(gate: Rows, up: Rows | None, out: Rows, activation: str) -> Launch:
    variant = _KERNEL.variant(T=out.dtype, Function=GATED_ACTIVATIONS[activation], kGated=bool(up))
    return variant.launch(
        grid=ceil_div(out.size, _THREADS * per_vector(out.dtype)),
        block=_THREADS,
        x=gate,
        up=up,
        out=out,
        vectored=min(rows.vectored for rows in (gate, up, out) if rows),
    )


_THREADS = 256  # kThreads
_KERNEL = built_in(
    "gated_activation.cu",
    "activate",
    "Rows<const T> x, up; Rows<T> out; i64 vectored",
    combinations(T=FLOATS, Function=ACTIVATIONS.values(), kGated=[False])
    + combinations(T=FLOATS, Function=GATED_ACTIVATIONS.values(), kGated=[True]),
    optional=("up",),
)
_ACTIVATE = Op(
    _KERNEL,
    [Operand("x", row_axis=-1, in_place=True)],
    [Operand("out", row_axis=-1)],
    options={"activation": lambda name, value: one_of(name, value, ACTIVATIONS)},
    check=_check,
    plan=plan_activate,
    reference=reference.activate,
)
_GATED = Op(
    _KERNEL,
    [Operand(name, row_axis=-1, in_place=True) for name in ("gate", "up")],
    [Operand("out", row_axis=-1)],
    options={"activation": lambda name, value: one_of(name, value, GATED_ACTIVATIONS)},
    check=_check_gated,
    plan=_plan_gated,
    reference=reference.gated_activation,
)
