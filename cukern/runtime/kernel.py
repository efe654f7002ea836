"""A kernel's typed declaration, its variants, and checked descriptions of its launches.

Nothing here needs a GPU: `cukern.runtime.driver` takes a `Launch` from here to one.
"""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cukern.errors import wrong_type, wrong_value
from cukern.geometry import integer
from cukern.runtime import parameters
from cukern.toolchain.nvrtc import Program
from cukern.toolchain.options import CUDA_SRC, NVCC_OPTIONS, for_nvrtc, include_options

Dim3 = tuple[int, int, int]

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_CLUSTER = (8, 8, 8)


def combinations(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination of one choice for each template parameter."""
    return [dict(zip(choices, c, strict=True)) for c in itertools.product(*choices.values())]


class Kernel:
    """A `__global__` function in a `.cu` file.

    `parameters` maps each parameter's name to its C++ type, in order; the compiler checks the types
    against the source. The arrays named in `optional` may be None. `variants` lists the template
    arguments of every instance, in order. `overlaps` says that the kernel calls
    `await_earlier_kernels()` before it touches memory, and so may start early.
    """

    built_in: ClassVar[list["Kernel"]] = []
    """Those declared so far whose source is in cuda_src."""

    def __init__(
        self,
        source: Path,
        name: str,
        parameters: Mapping[str, str],
        *,
        variants: Iterable[Mapping[str, Any]] = ({},),
        optional: Collection[str] = (),
        overlaps: bool = False,
    ) -> None:
        self.source = source
        self.name = name
        self.parameters = dict(parameters)
        self.optional = optional
        self.overlaps = overlaps
        self._variants = {frozenset(v.items()): Variant(self, v) for v in variants}
        if source.parent == CUDA_SRC:
            Kernel.built_in.append(self)

    @property
    def variants(self) -> list["Variant"]:
        return list(self._variants.values())

    def variant(self, **template: Any) -> "Variant":
        try:
            return self._variants[frozenset(template.items())]
        except KeyError:
            raise wrong_value(self.name, "one of its declared variants", template) from None


class Variant:
    """One instance of a kernel's template."""

    def __init__(self, kernel: Kernel, template: Mapping[str, Any]) -> None:
        self.kernel = kernel
        self.template = template

    def __repr__(self) -> str:
        arguments = ", ".join(map(parameters.spell, self.template.values()))
        return f"{self.kernel.name}<{arguments}>" if arguments else self.kernel.name

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """Each parameter's C++ type, with the template arguments filled in."""

        def fill(word: re.Match[str]) -> str:
            return parameters.spell(self.template[word[0]]) if word[0] in self.template else word[0]

        return {name: re.sub(r"\w+", fill, kind) for name, kind in self.kernel.parameters.items()}

    def program(self) -> Program:
        """The source, with a proof appended: the cast compiles only if the declaration is right."""
        source = self.kernel.source
        pointer = f"void (*)({', '.join(self.types.values())})"
        code = (
            f'#line 1 "{source.name}"\n{source.read_text(encoding="utf-8")}\n'
            f'#line 1 "the Python declaration of {self.kernel.name}"\n'
            f"static_assert(sizeof(static_cast<{pointer}>(&{self})));\n"
        )
        return Program(code, str(self), for_nvrtc(NVCC_OPTIONS) + include_options(source.parent))

    def launch(
        self,
        *,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        cluster: int | tuple[int, ...] = 1,
        **arguments: Any,
    ) -> "Launch":
        """Check a launch and encode its arguments. Arrays come as `Rows`."""
        if arguments.keys() != self.types.keys():
            raise wrong_type(str(self), f"the arguments {list(self.types)}", list(arguments))
        encoded, slots = [], []
        for position, (name, kind) in enumerate(self.types.items()):
            value = arguments[name]
            if value is None and name not in self.kernel.optional:
                raise wrong_type(name, f"a {kind}", None)
            encoded.append(parameters.encode(name, kind, value))
            if value is not None and parameters.is_array(kind):
                slots.append((position, value.slot))
        return Launch(
            self,
            _dim3("grid", grid, _MAX_GRID, math.prod(_MAX_GRID)),
            _dim3("block", block, _MAX_BLOCK, 1024),
            _dim3("cluster", cluster, _MAX_CLUSTER, 8),
            tuple(encoded),
            tuple(slots),
        )


@dataclass(frozen=True)
class Launch:
    """Everything about a launch except its arrays' addresses and its stream."""

    variant: Variant
    grid: Dim3
    block: Dim3
    cluster: Dim3
    arguments: tuple[bytes, ...]
    slots: tuple[tuple[int, int], ...]
    """For each array, its position among the arguments and its slot among the addresses."""


def _dim3(name: str, dims: int | tuple[int, ...], limits: Dim3, most: int) -> Dim3:
    given = dims if isinstance(dims, tuple) else (dims,)
    if len(given) > 3:
        raise wrong_value(name, "at most three sizes", given)
    x, y, z = (integer(name, n, 1, top) for n, top in zip((*given, 1, 1, 1), limits, strict=False))
    integer(f"{name} size", x * y * z, 1, most)
    return x, y, z
