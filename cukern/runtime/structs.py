"""Python values to the bytes of a kernel's parameters.

A struct is declared once, by its members in C++. From that come its layout, its encoder, and the
code by which the compiler proves that the kernel's struct is the same.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern import tracing
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import integer
from cukern.runtime import cpp
from cukern.runtime.scalars import range_of, scalar_encoder
from cukern.toolchain.source import declaration_marker
from cukern.values import FLOAT32, FLOAT64, DType, require_dtype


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


class Member(NamedTuple):
    name: str
    kind: str
    offset: int


class _Struct(NamedTuple):
    template: list[str]
    members: dict[str, str]
    convert: Callable[[str, Any], Any] | None


class _Layout(NamedTuple):
    dtype: DType
    """It has the type's size, and its members' offsets."""
    alignment: int
    members: Sequence[Member] = ()


_MOST_ALIGNED = 16  # as far as CUDA aligns its vector types, and a Pointer's phase tells
_ALIGNAS = re.compile(r"(?:alignas|__align__)\((\d+)\) ")
_ARRAY = re.compile(r"([^[]*)\[(\d+)[uUlL]*\](.*)")
_OFFSET_OF = """#ifdef __CUDACC_RTC__
#define CUKERN_OFFSET_OF(S, member) __INTADDR__(&((S*)0)->member)
#else
#define CUKERN_OFFSET_OF __builtin_offsetof
#endif"""


class Structs:
    """Declared structs, and the layout and encoding of any C++ type that is made of them."""

    def __init__(self) -> None:
        self._declared: dict[str, _Struct] = {}
        self._layouts: dict[str, _Layout] = {}

    def declare(
        self, name: str, members: str, convert: Callable[[str, Any], Any] | None = None
    ) -> None:
        """Declare a struct that kernels take, as in ("Span<T>", "T* data; int first, steps[2]").

        Its value is a dictionary of the members or an object that has them; or a value that
        `convert` makes plain numbers of. None is all zeros, and so is the rest of a short array.
        """
        name, template = cpp.split_template(name)
        declared = _Struct(template, cpp.declarations(members), convert)
        if self._declared.setdefault(name, declared) != declared:
            raise wrong_value("name", "one that no other struct has", name)

    def knows(self, kind: str, within: Sequence[str] = ()) -> bool:
        """Whether it can encode a value of this type. `within` are the structs that hold it."""
        if array := split_array(kind):
            return self.knows(array[0], within)
        if pointer := cpp.POINTER.fullmatch(kind):
            return pointer[2] in ("void", *within) or self.knows(pointer[2], within)
        if kind in cpp.SCALARS or kind in cpp.VECTORS:
            return True
        name, arguments = cpp.split_template(kind)
        if kind in within or name not in self._declared:
            return False
        return len(arguments) == len(self._declared[name].template) and all(
            self.knows(each, (*within, kind)) for _, each, _ in self._fields(kind)
        )

    def members(self, kind: str) -> Sequence[Member]:
        """Those of a struct or a vector. Other types have none."""
        return self._layout(kind).members

    def dtypes_for(self, element: str) -> tuple[DType, ...]:
        """Those of the arrays that a pointer to this type takes."""
        if element not in cpp.VECTORS:
            return (self._layout(element).dtype,)
        component, count = cpp.VECTORS[element]
        dtype = cpp.SCALARS[component]
        is_complex = count == 2 and dtype in (FLOAT32, FLOAT64)  # cuComplex is a float2
        return (dtype, np.result_type(dtype, np.complex64)) if is_complex else (dtype,)

    def encoder(self, name: str, kind: str) -> Encoder:
        """For a value of the C++ type `kind`. Errors call it `name`."""
        if array := split_array(kind):
            return self._array_encoder(name, *array)
        if pointer := cpp.POINTER.fullmatch(kind):
            if pointer[2] == "void":
                return functools.partial(_pointer, name, (), 1)
            alignment = self._layout(pointer[2]).alignment
            return functools.partial(_pointer, name, self.dtypes_for(pointer[2]), alignment)
        return (
            _number_encoder(name, kind) if kind in cpp.SCALARS else self._struct_encoder(name, kind)
        )

    def proofs(self, kind: str, within: Sequence[str] = ()) -> Iterator[str]:
        """Code that compiles only if each struct in `kind` has just the declared layout."""
        kind = kind.partition("[")[0]
        kind = pointer[2] if (pointer := cpp.POINTER.fullmatch(kind)) else kind
        if kind in within or cpp.split_template(kind)[0] not in self._declared:
            return
        (dtype, alignment, members), full = self._layout(kind), cpp.in_full(kind)
        lines = [
            declaration_marker(kind),
            f"inline void cukern_prove({full}& value) {{ using S = {full};",
            f"[[maybe_unused]] auto& [{', '.join(f'_{each.name}' for each in members)}] = value;",
            f"static_assert(sizeof(S) == {dtype.itemsize} && alignof(S) == {alignment});",
        ]
        for name, member, offset in members:
            yield from self.proofs(member, (*within, kind))
            element, bracket, lengths = cpp.in_full(member).partition("[")
            copy = f"auto{'&' * bool(bracket)} copy = value.{name};"  # sheds const and __restrict__
            takes = f"void (*)({element} (*){bracket}{lengths})"  # no other type converts to this
            same = f"static_cast<{takes}>((void (*)(decltype(&copy)))0)"
            lines.append(f"{{ [[maybe_unused]] {copy} static_assert(sizeof({same})); }}")
            lines.append(f"static_assert(CUKERN_OFFSET_OF(S, {name}) == {offset});")
        yield from (_OFFSET_OF, "\n".join([*lines, "}"]))

    def _fields(self, kind: str) -> Iterator[tuple[str, str, int]]:
        """Each member's name, its type with any template arguments filled in, and its alignas."""
        if kind in cpp.VECTORS:
            component, count = cpp.VECTORS[kind]
            whole = min(count * cpp.SCALARS[component].itemsize, _MOST_ALIGNED)
            alignments = [1 if count == 3 else whole, 1, 1, 1]
            yield from zip("xyzw"[:count], [component] * count, alignments, strict=False)
            return
        name, arguments = cpp.split_template(kind)
        template = dict(zip(self._declared[name].template, arguments, strict=True))
        for member, declared in self._declared[name].members.items():
            aligned = _ALIGNAS.search(filled := cpp.fill(declared, template))
            yield member, _ALIGNAS.sub("", filled), int(aligned[1]) if aligned else 1

    def _layout(self, kind: str) -> _Layout:
        if kind not in self._layouts:
            self._layouts[kind] = self._lay_out(kind)
        return self._layouts[kind]

    def _lay_out(self, kind: str) -> _Layout:
        if array := split_array(kind):
            element = self._layout(array[0])
            return _Layout(np.dtype((element.dtype, array[1:])), element.alignment)
        if kind.endswith("*") or kind in cpp.SCALARS:
            dtype = cpp.SCALARS.get(kind, np.dtype(np.uint64))
            return _Layout(dtype, dtype.itemsize)
        members, end, widest = [], 0, 1
        for name, member, least in self._fields(kind):
            alignment = max((own := self._layout(member)).alignment, least)
            members.append(Member(name, member, offset := end + -end % alignment))
            end, widest = offset + own.dtype.itemsize, max(widest, alignment)
        names, kinds, offsets = zip(*members, strict=True)
        fields: Any = {"names": names, "offsets": offsets, "itemsize": end + -end % widest}
        fields["formats"] = [self._layout(each).dtype for each in kinds]
        return _Layout(np.dtype(fields), widest, members)

    def _struct_encoder(self, name: str, kind: str) -> Encoder:
        size = self._layout(kind).dtype.itemsize
        declared = self._declared.get(cpp.split_template(kind)[0])  # None for a vector type
        convert = declared and declared.convert
        members = [(n, at, self.encoder(f"{name}.{n}", each)) for n, each, at in self.members(kind)]
        names = dict.fromkeys(each.name for each in self.members(kind)).keys()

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

    def _array_encoder(self, name: str, element: str, length: int) -> Encoder:
        step, encode_element = self._layout(element).dtype.itemsize, self.encoder(name, element)

        def encode(values: Any, offset: int, holes: Holes) -> bytes:
            integer(f"the length of {name}", len(values), 0, length)
            data = [encode_element(each, offset + i * step, holes) for i, each in enumerate(values)]
            return b"".join(data).ljust(length * step, b"\0")

        return encode


OWN = Structs()
"""Those of cukern's kernels. A user's Kernel has its own."""
declare_struct = OWN.declare


def split_array(kind: str) -> tuple[str, int] | None:
    """("int[3]", 2) from "int[2][3]"."""
    array = _ARRAY.fullmatch(kind)
    return (array[1] + array[3], int(array[2])) if array else None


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


def _number_encoder(name: str, kind: str) -> Encoder:
    dtype, encode_number = cpp.SCALARS[kind], scalar_encoder(name, kind)

    def encode(value: Any, offset: int, holes: Holes) -> bytes:
        if type(value) is tracing.Traced and dtype.kind in "iu":
            value = Size(integer(name, value, *range_of(dtype)), dtype)
        elif type(value) is not Scalar:
            return encode_number(value)
        require_dtype(name, value.dtype, dtype)
        holes.append((offset, value))
        return bytes(dtype.itemsize)

    return encode


def _pointer(
    name: str, dtypes: Sequence[DType], alignment: int, value: Any, offset: int, holes: Holes
) -> bytes:
    """`value` is a Pointer, dense Rows or None. A pointer to void has no `dtypes`."""
    if value is None:
        return bytes(8)
    if type(value) is not Pointer:
        if not hasattr(value, "dense"):
            raise wrong_type(name, "an array", type_name(value))
        if not value.dense and dtypes:
            raise wrong_value(name, "a dense array", f"rows {value.stride} elements apart")
        value = value.data
    if dtypes:
        require_dtype(name, value.dtype, *dtypes)
        if past := value.phase % alignment:
            expected = f"an array on a {alignment}-byte boundary"
            raise wrong_value(name, expected, f"one {past} past it")
    holes.append((offset, value))
    return bytes(8)


def _divisor(bits: int, name: str, value: int) -> dict[str, int]:
    """The magic number of cuda_src/common/rows.cuh. An empty array has 0, and divides nothing."""
    value = integer(name, value, 0, 2 ** (bits - 1) - 1)
    shift = (value - 1).bit_length()
    return {"value": value, "magic": value and -((-1 << bits - 1 + shift) // value), "shift": shift}


declare_struct("Divisor", "i64 value; u64 magic; u32 shift", functools.partial(_divisor, 64))
declare_struct("SmallDivisor", "int value; u32 magic, shift", functools.partial(_divisor, 32))
