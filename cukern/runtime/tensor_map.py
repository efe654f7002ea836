"""Arrays as Hopper's TMA takes them: `TensorMap` in cuda_src/ptx/tma.cuh."""

import array
import ctypes
from typing import Any, NamedTuple

from cukern.runtime import libcuda
from cukern.runtime.structs import declare_struct
from cukern.values import Shape

_BYTES, _ALIGNMENT = 128, 64
MAX_STRIDE = 2**40
# From cuda.h
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 3, 2

_Room = ctypes.c_char * (_BYTES + _ALIGNMENT)
_pointer = ctypes.c_void_p.from_param
_EVERY_ELEMENT = array.array("I", [1] * 5).tobytes()  # the steps within a box, on up to five axes

# A launch passes a Descriptor's bytes in place of these zeros.
declare_struct("TensorMap", "u64 opaque[16]", lambda name, value: {"opaque": ()})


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

    __slots__ = ("_buffer", "_pointer", "_tensor", "address", "location", "slot")

    def __init__(self, tensor: TensorMap) -> None:
        self.slot = tensor.slot
        self.address: int | None = None
        self._tensor, self._buffer = tensor, _Room()
        start = ctypes.addressof(self._buffer)
        self.location = start + -start % _ALIGNMENT
        self._pointer = _pointer(self.location)

    def point_at(self, address: int) -> None:
        is_encoded = self.address is not None
        self.address = None  # or an interrupt would leave a record of the wrong address
        if is_encoded:
            status = libcuda.load().cuTensorMapReplaceAddress(self._pointer, _pointer(address))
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
            _pointer(address),
            array.array("Q", shape).tobytes(),
            array.array("Q", strides).tobytes(),
            array.array("I", box).tobytes(),
            _EVERY_ELEMENT,
            0,  # not interleaved
            _SWIZZLE_128_BYTES * swizzled,
            _PROMOTE_128_BYTES,
            0,  # zeros beyond the edges
        )
