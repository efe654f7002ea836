"""Calls whose arguments or results hold tensors inside other things: in lists, or quantized.

A registered op takes and gives flat lists of tensors. So a value is split into its tensors and its
outline, which has all else, and the tensors' shapes and dtypes. An outline is made of tuples,
strings and numbers: `torch.compile` takes it as a constant, and JSON can carry it.
"""

import contextvars
import functools
import json
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from cukern import emulator
from cukern.quantized import QuantizedArray, parts_of
from cukern.runtime.tensors import Tensor, dtype_name
from cukern.torch.quantized import QuantizedTensor
from cukern.torch.views import as_tensor, native_option, with_arrays

Outline = Any


def split(value: Any, found: list[Tensor]) -> Outline:
    """The outline of `value`. Its tensors go to `found`. A compiler specializes on their sizes."""
    if isinstance(value, torch.Tensor):
        found.append(value)
        return "tensor", dtype_name(value.dtype), tuple(map(operator.index, value.shape))
    if isinstance(value, QuantizedArray):
        value = QuantizedTensor.from_array(value)
    if isinstance(value, QuantizedTensor):
        fields = value.format, value.shape, value.dtype, value.block_size, value.parts
        return "quantized", split((*fields, value.nested_block_size), found)
    if isinstance(value, dict):
        return "dict", tuple([(name, split(each, found)) for name, each in value.items()])
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, tuple([split(each, found) for each in value])
    if isinstance(value, torch.dtype):
        return "dtype", dtype_name(value)
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return "constant", operator.index(value)
    return "constant", value


def join(outline: Outline, found: Iterator[Tensor]) -> Any:
    """The value that `split` took apart."""
    kind, content = outline[0], outline[1]
    if kind == "tensor":
        return next(found)
    if kind == "quantized":
        return QuantizedTensor(*join(content, found))
    if kind == "dict":
        return {name: join(each, found) for name, each in content}
    if kind == "dtype":
        return getattr(torch, content)
    if kind == "constant":
        return content
    items = [join(each, found) for each in content]
    return items if kind == "list" else tuple(items)


def to_text(outline: Outline) -> str:
    """NumPy's arrays and numbers become Python's, and its dtypes their names."""

    def plain(value: Any) -> Any:
        return (
            value.tolist() if isinstance(value, np.ndarray | np.generic) else np.dtype(value).name
        )

    return json.dumps(outline, default=plain)


def run(
    function: Callable[..., Any], arguments: Mapping[str, Any], written: Collection[str] = ()
) -> Any:
    """One of cukern's functions, with tensors in place of arrays throughout."""
    given: dict[str, Tensor] = {}
    getters = {name: _getter(name, value, given) for name, value in arguments.items()}

    def work(views: Mapping[str, Any]) -> Any:
        outs = {id(views[name]): given[name] for name in written if name in given}
        result = function(**{name: get(views) for name, get in getters.items()})
        return _with_tensors(result, lambda a: outs[id(a)] if id(a) in outs else as_tensor(a))

    return with_arrays(given, work, written)


@functools.lru_cache(maxsize=1024)
def result_outline(function: Callable[..., Any], arguments: str) -> Outline:
    """By a dry run, on arrays whose memory is never touched. `arguments` is an outline's text."""
    outline, context = json.loads(arguments), contextvars.copy_context()
    context.run(emulator.CURRENT.set, emulator.start()._replace(dry=True))
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        blanks = (as_tensor(np.zeros(shape, dtype)) for dtype, shape in tensors_in(outline))
        return split(context.run(run, function, join(outline, blanks)), [])


def tensors_in(outline: Outline) -> Iterator[tuple[str, Any]]:
    """The name of each tensor's dtype, and its shape."""
    kind, content = outline[:2]
    if kind == "tensor":
        yield content, outline[2]
    elif kind == "quantized":
        yield from tensors_in(content)
    elif kind in ("dict", "list", "tuple"):
        for each in content:
            yield from tensors_in(each[1] if kind == "dict" else each)


def _getter(name: str, value: Any, given: dict[str, Tensor]) -> Callable[[Any], Any]:
    """A function that rebuilds `value` from views of its tensors, which go to `given` by name."""
    if isinstance(value, torch.Tensor):
        given[name] = value
        return operator.itemgetter(name)
    if isinstance(value, QuantizedArray):
        value = QuantizedTensor.from_array(value)
    if isinstance(value, QuantizedTensor):
        parts = {key: _getter(f"{name}.{key}", part, given) for key, part in value.parts.items()}
        return lambda views: value.assemble({key: get(views) for key, get in parts.items()})
    if isinstance(value, list | tuple):
        items = [_getter(f"{name}[{i}]", each, given) for i, each in enumerate(value)]
        return lambda views: _like(value, [get(views) for get in items])
    return lambda views: native_option(value)


def _with_tensors(value: Any, convert: Callable[[Any], Tensor]) -> Any:
    if isinstance(value, QuantizedArray):
        return QuantizedTensor.like(value, {n: convert(a) for n, a in parts_of(value).items()})
    if isinstance(value, list | tuple):
        return _like(value, [_with_tensors(each, convert) for each in value])
    return convert(value) if hasattr(value, "dtype") else value


def _like(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_fields"):  # a record, such as an RMSNorm
        return type(sequence)(*items)
    return items if isinstance(sequence, list) else tuple(items)
