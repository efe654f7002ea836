"""What a format tells the rest of cukern. docs/development.md says how to add one."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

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


class Format(abc.ABC):
    """A way to hold a weight in memory. How a file stores it is a scheme's business."""

    name: str
    bits: int  # of a code
    part_names: Sequence[str]
    """Every part that an array may have, "codes" first."""
    per_row = False
    """Whether a block is always a whole row. The scales of such a format are never nested."""

    struct: str
    """Its device struct, as in "Codebook<kBits, Scale>": see cuda_src/formats/format.cuh."""
    members: str
    """The struct's members, in C++. One that has the name of a part points at that part."""
    variants: Sequence[Mapping[str, Any]] = ({},)
    """The struct's template arguments, for each instance that exists."""
    header: Path | None = None
    """The file that defines the struct, unless cuda_src/formats/all.cuh includes it."""
    tile_decoder: str | None = None
    """The decoder of cuda_src/linear/decoders.cuh that takes its codes, if any does."""
    gain = 1.0
    """What the values from that decoder must be multiplied by."""

    @abc.abstractmethod
    def parts(self, spec: Spec) -> dict[str, Part]:
        """The parts of such an array. Raises if the format cannot have this shape or block size."""

    @abc.abstractmethod
    def decode(self, q: "QuantizedArray") -> np.ndarray:
        """The values of a host array, in float32 and in row-major order."""

    @abc.abstractmethod
    def arguments(self, spec: Spec, dtypes: Mapping[str, DType]) -> dict[str, Any]:
        """The struct's template arguments, and its members that are not parts, by name."""

    def spec(self, shape: Shape, block_size: int, nested: bool = False) -> Spec:
        """That of a new array. A format with a scale a row ignores `block_size` and `nested`."""
        if self.per_row:
            return Spec(self, shape, shape[-1] if shape else 0)
        return Spec(self, shape, block_size, nested)

    def can_fetch(self, spec: Spec, count: int) -> bool:
        """Whether every run of `count` elements that starts on a multiple of it is in one block."""
        return not (spec.block_size % count or spec.shape[-1] % count)

    def rows(self, q: "QuantizedArray", first: int, shape: Shape) -> "QuantizedArray":
        """The rows from `first` on, as views. Override this unless every part holds one row after
        another, or else is the same for any rows.
        """
        counts = (0, first, math.prod(shape[:-1]))
        none, before, wanted = (q.spec._replace(shape=(n, shape[-1])).parts for n in counts)
        views = {
            name: part[before[name].size - none[name].size :][: wanted[name].size]
            for name, part in q.parts.items()
            if part is not None
        }
        return q.assemble(q.spec._replace(shape=shape), q.dtype, views)
