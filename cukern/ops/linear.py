"""A linear layer with a plain weight, which unlike CuPy's matmul can be captured in a graph."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.runtime import cublas
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.grouping import Grouping
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs, Scratch, Step
from cukern.runtime.operands import Operand
from cukern.runtime.restride import plan_copy
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS, UINT8, Array, require_dtype

MOST_TOKENS = 16
"""Above this many, cuBLAS is quicker."""
STRIP_ROWS = 16  # kStripRows
GROUPED_TOKENS = 8  # FmaAccumulator::kTokens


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


def check_input(x: Layout, rows: int, columns: int) -> Outputs:
    require_dtype("x", x.dtype, *FLOATS)
    if x.shape[-1:] != (columns,):
        raise wrong_value("x", f"shape (..., {columns})", x.shape)
    return [((*x.shape[:-1], rows), x.dtype)]


def _check(x: Layout, weight: Layout, bias: Layout | None) -> Outputs:
    if len(weight.shape) != 2:
        raise wrong_value("weight", "two axes, (N, K)", f"shape {weight.shape}")
    results = check_input(x, *weight.shape)
    require_dtype("weight", weight.dtype, x.dtype)
    if bias:
        require_dtype("bias", bias.dtype, x.dtype, FLOAT32)
        require("bias", weight.shape[:1], bias.shape)
    return results


def _plan(
    target: Target, x: Rows, weight: Rows, bias: Rows | None, out: Rows, scratch: Scratch
) -> Launch | list[Step]:
    if x.count > MOST_TOKENS and cublas.takes(target, x.count, *weight.shape):
        return plan_by_cublas(x, weight, bias, out, scratch)
    by_mmas = target.has_mma and x.dtype != FLOAT32
    tokens, strips = 16 if by_mmas and x.count > 8 else 8, ceil_div(out.columns, STRIP_ROWS)
    aligned = by_mmas and weight.aligned and x.aligned
    types = {"T": x.dtype, "B": bias.dtype if bias else x.dtype}
    return _LINEAR.variant(**types, kTokens=tokens, kAligned=aligned).launch(
        grid=strips * ceil_div(out.count, tokens),
        block=_threads(x),
        weight=weight,
        x=x,
        bias=bias,
        out=out,
    )


def launch_grouped(
    weight: Rows, x: Rows, bias: Rows | None, out: Rows, jobs: int, grouping: Grouping
) -> Launch:
    """For a stack of plain experts. A token block has at most GROUPED_TOKENS."""
    return _GROUPED.variant(T=x.dtype).launch(
        grid=jobs, block=_threads(x), weight=weight, x=x, bias=bias, out=out, grouping=grouping
    )


def _threads(x: Rows) -> int:
    return min(WARP * max(ceil_div(x.columns, _WARP_COLUMNS), 1), _THREADS)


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
    workspace = scratch((cublas.WORKSPACE_BYTES,), UINT8)
    if bias and bias.dtype != out.dtype:  # cuBLAS takes no float32 bias for 16-bit results
        sums = scratch(out.shape, FLOAT32)
        add_bias = _ADD_BIAS.variant(T=out.dtype).launch(
            grid=out.count, block=_THREADS, sums=sums, bias=bias, out=out
        )
        return [*steps, cublas.Product(x, weight, sums, workspace), add_bias]

    result = out if out.dense and not out.phase else scratch(out.shape, out.dtype)
    product = cublas.Product(x, weight, result, workspace)
    if bias and cublas.has_bias_epilogue(weight):
        product = product._replace(bias=dense(bias))
    elif bias:
        steps.append(_copy(bias._replace(count=result.count, stride=0), result))
        product = product._replace(accumulates=True)
    return [*steps, product] if result is out else [*steps, product, _copy(result, out)]


def _copy(source: Rows, target: Rows) -> Launch:
    """One of the two is dense, and so can take the other's groups of rows."""
    group = max(source.group * (not source.dense), target.group * (not target.dense), 1)
    source, target = (each._replace(group=group) for each in (source, target))
    return plan_copy(source.layout, source.slot, target.layout, target.slot)


_FILE, _THREADS, _WARP_COLUMNS = "linear/linear.cu", 256, 256  # kThreads, kChunk
_TYPES = [each for each in combinations(T=FLOATS, B=FLOATS) if each["B"] in (each["T"], FLOAT32)]
_LINEAR = built_in(
    _FILE,
    "linear",
    "Rows<const T> weight, x; const B* bias; Rows<T> out",
    [
        types | more
        for types in _TYPES
        for more in combinations(kTokens=(8, 16), kAligned=(False, True))
        if types["T"] != FLOAT32 or more == {"kTokens": 8, "kAligned": False}
    ],
    optional=("bias",),
)
_GROUPED = built_in(
    _FILE,
    "grouped_linear",
    "Rows<const T> weight, x; const float* bias; Rows<T> out; Grouping grouping",
    combinations(T=FLOATS),
    optional=("bias",),
)
_ADD_BIAS = built_in(
    _FILE,
    "add_bias",
    "const float* sums; const float* bias; Rows<T> out",
    combinations(T=(BFLOAT16, FLOAT16)),
)
_OP = Op(
    _LINEAR,
    [Operand("x", row_axis=-1), Operand("weight", row_axis=-1), Operand("bias", optional=True)],
    [Operand("out", row_axis=-1)],
    check=_check,
    plan=_plan,
    reference=reference.linear,
)
