"""The driver's own library, for the calls that every launch makes."""

import ctypes
import functools
import sys

from cukern.devices import OUT_OF_MEMORY
from cukern.errors import DeviceError, DeviceMemoryError, import_extra

as_pointer = ctypes.c_void_p.from_param
"""An address as an argument of the driver's. ctypes would pass a plain int as a 32-bit one."""


@functools.cache
def load() -> ctypes.CDLL:
    """The first call through cuda.bindings looks up every function that it knows. On a driver older
    than the package some are missing, and compute-sanitizer reports each as an error.
    """
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def refusal(action: str, status: int) -> DeviceError:
    reason = import_extra("cuda.bindings.driver").CUresult(status).name
    kind = DeviceMemoryError if status == OUT_OF_MEMORY else DeviceError
    return kind(f"the driver refused to {action}: {reason}")
