"""Python values to the bytes of a kernel's parameters. Nothing wraps or is reinterpreted.

A struct is declared once, by its members in C++. From that come its layout, its encoder, and the
code by which the compiler proves that the kernel's struct is the same.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cukern import tracing
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import integer
from cukern.runtime import cpp
from cukern.values import DType, flag, real, require_dtype


class Pointer(NamedTuple):
    """Stands for an array's address, which each call fills in."""

    slot: int  # among the call's addresses
    dtype: DType
    phase: int


class Scalar(NamedTuple):
    """Stands for a scalar that each call fills in."""

    slot: int  # among the call's scalars
    dtype: DType


class Size(NamedTuple):
    """Stands for a traced integer, which each run of its trace fills in."""

    value: int
    dtype: DType


Holes = list[tuple[int, Pointer | Scalar | Size]]
"""What is filled in later, by its offset in the arguments."""
Encoder = Callable[[Any, int, Holes], bytes]
"""Takes a value and its offset, and adds to the holes."""


class _Struct(NamedTuple):
    template: list[str]
    members: dict[str, str]
    convert: Callable[[str, Any], Any] | None


_STRUCTS: dict[str, _Struct] = {}
_OFFSET_OF = """#ifdef __CUDACC_RTC__
#define CUKERN_OFFSET_OF(S, member) __INTADDR__(&((S*)0)->member)
#else
#define CUKERN_OFFSET_OF __builtin_offsetof
#endif"""


def declare_struct(
    name: str, members: str, convert: Callable[[str, Any], Any] | None = None
) -> None:
    """Declare a struct that kernels take, as in ("Span<T>", "T* data; int first, steps[2]").

    Its value is a dictionary of the members or an object that has them; or a value that
    `convert` makes plain numbers of. None is all zeros, and so is the rest of a short array.
    """
    name, template = cpp.split_template(name)
    declared = _Struct(template, cpp.declarations(members), convert)
    if _STRUCTS.setdefault(name, declared) != declared:
        raise wrong_value("name", "one that no other struct has", name)


def encoder(name: str, kind: str) -> Encoder:
    """For a value of the C++ type `kind`. Errors call it `name`."""
    if kind.endswith("]"):
        return _array_encoder(name, kind)
    if match := cpp.POINTER.fullmatch(kind):
        return functools.partial(_pointer, name, match[2])
    if kind not in cpp.SCALARS:
        return _struct_encoder(name, kind)
    dtype, encode_number = cpp.SCALARS[kind], scalar_encoder(name, kind)

    def encode(value: Any, offset: int, holes: Holes) -> bytes:
        if type(value) is tracing.Traced and dtype.kind in "iu":
            value = Size(integer(name, value, *_range_of(dtype)), dtype)
        elif type(value) is not Scalar:
            return encode_number(value)
        require_dtype(name, value.dtype, dtype)
        holes.append((offset, value))
        return bytes(dtype.itemsize)

    return encode


def with_sizes(data: bytes, holes: Holes) -> bytes:
    """`data` with the values of the Sizes among `holes`. In a trace, that is one `struct.pack`."""
    layout, pieces, end = "@", list[Any](), 0
    for start, hole in holes:
        if type(hole) is Size:
            layout += f"{start - end}s{hole.dtype.char}"
            pieces += data[end:start], hole.value
            end = start + hole.dtype.itemsize
    if not pieces:
        return data
    return tracing.call(struct.Struct(f"{layout}{len(data) - end}s").pack, *pieces, data[end:])


def scalar_encoder(name: str, kind: str) -> Callable[[Any], bytes]:
    """For a number. It is quick for Python's own, since it may run in every call."""
    dtype = cpp.SCALARS[kind]
    checked = functools.partial(checked_scalar, name, dtype)
    if dtype.kind in "iu":
        pack, (low, high) = struct.Struct(dtype.char).pack, _range_of(dtype)
        return lambda n: pack(n) if type(n) is int and low <= n <= high else checked(n)
    if dtype.char in "fd":
        pack, most = struct.Struct(dtype.char).pack, float(np.finfo(dtype).max)
        return lambda x: pack(x) if type(x) in (float, int) and abs(x) <= most else checked(x)
    return checked


def checked_scalar(name: str, dtype: DType, value: Any) -> bytes:
    if dtype.kind == "b":
        return struct.pack("?", flag(name, value))
    if dtype.kind in "iu":
        whole = integer(name, value, *_range_of(dtype))
        return whole.to_bytes(dtype.itemsize, "little", signed=dtype.kind == "i")
    number = real(name, value)
    try:
        with np.errstate(over="ignore", under="ignore"):
            rounded = np.array(float(number)).astype(dtype)
        if math.isfinite(rounded) or not math.isfinite(number):
            return rounded.tobytes()
    except OverflowError:
        pass
    raise wrong_value(name, f"a number within the range of {dtype}", value)


@functools.cache
def _range_of(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@functools.cache
def layout_of(kind: str) -> DType:
    """A dtype that has the size, the alignment and the members' offsets of a C++ type."""
    if kind.endswith("]"):
        element, _, length = kind[:-1].rpartition("[")
        return np.dtype((layout_of(element), (int(length),)))
    if kind.endswith("*") or kind in cpp.SCALARS:
        return cpp.SCALARS.get(kind, np.dtype(np.uint64))
    return np.dtype([(name, layout_of(each)) for name, each in _types(kind).items()], align=True)


def proofs(kind: str) -> Iterator[str]:
    """Code that compiles only if each struct in `kind` has just the declared members, in place."""
    if cpp.split_template(kind := kind.partition("[")[0])[0] not in _STRUCTS:
        return
    lines = [
        f'#line 1 "the Python declaration of {kind}"',
        f"inline void cukern_prove({cpp.in_full(kind)}& value) {{ using S = {cpp.in_full(kind)};",
        f"[[maybe_unused]] auto& [{', '.join(f'_{name}' for name in _types(kind))}] = value;",
        f"static_assert(sizeof(S) == {layout_of(kind).itemsize});",
    ]
    for name, member, offset in _members(kind):
        yield from proofs(member)
        element, bracket, length = cpp.in_full(member).partition("[")
        cast = f"static_cast<{element} (S::*){bracket}{length}>(&S::{name})"
        lines.append(f"static_assert(sizeof({cast}) && CUKERN_OFFSET_OF(S, {name}) == {offset});")
    yield from (_OFFSET_OF, "\n".join([*lines, "}"]))


def _types(kind: str) -> dict[str, str]:
    """Each member's type, with the struct's template arguments filled in."""
    name, arguments = cpp.split_template(kind)
    template = dict(zip(_STRUCTS[name].template, arguments, strict=True))
    return {member: cpp.fill(each, template) for member, each in _STRUCTS[name].members.items()}


def _members(kind: str) -> list[tuple[str, str, int]]:
    fields: Any = layout_of(kind).fields
    return [(name, member, fields[name][1]) for name, member in _types(kind).items()]


def _struct_encoder(name: str, kind: str) -> Encoder:
    size, convert = layout_of(kind).itemsize, _STRUCTS[cpp.split_template(kind)[0]].convert
    members = [(n, at, encoder(f"{name}.{n}", each)) for n, each, at in _members(kind)]
    names = _types(kind).keys()

    def encode(value: Any, offset: int, holes: Holes) -> bytes:
        if value is None:
            return bytes(size)
        value = convert(name, value) if convert else value
        if (is_dict := type(value) is dict) and value.keys() != names:
            raise wrong_type(name, f"the members {list(names)}", list(value))
        data = b""
        for member, at, encode_member in members:
            each = value[member] if is_dict else getattr(value, member)
            data = data.ljust(at, b"\0") + encode_member(each, offset + at, holes)
        return data.ljust(size, b"\0")

    recent = functools.lru_cache(8)(lambda value: encode(value, 0, []))  # divisors repeat
    return lambda value, *place: recent(value) if type(value) is int else encode(value, *place)


def _array_encoder(name: str, kind: str) -> Encoder:
    whole, encode_element = layout_of(kind), encoder(name, kind.rpartition("[")[0])
    step = whole.base.itemsize

    def encode(values: Any, offset: int, holes: Holes) -> bytes:
        integer(f"the length of {name}", len(values), 0, whole.shape[0])
        data = [encode_element(each, offset + i * step, holes) for i, each in enumerate(values)]
        return b"".join(data).ljust(whole.itemsize, b"\0")

    return encode


def _pointer(name: str, element: str, value: Any, offset: int, holes: Holes) -> bytes:
    """`value` is a Pointer, dense Rows or None."""
    if value is None:
        return bytes(8)
    if type(value) is not Pointer:
        if not hasattr(value, "dense"):
            raise wrong_type(name, "an array", type_name(value))
        if not value.dense and element != "void":
            raise wrong_value(name, "a dense array", f"rows {value.stride} elements apart")
        value = value.data
    if element != "void":
        dtype, count = cpp.element(element)
        require_dtype(name, value.dtype, dtype)
        if past := value.phase % (size := count * dtype.itemsize):
            raise wrong_value(name, f"an array on a {size}-byte boundary", f"one {past} past it")
    holes.append((offset, value))
    return bytes(8)


def _divisor(bits: int, name: str, value: int) -> dict[str, int]:
    """The magic number of cuda_src/common/rows.cuh. An empty array has 0, and divides nothing."""
    value = integer(name, value, 0, 2 ** (bits - 1) - 1)
    shift = (value - 1).bit_length()
    return {"value": value, "magic": value and -((-1 << bits - 1 + shift) // value), "shift": shift}


declare_struct("Divisor", "i64 value; u64 magic; u32 shift", functools.partial(_divisor, 64))
declare_struct("SmallDivisor", "int value; u32 magic, shift", functools.partial(_divisor, 32))
