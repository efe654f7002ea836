"""`cukern.Kernel`: a user's own kernel, behind the checks that cukern's ops have."""

import contextvars
import functools
import os
import pickle
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cukern import display
from cukern.devices import count_gpus
from cukern.errors import CukernError, import_extra, wrong_type, wrong_value
from cukern.geometry import integer
from cukern.runtime import cpp, loader
from cukern.runtime.declaration import Declaration
from cukern.runtime.kernel import settings
from cukern.runtime.kernel.direct import DirectCall, matching
from cukern.runtime.kernel.occupancy import Occupancy, occupancy
from cukern.runtime.kernel.settings import Variants
from cukern.runtime.target import LIMITS, Target
from cukern.toolchain import architectures
from cukern.toolchain.architectures import ArchLike, ArchList
from cukern.toolchain.bundle import Bundle, BundlePath
from cukern.toolchain.compiler import Resources
from cukern.toolchain.discovery import PathLike, include_options
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.options import extend
from cukern.toolchain.signature import signatures
from cukern.toolchain.source import Snapshot, Source
from cukern.values import as_path, flag

Dims = int | tuple[int, ...]
Pointers = str | int | Collection[str | int]

Observer = Callable[[Declaration, Any], Any]
"""It gets the declaration and the stream of each call, and gives the stream to use."""
OBSERVER = contextvars.ContextVar[Observer | None]("observer", default=None)
"""The tuner's."""
_LATER_SETTINGS = {"_structs": {}, "_dependent_launch": False, "_cooperative": False}
"""What the first release's pickles lack."""


class _State(NamedTuple):
    seen: Snapshot
    call: DirectCall


class Kernel:
    """The `__global__` function `name` in `source`: a .cu file, or CUDA code in a string.

    `parameters` maps the name of each parameter, in order, to its C++ type. The compiler proves
    that they are the kernel's, and every call is checked against them. Without it, the compiler
    tells the types. `structs` maps the name of each struct among them to its members. `variants`
    gives the values of each template parameter, in order, or else lists their combinations.

    A pointer takes a dense GPU array of its dtype. Those named in `optional` also take None, those
    in `strided` any layout, and those in `in_place` the very array that an output has. With a
    `bundle`, nothing is compiled. With `reload`, a call notices edits of the file and its headers.
    docs/kernels.md has the details.
    """

    def __init__(
        self,
        source: PathLike,
        name: str,
        parameters: Mapping[str, str] | None = None,
        *,
        variants: Variants = ({},),
        structs: Mapping[str, str] = {},
        optional: Pointers = (),
        strided: Pointers = (),
        in_place: Pointers = (),
        dependent_launch: bool = False,
        cooperative: bool = False,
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
        self._variants = settings.variants_of(variants)
        self._parameters = None
        if parameters is not None:
            self._parameters = settings.parameters_of(parameters, self._variants[0])
        settings.structs_of(structs)
        self._structs = dict(structs)
        self._optional, self._strided, self._in_place = map(
            settings.pointer_names, (optional, strided, in_place)
        )
        self._dependent_launch = flag("dependent_launch", dependent_launch)
        self._cooperative = flag("cooperative", cooperative)
        extra = extend(include_options(include), options)
        self._source = Source(
            settings.code_of(source, name),
            settings.options_of(extra, flag("fast_math", fast_math)),
            archs=tuple(architectures.parse_list("arch", arch)),
        )
        is_path = isinstance(bundle, str | os.PathLike)
        self._bundle = as_path("bundle", bundle) if is_path else bundle
        self._reload = flag("reload", reload)
        self._start()

    def __repr__(self) -> str:
        template = ", ".join(self._variants[0])
        known = self._state and self._state.call.kernel.parameters.items()
        listed = "..." if known is None else ", ".join(f"{kind} {name}" for name, kind in known)
        return f"<Kernel {self.name}{f'<{template}>' if template else ''}({listed})>"

    def _repr_html_(self) -> str:
        try:
            call = self._state.call if self._state else self._current()
        except CukernError as error:
            return display.card("Kernel", [display.code(self.name)], display.listing(str(error)))
        rows = [("parameter", "type", "role")]
        for name, kind in call.kernel.parameters.items():
            notes = [trait.replace("_", " ") for trait, names in self._traits() if name in names]
            role = call.roles.get(name, "struct")
            rows.append((display.code(name), display.code(kind), ", ".join([role, *notes])))
        for name in self._variants[0]:
            values = dict.fromkeys(cpp.spell(each[name]) for each in self._variants)
            choices = display.joined(map(display.code, values), ", ")
            rows.append((display.code(name), choices, "template"))
        count = len(self._variants)
        facts = [display.code(self.name), f"{count} variant{'s' * (count > 1)}"]
        facts += ["from a bundle"] * (self._bundle is not None)
        source = display.folded("Source", display.listing(call.kernel.snapshot.text))
        return display.card("Kernel", facts, display.table(rows, left=3), source)

    def __reduce__(self) -> tuple[Any, ...]:
        """As its declaration. The other process reads its file, or its bundle, by the same path."""
        declared = {name: each for name, each in vars(self).items() if name != "_state"}
        return _unpickle, (pickle.dumps((type(self), declared)),)

    @property
    def source(self) -> Source:
        """What `cukern.build` compiles."""
        return self._declaration(bundle=None).source  # its bundle may not be built yet

    @property
    def parameters(self) -> dict[str, str]:
        """Each one's name and type, as declared or as the compiler tells."""
        return self._current().kernel.parameters if self._parameters is None else self._parameters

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
        call = self._current()
        parameters = call.kernel.parameters
        if len(arguments) != len(parameters) or not named.keys().isdisjoint(parameters):
            arguments = self._bind(list(parameters), arguments, named)
        if observer := OBSERVER.get():
            stream = observer(call.kernel, stream)
        call.run(arguments, named, (grid, block, cluster, shared_bytes), stream)

    def resources(
        self,
        /,
        arch: ArchLike | None = None,
        *,
        block: int | None = None,
        shared_bytes: int = 0,
        **template: Any,
    ) -> dict[str, Resources] | dict[str, Occupancy]:
        """The registers, shared memory, stack and spills of each variant that fits `template`.

        With the threads of a `block`, and any dynamic `shared_bytes`, also its occupancy.
        `arch` is by default that of the current GPU. Given one, this needs no GPU.
        """
        kernel = self._current().kernel
        variants = matching(kernel, template)
        target = architectures.parse("arch", _current_gpu() if arch is None else arch)
        gpu = None if arch is None else target.number
        if found := loader.find_in_bundle(kernel):
            symbols = found[0].select(found[1], target).symbols
        else:
            if arch is None:
                target = loader.arch_to_compile(kernel.source, target.number)
            program = kernel.source.read().program([each.instance for each in variants])
            symbols = compile_program(program, target).symbols
        used = {str(each): symbols[each.instance.expression].resources for each in variants}
        if block is None:
            return used
        launch = integer("block", block, 1, 1024), integer("shared_bytes", shared_bytes, 0, 2**31)
        return {name: occupancy(each, _limits(kernel, gpu), *launch) for name, each in used.items()}

    def _start(self) -> None:
        """Compiles nothing, so a kernel whose types are not declared waits for its first use."""
        self._state: _State | None = None
        if self._parameters is None:
            self._source.read()
        else:
            self._current()

    def _current(self) -> DirectCall:
        state = self._state
        if state is None or (self._reload and not state.seen.surely_current()):
            if state and (seen := self._source.read()).digest == state.call.kernel.snapshot.digest:
                state = _State(seen, state.call)
            else:
                call = self._prepare()
                state = _State(call.kernel.snapshot, call)
            self._state = state
        return state.call

    def _prepare(self) -> DirectCall:
        kernel = self._declaration(self._bundle)
        call = DirectCall(kernel, self._in_place, self._strided)
        pointers = [name for name, role in call.roles.items() if role != "scalar"]
        for trait, names in self._traits():
            for name in (each for each in names if each not in pointers):
                raise wrong_value(trait, f"names of pointers among {pointers}", repr(name))
        if self._dependent_launch:
            settings.require_wait(kernel)
        if self._reload and (unresolved := kernel.snapshot.headers.unresolved):
            problem = f"{self._source}: cannot tell which headers {unresolved[0]} brings in"
            cure = "Name them plainly, or pass reload=False and declare the Kernel anew after edits"
            warnings.warn(f"{problem}, so a call may miss their edits. {cure}", stacklevel=1)
        return call

    def _declaration(self, bundle: Bundle | BundlePath | None) -> Declaration:
        declare = functools.partial(
            Declaration,
            self._source,
            self.name,
            variants=self._variants,
            optional=self._optional,
            overlaps=self._dependent_launch,
            cooperative=self._cooperative,
            bundle=bundle,
            structs=settings.structs_of(self._structs),
        )
        if self._parameters is not None:
            kernel = declare(self._parameters)
        else:
            every = _signatures(declare({}))
            kinds = {n: dict.fromkeys(each.get(n, "") for each in every) for n in every[0]}
            kernel = declare({n: " or ".join(each) for n, each in kinds.items()}, signatures=every)
        settings.require_known_types(kernel)
        return kernel

    def _traits(self) -> list[tuple[str, tuple[str, ...]]]:
        return [
            ("optional", self._optional),
            ("strided", self._strided),
            ("in_place", self._in_place),
        ]

    def _bind(
        self, names: list[str], arguments: Sequence[Any], named: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Every parameter's value, taking out of `named` those that were given by name."""
        rest, given = names[len(arguments) :], [each for each in named if each in names]
        if len(arguments) > len(names) or {*given} - {*rest} or {*rest} - {*given, *self._optional}:
            got = f"{len(arguments)} by position and {given or 'none'} by name"
            raise wrong_type(self.name, f"each of the arguments {names} once", got)
        return (*arguments, *(named.pop(each, None) for each in rest))


@functools.cache
def _unpickle(declaration: bytes) -> Kernel:
    """Once a process, though a cluster sends it with every task: a Kernel's code stays loaded."""
    kind, declared = pickle.loads(declaration)
    kernel: Kernel = object.__new__(kind)
    if "parameters" in declared:
        declared["_parameters"] = declared.pop("parameters")
    vars(kernel).update(_LATER_SETTINGS | declared)
    kernel._start()
    return kernel


def _signatures(kernel: Declaration) -> list[dict[str, str]]:
    """Each variant's parameters: from its bundle, which has them proved, or from the compiler."""
    expressions = [each.instance.expression for each in kernel.variants]
    if found := loader.find_in_bundle(kernel, any_types=True):
        spelled = [found[0].manifest().kernels[found[1]].declared[each] for each in expressions]
    else:
        spelled = signatures(kernel.snapshot, expressions)
    return [
        {settings.unnamed(n): cpp.tidy(kind) for n, kind in enumerate(cpp.split_list(each))}
        for each in spelled
    ]


def _limits(kernel: Declaration, gpu: int | None) -> Target:
    """Those of a compute capability, or of the current GPU."""
    if gpu is None:
        return loader.target_of(kernel, import_extra("cupy").cuda.runtime.getDevice())
    if gpu not in LIMITS:
        known = ", ".join(f"sm_{each}" for each in LIMITS)
        raise wrong_value("arch", f"{known} or None, for an occupancy", f"sm_{gpu}")
    return Target.typical(gpu, processors=1)


def _current_gpu() -> int:
    try:
        count_gpus()
    except CukernError as error:
        raise wrong_value("arch", 'one such as "sm_90"', f"None, and there is {error}") from error
    return loader.gpu_of(None)
