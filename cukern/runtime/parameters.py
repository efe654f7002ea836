"""Python values to the bytes of a kernel's parameters. Nothing wraps or is reinterpreted."""

import re
import struct
from typing import Any

import numpy as np

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, integer
from cukern.runtime.layout import Rows
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, DType, finite, flag, require_dtype

# The names are those of cuda_src/numeric.cuh.
_INTEGERS: dict[str, DType] = {
    name: np.dtype(f"{name[0]}{int(name[1:]) // 8}")
    for name in ("i8", "u8", "u16", "i32", "u32", "i64", "u64")
}
_DTYPES = {"bf16": BFLOAT16, "f16": FLOAT16, "float": FLOAT32, **_INTEGERS}
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_POINTER = re.compile(r"(?:const )?(\w+)\*")
_ROWS = re.compile(r"Rows<(?:const )?(\w+)>")


def spell(value: DType | bool | int) -> str:
    """A template argument in C++."""
    return _TYPE_NAMES[value] if isinstance(value, np.dtype) else str(value).lower()


def encode_divisor(name: str, value: int) -> bytes:
    value = integer(name, value, 1, INT64_MAX)
    shift = (value - 1).bit_length()
    return struct.pack("qQI4x", value, -(-(2 ** (63 + shift)) // value), shift)


def is_array(kind: str) -> bool:
    """Whether the type begins with an address, which each launch fills in."""
    return bool(_POINTER.fullmatch(kind) or _ROWS.fullmatch(kind))


def encode(name: str, kind: str, value: Any) -> bytes:
    """`value` as the C++ type `kind`, with a null in place of an array's address."""
    if match := _POINTER.fullmatch(kind):
        if value is not None and match[1] != "void" and not _rows(name, match[1], value).dense:
            raise wrong_value(name, "a dense array", f"rows {value.stride} elements apart")
        return bytes(8)
    if match := _ROWS.fullmatch(kind):
        if value is None:
            return bytes(80)
        rows = _rows(name, match[1], value)
        head = struct.pack("8x3q", rows.number, rows.stride, rows.jump)
        return head + encode_divisor(name, rows.columns) + encode_divisor(name, rows.group)
    if kind in _INTEGERS:
        limits = np.iinfo(_INTEGERS[kind])
        return np.array(integer(name, value, limits.min, limits.max), _INTEGERS[kind]).tobytes()
    if kind == "float":
        return struct.pack("f", finite(name, value))
    if kind == "bool":
        return struct.pack("?", flag(name, value))
    if kind == "Divisor":
        return encode_divisor(name, value)
    if type(value).__name__ == kind:  # a struct of the kernel's own, mirrored by a Python class
        return bytes(value)
    raise wrong_type(name, f"a {kind}", type_name(value))


def _rows(name: str, element: str, value: Any) -> Rows:
    if not isinstance(value, Rows):
        raise wrong_type(name, "an array", type_name(value))
    require_dtype(name, value.dtype, _DTYPES[element])
    return value
