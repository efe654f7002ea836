"""A linear layer with a plain weight, which unlike CuPy's matmul can be captured in a graph."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.ops.tiles import STRIP_ROWS
from cukern.runtime import cublas
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.restride import plan_copy
from cukern.runtime.signature import Operand, Scratch, Signature, Step
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, FLOATS, UINT8, Array, DType, Shape, require_dtype

MOST_TOKENS = 16
"""Above this many, cuBLAS is quicker."""


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """x @ weight.T + bias, for a weight (N, K) and x (..., K), summed in float32, rounded once.

    `weight` has x's dtype, and `bias` that or float32.
    """
    return _OP.run([x, weight, bias, out], (), stream)[0]


def check_input(x: Layout, rows: int, columns: int) -> list[tuple[Shape, DType]]:
    require_dtype("x", x.dtype, *FLOATS)
    if x.shape[-1:] != (columns,):
        raise wrong_value("x", f"shape (..., {columns})", x.shape)
    return [((*x.shape[:-1], rows), x.dtype)]


def _check(
    x: Layout, weight: Layout, bias: Layout | None, out: Layout | None, _: None
) -> list[tuple[Shape, DType]]:
    if len(weight.shape) != 2:
        raise wrong_value("weight", "two axes, (N, K)", f"shape {weight.shape}")
    results = check_input(x, *weight.shape)
    require_dtype("weight", weight.dtype, x.dtype)
    if bias:
        require_dtype("bias", bias.dtype, x.dtype, FLOAT32)
        require("bias", weight.shape[:1], bias.shape)
    return results


def _plan(
    target: Target, x: Rows, weight: Rows, bias: Rows | None, out: Rows, _: None, scratch: Scratch
) -> Launch | list[Step]:
    if x.number > MOST_TOKENS and cublas.takes(x.number, *weight.shape):
        return plan_by_cublas(x, weight, bias, out, scratch)
    by_mmas = target.has_mma and x.dtype != FLOAT32
    tokens, strips = 16 if by_mmas and x.number > 8 else 8, ceil_div(out.columns, STRIP_ROWS)
    aligned = by_mmas and weight.aligned and x.aligned
    types = {"T": x.dtype, "B": bias.dtype if bias else x.dtype}
    return _LINEAR.variant(**types, kTokens=tokens, kAligned=aligned).launch(
        grid=strips * ceil_div(out.number, tokens),
        block=min(WARP * max(ceil_div(x.columns, _WARP_COLUMNS), 1), _THREADS),
        weight=weight,
        x=x,
        bias=bias,
        out=out,
    )


def plan_by_cublas(
    x: Rows, weight: Rows, bias: Rows | None, out: Rows, scratch: Scratch
) -> list[Step]:
    """It gets dense arrays, since it chooses its kernel, and so its bits, by their layouts."""
    steps: list[Step] = []

    def dense(rows: Rows) -> Rows:
        if rows.dense and not rows.phase:
            return rows
        steps.append(_copy(rows, spare := scratch(rows.shape, rows.dtype)))
        return spare

    x, weight = dense(x), dense(weight)
    direct = out.dense and not out.phase and not bias
    sums = out if direct else scratch(out.shape, FLOAT32 if bias else out.dtype)
    steps.append(cublas.Product(x, weight, sums, scratch((cublas.WORKSPACE_BYTES,), UINT8)))
    if bias:
        variant = _ADD_BIAS.variant(T=out.dtype, B=bias.dtype)
        launch = variant.launch(grid=out.number, block=_THREADS, sums=sums, bias=bias, out=out)
        steps.append(launch)
    elif not direct:
        steps.append(_copy(sums, out))
    return steps


def _copy(source: Rows, target: Rows) -> Launch:
    """One of the two is dense, and so can take the other's groups of rows."""
    group = max(source.group * (not source.dense), target.group * (not target.dense), 1)
    source, target = (each._replace(group=group) for each in (source, target))
    return plan_copy(source.layout, source.slot, target.layout, target.slot)


_THREADS, _WARP_COLUMNS = 256, 256  # kThreads, kTurn
_TYPES = [each for each in combinations(T=FLOATS, B=FLOATS) if each["B"] in (each["T"], FLOAT32)]
_LINEAR = built_in(
    "linear.cu",
    "linear",
    {"weight": "Rows<const T>", "x": "Rows<const T>", "bias": "const B*", "out": "Rows<T>"},
    variants=[
        types | more
        for types in _TYPES
        for more in combinations(kTokens=(8, 16), kAligned=(False, True))
        if types["T"] != FLOAT32 or more == {"kTokens": 8, "kAligned": False}
    ],
    optional=("bias",),
    overlaps=True,
)
_ADD_BIAS = built_in(
    "linear.cu",
    "add_bias",
    {"sums": "const float*", "bias": "const B*", "out": "Rows<T>"},
    variants=_TYPES,
    overlaps=True,
)
_OP = Op(
    Signature(
        kernel=_LINEAR,
        inputs=[
            Operand("x", row_axis=-1),
            Operand("weight", row_axis=-1),
            Operand("bias", optional=True),
        ],
        outputs=[Operand("out", row_axis=-1)],
        settle=lambda: None,
        check=_check,
        plan=_plan,
        reference=lambda x, weight, bias, out, _: [reference.linear(x, weight, bias)],
        needs_scratch=True,
    )
)
