"""Any op of cukern's as a function of tensors, and as `torch.ops.cukern.<op>`.

A call takes the first of three ways that suits it:

1. `direct`, for plain CUDA tensors and an op that is one `Op.run`.
2. `views`, for any other plain tensors.
3. The registered op, if something in PyTorch must see the call. Its kernel takes 1 or 2 in turn.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cukern import tracing
from cukern.errors import wrong_type, wrong_value
from cukern.runtime import tensors
from cukern.runtime.layout import Layout
from cukern.runtime.op import Op, Runner
from cukern.runtime.tensors import Tensor
from cukern.torch import nested
from cukern.torch.direct import DIRECT, PLAIN, Unsuited, is_intercepted
from cukern.torch.signature import Signature
from cukern.torch.views import common_device, native_option, require_tensor, torch_dtype

LIBRARY = torch.library.Library("cukern", "FRAGMENT")
_FUNCTIONS: dict[str, Callable[..., Any]] = {}

tracing.SYMBOLIC.add(torch.SymInt)


def register(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`fake` gives results without values, for compilers and the meta device."""
    LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cukern::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.cukern, name).default


class _Shapes(Runner):
    """The fake kernel: an op's own checks on sizes that may be symbolic, and empty results."""

    def run(
        self, op: Op, arrays: list[Tensor], options: tuple[Any, ...], scalars: Sequence[bytes]
    ) -> Sequence[Tensor]:
        given = {e.name: t for e, t in zip(op.operands, arrays, strict=True) if t is not None}
        layouts = {}
        for name, tensor in given.items():
            tensors.refuse_gradient(name, tensor)
            dtype = tensors.numpy_dtype(name, tensor.dtype)
            strides = tuple(dtype.itemsize * step for step in tensor.stride())
            layouts[name] = Layout(tuple(tensor.shape), strides, dtype)
        parsed = op.parse(*map(native_option, options))
        results = op.results([layouts.get(each.name) for each in op.operands], parsed)
        empty = functools.partial(torch.empty, device=common_device(given))
        return [each and empty(each[0], dtype=torch_dtype(each[1])) for each in results]


SHAPES = _Shapes()


def for_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers an op, and gives its function of tensors."""
    name, signature = function.__name__, Signature(function)
    _FUNCTIONS[name] = function
    dispatch = (_register_flat if signature.is_flat else _register_nested)(function, signature)
    is_one_run, positional, outs = signature.is_one_run, signature.positional, signature.outs

    def call(*args: Any, **kwargs: Any) -> Any:
        intercepted = is_intercepted(args)
        if is_one_run and not intercepted:
            try:
                return function(*args, **kwargs, stream=DIRECT)
            except Unsuited:
                pass
        if len(args) > len(positional) or any(each in kwargs for each in positional[: len(args)]):
            raise wrong_type(name, f"at most {positional} by position, and each once", "others")
        arguments = dict(zip(positional, args, strict=False)) | kwargs
        _check_arguments(name, signature, arguments)
        if not intercepted and _are_plain(arguments):
            return nested.run(function, arguments, signature.written)
        given = [arguments.pop(each, None) for each in outs]
        if signature.out_sets_dtype and arguments.get("dtype") is None and given[0] is not None:
            arguments["dtype"] = given[0].dtype
        return _copied_into(dispatch(arguments), outs, given)

    # torch.compile limits its recompilations by code object, so the ops must not share one.
    call.__code__ = call.__code__.replace(co_name=name)
    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = "cukern.torch", function.__doc__
    call.__signature__ = signature.public  # type: ignore[attr-defined]
    return call


def _register_flat(function: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        try:
            return function(**signature.by_name(args), stream=DIRECT)
        except Unsuited:
            return nested.run(function, signature.by_name(args), signature.written)

    def fake(*args: Any) -> Any:
        return function(**signature.by_name(args), stream=SHAPES)

    op = register(function.__name__, signature.schema(), kernel, fake)
    return lambda arguments: op(**signature.flattened(arguments))


def _register_nested(function: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    name = function.__name__

    def kernel(given: list[Tensor], text: str) -> list[Tensor]:
        result = nested.run(function, nested.join(json.loads(text), iter(given)))
        nested.split(result, found := list[Tensor]())
        return found

    def fake(given: list[Tensor], text: str) -> list[Tensor]:
        named = {f"tensors[{i}]": tensor for i, tensor in enumerate(given)}
        for label, tensor in named.items():
            tensors.refuse_gradient(label, tensor)
        empty = functools.partial(torch.empty, device=common_device(named))
        results = nested.tensors_in(nested.result_outline(function, text))
        return [empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in results]

    op = register(name, signature.schema(), kernel, fake)

    def dispatch(arguments: dict[str, Any]) -> Any:
        given: list[Tensor] = []
        text, outline = _describe(name, nested.split(arguments, given))
        return nested.join(outline, iter(op(given, text)))

    return dispatch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe(name: str, arguments: nested.Outline) -> tuple[str, nested.Outline]:
    """The arguments' outline as text, and the outline of the result."""
    text = nested.to_text(arguments)
    return text, nested.result_outline(_FUNCTIONS[name], text)


def _check_arguments(op: str, signature: Signature, arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in signature.known:
            raise wrong_type(op, f"arguments among {signature.known}", name)
    for name, value in signature.flattened(arguments).items():
        if name in signature.tensors and value is not None:
            for each in value if isinstance(value, list | tuple) else [value]:
                require_tensor(name, each)
                if not torch.compiler.is_compiling():
                    tensors.refuse_tangent(name, each)


def _are_plain(arguments: dict[str, Any]) -> bool:
    nested.split(arguments, found := list[Tensor]())
    return all(type(each) in PLAIN and not each.is_meta for each in found)


def _copied_into(result: Any, names: Sequence[str], outs: Sequence[Tensor | None]) -> Any:
    """`result`, with its leading tensors in the `outs` that were given."""
    results = list(result) if isinstance(result, tuple) else [result]
    for place, (name, out) in enumerate(zip(names, outs, strict=True)):
        if out is not None:
            new = results[place]
            tensors.refuse_gradient(name, out)
            if out.dtype != new.dtype:
                raise wrong_type(name, f"dtype {new.dtype}", out.dtype)
            if out.shape != new.shape or out.device != new.device:
                expected = f"shape {tuple(new.shape)} on {new.device}"
                raise wrong_value(name, expected, f"{tuple(out.shape)} on {out.device}")
            results[place] = out.copy_(new)
    return tuple(results) if isinstance(result, tuple) else results[0]
