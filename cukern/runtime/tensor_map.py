"""Arrays as Hopper's TMA takes them: `TensorMap` in cuda_src/ptx/tma.cuh."""

import array
import ctypes
from typing import NamedTuple

from cukern.runtime import libcuda
from cukern.runtime.layout import VECTOR_BYTES
from cukern.runtime.structs import declare_struct
from cukern.values import Shape

_BYTES, _ALIGNMENT = 128, 64
MAX_STRIDE = 2**40
# From cuda.h
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 3, 2

_Room = ctypes.c_char * (_BYTES + _ALIGNMENT)
_pointer = ctypes.c_void_p.from_param
_ANY_ADDRESS = _pointer(VECTOR_BYTES)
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

    def __init__(self, tensor: TensorMap) -> None:
        self.slot = tensor.slot
        self.address: int | None = None
        self._buffer = _Room()
        start = ctypes.addressof(self._buffer)
        self.location = start + -start % _ALIGNMENT
        self._pointer = _pointer(self.location)
        self._replace = libcuda.load().cuTensorMapReplaceAddress
        rank = len(tensor.shape)
        if status := libcuda.load().cuTensorMapEncodeTiled(
            self._pointer,
            _UNSIGNED_OF_SIZE[tensor.itemsize],
            rank,
            _ANY_ADDRESS,  # until the first call
            array.array("Q", tensor.shape).tobytes(),
            array.array("Q", tensor.strides).tobytes(),
            array.array("I", tensor.box).tobytes(),
            _EVERY_ELEMENT,
            0,  # not interleaved
            _SWIZZLE_128_BYTES * tensor.swizzled,
            _PROMOTE_128_BYTES,
            0,  # zeros beyond the edges
        ):
            raise libcuda.refusal(f"encode {tensor}", status)

    def point_at(self, address: int) -> None:
        self.address = None  # or an interrupt would leave a record of the wrong address
        if status := self._replace(self._pointer, _pointer(address)):
            raise libcuda.refusal(f"map an array at {address:#x}", status)
        self.address = address
