"""A linear layer with a plain weight, which unlike CuPy's matmul can be captured in a graph."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.fusion import LoRA, RMSNorm
from cukern.geometry import require
from cukern.ops.linear.fusion import OPERANDS, Arguments, Fusion
from cukern.ops.linear.product import LINEAR, plan_product
from cukern.ops.linear.prologue import plan_prologue
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs, Scratch, Step
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.values import FLOAT32, Array, require_dtype


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    norm: RMSNorm | None = None,
    lora: LoRA | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """x @ weight.T + bias, for a weight (N, K) and x (..., K), summed in float32, rounded once.

    `weight` has x's dtype, and `bias` that or float32. The other arguments fuse, in this order: a
    `norm` of x; a `lora` beside the weight; an `activation`, which if `gated` takes the first N / 2
    columns as gates for the others; and the sum with a `residual`, which `out` may be.
    """
    arrays, option = Arguments.of(norm, lora, activation, gated, residual)
    return _OP.run([x, weight, bias, *arrays, out], (option,), stream)[0]


def _check(x: Layout, weight: Layout, bias: Layout | None, fusion: Fusion) -> Outputs:
    if len(weight.shape) != 2:
        raise wrong_value("weight", "two axes, (N, K)", f"shape {weight.shape}")
    results = fusion.check(x, *weight.shape)
    require_dtype("weight", weight.dtype, x.dtype)
    if bias:
        require_dtype("bias", bias.dtype, x.dtype, FLOAT32)
        require("bias", weight.shape[:1], bias.shape)
    return results


def _plan(
    target: Target,
    x: Rows,
    weight: Rows,
    bias: Rows | None,
    out: Rows,
    fusion: Fusion,
    scratch: Scratch,
) -> list[Step]:
    steps, x, _, epilogue = plan_prologue(target, fusion, x, bias, out, scratch)
    return steps + plan_product(target, x, weight, epilogue, scratch)


def _reference(x: Array, weight: Array, bias: Array | None, fusion: Fusion) -> Array:
    return reference.linear(x, weight, bias, **fusion._asdict())


_OP = Op(
    LINEAR,
    [
        Operand("x", row_axis=-1),
        Operand("weight", row_axis=-1),
        Operand("bias", optional=True),
        *OPERANDS,
    ],
    [Operand("out", row_axis=-1)],
    options={"fusion": Fusion.parse},
    check=_check,
    plan=_plan,
    reference=_reference,
)
