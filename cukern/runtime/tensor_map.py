"""Arrays as Hopper's TMA takes them: `TensorMap` in cuda_src/ptx/tma.cuh."""

import functools
import struct
from typing import Any, NamedTuple

from cukern.runtime import libcuda
from cukern.runtime.libcuda import as_pointer
from cukern.runtime.structs import declare_struct
from cukern.values import Shape

MAP_BYTES, MAP_ALIGNMENT = 128, 64
MAX_STRIDE = 2**40
# From cuda.h
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 3, 2

_EVERY_ELEMENT = struct.pack("5I", *[1] * 5)  # the steps within a box, on up to five axes

# A launch passes a Descriptor's bytes in place of these zeros.
declare_struct("TensorMap", "alignas(64) u64 opaque[16]", lambda name, value: {"opaque": ()})


class TensorMap(NamedTuple):
    """All but the address. The fastest axis comes first, and is contiguous."""

    slot: int
    itemsize: int
    shape: Shape
    strides: Shape
    """Of the other axes, in bytes."""
    box: Shape
    """What one copy moves."""
    swizzled: bool = False
    """Whether a box's rows, of 128 bytes, are swizzled as wgmma wants them."""


class Descriptor:
    """A map as the driver encodes it. A launch copies the bytes, so the next may change them."""

    __slots__ = ("_pointer", "_tensor", "address", "slot")

    def __init__(self, tensor: TensorMap, location: int) -> None:
        """`location` is the address of MAP_BYTES that the caller owns, on MAP_ALIGNMENT."""
        self._tensor, self._pointer, self.slot = tensor, as_pointer(location), tensor.slot
        self.address: int | None = None

    def point_at(self, address: int) -> None:
        is_encoded = self.address is not None
        self.address = None  # or an interrupt would leave a record of the wrong address
        if is_encoded:
            status = libcuda.load().cuTensorMapReplaceAddress(self._pointer, as_pointer(address))
        else:
            status = self._encode(address)
        if status:
            raise libcuda.refusal(f"map {self._tensor} at {address:#x}", status)
        self.address = address

    def _encode(self, address: int) -> Any:
        _, itemsize, shape, strides, box, swizzled = self._tensor
        return libcuda.load().cuTensorMapEncodeTiled(
            self._pointer,
            _UNSIGNED_OF_SIZE[itemsize],
            len(shape),
            as_pointer(address),
            struct.pack(f"{len(shape)}Q", *shape),
            *_packed(strides, box),
            _EVERY_ELEMENT,
            0,  # not interleaved
            _SWIZZLE_128_BYTES * swizzled,
            _PROMOTE_128_BYTES,
            0,  # zeros beyond the edges
        )


@functools.lru_cache(maxsize=256)  # strides and boxes seldom change with a shape
def _packed(strides: Shape, box: Shape) -> tuple[bytes, bytes]:
    return struct.pack(f"{len(strides)}Q", *strides), struct.pack(f"{len(box)}I", *box)
