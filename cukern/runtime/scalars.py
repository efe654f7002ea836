"""A Python number to the bytes of a kernel's scalar. Nothing wraps or is reinterpreted."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import integer
from cukern.runtime import cpp
from cukern.values import DType, flag, real


def scalar_encoder(name: str, kind: str) -> Callable[[Any], bytes]:
    """For a number. It is quick for Python's own, since it may run in every call."""
    dtype = cpp.SCALARS[kind]
    checked = functools.partial(checked_scalar, name, dtype)
    if dtype.kind in "iu":
        pack, (low, high) = struct.Struct(dtype.char).pack, range_of(dtype)
        return lambda n: pack(n) if type(n) is int and low <= n <= high else checked(n)
    if dtype.char in "fd":
        pack, most = struct.Struct(dtype.char).pack, float(np.finfo(dtype).max)
        return lambda x: pack(x) if type(x) in (float, int) and abs(x) <= most else checked(x)
    return checked


def checked_scalar(name: str, dtype: DType, value: Any) -> bytes:
    if dtype.kind == "b":
        return struct.pack("?", flag(name, value))
    if dtype.kind in "iu":
        whole = integer(name, value, *range_of(dtype))
        return whole.to_bytes(dtype.itemsize, "little", signed=dtype.kind == "i")
    if isinstance(value, np.generic) and value.dtype == dtype:
        return value.tobytes()
    if dtype.kind == "c":
        is_complex = isinstance(value, complex | np.complexfloating)
        parts = (value.real, value.imag) if is_complex else (value, 0)
        return b"".join(checked_scalar(name, np.finfo(dtype).dtype, each) for each in parts)
    number = real(name, value)
    try:
        with np.errstate(over="ignore", under="ignore"):
            rounded = np.array(float(number)).astype(dtype)
        if all(is_a(rounded) == is_a(number) for is_a in (math.isinf, math.isnan)):
            return rounded.tobytes()
    except OverflowError:
        pass
    raise wrong_value(name, f"a number within the range of {dtype}", value)


@functools.cache
def range_of(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max
