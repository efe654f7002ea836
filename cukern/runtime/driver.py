"""Launching a kernel. CuPy and the driver are imported on first use."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from cukern.errors import DeviceError, import_extra, wrong_value
from cukern.runtime import libcuda
from cukern.runtime.declaration import Dim3, Launch, Variant
from cukern.runtime.loader import load, target_of
from cukern.runtime.target import HOPPER, Target
from cukern.runtime.tensor_map import Descriptor


class Launcher:
    """A launch made ready on the current device, so that a call only fills in the addresses.

    It calls the driver itself, because CuPy's launch has no attributes and takes longer. It owns
    one argument buffer, so it belongs to the thread that made it.
    """

    def __init__(self, launch: Launch) -> None:
        runtime = import_extra("cupy").cuda.runtime
        device = runtime.getDevice()
        runtime.setDevice(device)  # a new thread has no context until this
        code, target = load(launch.variant, device), target_of(launch.variant.kernel, device)
        _fit_limits(launch, device, target)

        *starts, size = launch.offsets
        self._bytes = bytearray(size)
        for start, argument in zip(starts, launch.arguments, strict=True):
            self._bytes[start : start + len(argument)] = argument
        self._buffer = (ctypes.c_uint64 * (size // 8)).from_buffer(self._bytes)
        first = ctypes.addressof(self._buffer)
        addresses = [first + start for start in starts]
        self._descriptors = [Descriptor(each) for _, each in launch.maps]
        for (position, _), descriptor in zip(launch.maps, self._descriptors, strict=True):
            addresses[position] = descriptor.location
        self._table = (ctypes.c_void_p * len(addresses))(*addresses)
        self._slots = launch.slots
        self._scalars = [(slice(at, at + s.dtype.itemsize), s.slot) for at, s in launch.scalars]

        if math.prod(launch.cluster) > target.cluster_blocks:
            raise DeviceError(f"{launch.variant} was built for a target that has no clusters")
        overlaps = launch.variant.kernel.overlaps and target.arch >= HOPPER
        attributes = _attributes(overlaps, launch.cluster)
        config = import_extra("cuda.bindings.driver").CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        self._config = config
        self._stream: int | None = 0
        pointers = (config.getPtr(), code.kernel.ptr, ctypes.addressof(self._table), 0)
        self._arguments = tuple(map(ctypes.c_void_p.from_param, pointers))
        self._launch = libcuda.load().cuLaunchKernelEx
        self._variant = launch.variant

    def enqueue(self, addresses: Sequence[int], stream: int, scalars: Sequence[bytes] = ()) -> None:
        buffer = self._buffer
        for word, slot in self._slots:
            buffer[word] = addresses[slot]
        if scalars:
            for place, slot in self._scalars:
                self._bytes[place] = scalars[slot]
        for descriptor in self._descriptors:
            if addresses[descriptor.slot] != descriptor.address:
                descriptor.point_at(addresses[descriptor.slot])
        if stream != self._stream:
            self._stream = None  # or an interrupt would leave a record of the wrong stream
            self._config.hStream = stream
            self._stream = stream
        if status := self._launch(*self._arguments):
            raise libcuda.refusal(f"launch {self._variant}", status)


def _fit_limits(launch: Launch, device: int, target: Target) -> None:
    """Check the loaded kernel's limits, and ask for shared memory past 48 KB."""
    most_threads, static_bytes, granted_bytes = _limits_of(launch.variant, device)
    if (threads := math.prod(launch.block)) > most_threads:
        reason = f"{launch.variant}'s registers or __launch_bounds__"
        raise wrong_value("block size", f"at most {most_threads}, because of {reason}", threads)
    if launch.shared_bytes > (most := target.block_shared_bytes - static_bytes):
        raise wrong_value("shared_bytes", f"at most {most} on this GPU", launch.shared_bytes)
    if launch.shared_bytes > granted_bytes:
        # Opts in to the most that there is, so that no launch lowers the limit of another.
        load(launch.variant, device).max_dynamic_shared_size_bytes = most


@functools.cache
def _limits_of(variant: Variant, device: int) -> tuple[int, int, int]:
    """The most threads, the static shared memory, and the dynamic that needs no asking."""
    code = load(variant, device)
    return code.max_threads_per_block, code.shared_size_bytes, code.max_dynamic_shared_size_bytes


@functools.cache
def _attributes(overlaps: bool, blocks: Dim3) -> list[Any]:
    driver = import_extra("cuda.bindings.driver")
    ids, attributes = driver.CUlaunchAttributeID, []
    if overlaps:
        overlap = driver.CUlaunchAttribute()
        overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if blocks != (1, 1, 1):
        cluster = driver.CUlaunchAttribute()
        cluster.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dims = cluster.value.clusterDim
        dims.x, dims.y, dims.z = blocks
        attributes.append(cluster)
    return attributes
