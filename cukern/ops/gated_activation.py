"""The middle of a gated MLP."""

from typing import Any

from cukern import reference
from cukern.geometry import ceil_div, require
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.values import FLOATS, Array, one_of, require_dtype

ACTIVATIONS = {"silu": "Silu", "gelu": "Gelu", "gelu_tanh": "GeluTanh"}


def gated_activation(
    gate: Array,
    up: Array,
    *,
    activation: str = "silu",
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """activation(gate) * up, in float32, rounded once: "silu", "gelu" or "gelu_tanh".

    The two may be the halves of a fused projection, which are read in place. `out` may be either.
    """
    return _OP.run([gate, up, out], (activation,), stream)[0]


def _check(gate: Layout, up: Layout) -> Outputs:
    require_dtype("gate", gate.dtype, *FLOATS)
    require_dtype("up", up.dtype, gate.dtype)
    require("up", gate.shape, up.shape)
    return [(gate.shape, gate.dtype)]


def _plan(gate: Rows, up: Rows, out: Rows, activation: str) -> Launch:
    return _KERNEL.variant(T=out.dtype, Activation=ACTIVATIONS[activation]).launch(
        grid=ceil_div(out.size, _THREADS * per_vector(out.dtype)),
        block=_THREADS,
        gate=gate,
        up=up,
        out=out,
        vectored=min(gate.vectored, up.vectored, out.vectored),
    )


_THREADS = 256  # kThreads
_KERNEL = built_in(
    "gated_activation.cu",
    "gated_activation",
    "Rows<const T> gate, up; Rows<T> out; i64 vectored",
    combinations(T=FLOATS, Activation=ACTIVATIONS.values()),
)
_OP = Op(
    _KERNEL,
    [Operand(name, row_axis=-1, in_place=True) for name in ("gate", "up")],
    [Operand("out", row_axis=-1)],
    options={"activation": lambda name, value: one_of(name, value, ACTIVATIONS)},
    check=_check,
    plan=_plan,
    reference=reference.gated_activation,
)
