"""QuantizedLinear on any GPU, for any shape, dtype and format; and on the host."""

import functools

from cukern import reference
from cukern.geometry import ceil_div, integer
from cukern.ops import dequantize
from cukern.ops.linear import STRIP_ROWS, check_input, plan_by_cublas
from cukern.ops.quantized_linear.tiles import MAX_EXTENT, Tiles, plan_untile
from cukern.ops.weight import Parts, WeightKernel, part_operands
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Format, Spec
from cukern.runtime import cublas
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Rows
from cukern.runtime.op import Op, Scratch, Step, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.values import FLOAT32, FLOATS, Array

MOST_TOKENS = 64
"""Above this many, it is quicker to dequantize the weight and call cuBLAS."""


@functools.cache
def op(format: Format) -> Op:
    """With `tiles`, the weight's codes are in those."""
    held = [*part_operands("weight", format), Operand("bias", optional=True)]
    return Op(
        _KERNEL.declaration(format),
        [*(each._replace(private=True) for each in held), Operand("x", row_axis=-1)],
        [Operand("out", row_axis=-1)],
        options={"spec": unchecked, "tiles": unchecked},
        check=lambda x, spec: check_input(x, *spec.shape),
        plan=_plan,
        reference=_reference,
    )


def _reference(weight: Parts, bias: Array | None, x: Array, spec: Spec) -> Array:
    return reference.QuantizedLinear(QuantizedArray.assemble(spec, FLOAT32, weight), bias)(x)


def _plan(
    target: Target,
    weight: Parts,
    bias: Rows | None,
    x: Rows,
    out: Rows,
    spec: Spec,
    tiles: Tiles | None,
    scratch: Scratch,
) -> Launch | list[Step]:
    codes = weight["codes"]
    if tiles and x.dtype != FLOAT32:  # only cuBLAS takes this, so it must not be too many for it
        integer("rows of x", x.count, MOST_TOKENS + 1, MAX_EXTENT)
    if x.count > MOST_TOKENS and cublas.takes(target, x.count, *spec.shape):
        steps: list[Step] = []
        if tiles:
            weight = {**weight, "codes": scratch((tiles.code_bytes,), codes.dtype)}
            steps.append(plan_untile(codes, weight["codes"], tiles))
        steps.append(dequantize.plan(weight, dense := scratch(spec.shape, x.dtype), spec))
        return steps + plan_by_cublas(x, dense, bias, out, scratch)

    tokens = 32 if target.has_mma and x.dtype != FLOAT32 else 8  # AccumulatorFor<T>::kTokens
    whole_runs = x.columns > 0 and x.columns % _RUN == 0
    return _KERNEL.launch(
        spec,
        weight,
        T=x.dtype,
        grid=ceil_div(out.columns, STRIP_ROWS) * ceil_div(out.count, tokens),
        block=_THREADS,
        tiles=tiles and tiles.members,
        in_runs=whole_runs and spec.format.can_fetch(spec, weight, _RUN),
        x=x,
        bias=bias,
        out=out,
    )


_THREADS, _RUN = 256, 8  # kThreads, kRun
_KERNEL = WeightKernel(
    "linear/quantized_linear_general.cu",
    "quantized_linear_general",
    "Tiles tiles; bool in_runs; Rows<const T> x; const float* bias; Rows<T> out",
    {"T": FLOATS},
    optional=("tiles", "bias"),
)
