"""Where an array's elements lie, apart from its address. Plain values: nothing here needs a GPU."""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from cukern.geometry import product
from cukern.runtime.structs import Pointer, declare_struct
from cukern.values import FLOAT32, Array, DType, Shape

VECTOR_BYTES = 16

declare_struct("Rows<T>", "T* data; i64 count, stride, jump; Divisor columns, group")
declare_struct(
    "Parameters<T>",  # made from the Rows of a bias or a norm's weight
    "const void* data; bool in_float32",
    lambda _, vector: {"data": vector, "in_float32": vector.dtype == FLOAT32},
)


def per_vector(dtype: DType) -> int:
    """How many elements make one 16-byte access."""
    return VECTOR_BYTES // dtype.itemsize


def whole_vectors(count: int, dtype: DType) -> int:
    """A number of elements, rounded up to fill its last vector."""
    return count + -count % per_vector(dtype)


class Rows(NamedTuple):
    """An array as a kernel addresses it, with strides in elements: see cuda_src/common/rows.cuh."""

    slot: int
    """Which of the launch's addresses is this array's."""
    shape: Shape
    dtype: DType
    phase: int
    count: int  # type: ignore[assignment]
    columns: int
    stride: int
    group: int
    jump: int

    @property
    def data(self) -> Pointer:
        return Pointer(self.slot, self.dtype, self.phase)

    @property
    def size(self) -> int:
        return self.count * self.columns

    @property
    def dense(self) -> bool:
        return self.stride == self.columns and not self.jump

    @property
    def layout(self) -> "Layout":
        """The same elements, on three axes: the groups, a group's rows, and a row."""
        shape = (self.count // self.group, self.group, self.columns)
        steps = (self.group * self.stride + self.jump, self.stride, 1)
        return Layout(shape, tuple(n * self.dtype.itemsize for n in steps), self.dtype, self.phase)

    @property
    def aligned(self) -> bool:
        """Whether every row is made of whole, aligned vectors."""
        return self.has_aligned_runs(per_vector(self.dtype))

    def has_aligned_runs(self, n: int) -> bool:
        """Whether every row divides into aligned accesses of `n` elements, at most a vector."""
        offset = self.phase % (n * self.dtype.itemsize)
        return not (offset or self.columns % n or self.stride % n or self.jump % n)

    @property
    def vectored(self) -> int:
        """How many elements, from the first in row-major order, lie in whole, aligned vectors."""
        if self.aligned or (self.dense and not self.phase):
            return self.size - self.size % per_vector(self.dtype)
        return 0


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    """In bytes."""
    dtype: DType
    phase: int = 0
    """How many bytes the first element lies past a 16-byte boundary."""

    @classmethod
    def of(cls, array: Array) -> "Layout":
        return cls(array.shape, array.strides, array.dtype)

    @classmethod
    def dense(cls, shape: Shape, dtype: DType) -> "Layout":
        """The layout of a new array, if its bytes fit an int64."""
        product(*shape, dtype.itemsize)
        strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, counted from the first element."""
        reaches = [(n - 1) * stride for n, stride in merge_axes(self.shape, self.strides)]
        low = sum(reach for reach in reaches if reach < 0)
        return low, sum(reaches) - low + self.dtype.itemsize

    def elements(self) -> object:
        """Equal for layouts that put every element in the same place."""
        return self.shape, self.dtype, merge_axes(self.shape, self.strides)

    def rows(self, axis: int, slot: int) -> Rows | None:
        """The array as rows made of the axes from `axis` on, or None if it is not such an array."""
        item = self.dtype.itemsize
        within = merge_axes(self.shape[axis:], self.strides[axis:])
        across = merge_axes(self.shape[:axis], self.strides[:axis])
        if [stride for _, stride in within] not in ([], [item]) or len(across) > 2:
            return None
        if self.phase % item or any(stride % item for _, stride in across):
            return None
        count, columns = math.prod(self.shape[:axis]), math.prod(self.shape[axis:])
        group, stride = across[-1] if across else (1, columns * item)
        jump = across[0][1] - group * stride if len(across) == 2 else 0
        geometry = (count, columns, stride // item, group, jump // item)
        return Rows(slot, self.shape, self.dtype, self.phase, *geometry)

    def start(self, slot: int) -> Rows:
        """Just the first element, for a kernel that is given the strides some other way."""
        return Rows(slot, (), self.dtype, self.phase, 1, 1, 1, 1, 0)

    def may_overlap_itself(self) -> bool:
        """Whether two elements may share a byte: never for slices and transposes of an array."""
        reach = self.dtype.itemsize
        for stride, n in sorted((abs(s), n) for n, s in merge_axes(self.shape, self.strides)):
            if stride < reach:
                return True
            reach += (n - 1) * stride
        return False


def broadcasts(shape: Shape, whole: Shape) -> bool:
    """Whether `shape` broadcasts to `whole`. Unlike NumPy's test, it takes symbolic sizes."""
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(size == wanted or size == 1 for size, wanted in pairs)


def merge_axes(shape: Shape, *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """The fewest axes that walk the arrays in the same order, each as (extent, *strides)."""
    merged: list[tuple[int, ...]] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if merged and merged[-1][1:] == tuple(extent * step for step in steps):
            extent *= merged.pop()[0]
        merged.append((extent, *steps))
    return merged


@functools.lru_cache(maxsize=256)
def may_share_bytes(a: Layout, b: Layout, distance: int) -> bool:
    """Whether two arrays overlap if `b` starts `distance` bytes after `a`.

    Slices of one buffer can interleave without touching. NumPy's solver tells, from addresses
    alone; a case too hard for it counts as an overlap.
    """

    def phantom(layout: Layout, offset: int) -> np.ndarray:
        interface = {
            "version": 3,
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": f"|V{layout.dtype.itemsize}",
            "data": (2**62 + offset, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    try:
        return np.shares_memory(phantom(a, 0), phantom(b, distance), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
