"""QuantizedLinear on any GPU, for any shape, dtype and format; and on the host."""

import functools

from cukern import reference
from cukern.geometry import ceil_div, integer
from cukern.ops import dequantize
from cukern.ops.linear.epilogue import Epilogue
from cukern.ops.linear.fusion import OPERANDS, Fusion
from cukern.ops.linear.padding import plan_padding
from cukern.ops.linear.product import STRIP_ROWS, plan_by_cublas
from cukern.ops.linear.prologue import plan_prologue
from cukern.ops.quantized_linear.decoding import Decoding
from cukern.ops.quantized_linear.tiles import MAX_EXTENT
from cukern.ops.quantized_linear.tiling import plan_untile
from cukern.ops.weight import Parts, WeightKernel, part_operands
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Format, Spec
from cukern.runtime import cublas
from cukern.runtime.declaration import Launch
from cukern.runtime.grouping import Grouping
from cukern.runtime.layout import Rows
from cukern.runtime.op import Op, Scratch, Step, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.values import FLOAT32, FLOATS, Array, DType

MOST_TOKENS = 64
"""Above this many, it is quicker to dequantize the weight and call cuBLAS."""


@functools.cache
def op(format: Format) -> Op:
    """With a `decoding`, the weight's parts and `order` are those of a TiledWeight."""
    others = [Operand(name, optional=True) for name in ("order", "bias")]
    held = [*part_operands("weight", format), *others]
    return Op(
        _KERNEL.declaration(format),
        [*(each._replace(private=True) for each in held), Operand("x", row_axis=-1), *OPERANDS],
        [Operand("out", row_axis=-1)],
        options={"spec": unchecked, "decoding": unchecked, "fusion": Fusion.parse},
        check=lambda x, spec, fusion: fusion.check(x, *spec.shape),
        plan=_plan,
        reference=_reference,
    )


def _reference(weight: Parts, bias: Array | None, x: Array, spec: Spec, fusion: Fusion) -> Array:
    values = reference.dequantize(QuantizedArray.assemble(spec, FLOAT32, weight))
    return reference.linear(x, values, bias, **fusion._asdict())


def _plan(
    target: Target,
    weight: Parts,
    order: Rows | None,
    bias: Rows | None,
    x: Rows,
    out: Rows,
    spec: Spec,
    decoding: Decoding | None,
    fusion: Fusion,
    scratch: Scratch,
) -> list[Step]:
    if decoding and x.dtype != FLOAT32:  # only cuBLAS takes this, so it must not be too many for it
        integer("rows of x", x.count, MOST_TOKENS + 1, MAX_EXTENT)
    by_cublas = x.count > MOST_TOKENS and cublas.takes(target, x.count, *spec.shape)
    steps, x, _, epilogue = plan_prologue(target, fusion, x, bias, out, scratch)
    if order:
        copies, padded = plan_padding(x, order, scratch)
        steps, x = [*steps, *copies], padded._replace(shape=x.shape, columns=x.columns)

    if decoding and (by_cublas or not spec.format.read_from_tiles):
        untile, weight = plan_untile(weight, spec, decoding, scratch)
        steps, decoding = [*steps, untile], None
    if by_cublas:
        steps.append(dequantize.plan(weight, dense := scratch(spec.shape, x.dtype), spec))
        return steps + plan_by_cublas(x, dense, epilogue, scratch)
    jobs = ceil_div(epilogue.rows, STRIP_ROWS) * ceil_div(out.count, job_tokens(target, x.dtype))
    return [*steps, launch(weight, spec, decoding, x, epilogue, jobs)]


def job_tokens(target: Target, dtype: DType) -> int:
    """AccumulatorFor<T>::kTokens: those that a block takes."""
    return 32 if target.has_mma and dtype != FLOAT32 else 8


def launch(
    weight: Parts,
    spec: Spec,
    decoding: Decoding | None,
    x: Rows,
    epilogue: Epilogue,
    jobs: int,
    grouping: Grouping | None = None,
) -> Launch:
    """With a `decoding`, the weight's codes are its tiles."""
    if decoding:
        weight = {**weight, "codes": weight["codes"]._replace(dtype=spec.parts["codes"].dtypes[0])}
    whole_runs = x.columns > 0 and x.columns % _RUN == 0
    return _KERNEL.launch(
        spec,
        weight,
        T=x.dtype,
        grid=jobs,
        block=_THREADS,
        tiles=decoding.tiles if decoding else None,
        in_runs=whole_runs and spec.format.can_fetch(spec, weight, _RUN),
        x=x,
        epilogue=epilogue,
        grouping=grouping,
    )


_THREADS, _RUN = 256, 8  # kThreads, kRun
_KERNEL = WeightKernel(
    "linear/quantized_linear_general.cu",
    "quantized_linear_general",
    "Tiles tiles; bool in_runs; Rows<const T> x; Epilogue<T> epilogue; Grouping grouping",
    {"T": FLOATS},
    optional=("tiles", "grouping"),
)
