"""The driver's own library, for the calls that every launch makes."""

import ctypes
import functools
import sys

from cukern.errors import DeviceError, import_extra


@functools.cache
def load() -> ctypes.CDLL:
    """The first call through cuda.bindings looks up every function that it knows. On a driver older
    than the package some are missing, and compute-sanitizer reports each as an error.
    """
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def refusal(action: str, status: int) -> DeviceError:
    reason = import_extra("cuda.bindings.driver").CUresult(status).name
    return DeviceError(f"the driver refused to {action}: {reason}")
