"""The checks of what a `Kernel` is declared with."""

import inspect
import linecache
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.runtime import cpp
from cukern.runtime.declaration import Declaration, listed_combinations
from cukern.runtime.kernel.direct import LAUNCH_ARGUMENTS
from cukern.runtime.structs import Structs
from cukern.toolchain.discovery import PathLike, as_list
from cukern.toolchain.options import compose, values_of
from cukern.toolchain.source import Inline
from cukern.values import as_path

Variants = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

_RESERVED = (*LAUNCH_ARGUMENTS, "stream", "arch")
_WAIT = r"await_earlier_kernels|cudaGridDependencySynchronize|griddepcontrol\.wait"


def code_of(source: PathLike, name: str) -> Path | Inline:
    if not isinstance(source, str) or not ("\n" in source or "__global__" in source):
        return as_path("source", source)
    # Messages point into the Python file or the notebook cell, if the string stands there as it is.
    frame = inspect.currentframe()
    for _ in range(4):
        if not (frame := frame and frame.f_back):
            break
        file = frame.f_code.co_filename
        linecache.checkcache(file)
        before, found, _rest = "".join(linecache.getlines(file)).partition(source)
        if found:
            return Inline(source, name, file, 1 + before.count("\n"))
    return Inline(source, name, f"<{name}>", 1)


def options_of(extra: Sequence[str], fast_math: bool) -> tuple[str, ...]:
    """CuPy adds -ftz=true to whatever it compiles. A bundle must have it too, for the same bits."""
    if "false" in values_of("-ftz", extra):
        raise wrong_value("options", "no -ftz=false, which CuPy would override", list(extra))
    return compose(extra if fast_math else ["-ftz=true", *extra], fast_math)


def variants_of(variants: Variants) -> list[dict[str, cpp.TemplateArgument]]:
    listed = listed_combinations(variants)
    if not all(isinstance(each, Mapping) for each in listed):
        raise wrong_type("variants", "a mapping, or a list of them", repr(variants))
    if not listed or any(each.keys() != listed[0].keys() for each in listed):
        raise wrong_value("variants", "one or more, with the same template parameters", listed)
    return [
        {name: cpp.template_argument(name, each[name]) for name in listed[0]} for each in listed
    ]


def parameters_of(parameters: Mapping[str, str], template: Collection[str]) -> dict[str, str]:
    if not isinstance(parameters, Mapping):
        raise wrong_type("parameters", "a mapping from names to C++ types", type_name(parameters))
    names = [*parameters, *template]
    for name in names:
        if not isinstance(name, str) or name in _RESERVED or names.count(name) > 1:
            raise wrong_value("parameters", f"different names, none of {_RESERVED}", repr(name))
    for name, kind in parameters.items():
        if not isinstance(kind, str):
            raise wrong_type(name, 'a C++ type in a string, such as "const float*"', repr(kind))
    return {name: cpp.tidy(kind) for name, kind in parameters.items()}


def pointer_names(given: str | int | Collection[str | int]) -> tuple[str, ...]:
    """A position stands for the name that an undeclared parameter has."""
    return tuple(unnamed(each) if type(each) is int else each for each in as_list(given))


def unnamed(position: int) -> str:
    return f"arg{position}"


def structs_of(members: Mapping[str, str]) -> Structs:
    texts = [*members, *members.values()] if isinstance(members, Mapping) else [None]
    if not all(isinstance(each, str) for each in texts):
        raise wrong_type("structs", "a mapping from names to members in C++", repr(members))
    structs = Structs()
    for name, text in members.items():
        if not cpp.declarations(text):
            raise wrong_value("structs", f"the members of {name}", "none")
        structs.declare(name, text)
    return structs


def require_known_types(kernel: Declaration) -> None:
    for name, kind in (each for variant in kernel.variants for each in variant.types.items()):
        if not kernel.structs.knows(kind):
            expected = "a number, a vector such as float4, a struct of those, or a pointer to one"
            cure = "Write typedefs and lengths out, and list a struct's members in `structs`"
            raise wrong_type(name, expected, f"{kind!r}. {cure}")


def require_wait(kernel: Declaration) -> None:
    """A kernel that starts early and never waits would race with the one before it."""
    if not kernel.snapshot.mentions(_WAIT):
        expected = "a source that calls await_earlier_kernels(), of <cukern/dependent_launch.cuh>"
        raise wrong_value("dependent_launch", expected, "one that never waits")
