"""A product with a plain weight, and its epilogue: by cukern's kernel, or by cuBLAS."""

from cukern.geometry import ceil_div
from cukern.ops.gated_activation import plan_activate
from cukern.ops.linear.epilogue import Epilogue
from cukern.ops.linear.padding import plan_padding
from cukern.runtime import cublas
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.grouping import Grouping
from cukern.runtime.layout import Rows, per_vector
from cukern.runtime.op import Scratch, Step
from cukern.runtime.restride import plan_copy
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, FLOATS, UINT8

MOST_TOKENS = 16
"""Above this many, cuBLAS is quicker."""
_LEAST_PADDED_TOKENS = 256
"""cuBLAS is up to four times slower on 16-bit rows that are not whole vectors. From this many
tokens on, padded copies of x and the weight cost less than that."""
STRIP_ROWS = 16  # kStripRows
GROUPED_TOKENS = 8  # FmaAccumulator::kTokens


def plan_product(
    target: Target, x: Rows, weight: Rows, epilogue: Epilogue, scratch: Scratch
) -> list[Step]:
    if x.count > MOST_TOKENS and cublas.takes(target, x.count, *weight.shape):
        return plan_by_cublas(x, weight, epilogue, scratch)
    by_mmas = target.has_mma and x.dtype != FLOAT32
    tokens, strips = 16 if by_mmas and x.count > 8 else 8, ceil_div(weight.count, STRIP_ROWS)
    aligned = by_mmas and weight.aligned and x.aligned
    launch = LINEAR.variant(T=x.dtype, kTokens=tokens, kAligned=aligned).launch(
        grid=strips * ceil_div(x.count, tokens),
        block=_threads(x),
        weight=weight,
        x=x,
        epilogue=epilogue,
    )
    return [launch]


def launch_grouped(
    weight: Rows, x: Rows, epilogue: Epilogue, jobs: int, grouping: Grouping
) -> Launch:
    """For a stack of plain experts. A token block has at most GROUPED_TOKENS."""
    return _GROUPED.variant(T=x.dtype).launch(
        grid=jobs, block=_threads(x), weight=weight, x=x, epilogue=epilogue, grouping=grouping
    )


def plan_by_cublas(x: Rows, weight: Rows, epilogue: Epilogue, scratch: Scratch) -> list[Step]:
    """It gets dense arrays, since it chooses its kernel, and so its bits, by their layouts."""
    steps: list[Step] = []

    def dense(rows: Rows) -> Rows:
        if _is_dense(rows):
            return rows
        steps.append(_copy(rows, spare := scratch(rows.shape, rows.dtype)))
        return spare

    def padded(rows: Rows) -> Rows:
        copies, spare = plan_padding(rows, None, scratch)
        steps.extend(copies)
        return spare

    is_ragged = x.dtype != FLOAT32 and x.columns % per_vector(x.dtype)
    x, weight = map(padded if is_ragged and x.count >= _LEAST_PADDED_TOKENS else dense, (x, weight))
    out, bias, adapter, *_ = epilogue
    workspace = scratch((cublas.WORKSPACE_BYTES,), UINT8)
    # cuBLAS takes no float32 bias for 16-bit results, and an adapter's term joins unrounded sums.
    in_float32 = adapter or (bias and bias.dtype != out.dtype)
    finishes = in_float32 or epilogue.gated or epilogue.residual
    result = out if _is_dense(out) or (finishes and not out.jump) else scratch(out.shape, out.dtype)
    sums = result
    if finishes:
        sums = scratch((x.count, epilogue.rows), FLOAT32 if in_float32 else out.dtype)

    product = cublas.Product(x, weight, sums, workspace)
    if bias and not in_float32:
        if cublas.has_bias_epilogue(weight):
            product = product._replace(bias=dense(bias))
        else:
            steps.append(_copy(bias._replace(count=sums.count, stride=0), sums))
            product = product._replace(accumulates=True)
        bias = None
    steps.append(product)
    if adapter:
        b = dense(adapter.b)
        steps.append(cublas.Product(adapter.shrunk, b, sums, workspace, None, True, adapter.scale))
    if finishes:
        steps.append(_finish(sums, epilogue._replace(out=result, bias=bias, adapter=None)))
    elif epilogue.activation:  # `activate` uses 16-byte accesses, and can work in place
        return [*steps, plan_activate(sums, out, epilogue.activation)]
    return steps if result is out else [*steps, _copy(result, out)]


def _finish(sums: Rows, epilogue: Epilogue) -> Launch:
    row_blocks = ceil_div(epilogue.rows, 2 * _FINISH_THREADS)
    return _FINISH.variant(T=epilogue.out.dtype, Sum=sums.dtype).launch(
        grid=row_blocks * ceil_div(sums.count, _FINISH_TOKENS),
        block=_FINISH_THREADS,
        sums=sums,
        row_blocks=row_blocks,
        epilogue=epilogue,
    )


def _is_dense(rows: Rows) -> bool:
    return rows.dense and not rows.phase


def _threads(x: Rows) -> int:
    return min(WARP * max(ceil_div(x.columns, _WARP_COLUMNS), 1), _THREADS)


def _copy(source: Rows, target: Rows) -> Launch:
    """One of the two is dense, and so can take the other's groups of rows."""
    group = max(source.group * (not source.dense), target.group * (not target.dense), 1)
    source, target = (each._replace(group=group) for each in (source, target))
    return plan_copy(source.layout, source.slot, target.layout, target.slot)


_FILE, _THREADS, _WARP_COLUMNS = "linear/linear.cu", 256, 256  # kThreads, kChunk
_FINISH_THREADS, _FINISH_TOKENS = 128, 8  # kThreads and kTokens in finish_sums.cu
LINEAR = built_in(
    _FILE,
    "linear",
    "Rows<const T> weight, x; Epilogue<T> epilogue",
    [
        each
        for each in combinations(T=FLOATS, kTokens=(8, 16), kAligned=(False, True))
        if each["T"] != FLOAT32 or (each["kTokens"], each["kAligned"]) == (8, False)
    ],
)
_GROUPED = built_in(
    _FILE,
    "grouped_linear",
    "Rows<const T> weight, x; Epilogue<T> epilogue; Grouping grouping",
    combinations(T=FLOATS),
)
_FINISH = built_in(
    "linear/finish_sums.cu",
    "finish_sums",
    "const Sum* sums; u32 row_blocks; Epilogue<T> epilogue",
    [each for each in combinations(T=FLOATS, Sum=FLOATS) if each["Sum"] in (each["T"], FLOAT32)],
)
