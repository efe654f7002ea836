"""A kernel's parameters as their leaves: the numbers and pointers that its structs are made of.

A leaf is checked as a parameter of its own would be, under a name such as "params.steps[1]".
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cukern.errors import type_name, wrong_type
from cukern.runtime.declaration import Variant
from cukern.runtime.structs import split_array

_Tree: TypeAlias = "str | dict[str, _Tree] | list[_Tree]"
"""A leaf's name, the members of a struct or a vector, or the elements of an array."""


class Leaves:
    def __init__(self, variant: Variant) -> None:
        self.types: dict[str, str] = {}
        """Each leaf's, in order."""
        self._structs = variant.kernel.structs
        self._trees = {name: self._grow(name, kind) for name, kind in variant.types.items()}
        self.are_parameters = all(isinstance(each, str) for each in self._trees.values())

    def split(self, arguments: Sequence[Any]) -> list[Any]:
        """Each leaf's value, from each parameter's."""
        pairs = zip(self._trees.items(), arguments, strict=True)
        return [leaf for (name, tree), value in pairs for leaf in _split(name, tree, value)]

    def join(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        """The other way, by name."""
        return {name: _join(tree, leaves) for name, tree in self._trees.items()}

    def _grow(self, name: str, kind: str) -> _Tree:
        if array := split_array(kind):
            return [self._grow(f"{name}[{index}]", array[0]) for index in range(array[1])]
        if members := self._structs.members(kind):
            return {each.name: self._grow(f"{name}.{each.name}", each.kind) for each in members}
        self.types[name] = kind
        return name


def _split(name: str, tree: _Tree, value: Any) -> Iterator[Any]:
    if isinstance(tree, str):
        yield value
    elif isinstance(tree, list):
        for index, each in enumerate(_in_order(name, len(tree), value)):
            yield from _split(f"{name}[{index}]", tree[index], each)
    else:
        for member, each in zip(tree, _members(name, list(tree), value), strict=True):
            yield from _split(f"{name}.{member}", tree[member], each)


def _members(name: str, members: list[str], value: Any) -> Sequence[Any]:
    if isinstance(value, np.ndarray | np.void) and value.dtype.names and value.size == 1:
        record = np.asarray(value).flat[0]
        value = {field: record[field] for field in value.dtype.names}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, complex | np.complexfloating) and members == ["x", "y"]:
        value = value.real, value.imag
    if isinstance(value, Mapping):
        if value.keys() != set(members):
            raise wrong_type(name, f"the members {members}", list(value))
        return [value[each] for each in members]
    if isinstance(value, tuple | list | np.ndarray):
        return _in_order(name, len(members), value)
    if not all(hasattr(value, each) for each in members):
        raise wrong_type(name, f"the members {members}", type_name(value))
    return [getattr(value, each) for each in members]


def _in_order(name: str, count: int, value: Any) -> Sequence[Any]:
    if not (isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)):
        raise wrong_type(name, f"a sequence of {count} values", type_name(value))
    if len(value) != count:
        raise wrong_type(name, f"{count} values", len(value))
    return list(value)


def _join(tree: _Tree, leaves: Mapping[str, Any]) -> Any:
    if isinstance(tree, str):
        return leaves[tree]
    if isinstance(tree, list):
        return [_join(each, leaves) for each in tree]
    return {member: _join(each, leaves) for member, each in tree.items()}
