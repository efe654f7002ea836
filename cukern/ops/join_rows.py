"""Several quantized arrays as one, for fused projections."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cukern import emulator, reference
from cukern.errors import import_extra, type_name, wrong_type, wrong_value
from cukern.geometry import ceil_div, log2
from cukern.ops.repack import copy
from cukern.ops.weight import Parts, WeightKernel, part_operands
from cukern.quantized import QuantizedArray, parts_of
from cukern.quantized.formats import ABSMAX
from cukern.quantized.formats.format import Format, Spec
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import VECTOR_BYTES, Rows
from cukern.runtime.op import Op, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.placement import common_device, run_on
from cukern.values import UINT8, Array, require_dtype


def join_rows(arrays: Sequence[QuantizedArray], *, stream: Any = None) -> QuantizedArray:
    """The arrays, one after another along their first axis. Every row decodes to the same bits.

    They must agree in format, dtype and other axes, and in any table or shuffled groups. Nested
    scales are written out in full.
    """
    if (device := check_joinable("arrays", arrays)) is not None:
        return run_on(device, stream, lambda _: join_by_kernel(arrays, import_extra("cupy").empty))
    if stream is not None:
        raise wrong_type("stream", "None with NumPy arrays", repr(stream))
    for i, q in enumerate(arrays):
        for name, part in parts_of(q).items():
            if q.spec.parts[name].common and part.tobytes() != arrays[0].parts[name].tobytes():
                raise wrong_value(f"arrays[{i}]", f"the {name} of arrays[0]", "another")
    if emulation := emulator.CURRENT.get():
        return join_by_kernel(arrays, emulation.allocate)
    return reference.join_rows(arrays)


def check_joinable(label: str, arrays: Sequence[QuantizedArray]) -> int | None:
    """Gives the number of their GPU, or None for the host."""
    if not isinstance(arrays, list | tuple):
        raise wrong_type(label, "a list of QuantizedArrays", type_name(arrays))
    if not arrays:
        raise wrong_value(label, "at least one", "an empty list")
    named, first = {f"{label}[{i}]": q for i, q in enumerate(arrays)}, arrays[0]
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
    first.spec.format.joined_spec(arrays)
    return common_device({name: q.codes for name, q in named.items()})


def join_by_kernel(arrays: Sequence[QuantizedArray], empty: Callable[..., Array]) -> QuantizedArray:
    """On the current stream, into parts that `empty` allocates."""
    spec = arrays[0].spec.format.joined_spec(arrays)
    return (_join_absmax if spec.format in ABSMAX else _join_parts)(arrays, spec, empty)


def _join_parts(
    arrays: Sequence[QuantizedArray], spec: Spec, empty: Callable[..., Array]
) -> QuantizedArray:
    """One launch for each part of each array."""
    first = arrays[0]
    parts = {n: empty(spec.parts[n].size, part.dtype) for n, part in parts_of(first).items()}
    for name, joined in parts.items():
        if spec.parts[name].common:
            copy(first.parts[name], out=joined)
            for q in arrays[1:]:
                _GROUPS_OP.run([q.parts[name], joined], (), None)
            continue
        end = 0
        for q in arrays:
            start, end = end, end + q.spec.parts[name].size
            copy(q.parts[name], (end - start,), out=joined[start:end])
    return QuantizedArray.assemble(spec, first.dtype, parts)


def _join_absmax(
    arrays: Sequence[QuantizedArray], spec: Spec, empty: Callable[..., Array]
) -> QuantizedArray:
    """One launch for each array."""
    first, format = arrays[0], spec.format
    parts = {name: empty(part.size, part.dtypes[0]) for name, part in spec.parts.items()}
    joined = QuantizedArray.assemble(spec, first.dtype, parts)
    per_byte, codes = 8 // format.bits, joined.codes.view(UINT8)
    end = last_scale = 0
    for q in arrays:
        start, end = end, end + math.prod(q.shape)
        count = spec._replace(shape=q.shape).parts["scales"].size
        outs = [
            codes[start // per_byte : ceil_div(end, per_byte)],
            joined.scales[last_scale : (last_scale := last_scale + count)],
            joined.table,
        ]
        split = q.block_size // spec.block_size if spec.block_size else 1
        options = (q.spec, split, bool(start % per_byte), bool(end % per_byte))
        _op(format).run([*q.parts.values(), first.table, *outs], options, None)
    return joined


def _plan(
    q: Parts,
    first_table: Rows | None,
    codes: Rows,
    scales: Rows,
    table: Rows | None,
    spec: Spec,
    split: int,
    starts_mid_byte: bool,
    ends_mid_byte: bool,
) -> Launch:
    whole = not (starts_mid_byte or codes.phase or q["codes"].phase)
    return _KERNEL.launch(
        spec,
        q,
        grid=max(ceil_div(codes.size, _THREADS * VECTOR_BYTES), 1),
        block=_THREADS,
        log2_split=log2(split),
        table=q.get("table"),
        first_table=first_table,
        entries=table.size if table else 0,
        bytes=q["codes"].size,
        vectored=(codes.size - ends_mid_byte) // VECTOR_BYTES * VECTOR_BYTES * whole,
        starts_mid_byte=starts_mid_byte,
        ends_mid_byte=ends_mid_byte,
        joined_codes=codes,
        joined_scales=scales,
        joined_table=table,
    )


@functools.cache
def _op(format: Format) -> Op:
    return Op(
        _KERNEL.declaration(format),
        [*part_operands("q", format), Operand("first_table", optional=True)],
        [Operand("codes"), Operand("scales"), Operand("table")],
        options=dict.fromkeys(("spec", "split", "starts_mid_byte", "ends_mid_byte"), unchecked),
        check=lambda: [],  # _join_absmax slices the outputs to fit
        plan=_plan,
    )


_THREADS = 256  # kThreads
_KERNEL = WeightKernel(
    "join_rows.cu",
    "join_rows",
    """u32 log2_split; const float* table; const float* first_table; u32 entries;
    i64 bytes, vectored; bool starts_mid_byte, ends_mid_byte;
    Rows<u8> joined_codes; Rows<float> joined_scales; float* joined_table""",
    formats=ABSMAX,
    optional=("table", "first_table", "joined_table"),
)
_JOIN_GROUPS = built_in("join_rows.cu", "join_groups", "const u16* groups; Rows<u16> joined")
_GROUPS_OP = Op(
    _JOIN_GROUPS,
    [Operand("groups")],
    [Operand("joined", updated=True)],
    check=lambda: [],
    plan=lambda groups, joined: _JOIN_GROUPS.variant().launch(
        grid=ceil_div(joined.size, _THREADS), block=_THREADS, groups=groups, joined=joined
    ),
)
