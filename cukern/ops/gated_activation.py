"""The middle of a gated MLP."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.values import FLOATS, Array, DType, Shape, require_dtype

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


def _settle(activation: Any) -> str:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise wrong_value("activation", "one of " + ", ".join(ACTIVATIONS), repr(activation))
    return activation


def _check(gate: Layout, up: Layout, out: Layout | None, _: str) -> list[tuple[Shape, DType]]:
    require_dtype("gate", gate.dtype, *FLOATS)
    require_dtype("up", up.dtype, gate.dtype)
    require("up", gate.shape, up.shape)
    return [(gate.shape, gate.dtype)]


def _reference(gate: Array, up: Array, out: Array, activation: str) -> list[Array]:
    return [reference.gated_activation(gate, up, activation=activation)]


def _plan(target: Target, gate: Rows, up: Rows, out: Rows, activation: str) -> Launch:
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
    {"gate": "Rows<const T>", "up": "Rows<const T>", "out": "Rows<T>", "vectored": "i64"},
    variants=combinations(T=FLOATS, Activation=ACTIVATIONS.values()),
    overlaps=True,
)
_INPUTS = [Operand(name, row_axis=-1, in_place=True) for name in ("gate", "up")]
_OUTPUTS = [Operand("out", row_axis=-1)]
_OP = Op(Signature(_KERNEL, _INPUTS, _OUTPUTS, _settle, _check, _plan, _reference))
