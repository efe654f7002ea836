"""A function and one set of its arguments, which can be laid out in memory again and again."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cukern.devices import download, place_of
from cukern.errors import type_name, wrong_type
from cukern.quantized import QuantizedArray, parts_of
from cukern.testing.guarded import HUGE, NAN, Guarded
from cukern.testing.samples import Output, QuantizedSample, Recipe, Sample
from cukern.values import Array

Arguments: TypeAlias = Mapping[str, Any]


class Poison(NamedTuple):
    """The byte that fills each kind of memory. The first two must differ, or a copy from around an
    input to around an output would change nothing.
    """

    inputs: int = NAN
    outputs: int = HUGE
    shared: int = NAN


class Case:
    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        if not callable(function):
            raise wrong_type("function", "a function", type_name(function))
        if not isinstance(arguments, Mapping) or not all(isinstance(n, str) for n in arguments):
            raise wrong_type("arguments", "a mapping from names to values", f"{arguments!r:.80}")
        self.function, self.arguments = function, arguments
        self.inputs = {n: _on_host(n, a) for n, a in arguments.items() if not isinstance(a, Output)}
        """As a reference takes them."""
        self.written = [
            name
            for name, each in arguments.items()
            if isinstance(each, Output) or (isinstance(each, Sample) and each.in_place)
        ]
        stream = None if "stream" in arguments else parameters_of(function).get("stream")
        self.takes_stream = stream is not None
        self.needs_stream = stream is not None and stream.default is stream.empty

    def fresh_inputs(self) -> dict[str, Any]:
        """Copies, since a reference may work in place."""
        return {n: map_arrays(n, a, lambda _, part: part.copy()) for n, a in self.inputs.items()}


class Call:
    """A case's arguments in memory, each array in a guarded buffer of its own."""

    def __init__(self, case: Case, xp: Any, guard: int | None, poison: Poison) -> None:
        self._case = case
        self.buffers: dict[str, Guarded] = {}
        self.arguments: dict[str, Any] = {}

        def place(layout: str, name: str, values: np.ndarray) -> Array:
            fill = poison.outputs if name in case.written else poison.inputs
            self.buffers[name] = Guarded(xp, values, layout, guard, fill)
            return self.buffers[name].array

        for name, given in case.arguments.items():
            layout = given.layout if isinstance(given, Recipe) else "dense"
            if isinstance(given, Output):
                self.buffers[name] = Guarded.poisoned(xp, given, layout, guard, poison.outputs)
                self.arguments[name] = self.buffers[name].array
            else:
                placer = functools.partial(place, layout)
                self.arguments[name] = map_arrays(name, case.inputs[name], placer)

    def __call__(self, stream: Any = None, /, **more: Any) -> Any:
        """The function's result. It is given `stream` if it has such a parameter."""
        case = self._case
        passed = case.needs_stream or (case.takes_stream and stream is not None)
        return case.function(**self.arguments, **more, **{"stream": stream} if passed else {})


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in function may have no signature
        return {}


def map_arrays(name: str, value: Any, change: Callable[[str, Array], Array]) -> Any:
    """`value`, with `change` applied to it if it is an array, or to its parts."""
    if isinstance(value, QuantizedArray):
        parts = {n: change(f"{name}.{n}", part) for n, part in parts_of(value).items()}
        return value.with_parts(parts)
    return change(name, value) if place_of(value) else value


def flatten(name: str, value: Any) -> dict[str, Any]:
    """The arrays in a result, by name: it may be a tuple of them, or a QuantizedArray."""
    if isinstance(value, QuantizedArray):
        sizes = f"{value.block_size}/{value.nested_block_size}"  # so that they are compared too
        kind = f"{value.format} {value.dtype}{value.shape} in blocks of {sizes}"
        return {f"{name}.{n} ({kind})": part for n, part in parts_of(value).items()}
    if isinstance(value, tuple | list):
        items = (flatten(f"{name}[{index}]", each) for index, each in enumerate(value))
        return {key: array for each in items for key, array in each.items()}
    return {} if value is None else {name: value if place_of(value) else np.asarray(value)}


def _on_host(name: str, argument: Any) -> Any:
    if isinstance(argument, Sample | QuantizedSample):
        return argument.make()
    if hasattr(argument, "__dlpack__") and not place_of(argument):  # it would go unguarded
        raise wrong_type(name, "a Sample, or a NumPy or CuPy array", type_name(argument))
    return map_arrays(name, argument, lambda _, array: download(array))
