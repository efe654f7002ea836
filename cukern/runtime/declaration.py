"""A kernel's typed declaration, its variants, and checked descriptions of its launches.

Nothing here needs a GPU: `cukern.runtime.driver` takes a `Launch` from here to one.
"""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cukern.errors import wrong_type, wrong_value
from cukern.geometry import integer
from cukern.runtime import cpp, structs
from cukern.runtime.tensor_map import TensorMap
from cukern.toolchain.bundle import Bundle, BundlePath
from cukern.toolchain.discovery import as_list
from cukern.toolchain.files import fingerprint
from cukern.toolchain.options import CUDA_SRC, NVCC_OPTIONS
from cukern.toolchain.source import BUILT_IN, Instance, Program, Snapshot, Source
from cukern.values import FLOAT32, FLOATS

Dim3 = tuple[int, int, int]
Variants = Iterable[Mapping[str, cpp.TemplateArgument]]

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_CLUSTER = (8, 8, 8)


def mixed_precisions(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    """The combinations of a float type T, a W that is T or float32, and any further choices."""
    every = combinations(T=FLOATS, W=FLOATS, **choices)
    return [each for each in every if each["W"] in (each["T"], FLOAT32)]


def combinations(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination of one choice for each template parameter."""
    return [dict(zip(choices, c, strict=True)) for c in itertools.product(*choices.values())]


def listed_combinations(given: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> list[Any]:
    """From a user's argument, which has each name's values, or else lists the combinations."""
    if isinstance(given, Mapping):
        return combinations(**{name: as_list(values) for name, values in given.items()})
    return as_list(given)


class Declaration:
    """A `__global__` function in a source.

    `parameters` maps each parameter's name to its C++ type, in order; the compiler checks the types
    against the source. The arrays named in `optional` may be None. `variants` lists the template
    arguments of every instance, in order. `overlaps` says that the kernel calls
    `await_earlier_kernels()` before it touches memory, and so may start early. All the blocks of a
    `cooperative` one run at once. `signatures` has each variant's own types, if the
    compiler has told them.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        parameters: Mapping[str, str],
        *,
        variants: Variants = ({},),
        optional: Collection[str] = (),
        overlaps: bool = False,
        cooperative: bool = False,
        bundle: Bundle | BundlePath | None = None,
        structs: structs.Structs = structs.OWN,
        signatures: Sequence[Mapping[str, str]] = (),
    ) -> None:
        self._source = source
        self.name = name
        self.parameters = dict(parameters)
        self.optional = optional
        self.overlaps = overlaps
        self.cooperative = cooperative
        self.bundle = bundle
        self.structs = structs
        self.inferred = bool(signatures)
        self._variants = {frozenset(v.items()): Variant(self, v) for v in variants}
        for variant, types in zip(self.variants, signatures, strict=False):
            variant.types = dict(types)

    @functools.cached_property
    def source(self) -> Source:
        return replace(self._source, instances=tuple(each.instance for each in self.variants))

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """The source when this was first asked for."""
        return self.source.read()

    @property
    def variants(self) -> list["Variant"]:
        return list(self._variants.values())

    def variant(self, /, **template: Any) -> "Variant":
        try:
            return self._variants[frozenset(template.items())]
        except KeyError:
            raise wrong_value(self.name, "one of its declared variants", template) from None


def own_source(file: str, *options: str, **settings: Any) -> Source:
    """A file in cuda_src, whose includes are named from there. `settings` are a Source's."""
    options = (*NVCC_OPTIONS, f"-I{CUDA_SRC}", *options)
    return Source(CUDA_SRC / file, options, **settings)


def built_in(
    file: str, name: str, parameters: str, variants: Variants = ({},), **more: Any
) -> Declaration:
    """Declare a kernel of cukern's own, with its `parameters` in C++ and semicolons between them.

    It `overlaps` unless it says otherwise. The tests and the builder cover every such kernel.
    """
    settings = {n: more.pop(n) for n in ("specialized", "superseded", "part") if n in more}
    source = own_source(file, **settings)
    more.setdefault("overlaps", True)
    declaration = Declaration(source, name, cpp.declarations(parameters), variants=variants, **more)
    BUILT_IN.append(declaration)
    return declaration


class Variant:
    """One instance of a kernel's template."""

    def __init__(self, kernel: Declaration, template: Mapping[str, cpp.TemplateArgument]) -> None:
        self.kernel = kernel
        self.template = template

    def __repr__(self) -> str:
        arguments = ", ".join(map(cpp.spell, self.template.values()))
        return f"{self.kernel.name}<{arguments}>" if arguments else self.kernel.name

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """Each parameter's C++ type, with the template arguments filled in."""
        return {n: cpp.fill(kind, self.template) for n, kind in self.kernel.parameters.items()}

    @functools.cached_property
    def _encoders(self) -> dict[str, structs.Encoder]:
        return {name: self.kernel.structs.encoder(name, kind) for name, kind in self.types.items()}

    @functools.cached_property
    def instance(self) -> Instance:
        name, angle, arguments = str(self).partition("<")
        types = cpp.in_full(", ".join(self.types.values()))
        prove = self.kernel.structs.proofs
        proofs = tuple(dict.fromkeys(p for kind in self.types.values() for p in prove(kind)))
        # A bundle records the types, and must tell one declaration of a struct from another.
        types += f" /* {fingerprint(*proofs)[:16]} */" if proofs else ""
        return Instance(name + angle + cpp.in_full(arguments), types, proofs, self.kernel.inferred)

    def program(self) -> Program:
        """From the source as it is now, or CuPy would cache new headers under an old digest."""
        return self.kernel.source.read().program([self.instance])

    def launch(
        self,
        /,
        *,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        cluster: int | tuple[int, ...] = 1,
        shared_bytes: int = 0,
        **arguments: Any,
    ) -> "Launch":
        """Check a launch and encode its arguments. Arrays come as `Rows`."""
        if arguments.keys() != self.types.keys():
            raise wrong_type(str(self), f"the arguments {list(self.types)}", list(arguments))
        encoded, maps, holes, offsets = b"", [], structs.Holes(), []
        for position, (name, encode) in enumerate(self._encoders.items()):
            value = arguments[name]
            if value is None and name not in self.kernel.optional:
                raise wrong_type(name, f"a {self.types[name]}", None)
            offsets.append(len(encoded))
            encoded += encode(value, len(encoded), holes)
            encoded += bytes(-len(encoded) % 8)
            if isinstance(value, TensorMap):
                maps.append((position, value))
        blocks = _dim3("grid", grid, _MAX_GRID, math.prod(_MAX_GRID))
        clustered = _dim3("cluster", cluster, _MAX_CLUSTER, 8)
        if any(map(operator.mod, blocks, clustered)):
            raise wrong_value("grid", f"whole clusters of {clustered}", blocks)
        return Launch(
            self,
            blocks,
            _dim3("block", block, _MAX_BLOCK, 1024),
            clustered,
            integer("shared_bytes", shared_bytes, 0, 2**31 - 1),
            structs.with_sizes(encoded, holes),
            tuple(offsets),
            tuple((at // 8, each.slot) for at, each in holes if type(each) is structs.Pointer),
            tuple((at, each) for at, each in holes if type(each) is structs.Scalar),
            tuple(maps),
        )


class Launch(NamedTuple):
    """Everything about a launch except its arrays' addresses, any `Scalar`s and its stream."""

    variant: Variant
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int
    """Dynamic shared memory, for each block."""
    arguments: bytes
    """The launch's buffer."""
    offsets: tuple[int, ...]
    """Where each argument starts in that buffer, on an 8-byte word."""
    slots: tuple[tuple[int, int], ...]
    """For each array: the word of that buffer that takes its address, and its slot."""
    scalars: tuple[tuple[int, structs.Scalar], ...]
    """Each Scalar, after its offset in that buffer."""
    maps: tuple[tuple[int, TensorMap], ...]
    """Each tensor map, after its place among the arguments."""


def _dim3(name: str, dims: int | tuple[int, ...], limits: Dim3, most: int) -> Dim3:
    if type(dims) is int and 1 <= dims <= limits[0]:
        return dims, 1, 1
    given = dims if isinstance(dims, tuple) else (dims,)
    if not 1 <= len(given) <= 3:
        raise wrong_value(name, "one to three sizes", given)
    x, y, z = map(integer, [name] * 3, (*given, 1, 1), [1] * 3, limits)
    integer(f"{name} size", x * y * z, 1, most)
    return x, y, z
