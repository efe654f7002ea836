"""Launching a kernel. CuPy and the driver are imported on first use."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cukern.devices import with_room
from cukern.errors import DeviceError, wrong_value
from cukern.runtime import libcuda
from cukern.runtime.declaration import Dim3, Launch, Variant
from cukern.runtime.libcuda import as_pointer
from cukern.runtime.loader import load, target_of
from cukern.runtime.tensor_map import MAP_ALIGNMENT, MAP_BYTES, Descriptor

# From cuda.h
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute: an id, and a union of 64 bytes
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6
_CONFIG = "7I4x8xPI4x"  # CUlaunchConfig: grid, block, shared bytes; the stream; the attributes
_CONFIG_BYTES, _STREAM_WORD = struct.calcsize(_CONFIG), 4
_NO_CLUSTER = (1, 1, 1)


class Launcher:
    """A launch made ready on the current device, so that a call only fills in the addresses.

    It calls the driver itself, because CuPy's launch has no attributes and takes longer. It owns
    one buffer, so it belongs to the thread that made it. That buffer has the arguments, the
    CUlaunchConfig, a pointer to each argument, and any tensor maps. One buffer is quick to make,
    which counts, since every call at a new shape makes a Launcher.
    """

    __slots__ = ("_buffer", "_descriptors", "_kernel", "_pointers", "_scalars", "_slots", "_stream")

    def __init__(self, launch: Launch, device: int) -> None:
        variant, grid, block, cluster, shared, arguments, offsets, slots, scalars, maps = launch
        kernel = _kernel_of(variant, device, len(arguments), len(maps))
        if (threads := block[0] * block[1] * block[2]) > (most := kernel.most_threads):
            reason = f"{variant}'s registers or __launch_bounds__"
            raise wrong_value("block size", f"at most {most}, because of {reason}", threads)
        if shared > kernel.granted_bytes:
            if shared > (most := kernel.most_shared_bytes):
                raise wrong_value("shared_bytes", f"at most {most} on this GPU", shared)
            _grant_shared_memory(variant, device, most)
        if cluster != _NO_CLUSTER and not kernel.has_clusters:
            raise DeviceError(f"{variant} was built for a target that has no clusters")
        if cooperative := variant.kernel.cooperative:
            _require_resident(launch, kernel.function, device)

        self._buffer = buffer = kernel.buffer_type()
        first = ctypes.addressof(buffer)
        table = [first + offset for offset in offsets]
        self._descriptors: tuple[Descriptor, ...] = ()
        location = first + kernel.maps_offset
        location += -location % MAP_ALIGNMENT
        for position, tensor in maps:
            self._descriptors += (Descriptor(tensor, location),)
            table[position], location = location, location + MAP_BYTES
        _, attributes, count = _attributes(kernel.overlaps, cooperative, cluster)
        kernel.pack(buffer, 0, arguments, *grid, *block, shared, attributes, count, *table)

        config = first + len(arguments)
        self._pointers = (
            as_pointer(config),
            kernel.function,
            as_pointer(config + _CONFIG_BYTES),
            None,
        )
        self._kernel, self._slots = kernel, slots
        self._stream: int | None = 0
        self._scalars: Any = scalars and [
            (memoryview(buffer).cast("B")[offset:][: dtype.itemsize], slot)
            for offset, (slot, dtype) in scalars
        ]

    def enqueue(self, addresses: Sequence[int], stream: int, scalars: Sequence[bytes] = ()) -> None:
        buffer = self._buffer
        for word, slot in self._slots:
            buffer[word] = addresses[slot]
        if stream != self._stream:
            self._stream = None  # or an interrupt would leave a record of the wrong stream
            buffer[self._kernel.stream_word] = stream
            self._stream = stream
        if scalars:
            for place, slot in self._scalars:
                place[:] = scalars[slot]
        for descriptor in self._descriptors:
            if addresses[descriptor.slot] != descriptor.address:
                descriptor.point_at(addresses[descriptor.slot])
        if status := self._kernel.launch(*self._pointers):
            raise libcuda.refusal(f"launch {self._kernel.variant}", status)


@dataclass(frozen=True, slots=True)
class _Kernel:
    """What all launches of a loaded variant share."""

    variant: Variant
    function: Any
    launch: Any
    """cuLaunchKernelEx."""
    buffer_type: Any
    pack: Any
    """Fills a buffer, up to its tensor maps."""
    stream_word: int
    maps_offset: int
    most_threads: int
    most_shared_bytes: int
    """The most dynamic shared memory that a block can have."""
    granted_bytes: int
    """The dynamic shared memory that a launch gets without opting in."""
    has_clusters: bool
    overlaps: bool
    """Whether it takes programmatic dependent launch (PDL)."""


@functools.cache
def _kernel_of(variant: Variant, device: int, argument_bytes: int, maps: int) -> _Kernel:
    def describe() -> _Kernel:
        code, target = load(variant, device), target_of(variant.kernel, device)
        layout = struct.Struct(f"{argument_bytes}s{_CONFIG}{len(variant.types)}P")
        map_bytes = maps and MAP_ALIGNMENT + maps * MAP_BYTES
        return _Kernel(
            variant,
            function=as_pointer(code.kernel.ptr),
            launch=libcuda.load().cuLaunchKernelEx,
            buffer_type=ctypes.c_uint64 * ((layout.size + map_bytes) // 8),
            pack=layout.pack_into,
            stream_word=argument_bytes // 8 + _STREAM_WORD,
            maps_offset=layout.size,
            most_threads=code.max_threads_per_block,
            most_shared_bytes=target.block_shared_bytes - code.shared_size_bytes,
            granted_bytes=code.max_dynamic_shared_size_bytes,
            has_clusters=target.cluster_blocks > 1,
            overlaps=variant.kernel.overlaps and target.has_dependent_launch,
        )

    return with_room(describe)


@functools.cache
def _grant_shared_memory(variant: Variant, device: int, most: int) -> None:
    """Opts in to the most that there is, so that no launch lowers the limit of another."""
    load(variant, device).max_dynamic_shared_size_bytes = most


def _require_resident(launch: Launch, function: Any, device: int) -> None:
    """All the blocks of a cooperative launch must fit the GPU at once."""
    resident, shared = ctypes.c_int(), ctypes.c_size_t(launch.shared_bytes)
    ask = libcuda.load().cuOccupancyMaxActiveBlocksPerMultiprocessor
    if status := ask(ctypes.byref(resident), function, math.prod(launch.block), shared):
        raise libcuda.refusal(f"give the occupancy of {launch.variant}", status)
    most = resident.value * target_of(launch.variant.kernel, device).processors
    if (blocks := math.prod(launch.grid)) > most:
        raise wrong_value("grid", f"at most {most} such blocks in a cooperative launch", blocks)


@functools.cache
def _attributes(overlaps: bool, cooperative: bool, blocks: Dim3) -> tuple[Any, int, int]:
    """An array of CUlaunchAttribute, which this cache keeps alive; its address; and its length."""
    attributes = []
    if overlaps:
        attributes.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    if cooperative:
        attributes.append(_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0))
    if blocks != _NO_CLUSTER:
        attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *blocks))
    array = ctypes.create_string_buffer(b"".join(attributes), 3 * _ATTRIBUTE.size)
    return array, ctypes.addressof(array), len(attributes)
