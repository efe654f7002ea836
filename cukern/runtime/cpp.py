"""C++ types and template arguments, and the dtypes that they stand for."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from cukern.errors import wrong_type, wrong_value
from cukern.values import BFLOAT16, E4M3, E8M0, FLOAT8S, FLOAT16, DType, dtype_or_none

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
    "__nv_fp8_e4m3": E4M3,
    "__nv_fp8_e5m2": FLOAT8S["E5M2"],
    "__nv_fp8_e8m0": E8M0,
    "::complex<float>": "c8",  # CuPy's
    "::complex<double>": "c16",
}
_SPELLINGS = {np.dtype(code): name for name, code in _CODES.items()}
_CODES |= {long: _CODES[short] for short, long in _SHORT.items()}
_CODES |= {
    f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_CODES |= {"char": "i1", "unsigned": "u4", "long": "l", "unsigned long": "L"}
_CODES |= {"size_t": np.uintp, "ptrdiff_t": np.intp, "half": FLOAT16, "nv_bfloat16": BFLOAT16}

_TEMPLATE_TYPES: dict[str, DType] = {name: np.dtype(code) for name, code in _CODES.items()}
_TEMPLATE_TYPES |= {dtype.name: dtype for dtype in _SPELLINGS}
# These are different types with one layout, so as template arguments they stay as they are written.
_CODES |= {
    f"{space}complex<{real}>": code
    for space in ("", "thrust::", "std::", "cuda::std::")
    for real, code in (("float", "c8"), ("double", "c16"))
}
_CODES |= {"cuComplex": "c8", "cuFloatComplex": "c8", "cuDoubleComplex": "c16"}
_CODES |= {f"std::{name}": code for name, code in _CODES.items() if name.endswith("_t")}
SCALARS: dict[str, DType] = {name: np.dtype(code) for name, code in _CODES.items()}

_COMPONENTS = {name: name for name in ("int", "long", "float", "double")}
_COMPONENTS |= {"char": "i8", "uchar": "u8", "short": "i16", "ushort": "u16", "uint": "u32"}
_COMPONENTS |= {"ulong": "unsigned long", "longlong": "i64", "ulonglong": "u64"}
VECTORS: dict[str, tuple[str, int]] = {
    **{f"{name}{n}": (kind, n) for name, kind in _COMPONENTS.items() for n in (1, 2, 3, 4)},
    **{f"{name}2": (name, 2) for name in ("half", "__half", "nv_bfloat16", "__nv_bfloat16")},
    **{
        name.replace("8_", f"8x{n}_"): (name, n)
        for name in SCALARS
        if name.startswith("__nv_fp8")
        for n in (2, 4)
    },
    "dim3": ("u32", 3),
}
"""CUDA's vector types, such as float4, each with the type and the number of its components."""

POINTER = re.compile(r"(const )?(?:volatile )?([\w :<>,-]+)\*")
_FIRST_DECLARATOR = re.compile(
    r"(.*?[\w>])([\s*]+(?:(?:const|__restrict_*)\b[\s*]*)*\w+\s*(\[.*)?)"
)
_DECLARATOR = re.compile(r"(.*?)(\w+)\s*(\[.*)?")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def tidy(kind: str) -> str:
    """One spelling of a parameter's type: "const T*" for "T const * __restrict__"."""
    element, star, after = kind.partition("*")
    words = [word for word in element.split() if word != "const"]
    const = "const " if star and "const" in element.split() else ""
    return const + " ".join(words) + star + re.sub(r"\b(const|__restrict_*)\b|\s", "", after)


def declarations(text: str) -> dict[str, str]:
    """Each name's type, in order, from C++ such as "const T* x; int first, steps[2]"."""
    types = {}
    for statement in " ".join(_COMMENT.sub(" ", text).split()).split(";"):
        if not (declarators := split_list(statement)):
            continue
        start = _FIRST_DECLARATOR.fullmatch(declarators[0])
        for declarator in (start[2] if start else "", *declarators[1:]):
            if not (start and (parts := _DECLARATOR.fullmatch(declarator))):
                raise wrong_value("structs", "members such as 'int n, at[2]'", repr(statement))
            types[parts[2]] = tidy(f"{start[1]} {parts[1]}") + (parts[3] or "").replace(" ", "")
    return types


def split_list(text: str) -> list[str]:
    """The items between those commas that are outside all brackets, less any comments."""
    items, depth = [""], 0
    for character in _COMMENT.sub("", text):
        depth += (character in "<(") - (character in ">)")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [each.strip() for each in items] if text.strip() else []


def in_full(text: str) -> str:
    """`text` with the short names written out."""
    return re.sub(r"(?<![\w:])\w+", lambda word: _SHORT.get(word[0], word[0]), text)


def fill(text: str, template: Mapping[str, TemplateArgument]) -> str:
    """`text` with its template parameters replaced by their arguments."""
    return re.sub(r"\w+", lambda word: spell(template.get(word[0], word[0])), text)


def split_template(kind: str) -> tuple[str, list[str]]:
    """("Pair", ["int", "4"]) from "Pair<int, 4>"."""
    name, _, arguments = kind.removesuffix(">").partition("<")
    return name, split_list(arguments)


def template_argument(name: str, value: Any) -> TemplateArgument:
    """One value for each meaning. A string names a type in C++ or NumPy, or else is plain C++."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, str):
        return _TEMPLATE_TYPES.get(value, value)
    dtype = dtype_or_none(value) if isinstance(value, type | np.dtype) else None
    if dtype is not None and dtype in _SPELLINGS:
        return dtype
    raise wrong_type(name, "a dtype of numbers, an integer, a bool or a string of C++", repr(value))


def spell(value: TemplateArgument) -> str:
    if isinstance(value, np.dtype):
        return _SPELLINGS[value]
    return str(value).lower() if isinstance(value, bool) else str(value)
