"""A case as Python code."""

import ast
import inspect
import linecache
import math
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import numpy as np

from cukern.devices import download, place_of
from cukern.quantized import QuantizedArray, arguments_of
from cukern.testing.checks import check_case
from cukern.testing.samples import Recipe

_POSITIONAL = ("function", "reference", "arguments")


def write(
    caller: FrameType | None,
    function: Callable[..., Any],
    reference: Callable[..., Any],
    case: Mapping[str, Any],
    options: Mapping[str, Any],
) -> str:
    """A call of `check_case`, to run in the place of the call of `check` that `caller` is in."""
    written = _as_written(caller) if caller else {}

    def name(role: str, value: Callable[..., Any]) -> str:
        own = getattr(value, "__name__", "")
        return written.get(role) or (own if own.isidentifier() else role)

    defaults = check_case.__kwdefaults__ or {}
    lines = [f"{name('function', function)},", f"{name('reference', reference)},", "{"]
    lines += [f"    {key!r}: {spell(value)}," for key, value in case.items()]
    lines.append("},")
    for key, value in options.items():
        if (text := name(key, value) if callable(value) else spell(value)) != spell(defaults[key]):
            lines.append(f"{key}={text},")
    call = "testing.check_case(\n" + "".join(f"    {line}\n" for line in lines) + ")"
    needed = {"np.": "import numpy as np", "cukern.": "import cukern"}
    imports = [line for prefix, line in needed.items() if prefix in spell([case, options])]
    return "\n".join([*imports, "from cukern import testing", "", call])


def spell(value: Any) -> str:
    """An expression for `value`: its repr, where that is one."""
    if isinstance(value, Recipe):
        return f"testing.{value!r}"
    if isinstance(value, QuantizedArray):
        fields = (f"{n}={spell(v)}" for n, v in arguments_of(value).items() if v is not None)
        return f"cukern.QuantizedArray({', '.join(fields)})"
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return f"np.dtype({np.dtype(value).name!r})"
    if isinstance(value, np.generic):
        return f"{spell(value.dtype)}.type({spell(value.item())})"
    if place_of(value):
        items = spell(download(value).ravel().tolist())
        return f"np.array({items}, {value.dtype.name!r}).reshape({value.shape})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{spell(k)}: {spell(each)}" for k, each in value.items()) + "}"
    if type(value) in (list, tuple):
        items = ", ".join(map(spell, value))
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    return repr(value)


def _as_written(frame: FrameType) -> dict[str, str]:
    """The source of each argument of the call that `frame` is in. A lambda has no other name."""
    at = inspect.getframeinfo(frame, context=0).positions
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # the file has changed
        return {}
    for node in ast.walk(tree):
        if at and isinstance(node, ast.Call) and at[1::2] == (node.end_lineno, node.end_col_offset):
            given = dict(zip(_POSITIONAL, node.args, strict=False))
            given |= {each.arg: each.value for each in node.keywords if each.arg}
            unpacks = any(isinstance(each, ast.Starred) for each in node.args)
            if given.keys() >= set(_POSITIONAL) and not unpacks:
                return {name: ast.unparse(each) for name, each in given.items()}
    return {}
