"""Floats to quantized arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div
from cukern.quantized import (
    NESTED_BLOCK_SIZE,
    PARTS,
    QuantizedArray,
    known_block_size,
    known_format,
    parts_for,
)
from cukern.runtime.declaration import Declaration, Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.placement import as_native
from cukern.runtime.signature import Operand, Signature
from cukern.runtime.team import INDEXES, Team, index_for
from cukern.values import FLOAT32, FLOATS, Array, DType, Shape, flag, require_dtype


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
    with as_native("x", x, stream) as x:
        parts = _OP.run([x, *[None] * len(PARTS)], (format, block_size, nested), stream)
    return QuantizedArray(
        format=format,
        shape=x.shape,
        dtype=x.dtype,
        block_size=x.shape[-1] if format == "int8" else block_size,
        **dict(zip(PARTS, parts, strict=True)),
    )


class Options(NamedTuple):
    format: str
    block_size: int
    nested: bool


def settle(format: Any, block_size: Any, nested: Any) -> Options:
    options = Options(
        known_format(format), known_block_size("block_size", block_size), flag("nested", nested)
    )
    if options.format == "int8" and options.nested:
        raise wrong_value("nested", "False for int8, which has no nested form", nested)
    return options


def _check(x: Layout, *arguments: Any) -> list[tuple[Shape, DType] | None]:
    format, block_size, nested = arguments[-1]
    require_dtype("x", x.dtype, *FLOATS)
    if format == "int8" and not x.shape:
        raise wrong_value("x", "at least one axis for int8", f"shape {x.shape}")
    parts = parts_for(format, x.shape, block_size, NESTED_BLOCK_SIZE if nested else None)
    return [parts.get(name) for name in PARTS]


def _reference(x: Array, *arguments: Any) -> list[Array]:
    q = reference.quantize(x, **arguments[-1]._asdict())
    return [getattr(q, name) for name in PARTS]


def _plan(
    target: Target,
    x: Rows,
    codes: Rows,
    scales: Rows,
    table: Rows | None,
    nested_scales: Rows | None,
    nested_table: Rows | None,
    nested_offset: Rows | None,
    options: Options,
    scratch: Callable[[Shape, DType], Rows],
) -> list[Launch]:
    if options.format == "int8":
        team = Team.of(ceil_div(x.columns * x.dtype.itemsize, _ROW_BYTES_A_THREAD), target)
        variant = _ROWWISE.variant(T=x.dtype, Index=index_for(x.columns))
        return [variant.launch(**team.geometry(x.number), x=x, codes=codes, scales=scales)]

    exact = scratch(scales.shape, FLOAT32) if options.nested else scales
    launches = [
        _BLOCKWISE.variant(T=x.dtype, Format=options.format.title()).launch(
            **_covering(x.size),
            x=x,
            vectored=x.vectored if x.dense or x.columns % _RUN == 0 else 0,
            log2_block_size=options.block_size.bit_length() - 1,
            codes=codes,
            scales=exact,
            table=table,
        )
    ]
    if not options.nested:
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
        log2_block_size=NESTED_BLOCK_SIZE.bit_length() - 1,
        codes=scales,
        nested_scales=nested_scales,
        table=nested_table,
        offset=nested_offset,
    )
    return [*launches, last]


def _covering(size: int) -> dict[str, Any]:
    """A block for each tile. An empty array has one too, to write its table."""
    return {"grid": max(ceil_div(size, _THREADS * _RUN), 1), "block": _THREADS}


def _declare(name: str, parameters: dict[str, str], **variants: Any) -> Declaration:
    return built_in(
        "quantize.cu", name, parameters, variants=combinations(**variants), overlaps=True
    )


_THREADS, _RUN = 256, 16  # kThreads and kRun
# The fastest over widths from 576 to 14336. At 32 or 128, some of them lose a third or more.
_ROW_BYTES_A_THREAD = 56
_FLOAT64 = np.dtype(np.float64)
_BLOCKWISE = _declare(
    "quantize_blockwise",
    {
        "x": "Rows<const T>",
        "vectored": "i64",
        "log2_block_size": "u32",
        "codes": "u8*",
        "scales": "float*",
        "table": "float*",
    },
    T=FLOATS,
    Format=("Nf4", "Fp4", "Dynamic8"),
)
_SUM_TILES = _declare(
    "sum_tiles",
    {"terms": "const Term*", "count": "i64", "sums": "double*"},
    Term=(FLOAT32, _FLOAT64),
)
_QUANTIZE_SCALES = _declare(
    "quantize_scales",
    {
        "scales": "Rows<const float>",
        "sums": "const double*",
        "sum_count": "i64",
        "log2_block_size": "u32",
        "codes": "u8*",
        **dict.fromkeys(("nested_scales", "table", "offset"), "float*"),
    },
    Format=("Dynamic8",),
)
_ROWWISE = _declare(
    "quantize_rowwise",
    {"x": "Rows<const T>", "codes": "i8*", "scales": "float*"},
    T=FLOATS,
    Index=INDEXES,
)
_OP = Op(
    Signature(
        kernel=_BLOCKWISE,
        inputs=[Operand("x", row_axis=-1)],
        outputs=[Operand(part) for part in PARTS],
        settle=settle,
        check=_check,
        plan=_plan,
        reference=_reference,
        needs_scratch=True,
    )
)
