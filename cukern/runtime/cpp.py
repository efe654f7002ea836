"""C++ types and template arguments, and the dtypes that they stand for."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from cukern.errors import wrong_type
from cukern.values import BFLOAT16, FLOAT16, DType, dtype_or_none

TemplateArgument: TypeAlias = DType | bool | int | str

# Short names, as in cuda_src/common/types.cuh. Any declaration may use them.
_SHORT = {
    "i8": "signed char",
    "u8": "unsigned char",
    "i16": "short",
    "u16": "unsigned short",
    "i32": "int",
    "u32": "unsigned int",
    "i64": "long long",
    "u64": "unsigned long long",
    "f16": "__half",
    "bf16": "__nv_bfloat16",
}
_CODES: dict[str, Any] = {
    "bool": "?",
    "float": "f4",
    "double": "f8",
    "f16": FLOAT16,
    "bf16": BFLOAT16,
    **{name: f"{name[0]}{int(name[1:]) // 8}" for name in _SHORT if name[0] in "iu"},
}
_SPELLINGS = {np.dtype(code): name for name, code in _CODES.items()}
_CODES |= {long: _CODES[short] for short, long in _SHORT.items()}
_CODES |= {
    f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_CODES |= {"char": "i1", "unsigned": "u4", "long": "l", "unsigned long": "L"}
_CODES |= {"size_t": np.uintp, "ptrdiff_t": np.intp, "half": FLOAT16, "nv_bfloat16": BFLOAT16}

SCALARS: dict[str, DType] = {name: np.dtype(code) for name, code in _CODES.items()}
_COMPONENTS = {"char": "i8", "uchar": "u8", "short": "i16", "ushort": "u16", "uint": "u32"}
VECTORS: dict[str, tuple[DType, int]] = {
    f"{name}{count}": (SCALARS[_COMPONENTS.get(name, name)], count)
    for names, counts in [
        ((*_COMPONENTS, "int", "float"), (2, 4)),
        (("double", "half", "__half", "nv_bfloat16", "__nv_bfloat16"), (2,)),
    ]
    for name in names
    for count in counts
}
"""CUDA's vector types, such as float4, each with the dtype and the number of its components."""

POINTER = re.compile(r"(const )?([\w ]+)\*")
_DECLARATION = re.compile(r"\s*([^;]+?)\s((?:[\w\[\]]+,\s+)*[\w\[\]]+);")


def tidy(kind: str) -> str:
    """One spelling of a parameter's type: "const T*" for "T const * __restrict__"."""
    element, star, after = kind.partition("*")
    words = [word for word in element.split() if word != "const"]
    const = "const " if star and "const" in element.split() else ""
    return const + " ".join(words) + star + re.sub(r"\b(const|__restrict_*)\b|\s", "", after)


def declarations(text: str) -> dict[str, str]:
    """Each name's type, in order, from C++ such as "const T* x; int first, steps[2]"."""
    types = {}
    for kind, names in _DECLARATION.findall(text + ";"):
        for name, bracket, length in (each.strip().partition("[") for each in names.split(",")):
            types[name] = tidy(kind) + bracket + length
    return types


def in_full(text: str) -> str:
    """`text` with the short names written out."""
    return re.sub(r"(?<![\w:])\w+", lambda word: _SHORT.get(word[0], word[0]), text)


def fill(text: str, template: Mapping[str, TemplateArgument]) -> str:
    """`text` with its template parameters replaced by their arguments."""
    return re.sub(r"\w+", lambda word: spell(template.get(word[0], word[0])), text)


def split_template(kind: str) -> tuple[str, list[str]]:
    """("Pair", ["int", "4"]) from "Pair<int, 4>"."""
    name, _, arguments = kind.removesuffix(">").partition("<")
    return name, [each.strip() for each in arguments.split(",") if each]


def template_argument(name: str, value: Any) -> TemplateArgument:
    """One value for each meaning. A string names a type in C++ or NumPy, or else is plain C++."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, str):
        return (SCALARS | {dtype.name: dtype for dtype in _SPELLINGS}).get(value, value)
    dtype = dtype_or_none(value) if isinstance(value, type | np.dtype) else None
    if dtype is not None and dtype in _SPELLINGS:
        return dtype
    raise wrong_type(name, "a real dtype, an integer, a bool or a string of C++", repr(value))


def spell(value: TemplateArgument) -> str:
    if isinstance(value, np.dtype):
        return _SPELLINGS[value]
    return str(value).lower() if isinstance(value, bool) else str(value)


def element(name: str) -> tuple[DType, int]:
    """The dtype of the arrays that a pointer to this type takes, and how many of it make one."""
    return VECTORS.get(name) or (SCALARS[name], 1)
