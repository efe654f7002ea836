"""The arrays of a decoder, with any strides: the host's side of cuda_src/common/heads.cuh."""

from typing import NamedTuple

import numpy as np

from cukern.errors import wrong_value
from cukern.runtime.layout import Layout, per_vector
from cukern.runtime.structs import Pointer, declare_struct
from cukern.values import DType, Shape, require_dtype

MAX_EXTENT = 2**28
"""Of any axis but the batch, so that sums of a few fit an int."""

declare_struct("Heads<T>", "T* data; i64 batch_stride, token_stride, head_stride")
declare_struct("Indexes", "const void* data; i64 outer_stride, inner_stride; bool wide")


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
        item, (*strides, last) = layout.dtype.itemsize, _steps(layout)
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
    """Lengths or positions, on one axis or two."""

    data: Pointer
    outer_stride: int
    inner_stride: int
    """Strides count bytes. The outer one is 0 if there is only one axis."""
    wide: bool

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "Indexes | None":
        item, strides = layout.dtype.itemsize, (0, *_steps(layout))[-2:]
        if any(n % item for n in (layout.phase, *strides)):
            return None
        return cls(Pointer(slot, layout.dtype, layout.phase), strides[0], strides[1], item == 8)


def require_heads(name: str, layout: Layout, tokens: str = "tokens") -> None:
    if len(layout.shape) != 4:
        raise wrong_value(name, f"shape (batch, {tokens}, heads, width)", layout.shape)
    if any(size > MAX_EXTENT for size in layout.shape[1:]):
        raise wrong_value(name, f"at most {MAX_EXTENT} {tokens}, heads and columns", layout.shape)


def require_indexes(name: str, layout: Layout, *shapes: Shape) -> None:
    require_dtype(name, layout.dtype, np.dtype(np.int32), np.dtype(np.int64))
    if layout.shape not in shapes:
        raise wrong_value(name, "shape " + " or ".join(map(str, shapes)), layout.shape)


def _steps(layout: Layout) -> Shape:
    return tuple(s * (n > 1) for n, s in zip(layout.shape, layout.strides, strict=True))
