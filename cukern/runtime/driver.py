"""Launching a kernel. CuPy and the driver are imported on first use."""

import ctypes
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

from cukern.errors import DeviceError, import_extra, wrong_value
from cukern.geometry import ceil_div
from cukern.runtime import libcuda
from cukern.runtime.declaration import Launch
from cukern.runtime.loader import HOPPER, load
from cukern.runtime.tensor_map import Descriptor

_sizing_lock = threading.Lock()


class Launcher:
    """A launch made ready on the current device, so that a call only fills in the addresses.

    It calls the driver itself, because CuPy's launch has no attributes and takes longer. It owns
    one argument buffer, so it belongs to the thread that made it.
    """

    def __init__(self, launch: Launch) -> None:
        runtime = import_extra("cupy").cuda.runtime
        driver = import_extra("cuda.bindings.driver")
        device = runtime.getDevice()
        runtime.setDevice(device)  # a new thread has no context until this
        kernel = load(launch.variant, device)
        _make_room(launch, kernel, device)

        words = [ceil_div(len(argument), 8) for argument in launch.arguments]
        starts = list(itertools.accumulate(words, initial=0))
        self._buffer = (ctypes.c_uint64 * starts.pop())()
        addresses = [ctypes.addressof(self._buffer) + 8 * start for start in starts]
        for address, argument in zip(addresses, launch.arguments, strict=True):
            ctypes.memmove(address, argument, len(argument))
        self._descriptors = [Descriptor(each) for _, each in launch.maps]
        for (position, _), descriptor in zip(launch.maps, self._descriptors, strict=True):
            addresses[position] = descriptor.location
        self._table = (ctypes.c_void_p * len(addresses))(*addresses)
        self._slots = [(starts[position], slot) for position, slot in launch.slots]

        # Code built for an older target has no wait and no clusters, whichever GPU runs it.
        modern = kernel.ptx_version >= HOPPER
        if launch.cluster != (1, 1, 1) and not modern:
            raise DeviceError(f"{launch.variant} was built for a target that has no clusters")
        self._config = _configure(driver, launch, launch.variant.kernel.overlaps and modern)
        self._stream = 0
        pointers = (self._config.getPtr(), kernel.kernel.ptr, ctypes.addressof(self._table), 0)
        self._arguments = tuple(map(ctypes.c_void_p.from_param, pointers))
        self._launch = libcuda.load().cuLaunchKernelEx
        self._variant = launch.variant

    def enqueue(self, addresses: Sequence[int], stream: int) -> None:
        buffer = self._buffer
        for word, slot in self._slots:
            buffer[word] = addresses[slot]
        for descriptor in self._descriptors:
            if addresses[descriptor.slot] != descriptor.address:
                descriptor.point_at(addresses[descriptor.slot])
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        if status := self._launch(*self._arguments):
            raise libcuda.refusal(f"launch {self._variant}", status)


def _make_room(launch: Launch, kernel: Any, device: int) -> None:
    """Check the limits that depend on the compiled code, and ask for shared memory past 48 KB."""
    if (threads := math.prod(launch.block)) > (most := kernel.max_threads_per_block):
        reason = f"{launch.variant}'s registers or __launch_bounds__"
        raise wrong_value("block size", f"at most {most}, because of {reason}", threads)
    if not launch.shared_bytes:
        return
    attributes = import_extra("cupy").cuda.Device(device).attributes
    most = attributes["MaxSharedMemoryPerBlockOptin"] - kernel.shared_size_bytes
    if launch.shared_bytes > most:
        raise wrong_value("shared_bytes", f"at most {most} on this GPU", launch.shared_bytes)
    with _sizing_lock:  # the limit must never fall: other launches rely on it
        if launch.shared_bytes > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = launch.shared_bytes


def _configure(driver: Any, launch: Launch, overlaps: bool) -> Any:
    ids, attributes = driver.CUlaunchAttributeID, []
    if overlaps:
        overlap = driver.CUlaunchAttribute()
        overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if launch.cluster != (1, 1, 1):
        cluster = driver.CUlaunchAttribute()
        cluster.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dims = cluster.value.clusterDim
        dims.x, dims.y, dims.z = launch.cluster
        attributes.append(cluster)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
