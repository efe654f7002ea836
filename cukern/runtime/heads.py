"""The arrays of a decoder, with any strides: the host's side of cuda_src/common/heads.cuh."""

from typing import NamedTuple

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import INT64_MAX
from cukern.runtime.layout import Layout, merge_axes, per_vector
from cukern.runtime.structs import Pointer, declare_struct
from cukern.values import DType, Shape, require_dtype

MAX_EXTENT = 2**28
"""Of any axis but the batch, so that sums of a few fit an int."""
INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))

declare_struct("Heads<T>", "T* data; i64 batch_stride, token_stride, head_stride")
declare_struct("Indexes", "const void* data; i64 outer_stride, inner_stride; bool wide")
declare_struct("Pages", "Indexes table; SmallDivisor size; int count")


class Heads(NamedTuple):
    """(batch, tokens, heads, width), in which only a head is contiguous."""

    data: Pointer
    shape: Shape
    dtype: DType
    batch_stride: int
    token_stride: int
    head_stride: int
    """Strides count elements, and are 0 for an axis that has no second element."""

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "Heads | None":
        item, (*strides, last) = layout.dtype.itemsize, steps_of(layout)
        contiguous = last == item or layout.shape[-1] <= 1
        if not contiguous or any(n % item for n in (layout.phase, *strides)):
            return None
        data = Pointer(slot, layout.dtype, layout.phase)
        return cls(data, layout.shape, layout.dtype, *(n // item for n in strides))

    @property
    def strides(self) -> Shape:
        return self.batch_stride, self.token_stride, self.head_stride

    @property
    def aligned(self) -> bool:
        """Whether every head is made of whole, aligned vectors."""
        width = per_vector(self.dtype)
        return not (self.data.phase or any(n % width for n in (self.shape[-1], *self.strides)))


class Indexes(NamedTuple):
    """Lengths, positions or the like, on one axis or two."""

    data: Pointer
    shape: Shape
    outer_stride: int
    inner_stride: int
    """Strides count bytes. The outer one is 0 if there is only one axis."""
    wide: bool

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "Indexes | None":
        item, strides = layout.dtype.itemsize, (0, *steps_of(layout))[-2:]
        if any(n % item for n in (layout.phase, *strides)):
            return None
        data = Pointer(slot, layout.dtype, layout.phase)
        return cls(data, layout.shape, strides[0], strides[1], item == 8)

    @classmethod
    def flat(cls, layout: Layout, slot: int) -> "Indexes | None":
        """An array of any shape on one axis, in row-major order."""
        (size, stride), *others = merge_axes(layout.shape, layout.strides) or [(1, 0)]
        return None if others else cls.of(layout._replace(shape=(size,), strides=(stride,)), slot)


class Pages(NamedTuple):
    """The page table of a cache that is (pages, page_size, kv_heads, width)."""

    table: Indexes
    size: int
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, table: Indexes | None, cache: Heads | None) -> "Pages | None":
        return cls(table, cache.shape[1], cache.shape[0]) if table and cache else None


def slots_of(cache: Layout | Heads, pages: Layout | Indexes | None) -> int:
    """How many a sequence has, in a cache with a page table or without."""
    return cache.shape[1] * pages.shape[1] if pages else cache.shape[1]


def require_cache(name: str, cache: Layout, pages: Layout | None, batch: int) -> Shape:
    """Gives the first two axes that the cache must have: (batch, slots) or (pages, page_size)."""
    require_heads(name, cache, "pages, page_size" if pages else "batch, slots")
    if not pages:
        return batch, cache.shape[1]
    require_dtype("pages", pages.dtype, *INDEX_TYPES)
    if len(pages.shape) != 2 or pages.shape[0] != batch:
        raise wrong_value("pages", f"shape ({batch}, pages of a sequence)", pages.shape)
    if cache.shape[0] > MAX_EXTENT:
        raise wrong_value(name, f"at most {MAX_EXTENT} pages", cache.shape)
    if slots_of(cache, pages) > MAX_EXTENT:
        raise wrong_value("pages", f"at most {MAX_EXTENT} slots a sequence", slots_of(cache, pages))
    return cache.shape[:2]


def require_heads(name: str, layout: Layout, outer: str = "batch, tokens") -> None:
    if len(layout.shape) != 4:
        raise wrong_value(name, f"shape ({outer}, heads, width)", layout.shape)
    if any(size > MAX_EXTENT for size in layout.shape[1:]):
        raise wrong_value(name, f"at most {MAX_EXTENT} on every axis but the first", layout.shape)


def require_values(name: str, layout: Layout, outer: Shape, most_columns: int) -> int:
    """For values, whose heads may be narrower than the keys'. Gives their width."""
    if layout.shape[:-1] != outer or not 0 < layout.shape[-1] <= most_columns:
        raise wrong_value(name, f"shape {(*outer, most_columns)}, or narrower heads", layout.shape)
    return layout.shape[-1]


def require_indexes(name: str, layout: Layout, *shapes: Shape) -> None:
    require_dtype(name, layout.dtype, *INDEX_TYPES)
    if layout.shape not in shapes:
        raise wrong_value(name, "shape " + " or ".join(map(str, shapes)), layout.shape)


def require_starts(starts: Layout, most: int = INT64_MAX) -> None:
    """For the starts of packed sequences, of which there may be up to `most`."""
    require_dtype("starts", starts.dtype, *INDEX_TYPES)
    if len(starts.shape) != 1 or not 0 < starts.shape[0] <= most:
        raise wrong_value("starts", "shape (sequences + 1,)", starts.shape)


def steps_of(layout: Layout) -> Shape:
    """The strides in bytes, with 0 for an axis that has no second element."""
    return tuple(s * (n > 1) for n, s in zip(layout.shape, layout.strides, strict=True))
