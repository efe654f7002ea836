"""Quantized arrays to floats."""

from typing import Any

from numpy.typing import DTypeLike

from cukern import reference
from cukern.errors import type_name, wrong_type
from cukern.geometry import ceil_div
from cukern.quantized import BITS, PARTS, QuantizedArray
from cukern.runtime.driver import Target
from cukern.runtime.kernel import Kernel, Launch, combinations
from cukern.runtime.layout import Rows, per_vector
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.toolchain.options import CUDA_SRC
from cukern.values import FLOAT32, FLOATS, UINT8, Array, DType, Shape, float_dtype


def dequantize(
    q: QuantizedArray,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """table[code] * scale, or code * scale * (1 / 127) for int8, with the bits of bitsandbytes.

    The float32 value is rounded once, to `dtype`: by default that of `out`, or else `q.dtype`.
    """
    if not isinstance(q, QuantizedArray):
        raise wrong_type("q", "a QuantizedArray", type_name(q))
    if dtype is not None:
        dtype = float_dtype("dtype", dtype)
    elif out is None:
        dtype = q.dtype
    (values,) = _OP(
        [q.codes, q.scales, q.table, q.nested_scales, q.nested_table, q.nested_offset, out],
        (q.format, q.shape, q.block_size, dtype),
        stream,
        lambda: [reference.dequantize(q, dtype=dtype if out is None else out.dtype)],
    )
    return values


def _check(*arguments: Any) -> list[tuple[Shape, DType]]:
    *_parts, out, _format, shape, _block_size, dtype = arguments  # q has checked its own parts
    return [(shape, float_dtype("out", out.dtype) if dtype is None else dtype)]


def _plan(
    target: Target,
    codes: Rows,
    scales: Rows,
    table: Rows | None,
    nested_scales: Rows | None,
    nested_table: Rows | None,
    nested_offset: Rows | None,
    out: Rows,
    format: str,
    shape: Shape,
    block_size: int,
    dtype: DType | None,
) -> Launch:
    width, bits = per_vector(out.dtype), BITS[format]
    # A vector's codes come in one aligned load, and share one scale.
    fits = codes.phase % (width * bits // 8) == 0 and block_size % width == 0
    common: dict[str, Any] = {
        "grid": ceil_div(out.size, _THREADS * _IN_FLIGHT * width),
        "block": _THREADS,
        "codes": codes,
        "scales": scales,
        "out": out,
        "vectored": out.vectored if fits else 0,
    }
    if format == "int8":
        return _ROWWISE.variant(T=out.dtype).launch(**common)
    return _BLOCKWISE.variant(T=out.dtype, kBits=bits, Scale=scales.dtype).launch(
        table=table,
        nested_scales=nested_scales,
        nested_table=nested_table,
        nested_offset=nested_offset,
        log2_block_size=block_size.bit_length() - 1,
        **common,
    )


_THREADS = 256  # kThreads
_IN_FLIGHT = 4  # kInFlight
_NESTED = ("nested_scales", "nested_table", "nested_offset")
_BLOCKWISE = Kernel(
    CUDA_SRC / "dequantize.cu",
    "dequantize_blockwise",
    {
        "codes": "const u8*",
        "scales": "const Scale*",
        **dict.fromkeys(("table", *_NESTED), "const float*"),
        "out": "Rows<T>",
        "log2_block_size": "u32",
        "vectored": "i64",
    },
    variants=combinations(T=FLOATS, kBits=(4, 8), Scale=(FLOAT32, UINT8)),
    optional=_NESTED,
    overlaps=True,
)
_ROWWISE = Kernel(
    CUDA_SRC / "dequantize.cu",
    "dequantize_rowwise",
    {"codes": "const i8*", "scales": "const float*", "out": "Rows<T>", "vectored": "i64"},
    variants=combinations(T=FLOATS),
    overlaps=True,
)
_INPUTS = [Operand(f"q.{part}", optional=True) for part in PARTS]
_OP = Op(Signature(_INPUTS, [Operand("out", row_axis=-1)], _check, _plan))
