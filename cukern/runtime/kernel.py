"""`cukern.Kernel`: a user's own kernel, behind the checks that cukern's ops have."""

import functools
import inspect
import linecache
import os
import pickle
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cukern import display
from cukern.devices import count_gpus
from cukern.errors import CukernError, type_name, wrong_type, wrong_value
from cukern.runtime import cpp, loader
from cukern.runtime.declaration import Declaration, combinations
from cukern.runtime.direct import LAUNCH_ARGUMENTS, DirectCall, matching
from cukern.toolchain import architectures
from cukern.toolchain.architectures import ArchLike, ArchList
from cukern.toolchain.bundle import Bundle, BundlePath
from cukern.toolchain.compiler import Resources
from cukern.toolchain.discovery import PathLike, as_list, include_options
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.options import compose, extend, values_of
from cukern.toolchain.source import Inline, Source
from cukern.values import as_path, flag

Variants = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
Dims = int | tuple[int, ...]

_RESERVED = (*LAUNCH_ARGUMENTS, "stream", "arch")


class Kernel:
    """The `__global__` function `name` in `source`: a .cu file, or CUDA code in a string.

    `parameters` maps the name of each parameter, in order, to its C++ type. The compiler proves
    that they are the kernel's, and every call is checked against them. `variants` gives the values
    of each template parameter, in order, or else lists the combinations that exist.

    A pointer takes a dense GPU array of its dtype. Those named in `optional` also take None, those
    in `strided` any layout, and those in `in_place` the very array that an output has. With a
    `bundle`, nothing is compiled. With `reload`, a call notices edits of the file and its headers.
    docs/kernels.md has the details.
    """

    def __init__(
        self,
        source: PathLike,
        name: str,
        parameters: Mapping[str, str],
        *,
        variants: Variants = ({},),
        optional: str | Collection[str] = (),
        strided: str | Collection[str] = (),
        in_place: str | Collection[str] = (),
        include: PathLike | Iterable[PathLike] = (),
        options: str | Iterable[str] = (),
        fast_math: bool = True,
        arch: ArchList = (),
        bundle: Bundle | BundlePath | None = None,
        reload: bool = True,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"(?!\d)\w+(::\w+)*", name, re.ASCII):
            raise wrong_value(
                "name", "the name of a function, with no template arguments", repr(name)
            )
        self.name = name
        self._variants = _variants(variants)
        self.parameters = _parameters(parameters, self._variants[0])
        self._optional = self._pointers("optional", optional)
        self._strided = self._pointers("strided", strided)
        self._in_place = self._pointers("in_place", in_place)
        self._source = Source(
            _code(source, name),
            _options(extend(include_options(include), options), flag("fast_math", fast_math)),
            archs=tuple(architectures.parse_list("arch", arch)),
        )
        is_path = isinstance(bundle, str | os.PathLike)
        self._bundle = as_path("bundle", bundle) if is_path else bundle
        self._reload = flag("reload", reload)
        self._start()

    def __repr__(self) -> str:
        template = ", ".join(self._variants[0])
        listed = ", ".join(f"{kind} {name}" for name, kind in self.parameters.items())
        return f"<Kernel {self.name}{f'<{template}>' if template else ''}({listed})>"

    def _repr_html_(self) -> str:
        traits = {"optional": self._optional, "strided": self._strided, "in place": self._in_place}
        rows = [("parameter", "type", "role")]
        for name, kind in self.parameters.items():
            pointer = cpp.POINTER.fullmatch(kind)
            role = "scalar" if not pointer else "input" if pointer[1] else "output"
            notes = [trait for trait, names in traits.items() if name in names]
            rows.append((display.code(name), display.code(kind), ", ".join([role, *notes])))
        for name in self._variants[0]:
            values = dict.fromkeys(cpp.spell(each[name]) for each in self._variants)
            choices = display.joined(map(display.code, values), ", ")
            rows.append((display.code(name), choices, "template"))
        count = len(self._variants)
        facts = [display.code(self.name), f"{count} variant{'s' * (count > 1)}"]
        facts += ["from a bundle"] * (self._bundle is not None)
        source = display.folded("Source", display.listing(self._state[0].text))
        return display.card("Kernel", facts, display.table(rows, left=3), source)

    def __reduce__(self) -> tuple[Any, ...]:
        """As its declaration. The other process reads its file, or its bundle, by the same path."""
        declared = {name: each for name, each in vars(self).items() if name != "_state"}
        return _unpickle, (pickle.dumps((type(self), declared)),)

    @property
    def source(self) -> Source:
        """What `cukern.build` compiles."""
        return self._state[1].kernel.source

    def __call__(
        self,
        /,
        *arguments: Any,
        grid: Dims,
        block: Dims,
        cluster: Dims = 1,
        shared_bytes: int = 0,
        stream: Any = None,
        **named: Any,
    ) -> None:
        """Launch on `stream`, by default CuPy's current one. A grid of zero launches nothing.

        Template arguments come from the arrays' dtypes, and the others by name.
        """
        if len(arguments) != len(self.parameters) or not named.keys().isdisjoint(self.parameters):
            arguments = self._bind(arguments, named)
        self._current().run(arguments, named, (grid, block, cluster, shared_bytes), stream)

    def resources(self, /, arch: ArchLike | None = None, **template: Any) -> dict[str, Resources]:
        """The registers, shared memory, stack and spills of each variant that fits `template`.

        `arch` is by default that of the current GPU. Given one, this needs no GPU.
        """
        kernel = self._current().kernel
        variants = matching(kernel, template)
        target = architectures.parse("arch", _current_gpu() if arch is None else arch)
        if found := loader.find_in_bundle(kernel):
            symbols = found[0].select(found[1], target).symbols
        else:
            if arch is None:
                target = loader.arch_to_compile(kernel.source, target.number)
            program = kernel.source.read().program([each.instance for each in variants])
            symbols = compile_program(program, target).symbols
        return {str(each): symbols[each.instance.expression].resources for each in variants}

    def _start(self) -> None:
        call = self._declare()
        self._state = call.kernel.snapshot, call

    def _declare(self) -> DirectCall:
        kernel = Declaration(
            self._source,
            self.name,
            self.parameters,
            variants=self._variants,
            optional=self._optional,
            bundle=self._bundle,
        )
        _require_known_types(kernel)
        if self._reload and (unresolved := kernel.snapshot.unresolved):
            problem = f"{self._source}: cannot tell which headers {unresolved[0]} brings in"
            cure = "Name them plainly, or pass reload=False and declare the Kernel anew after edits"
            warnings.warn(f"{problem}, so a call may miss their edits. {cure}", stacklevel=1)
        return DirectCall(kernel, self._in_place, self._strided)

    def _current(self) -> DirectCall:
        seen, call = self._state
        if self._reload and not seen.surely_current():
            seen = self._source.read()
            if seen.digest != call.kernel.snapshot.digest:
                call = self._declare()
                seen = call.kernel.snapshot
            self._state = seen, call
        return call

    def _bind(self, arguments: Sequence[Any], named: dict[str, Any]) -> tuple[Any, ...]:
        """Every parameter's value, taking out of `named` those that were given by name."""
        names = list(self.parameters)
        rest, given = names[len(arguments) :], [each for each in named if each in names]
        if len(arguments) > len(names) or {*given} - {*rest} or {*rest} - {*given, *self._optional}:
            got = f"{len(arguments)} by position and {given or 'none'} by name"
            raise wrong_type(self.name, f"each of the arguments {names} once", got)
        return (*arguments, *(named.pop(each, None) for each in rest))

    def _pointers(self, argument: str, names: str | Collection[str]) -> tuple[str, ...]:
        pointers = [name for name, kind in self.parameters.items() if kind.endswith("*")]
        for name in as_list(names):
            if name not in pointers:
                raise wrong_value(argument, f"names of pointers among {pointers}", repr(name))
        return tuple(as_list(names))


@functools.cache
def _unpickle(declaration: bytes) -> Kernel:
    """Once a process, though a cluster sends it with every task: a Kernel's code stays loaded."""
    kind, declared = pickle.loads(declaration)
    kernel: Kernel = object.__new__(kind)
    vars(kernel).update(declared)
    kernel._start()
    return kernel


def _code(source: PathLike, name: str) -> Path | Inline:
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


def _options(extra: Sequence[str], fast_math: bool) -> tuple[str, ...]:
    """CuPy adds -ftz=true to whatever it compiles. A bundle must have it too, for the same bits."""
    if "false" in values_of("-ftz", extra):
        raise wrong_value("options", "no -ftz=false, which CuPy would override", list(extra))
    return compose(extra if fast_math else ["-ftz=true", *extra], fast_math)


def _variants(variants: Variants) -> list[dict[str, cpp.TemplateArgument]]:
    if isinstance(variants, Mapping):
        variants = combinations(**{name: as_list(values) for name, values in variants.items()})
    listed = as_list(variants)
    if not all(isinstance(each, Mapping) for each in listed):
        raise wrong_type("variants", "a mapping, or a list of them", repr(variants))
    if not listed or any(each.keys() != listed[0].keys() for each in listed):
        raise wrong_value("variants", "one or more, with the same template parameters", listed)
    return [
        {name: cpp.template_argument(name, each[name]) for name in listed[0]} for each in listed
    ]


def _parameters(parameters: Mapping[str, str], template: Collection[str]) -> dict[str, str]:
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


def _require_known_types(kernel: Declaration) -> None:
    for name, kind in (each for variant in kernel.variants for each in variant.types.items()):
        pointer = cpp.POINTER.fullmatch(kind)
        known = (*cpp.SCALARS, *cpp.VECTORS, "void") if pointer else tuple(cpp.SCALARS)
        if (pointer[2] if pointer else kind) not in known:
            expected = "a number's type, or a pointer to one, to a vector such as float4 or to void"
            raise wrong_type(
                name, expected, f"{kind!r}. Write a typedef out; list a template's types"
            )


def _current_gpu() -> int:
    try:
        count_gpus()
    except CukernError as error:
        raise wrong_value("arch", 'one such as "sm_90"', f"None, and there is {error}") from error
    return loader.gpu_of(None)
