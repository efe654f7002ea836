"""Python values to the bytes of a kernel's parameters. Nothing wraps or is reinterpreted."""

import functools
import math
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, integer
from cukern.runtime import cpp
from cukern.runtime.heads import Heads, Indexes
from cukern.runtime.layout import Rows
from cukern.values import DType, flag, real, require_dtype

_ROWS = re.compile(r"Rows<(?:const )?(\w+)>")
_HEADS = re.compile(r"Heads<(?:const )?(\w+)>")


class Word(NamedTuple):
    """Stands for a scalar that each call fills in, as it does an address."""

    slot: int


def word_encoder(name: str, kind: str) -> Callable[[Any], int]:
    """From a scalar to its `Word`. It is quick for a Python number, since every call runs it."""
    dtype = cpp.SCALARS[kind]

    def checked(value: Any) -> int:
        return int.from_bytes(_scalar(name, dtype, value), "little")

    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return lambda n: n if type(n) is int and low <= n <= high else checked(n)
    if dtype.char in "fd":
        pack, most = struct.Struct(dtype.char).pack, float(np.finfo(dtype).max)
        return lambda x: (
            int.from_bytes(pack(x), "little")
            if type(x) in (float, int) and abs(x) <= most
            else checked(x)
        )
    return checked


def encode_divisor(name: str, value: int) -> bytes:
    value = integer(name, value, 1, INT64_MAX)
    shift = (value - 1).bit_length()
    return struct.pack("qQI4x", value, -((-1 << 63 + shift) // value), shift)


def encode_small_divisor(name: str, value: int) -> bytes:
    value = integer(name, value, 1, 2**31 - 1)
    shift = (value - 1).bit_length()
    return struct.pack("3I", value, -((-1 << 31 + shift) // value), shift)


def encoder(name: str, kind: str) -> Callable[[Any], bytes]:
    """From a value to the C++ type `kind`, with a null in place of an array's address."""
    if match := cpp.POINTER.fullmatch(kind):
        return functools.partial(_pointer, name, match[2])
    if match := _ROWS.fullmatch(kind):
        return functools.partial(_strided, name, match[1])
    if match := _HEADS.fullmatch(kind):
        return functools.partial(_heads, name, match[1])
    if kind == "Indexes":
        return lambda value: bytes(value or Indexes(0, (0, 0), wide=False))
    if kind in cpp.SCALARS:
        dtype = cpp.SCALARS[kind]
        return lambda value: bytes(8) if isinstance(value, Word) else _scalar(name, dtype, value)
    if divisor := {"Divisor": encode_divisor, "SmallDivisor": encode_small_divisor}.get(kind):
        return functools.partial(divisor, name)
    return functools.partial(_mirrored, name, kind)


def _pointer(name: str, element: str, value: Any) -> bytes:
    if value is not None and element != "void" and not _rows(name, element, value).dense:
        raise wrong_value(name, "a dense array", f"rows {value.stride} elements apart")
    return bytes(8)


def _strided(name: str, element: str, value: Any) -> bytes:
    if value is None:
        return bytes(80)
    rows = _rows(name, element, value)
    head = struct.pack("8x3q", rows.number, rows.stride, rows.jump)
    if not rows.size:  # nothing will be divided
        return head + struct.pack("q16xq16x", rows.columns, rows.group)
    return head + encode_divisor(name, rows.columns) + encode_divisor(name, rows.group)


def _heads(name: str, element: str, value: Heads | None) -> bytes:
    if value is None:
        return bytes(32)
    require_dtype(name, value.dtype, cpp.SCALARS[element])
    return struct.pack("8x3q", *value.strides)


def _mirrored(name: str, kind: str, value: Any) -> bytes:
    """A struct of the kernel's own, from a Python class of the same name."""
    if type(value).__name__ != kind:
        raise wrong_type(name, f"a {kind}", type_name(value))
    return bytes(value)


def _scalar(name: str, dtype: DType, value: Any) -> bytes:
    if dtype.kind == "b":
        return struct.pack("?", flag(name, value))
    if dtype.kind in "iu":
        signed, count = dtype.kind == "i", 256**dtype.itemsize
        low = -count // 2 * signed
        whole = integer(name, value, low, low + count - 1)
        return whole.to_bytes(dtype.itemsize, "little", signed=signed)
    number = real(name, value)
    try:
        with np.errstate(over="ignore", under="ignore"):
            rounded = np.array(float(number)).astype(dtype)
        if math.isfinite(rounded) or not math.isfinite(number):
            return rounded.tobytes()
    except OverflowError:
        pass
    raise wrong_value(name, f"a number within the range of {dtype}", value)


def _rows(name: str, element: str, value: Any) -> Rows:
    if not isinstance(value, Rows):
        raise wrong_type(name, "an array", type_name(value))
    dtype, count = cpp.element(element)
    require_dtype(name, value.dtype, dtype)
    if past := value.phase % (alignment := count * dtype.itemsize):
        raise wrong_value(name, f"an array on a {alignment}-byte boundary", f"one {past} past it")
    return value
