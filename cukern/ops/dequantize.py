"""Quantized arrays to floats."""

import functools
from typing import Any

from numpy.typing import DTypeLike

from cukern import reference
from cukern.errors import type_name, wrong_type
from cukern.geometry import ceil_div
from cukern.ops.weight import Parts, WeightKernel, part_operands
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Format, Spec
from cukern.quantized.formats.integers import INT4_GROUPED, INT8_GROUPED
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs, unchecked
from cukern.runtime.operands import Operand
from cukern.values import FLOATS, Array, DType, float_dtype, float_dtype_or_none


def dequantize(
    q: QuantizedArray,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """The values of `q`, by the formula that docs/formats.md gives for its format.

    The float32 value is rounded once, to `dtype`: by default that of `out`, or else `q.dtype`.
    """
    if not isinstance(q, QuantizedArray):
        raise wrong_type("q", "a QuantizedArray", type_name(q))
    dtype = q.dtype if dtype is None and out is None else dtype
    return _op(q.spec.format).run([*q.parts.values(), out], (q.spec, dtype), stream)[0]


def _check(out: Layout, spec: Spec, dtype: DType | None) -> Outputs:
    return [(spec.shape, float_dtype("out", out.dtype) if dtype is None else dtype)]


def _reference(q: Parts, out: Array, spec: Spec, dtype: DType | None) -> Array:
    dtype = out.dtype if dtype is None else dtype
    return reference.dequantize(QuantizedArray.assemble(spec, dtype, q))


def plan(q: Parts, out: Rows, spec: Spec) -> Launch:
    width = per_vector(out.dtype)
    grid = ceil_div(out.size, _THREADS * width)
    whole = out.vectored * spec.format.can_fetch(spec, q, width)
    if q.get("groups") and whole and out.aligned and q["scales"].size < out.count * _STAGED_GROUPS:
        tiles = ceil_div(out.columns, _THREADS * width)
        grid = tiles * ceil_div(out.count, _STRIP_ROWS)
        return _SHUFFLED.launch(
            spec, q, T=out.dtype, grid=grid, block=_THREADS, out=out, tiles=tiles
        )
    return _KERNEL.launch(spec, q, T=out.dtype, grid=grid, block=_THREADS, out=out, vectored=whole)


@functools.cache
def _op(format: Format) -> Op:
    return Op(
        _KERNEL.declaration(format),
        part_operands("q", format),
        [Operand("out", row_axis=-1)],
        options={"spec": unchecked, "dtype": float_dtype_or_none},
        check=_check,
        plan=plan,
        reference=_reference,
    )


_THREADS, _STRIP_ROWS, _STAGED_GROUPS = 256, 2, 1024  # kThreads, kStripRows, kStagedGroups
_KERNEL = WeightKernel("dequantize.cu", "dequantize", "Rows<T> out; i64 vectored", {"T": FLOATS})
_SHUFFLED = WeightKernel(
    "dequantize.cu",
    "dequantize_shuffled",
    "Rows<T> out; SmallDivisor tiles",
    {"T": FLOATS},
    formats=(INT4_GROUPED, INT8_GROUPED),
    only={"kShuffled": True},
)
