"""Quantized arrays to floats."""

from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from cukern import reference
from cukern.errors import type_name, wrong_type
from cukern.geometry import ceil_div
from cukern.ops import blockwise
from cukern.quantized import PARTS, QuantizedArray
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.tables import BITS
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
    arrays = [q.codes, q.scales, q.table, q.nested_scales, q.nested_table, q.nested_offset, out]
    scalars = (q.format, q.shape, q.block_size, q.nested_block_size, q.dtype, dtype)
    return _OP.run(arrays, scalars, stream)[0]


class Options(NamedTuple):
    """What a QuantizedArray has besides its parts, and the `dtype` argument."""

    format: str
    shape: Shape
    block_size: int
    nested_block_size: int
    dtype: DType
    requested: DType | None

    def dtype_for(self, out: Layout | Array | None) -> DType:
        if self.requested is not None:
            return self.requested
        return self.dtype if out is None else float_dtype("out", out.dtype)


def _settle(*scalars: Any) -> Options:
    options = Options(*scalars)
    if options.requested is None:
        return options
    return options._replace(requested=float_dtype("dtype", options.requested))


def _check(*arguments: Any) -> list[tuple[Shape, DType]]:
    *_parts, out, options = arguments  # the QuantizedArray has checked its own parts
    return [(options.shape, options.dtype_for(out))]


def _reference(*arguments: Any) -> list[Array]:
    *parts, out, options = arguments
    q = QuantizedArray(
        format=options.format,
        shape=options.shape,
        block_size=options.block_size,
        nested_block_size=options.nested_block_size,
        dtype=options.dtype_for(out),
        **dict(zip(PARTS, parts, strict=True)),
    )
    return [reference.dequantize(q)]


def plan(
    target: Target,
    codes: Rows,
    scales: Rows,
    table: Rows | None,
    nested_scales: Rows | None,
    nested_table: Rows | None,
    nested_offset: Rows | None,
    out: Rows,
    options: Options,
) -> Launch:
    width, bits = per_vector(out.dtype), BITS[options.format]
    # A vector's codes come in one aligned load, and share one scale.
    fits = codes.phase % (width * bits // 8) == 0 and options.block_size % width == 0
    common: dict[str, Any] = {
        "grid": ceil_div(out.size, _THREADS * width),
        "block": _THREADS,
        "codes": codes,
        "scales": scales,
        "out": out,
        "vectored": out.vectored if fits else 0,
    }
    if options.format == "int8":
        return _ROWWISE.variant(T=out.dtype).launch(**common)
    return _BLOCKWISE.variant(T=out.dtype, kBits=bits, Scale=scales.dtype).launch(
        table=table,
        nested_scales=nested_scales,
        nested_table=nested_table,
        nested_offset=nested_offset,
        **blockwise.sizes(options.block_size, options.nested_block_size),
        **common,
    )


_THREADS = 256  # kThreads
_BLOCKWISE = built_in(
    "dequantize.cu",
    "dequantize_blockwise",
    {
        "codes": "const u8*",
        "scales": "const Scale*",
        **dict.fromkeys(("table", *blockwise.NESTED), "const float*"),
        "out": "Rows<T>",
        **blockwise.SIZES,
        "vectored": "i64",
    },
    variants=combinations(T=FLOATS, kBits=(4, 8), Scale=(FLOAT32, UINT8)),
    optional=blockwise.NESTED,
    overlaps=True,
)
_ROWWISE = built_in(
    "dequantize.cu",
    "dequantize_rowwise",
    {"codes": "const i8*", "scales": "const float*", "out": "Rows<T>", "vectored": "i64"},
    variants=combinations(T=FLOATS),
    overlaps=True,
)
_OP = Op(
    Signature(
        kernel=_BLOCKWISE,
        inputs=[Operand(f"q.{part}", optional=True) for part in PARTS],
        outputs=[Operand("out", row_axis=-1)],
        settle=_settle,
        check=_check,
        plan=plan,
        reference=_reference,
    )
)
