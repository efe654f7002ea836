"""What an op's signature says about it: which arguments are tensors, and which it writes."""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from cukern.quantized import QuantizedArray
from cukern.values import Array, Updated

_SCHEMA_TYPES: dict[Any, str] = {
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
    **{kind | None: f"{kind.__name__}?" for kind in (int, float, str)},
    Array: "Tensor",
    Array | None: "Tensor?",
    DTypeLike: "ScalarType?",
    DTypeLike | None: "ScalarType?",
}
_EITHER = (float | Array, int | Array, Array | QuantizedArray)
_TENSORS = (Array, Array | None, Array | Sequence[Array], Updated)


class Signature:
    """An op is *flat* if PyTorch's schemas have a type for each of its parameters and results."""

    def __init__(self, function: Callable[..., Any]) -> None:
        whole = inspect.signature(function)
        every = [each for each in whole.parameters.values() if each.name != "stream"]
        self.public = whole.replace(parameters=every)
        self.outs = [e.name for e in every if e.name.rpartition("_")[2] == "out"]
        """The optional arguments that take its results, in their order."""
        self._parameters = [each for each in every if each.name not in self.outs]
        self.names = [each.name for each in self._parameters]
        self.positional = [e.name for e in every if e.kind is e.POSITIONAL_OR_KEYWORD]
        self.written = self.outs + [each.name for each in every if each.annotation == Updated]
        self.tensors = [each.name for each in every if each.annotation in _TENSORS]
        self.out_sets_dtype = any(e.name == "dtype" and e.default is None for e in every)

        several = typing.get_origin(whole.return_annotation) is tuple
        self._results = (
            typing.get_args(whole.return_annotation) if several else (whole.return_annotation,)
        )
        known = all(e.annotation == Updated or e.annotation in _SCHEMA_TYPES for e in every)
        self.is_flat = known and set(self._results) == {Array}
        mixed = all(e.annotation in _SCHEMA_TYPES or e.annotation in _EITHER for e in every)
        self.is_one_run = self.is_flat or (mixed and set(self._results) == {Array})
        """Whether it hands its arguments to `Op.run` as they are, so that tensors can go there."""

    def schema(self) -> str:
        """Of the registered op, which has no `out` arguments."""
        if not self.is_flat:
            return "(Tensor[] tensors, str arguments) -> Tensor[]"
        results = ", ".join(["Tensor"] * len(self._results))
        return f"({', '.join(map(_declaration, self._parameters))}) -> ({results})"


def _declaration(parameter: inspect.Parameter) -> str:
    if parameter.annotation == Updated:
        return f"Tensor({parameter.name}!) {parameter.name}"
    kind = _SCHEMA_TYPES[parameter.annotation]
    if parameter.default is parameter.empty:
        return f"{kind} {parameter.name}"
    default = None if kind == "ScalarType?" else parameter.default  # None is the function's own
    return f"{kind} {parameter.name}={default!r}"
