"""What a format tells the rest of cukern. docs/development.md says how to add one."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import product
from cukern.quantized.formats.tiling import Tiling
from cukern.values import DType, Shape

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray

NESTED_BLOCK_SIZE = 256


class Spec(NamedTuple):
    """All that decides how a quantized array's parts decode. Plans are cached by it."""

    format: "Format"
    shape: Shape
    block_size: int
    nested: bool = False
    nested_block_size: int = NESTED_BLOCK_SIZE

    @property
    @functools.lru_cache(maxsize=256)  # noqa: B019
    def parts(self) -> Mapping[str, "Part"]:
        return self.format.parts(self)


class Part(NamedTuple):
    """One of the flat arrays that a quantized array consists of."""

    size: int
    dtypes: Sequence[DType]
    """Those that it may have. A new array has the first."""
    optional: bool = False
    common: bool = False
    """Whether it is the same for any rows. Every other part holds one row after another."""
    broadcasts: bool = False
    """Whether it may have a single element, which stands for all."""


class Format(abc.ABC):
    """A way to hold a weight in memory. How a file stores it is a scheme's business."""

    name: str
    bits: int  # of a code
    part_names: Sequence[str]
    """Every part that an array may have, "codes" first."""
    per_row = False
    """Whether a block is always a whole row. The scales of such a format are never nested."""
    fixed_block_size: int | None = None
    """For a format that has only one. Its rows are whole blocks."""
    alignment = 1
    """In bytes, of the codes that its struct can read at all. Others go through a copy."""

    struct: str
    """Its device struct, as in "Codebook<kBits, Scale>": see cuda_src/formats/format.cuh."""
    members: str
    """The struct's members, in C++. One that has the name of a part points at that part."""
    variants: Sequence[Mapping[str, Any]] = ({},)
    """The struct's template arguments, for each instance that exists."""
    header: Path | None = None
    """The file that defines the struct, unless cuda_src/formats/all.cuh includes it."""
    may_tile = False
    """Whether its weights can go into tiles. Its struct then has formats/tiling.cuh's members."""
    read_from_tiles = False
    """Whether the general matmul can read it from tiles: its struct's kTileBits is not 0."""

    @abc.abstractmethod
    def parts(self, spec: Spec) -> dict[str, Part]:
        """The parts of such an array. Raises if the format cannot have this shape or block size."""

    @abc.abstractmethod
    def decode(self, q: "QuantizedArray") -> np.ndarray:
        """The values of a host array, in float32 and in row-major order."""

    def arguments(self, spec: Spec, parts: Mapping[str, Any]) -> dict[str, Any]:
        """The struct's template arguments, and its members that are not parts, by name.

        Here and in `can_fetch`, each of `parts` is None or has a `dtype`, a `size` and a `phase`.
        """
        return {}

    def tiling(self, q: "QuantizedArray") -> Tiling | None:
        """How QuantizedLinear may keep a weight, if it may. This can wait for the GPU."""
        return None

    def spec(self, shape: Shape, block_size: int, nested: bool = False) -> Spec:
        """That of a new array. A format ignores `block_size` and `nested` if it has no choice."""
        if self.per_row:
            return Spec(self, shape, shape[-1] if shape else 0)
        nested = nested and "nested_scales" in self.part_names
        return Spec(self, shape, self.fixed_block_size or block_size, nested)

    def whole_blocks(self, spec: Spec) -> int:
        """How many there are, in a format with a fixed block size."""
        if spec.block_size != (size := self.fixed_block_size):
            raise wrong_value("block_size", f"{size} for {self.name}", spec.block_size)
        if not spec.shape or spec.shape[-1] % size:
            raise wrong_value("shape", f"rows of a multiple of {size} for {self.name}", spec.shape)
        return product(*spec.shape) // size

    def can_fetch(self, spec: Spec, parts: Mapping[str, Any], count: int) -> bool:
        """Whether a kernel may `fetch` each run of `count` elements that starts on a multiple of
        `count`: it lies in one block, and its codes are one aligned load.
        """
        ragged = spec.block_size % count or spec.shape[-1] % count
        return not (ragged or parts["codes"].phase % (count * self.bits // 8))

    def rows(self, q: "QuantizedArray", first: int, shape: Shape) -> "QuantizedArray":
        """The rows from `first` on, as views."""
        counts = (first, math.prod(shape[:-1]))
        before, wanted = (q.spec._replace(shape=(n, shape[-1])).parts for n in counts)
        views = {name: part for name, part in q.parts.items() if part is not None}
        for name, part in views.items():
            if not wanted[name].common and part.size == q.spec.parts[name].size:
                views[name] = part[before[name].size :][: wanted[name].size]
        return q.assemble(q.spec._replace(shape=shape), q.dtype, views)

    def joined_spec(self, arrays: Sequence["QuantizedArray"]) -> Spec:
        """For all their rows. Raises unless they have the same block size and kinds of parts."""
        first = arrays[0]
        for i, q in enumerate(arrays):
            if q.block_size != first.block_size:
                raise wrong_value(f"arrays[{i}]", f"block size {first.block_size}", q.block_size)
            if _kinds_of_parts(q) != _kinds_of_parts(first):
                raise wrong_value(f"arrays[{i}]", _kinds_of_parts(first), _kinds_of_parts(q))
        return first.spec._replace(shape=(sum(q.shape[0] for q in arrays), *first.shape[1:]))

    def join(self, arrays: Sequence["QuantizedArray"], spec: Spec) -> dict[str, np.ndarray]:
        """The parts for all the rows of host arrays. `spec` is from `joined_spec`."""
        parts = {name: part.copy() for name, part in arrays[0].parts.items() if part is not None}
        for name in (name for name in parts if not spec.parts[name].common):
            pieces = [np.broadcast_to(q.parts[name], q.spec.parts[name].size) for q in arrays]
            parts[name] = np.concatenate(pieces)
        return parts

    def random_parts(self, spec: Spec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """For tests: parts that decode to finite values. Any choice of parts is random too."""

        def part(size: int, dtype: DType) -> np.ndarray:
            if dtype.kind in "iu":
                return rng.integers(0, 256, size * dtype.itemsize, np.uint8).view(dtype)
            return rng.standard_normal(size, np.float32).astype(dtype)

        return {name: part(each.size, each.dtypes[0]) for name, each in spec.parts.items()}


def _kinds_of_parts(q: "QuantizedArray") -> str:
    return ", ".join(f"{part.dtype} {name}" for name, part in q.parts.items() if part is not None)
