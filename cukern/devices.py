"""Where an array is, working on its GPU, and moving it between the host and a GPU."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cukern.errors import (
    DeviceError,
    DeviceMemoryError,
    import_extra,
    type_name,
    wrong_type,
    wrong_value,
)
from cukern.geometry import integer
from cukern.interrupts import with_cleanup
from cukern.values import E8M0, FLOAT8S, UINT8, Array, DType

OUT_OF_MEMORY = 2  # as a status of the driver and of the runtime

_T = TypeVar("_T")
_VIEWS_ONLY = {*FLOAT8S.values(), E8M0}


def place_of(array: Any) -> str | None:
    """Where it is: "cpu" for NumPy, "cuda:0" or the like for CuPy, and otherwise None."""
    if isinstance(array, np.ndarray):
        return "cpu"
    number = getattr(getattr(array, "device", None), "id", None)
    return f"cuda:{number}" if number is not None and hasattr(array, "get") else None


def count_gpus() -> int:
    """How many GPUs CuPy can use. Raises, with the driver's reason, if there are none."""
    runtime = import_extra("cupy").cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"no usable GPU ({error})") from error


def gpu_name() -> str:
    """That of the current GPU."""
    count_gpus()
    runtime = import_extra("cupy").cuda.runtime
    return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())


def gpu_number(device: object) -> int | None:
    """Which GPU `device` names, or None for "cpu"."""
    place = isinstance(device, str) and re.fullmatch(r"cpu|cuda(?::([0-9]{1,9}))?", device)
    if not place:
        raise wrong_value("device", '"cpu", "cuda" or "cuda:<number>"', repr(device))
    if device == "cpu":
        return None
    last = count_gpus() - 1
    number = int(place[1]) if place[1] else import_extra("cupy").cuda.runtime.getDevice()
    return integer("device", number, 0, last)


def on_device(device: int, work: Callable[[], _T]) -> _T:
    """The result of `work`, run with `device` current."""
    runtime = import_extra("cupy").cuda.runtime
    if device == (previous := runtime.getDevice()):
        return work()

    def run() -> _T:
        runtime.setDevice(device)
        return work()

    return with_cleanup(run, lambda: runtime.setDevice(previous))


def with_room(work: Callable[[], _T]) -> _T:
    """The result of `work`, for which the driver may need memory that CuPy's pool has spare.

    Only the default pool is emptied. The spare blocks of another may be those that a graph uses.
    """
    try:
        return work()
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
    import_extra("cupy").get_default_memory_pool().free_all_blocks()
    try:
        return work()
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        cure = "Drop some arrays, or free the spare memory of other pools, such as PyTorch's"
        raise DeviceMemoryError(f"the GPU's memory is full ({error}). {cure}") from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, DeviceMemoryError) or getattr(error, "status", 0) == OUT_OF_MEMORY


def allocatable(dtype: DType) -> DType:
    """CuPy allocates and copies no 8-bit floats, but it can view bytes as those."""
    return UINT8 if dtype in _VIEWS_ONLY else dtype


def upload(array: Array, device: int | None) -> Array:
    """`array` on a GPU. The copy is complete on return, so that any stream may read it."""
    cupy, count = import_extra("cupy"), count_gpus()
    if device is None:
        device = cupy.cuda.runtime.getDevice()
    device = integer("device", device, 0, count - 1)
    if not isinstance(array, np.ndarray):
        if array.device.id == device:
            return array
        array = download(array)
    # Given no axes, asarray would compile a kernel, which a machine with a bundle cannot.
    source = np.atleast_1d(array).view(allocatable(array.dtype))
    copy = on_device(device, lambda: cupy.asarray(source, blocking=True)).reshape(array.shape)
    return copy if source.dtype == array.dtype else copy.view(array.dtype)


def upload_beside(neighbour: Array, array: np.ndarray) -> Array:
    """`array`, on the host or on the GPU that has `neighbour`."""
    return array if isinstance(neighbour, np.ndarray) else upload(array, neighbour.device.id)


def download(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if place_of(array) is None:
        raise wrong_type("array", "a NumPy or CuPy array", type_name(array))
    return np.asarray(array.view(allocatable(array.dtype)).get().view(array.dtype))
