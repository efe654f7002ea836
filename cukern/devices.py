"""Where an array is, and moving it between the host and a GPU."""

import re
from typing import Any

import numpy as np

from cukern.errors import DeviceError, import_extra, type_name, wrong_type, wrong_value
from cukern.geometry import integer
from cukern.values import Array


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


def upload(array: Array, device: int | None) -> Array:
    """`array` on a GPU. The copy is complete on return, so that any stream may read it."""
    cupy, count = import_extra("cupy"), count_gpus()
    if device is not None:
        device = integer("device", device, 0, count - 1)
    with cupy.cuda.Device(device):
        if not isinstance(array, np.ndarray):
            if array.device.id == cupy.cuda.runtime.getDevice():
                return array
            array = array.get()
        # Given no axes, asarray would compile a kernel, which a machine with a bundle cannot.
        return cupy.asarray(np.atleast_1d(array), blocking=True).reshape(array.shape)


def download(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if place_of(array) is None:
        raise wrong_type("array", "a NumPy or CuPy array", type_name(array))
    return np.asarray(array.get())
