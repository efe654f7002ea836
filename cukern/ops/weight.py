"""A quantized weight as an op's operands, and as a kernel's one struct."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cukern.quantized.formats import OWN
from cukern.quantized.formats.format import Format, Spec
from cukern.runtime import cpp
from cukern.runtime.declaration import Declaration, Launch, built_in, combinations, own_source
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct

Parts = Mapping[str, Any]
"""A weight's parts by name, as Layouts, Rows or arrays. One that it lacks is None."""


def part_operands(name: str, format: Format) -> list[Operand]:
    """For `QuantizedArray.parts`. The array has checked them itself."""
    labels = [name, *(f"{name}.{part}" for part in format.part_names[1:])]
    pairs = zip(labels, format.part_names, strict=True)
    codes, *others = (Operand(label, optional=True, part_of=(name, part)) for label, part in pairs)
    return [codes._replace(suits=lambda rows: rows.phase % format.alignment == 0), *others]


class WeightKernel:
    """A kernel that takes `Weight weight` first, where `Weight` is its last template parameter.

    Its variants for `formats` are built in. Those for any other are declared on first use.
    With `only`, it leaves out the structs that have other values for those template arguments.
    """

    def __init__(
        self,
        file: str,
        name: str,
        parameters: str,
        choices: Mapping[str, Iterable[Any]] = {},
        formats: Sequence[Format] = OWN,
        only: Mapping[str, Any] = {},
        **more: Any,
    ) -> None:
        self._file, self._choices, parameters = file, choices, f"Weight weight; {parameters}"
        self._only = only
        self._more: dict[str, Any] = {"overlaps": True, **more}
        self._own = built_in(file, name, parameters, self._variants(formats), **more)
        self._declarations = dict.fromkeys(formats, self._own)

    def declaration(self, format: Format) -> Declaration:
        if format not in self._declarations:
            source = own_source(self._file, *[f"-include={format.header}"] * bool(format.header))
            variants = self._variants([format])
            self._declarations[format] = Declaration(
                source, self._own.name, self._own.parameters, variants=variants, **self._more
            )
        return self._declarations[format]

    def launch(self, spec: Spec, parts: Parts, /, **arguments: Any) -> Launch:
        """`arguments` are the other template arguments, and those of `Variant.launch`."""
        format, members = spec.format, spec.format.arguments(spec, parts)
        kind = cpp.fill(format.struct, {name: members.pop(name) for name in format.variants[0]})
        template = {name: arguments.pop(name) for name in self._choices}
        variant = self.declaration(format).variant(**template, Weight=kind)
        return variant.launch(weight={**parts, **members}, **arguments)

    def _variants(self, formats: Sequence[Format]) -> list[dict[str, Any]]:
        for format in formats:
            declare_struct(format.struct, format.members)
        structs = ((format.struct, each) for format in formats for each in format.variants)
        kinds = (cpp.fill(struct, each) for struct, each in structs if self._takes(each))
        return combinations(**self._choices, Weight=dict.fromkeys(kinds))

    def _takes(self, arguments: Mapping[str, Any]) -> bool:
        return all(arguments.get(name, value) == value for name, value in self._only.items())
