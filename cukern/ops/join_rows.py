"""Several quantized arrays as one, for fused projections."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern import reference
from cukern.errors import import_extra, type_name, wrong_type, wrong_value
from cukern.geometry import ceil_div
from cukern.ops import blockwise
from cukern.quantized import PARTS, QuantizedArray, parts_for
from cukern.reference.join_rows import joined_block_size
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import VECTOR_BYTES
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.placement import common_device, cupy_stream
from cukern.runtime.signature import Operand, Signature
from cukern.tables import BITS
from cukern.values import FLOAT32, UINT8, require_dtype


def join_rows(arrays: Sequence[QuantizedArray], *, stream: Any = None) -> QuantizedArray:
    """The arrays, one after another along their first axis. Every row decodes to the same bits.

    They must agree in format, dtype, table and other axes. Nested scales are written out in full.
    """
    if (device := _check(arrays)) is not None:
        with import_extra("cupy").cuda.Device(device), cupy_stream(stream, device):
            return _join_on_gpu(arrays)
    if stream is not None:
        raise wrong_type("stream", "None with NumPy arrays", repr(stream))
    for i, q in enumerate(arrays):
        if q.table is not None and q.table.tobytes() != arrays[0].table.tobytes():
            raise wrong_value(f"arrays[{i}]", "the table of arrays[0]", "another")
    return reference.join_rows(arrays)


def _check(arrays: Sequence[QuantizedArray]) -> int | None:
    """Gives the number of their GPU, or None for the host."""
    if not isinstance(arrays, list | tuple):
        raise wrong_type("arrays", "a list of QuantizedArrays", type_name(arrays))
    if not arrays:
        raise wrong_value("arrays", "at least one", "an empty list")
    named, first = {f"arrays[{i}]": q for i, q in enumerate(arrays)}, arrays[0]
    for name, q in named.items():
        if not isinstance(q, QuantizedArray):
            raise wrong_type(name, "a QuantizedArray", type_name(q))
        if len(q.shape) < 2:
            raise wrong_value(name, "an array of rows", f"shape {q.shape}")
        if q.shape[1:] != first.shape[1:]:
            raise wrong_value(name, f"rows of shape {first.shape[1:]}", q.shape[1:])
        if q.format != first.format:
            raise wrong_value(name, f"format {first.format}", q.format)
        require_dtype(name, q.dtype, first.dtype)
    return common_device({name: q.codes for name, q in named.items()})


class Place(NamedTuple):
    """How one array goes into the joined one."""

    block_size: int
    nested_block_size: int
    joined_block_size: int
    starts_mid_byte: bool
    ends_mid_byte: bool


def _join_on_gpu(arrays: Sequence[QuantizedArray]) -> QuantizedArray:
    """One launch for each array, on the current stream."""
    first, block_size, cupy = arrays[0], joined_block_size(arrays), import_extra("cupy")
    shape = (sum(q.shape[0] for q in arrays), *first.shape[1:])
    parts = parts_for(first.format, shape, block_size, None)
    joined = QuantizedArray(
        format=first.format,
        shape=shape,
        dtype=first.dtype,
        block_size=block_size,
        **{name: cupy.empty(*part) for name, part in parts.items()},
    )
    per_byte, codes = 8 // BITS[first.format], joined.codes.view(UINT8)
    end = last_scale = 0
    for q in arrays:
        start, end = end, end + math.prod(q.shape)
        if q.format == "int8":
            count, sizes = q.scales.size, (1, 1, 1)
        else:
            count = ceil_div(end - start, block_size)
            sizes = (q.block_size, q.nested_block_size, block_size)
        place = Place(*sizes, bool(start % per_byte), bool(end % per_byte))
        outs = [
            codes[start // per_byte : ceil_div(end, per_byte)],
            joined.scales[last_scale : (last_scale := last_scale + count)],
            joined.table,
        ]
        _OP.run([*(getattr(q, name) for name in PARTS), first.table, *outs], (place,), None)
    return joined


def _plan(target: Target, *arguments: Any) -> Launch:
    *given, first_table, codes, scales, table, place = arguments
    parts = dict(zip(PARTS, given, strict=True))
    whole = not (place.starts_mid_byte or codes.phase or parts["codes"].phase)
    return _KERNEL.variant(Scale=parts["scales"].dtype).launch(
        grid=max(ceil_div(codes.size, _THREADS * VECTOR_BYTES), 1),
        block=_THREADS,
        **parts,
        **blockwise.sizes(place.block_size, place.nested_block_size),
        log2_joined_block_size=place.joined_block_size.bit_length() - 1,
        first_table=first_table,
        entries=table.size if table else 0,
        bytes=parts["codes"].size,
        vectored=(codes.size - place.ends_mid_byte) // VECTOR_BYTES * VECTOR_BYTES * whole,
        starts_mid_byte=place.starts_mid_byte,
        ends_mid_byte=place.ends_mid_byte,
        joined_codes=codes,
        joined_scales=scales,
        joined_table=table,
    )


_THREADS = 256  # kThreads
_KERNEL = built_in(
    "join_rows.cu",
    "join_rows",
    {
        "codes": "const void*",
        "scales": "const Scale*",
        **dict.fromkeys(("table", *blockwise.NESTED), "const float*"),
        **blockwise.SIZES,
        "log2_joined_block_size": "u32",
        "first_table": "const float*",
        "entries": "u32",
        "bytes": "i64",
        "vectored": "i64",
        "starts_mid_byte": "bool",
        "ends_mid_byte": "bool",
        "joined_codes": "Rows<u8>",
        "joined_scales": "Rows<float>",
        "joined_table": "float*",
    },
    variants=combinations(Scale=(FLOAT32, UINT8)),
    optional=("table", *blockwise.NESTED, "first_table", "joined_table"),
    overlaps=True,
)
_OP = Op(
    Signature(
        kernel=_KERNEL,
        inputs=[Operand(name, optional=True) for name in (*PARTS, "first_table")],
        outputs=[Operand(f"joined.{name}") for name in PARTS[:3]],
        settle=lambda place: place,
        check=lambda *arguments: [],  # _join_on_gpu cuts the outputs to fit
        plan=_plan,
        reference=None,
    )
)
