"""The dtypes, scalars and paths that cukern accepts."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import ml_dtypes
import numpy as np

from cukern.errors import type_name, wrong_type, wrong_value

Array: TypeAlias = Any
"""A NumPy array, a CuPy array, or another library's GPU array that supports DLPack."""
Updated: TypeAlias = Annotated[Array, "updated"]
"""An array that an op changes in place, and that is not among its results."""
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
BOOL: DType = np.dtype(np.bool_)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
FLOATS = (BFLOAT16, FLOAT16, FLOAT32)
FLOAT8S: dict[str, DType] = {
    kind: np.dtype(getattr(ml_dtypes, f"float8_{name}"))
    for kind, name in [
        ("E4M3", "e4m3fn"),
        ("E5M2", "e5m2"),
        ("E4M3FNUZ", "e4m3fnuz"),
        ("E5M2FNUZ", "e5m2fnuz"),
    ]
}
"""Those that a weight may have, by their names in safetensors. No op takes them as they are."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_REALS = (int, float, np.integer, np.floating, ml_dtypes.bfloat16)


def require_dtype(name: str, actual: DType, *allowed: DType) -> None:
    if actual not in allowed:
        raise wrong_type(name, "dtype " + " or ".join(map(str, dict.fromkeys(allowed))), actual)


def dtype_or_none(value: Any) -> DType | None:
    """The dtype that `value` names. NumPy itself would take None for float64."""
    try:
        return None if value is None else np.dtype(value)
    except (TypeError, ValueError):
        return None


def float_dtype(name: str, value: Any) -> DType:
    """`value` as one of the three floating-point dtypes."""
    dtype = dtype_or_none(value)
    if dtype is None:
        raise wrong_type(name, "a NumPy dtype such as ml_dtypes.bfloat16", repr(value))
    require_dtype(name, dtype, *FLOATS)
    return dtype


def float_dtype_or_none(name: str, value: Any) -> DType | None:
    return None if value is None else float_dtype(name, value)


def is_real(value: Any) -> bool:
    return isinstance(value, _REALS) and not isinstance(value, bool)


def real(name: str, value: Any) -> float:
    """`value` as a Python float; or as it is if it is an int, which may be too large to convert."""
    if not is_real(value):
        raise wrong_type(name, "a number", repr(value))
    return value if isinstance(value, int) else float(value)


def finite(name: str, value: Any) -> float:
    """`value` as a Python float, if it is a number within float32's range."""
    value = real(name, value)
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        raise wrong_value(name, "a finite float32", value)
    return float(value) + 0.0  # -0.0 equals 0.0 as a cache key, so it must act like it too


def between(name: str, value: Any, least: float, most: float) -> float:
    """`value` as a Python float, if it is a number from `least` to `most`."""
    if not least <= real(name, value) <= most:
        raise wrong_value(name, f"a number from {least:g} to {most:g}", value)
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise wrong_value(name, "one of " + ", ".join(choices), repr(value))
    return value


def flag(name: str, value: object) -> bool:
    if value is True or value is False or isinstance(value, np.bool_):
        return bool(value)
    raise wrong_type(name, "True or False", repr(value))


def as_path(name: str, value: object) -> Path:
    """`value` as an absolute path. If it names a link, so does the result."""
    if not isinstance(value, str | os.PathLike) or not isinstance(text := os.fspath(value), str):
        raise wrong_type(name, "a path", type_name(value))
    if not text or "\0" in text:
        raise wrong_value(name, "a path", repr(text) if text else "an empty string")
    path = Path(os.path.expanduser(text)).absolute()
    if ".." not in path.parts:
        return path
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))
