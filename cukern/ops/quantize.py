"""Floats to quantized arrays."""

from typing import Any

import numpy as np

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, log2
from cukern.ops.weight import Parts, part_operands
from cukern.quantized import QuantizedArray, known_block_size
from cukern.quantized.formats import FORMATS, absmax_format
from cukern.quantized.formats.absmax import Absmax
from cukern.quantized.formats.codebook import NF4
from cukern.quantized.formats.format import NESTED_BLOCK_SIZE
from cukern.runtime.declaration import Declaration, Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs, Scratch
from cukern.runtime.operands import Operand
from cukern.runtime.placement import with_native
from cukern.runtime.target import Target
from cukern.runtime.team import INDEXES, Team, index_for
from cukern.values import FLOAT32, FLOATS, Array, flag, require_dtype


def quantize(
    x: Array,
    format: str = "nf4",
    *,
    block_size: int = 64,
    nested: bool = False,
    stream: Any = None,
) -> QuantizedArray:
    """For each element, the code nearest to x / max|x| over its block; for int8, over its row.

    `format` is "nf4", "fp4", "dynamic8" or "int8". `nested` quantizes the scales too. A block that
    has a NaN or an infinity decodes to NaN throughout.
    """

    def run(x: Array) -> QuantizedArray:
        parts = _OP.run([x, *[None] * len(_PARTS)], (format, block_size, nested), stream)
        spec = FORMATS[format].spec(x.shape, block_size, nested)
        return QuantizedArray.assemble(spec, x.dtype, dict(zip(_PARTS, parts, strict=True)))

    return with_native("x", x, stream, run)


def _check(x: Layout, format: Absmax, block_size: int, nested: bool) -> Outputs:
    if format.per_row and nested:
        raise wrong_value("nested", f"False for {format.name}, which has no nested form", nested)
    require_dtype("x", x.dtype, *FLOATS)
    if format.per_row and not x.shape:
        raise wrong_value("x", f"at least one axis for {format.name}", f"shape {x.shape}")
    parts = format.spec(x.shape, block_size, nested).parts
    return [((parts[n].size,), parts[n].dtypes[0]) if n in parts else None for n in _PARTS]


def _reference(x: Array, format: Absmax, block_size: int, nested: bool) -> list[Array]:
    q = reference.quantize(x, format.name, block_size=block_size, nested=nested)
    return [q.parts.get(name) for name in _PARTS]


def _plan(
    target: Target,
    x: Rows,
    q: Parts,
    format: Absmax,
    block_size: int,
    nested: bool,
    scratch: Scratch,
) -> list[Launch]:
    codes, scales = q["codes"], q["scales"]
    if format.per_row:
        team = Team.of(ceil_div(x.columns * x.dtype.itemsize, _ROW_BYTES_A_THREAD), target)
        variant = _ROWWISE.variant(T=x.dtype, Index=index_for(x.columns))
        return [variant.launch(**team.geometry(x.count), x=x, codes=codes, scales=scales)]

    exact = scratch(scales.shape, FLOAT32) if nested else scales
    launches = [
        _BLOCKWISE.variant(T=x.dtype, Format=format.name.title()).launch(
            **_covering(x.size),
            x=x,
            vectored=x.vectored if x.dense or x.columns % _RUN == 0 else 0,
            log2_block_size=log2(block_size),
            codes=codes,
            scales=exact,
            table=q["table"],
        )
    ]
    if not nested:
        return launches

    sums = exact
    while sums is exact or sums.size > _THREADS * _RUN:
        geometry = _covering(sums.size)
        terms, sums = sums, scratch((geometry["grid"],), _FLOAT64)
        variant = _SUM_TILES.variant(Term=terms.dtype)
        launches.append(variant.launch(**geometry, terms=terms, count=terms.size, sums=sums))
    last = _QUANTIZE_SCALES.variant(Format="Dynamic8").launch(
        **_covering(exact.size),
        scales=exact,
        sums=sums,
        sum_count=sums.size,
        log2_block_size=log2(NESTED_BLOCK_SIZE),
        codes=scales,
        nested_scales=q["nested_scales"],
        table=q["nested_table"],
        offset=q["nested_offset"],
    )
    return [*launches, last]


def _covering(size: int) -> dict[str, Any]:
    """A block for each tile. An empty array has one too, to write its table."""
    return {"grid": max(ceil_div(size, _THREADS * _RUN), 1), "block": _THREADS}


def _declare(name: str, parameters: str, **variants: Any) -> Declaration:
    return built_in("quantize.cu", name, parameters, combinations(**variants))


_THREADS, _RUN = 256, 16  # kThreads and kRun
# The fastest over widths from 576 to 14336. At 32 or 128, some of them lose a third or more.
_ROW_BYTES_A_THREAD = 56
_FLOAT64 = np.dtype(np.float64)
_BLOCKWISE = _declare(
    "quantize_blockwise",
    "Rows<const T> x; i64 vectored; u32 log2_block_size; u8* codes; float* scales; float* table",
    T=FLOATS,
    Format=("Nf4", "Fp4", "Dynamic8"),
)
_SUM_TILES = _declare(
    "sum_tiles", "const Term* terms; i64 count; double* sums", Term=(FLOAT32, _FLOAT64)
)
_QUANTIZE_SCALES = _declare(
    "quantize_scales",
    """Rows<const float> scales; const double* sums; i64 sum_count; u32 log2_block_size;
    u8* codes; float* nested_scales; float* table; float* offset""",
    Format=("Dynamic8",),
)
_ROWWISE = _declare(
    "quantize_rowwise", "Rows<const T> x; i8* codes; float* scales", T=FLOATS, Index=INDEXES
)
_PARTS = NF4.part_names  # the other formats have some of these
_OP = Op(
    _BLOCKWISE,
    [Operand("x", row_axis=-1)],
    part_operands("q", NF4),
    options={"format": absmax_format, "block_size": known_block_size, "nested": flag},
    check=_check,
    plan=_plan,
    reference=_reference,
)
