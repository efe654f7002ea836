"""Launching a kernel. CuPy and the driver are imported on first use."""

import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern.errors import DeviceError, import_extra, wrong_value
from cukern.runtime import libcuda
from cukern.runtime.declaration import Launch, Variant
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
        device = runtime.getDevice()
        runtime.setDevice(device)  # a new thread has no context until this
        code = _code_of(launch.variant, device)
        _make_room(launch, code)

        padded = [each + bytes(-len(each) % 8) for each in launch.arguments]
        *starts, size = itertools.accumulate(map(len, padded), initial=0)
        self._buffer = (ctypes.c_uint64 * (size // 8)).from_buffer_copy(b"".join(padded))
        first = ctypes.addressof(self._buffer)
        addresses = [first + start for start in starts]
        self._descriptors = [Descriptor(each) for _, each in launch.maps]
        for (position, _), descriptor in zip(launch.maps, self._descriptors, strict=True):
            addresses[position] = descriptor.location
        self._table = (ctypes.c_void_p * len(addresses))(*addresses)
        self._slots = [(starts[position] // 8, slot) for position, slot in launch.slots]

        if launch.cluster != (1, 1, 1) and not code.modern:
            raise DeviceError(f"{launch.variant} was built for a target that has no clusters")
        self._config = _configure(launch, launch.variant.kernel.overlaps and code.modern)
        self._stream = 0
        pointers = (self._config.getPtr(), code.kernel.kernel.ptr, ctypes.addressof(self._table), 0)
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


class _Code(NamedTuple):
    """A loaded kernel, and the limits that depend on how it was compiled."""

    kernel: Any
    modern: bool
    """Code built for a target before Hopper has no wait and no clusters, whichever GPU runs it."""
    most_threads: int
    most_shared: int
    shared_unasked: int


@functools.cache
def _code_of(variant: Variant, device: int) -> _Code:
    kernel, attributes = load(variant, device), import_extra("cupy").cuda.Device(device).attributes
    return _Code(
        kernel,
        kernel.ptx_version >= HOPPER,
        kernel.max_threads_per_block,
        attributes["MaxSharedMemoryPerBlockOptin"] - kernel.shared_size_bytes,
        kernel.max_dynamic_shared_size_bytes,
    )


def _make_room(launch: Launch, code: _Code) -> None:
    """Check the code's limits, and ask for shared memory past 48 KB."""
    if (threads := math.prod(launch.block)) > code.most_threads:
        reason = f"{launch.variant}'s registers or __launch_bounds__"
        raise wrong_value(
            "block size", f"at most {code.most_threads}, because of {reason}", threads
        )
    if launch.shared_bytes <= code.shared_unasked:
        return
    if launch.shared_bytes > code.most_shared:
        expected = f"at most {code.most_shared} on this GPU"
        raise wrong_value("shared_bytes", expected, launch.shared_bytes)
    with _sizing_lock:  # the limit must never fall: other launches rely on it
        if launch.shared_bytes > code.kernel.max_dynamic_shared_size_bytes:
            code.kernel.max_dynamic_shared_size_bytes = launch.shared_bytes


def _configure(launch: Launch, overlaps: bool) -> Any:
    driver = import_extra("cuda.bindings.driver")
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
