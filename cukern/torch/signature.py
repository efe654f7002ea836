"""What an op's signature says about it: which arguments are tensors, and which it writes."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from cukern.errors import type_name, wrong_type
from cukern.fusion import LoRA, RMSNorm
from cukern.quantized import QuantizedArray
from cukern.values import Array, Updated

_SCHEMA_TYPES: dict[Any, str] = {
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
    **{kind | None: f"{kind.__name__}?" for kind in (bool, int, float, str)},
    Sequence[int] | None: "int[]?",
    Array: "Tensor",
    Array | None: "Tensor?",
    DTypeLike: "ScalarType?",
    DTypeLike | None: "ScalarType?",
}
_RECORDS: dict[Any, Any] = {kind | None: kind for kind in (RMSNorm, LoRA)}
_EITHER = (float | Array, int | Array, Array | QuantizedArray)
_TENSORS = (Array, Array | None, Array | Sequence[Array], Updated)


class Signature:
    """An op is *flat* if PyTorch's schemas have a type for each of its parameters and results.

    In a schema, a record such as an RMSNorm is a parameter for each of its fields.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        whole = inspect.signature(function)
        every = [each for each in whole.parameters.values() if each.name != "stream"]
        self.public = whole.replace(parameters=every)
        self.known = [each.name for each in every]
        self.outs = [e.name for e in every if e.name.rpartition("_")[2] == "out"]
        """The optional arguments that take its results, in their order."""
        self._records = {e.name: _RECORDS[e.annotation] for e in every if e.annotation in _RECORDS}
        self._parameters = [
            e for each in every if each.name not in self.outs for e in _fields(each)
        ]
        self.names = [each.name for each in self._parameters]
        """Those of the schema."""
        self.positional = [e.name for e in every if e.kind is e.POSITIONAL_OR_KEYWORD]
        self.written = self.outs + [each.name for each in every if each.annotation == Updated]
        self.out_sets_dtype = any(e.name == "dtype" and e.default is None for e in every)

        every = [field for each in every for field in _fields(each)]
        self.tensors = [each.name for each in every if each.annotation in _TENSORS]
        several = typing.get_origin(whole.return_annotation) is tuple
        self._results = (
            typing.get_args(whole.return_annotation) if several else (whole.return_annotation,)
        )
        known = all(e.annotation == Updated or e.annotation in _SCHEMA_TYPES for e in every)
        self.is_flat = known and set(self._results) == {Array}
        mixed = all(e.annotation in _SCHEMA_TYPES or e.annotation in _EITHER for e in every)
        self.is_one_run = self.is_flat or (mixed and set(self._results) == {Array})
        """Whether it hands its arguments to `Op.run` as they are, so that tensors can go there."""

    def flattened(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """With each record's fields in its place."""
        flat = {name: each for name, each in arguments.items() if name not in self._records}
        for name, kind in self._records.items():
            if (record := arguments.get(name)) is not None:
                if not isinstance(record, kind):
                    raise wrong_type(name, f"an instance of {kind.__name__}", type_name(record))
                flat |= {f"{name}_{n}": each for n, each in zip(kind._fields, record, strict=True)}
        return flat

    def by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        """The function's arguments, from the registered op's."""
        named = {n: each for n, each in zip(self.names, args, strict=False) if each is not None}
        for name, kind in self._records.items():
            if any(f"{name}_{field}" in named for field in kind._fields):
                named[name] = kind(*(named.pop(f"{name}_{field}", None) for field in kind._fields))
        return named

    def schema(self) -> str:
        """Of the registered op, which has no `out` arguments."""
        if not self.is_flat:
            return "(Tensor[] tensors, str arguments) -> Tensor[]"
        results = ", ".join(["Tensor"] * len(self._results))
        return f"({', '.join(map(_declaration, self._parameters))}) -> ({results})"


def _fields(parameter: inspect.Parameter) -> list[inspect.Parameter]:
    """The parameter itself, unless it is a record. Those of a record are all optional."""
    if not (record := _RECORDS.get(parameter.annotation)):
        return [parameter]
    return [
        parameter.replace(name=f"{parameter.name}_{name}", annotation=kind | None, default=None)
        for name, kind in record.__annotations__.items()
    ]


def _declaration(parameter: inspect.Parameter) -> str:
    if parameter.annotation == Updated:
        return f"Tensor({parameter.name}!) {parameter.name}"
    kind = _SCHEMA_TYPES[parameter.annotation]
    if parameter.default is parameter.empty:
        return f"{kind} {parameter.name}"
    default = None if kind == "ScalarType?" else parameter.default  # None is the function's own
    return f"{kind} {parameter.name}={default!r}"
