"""A dense product by cuBLAS, as a step among a plan's launches.

CuPy's own binding refuses to be captured in a graph, and cannot give a call a workspace, without
which the bits may depend on what other streams are doing.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern.errors import DeviceError, import_extra
from cukern.runtime.layout import Rows
from cukern.values import BFLOAT16, FLOAT16, FLOAT32

WORKSPACE_BYTES = 32 * 2**20

_MAX_SIZE = 2**31 - 1
# From library_types.h and cublas_api.h
_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}
_PLAIN, _TRANSPOSED = 0, 1
_COMPUTE_FLOAT32, _ANY_ALGORITHM, _NO_NARROWER_PARTIAL_SUMS = 68, -1, 16

_lock = threading.Lock()  # a handle holds the stream and the workspace from call to call


def takes(*sizes: int) -> bool:
    """Whether it can multiply matrices with such sides. CuPy's wheels come without it."""
    return all(0 < size <= _MAX_SIZE for size in sizes) and _library() is not None


class Product(NamedTuple):
    """out = x @ weight.T, summed in float32. All are dense; `out` has x's dtype or float32."""

    x: Rows
    weight: Rows
    out: Rows
    workspace: Rows

    def enqueue(self, addresses: Sequence[int], stream: int, scalars: object = ()) -> None:
        weight, x, out, workspace = (
            ctypes.c_void_p(addresses[each.slot])
            for each in (self.weight, self.x, self.out, self.workspace)
        )
        kind, rows, columns = _TYPES[self.x.dtype], self.out.columns, self.x.columns
        with _lock:
            handle = _handle(import_extra("cupy").cuda.runtime.getDevice())
            _call("cublasSetStream_v2", handle, ctypes.c_void_p(stream))
            _call("cublasSetWorkspace_v2", handle, workspace, ctypes.c_size_t(self.workspace.size))
            _call(  # column-major, so out.T = weight @ x.T
                "cublasGemmEx",
                handle,
                *(_TRANSPOSED, _PLAIN, rows, self.x.count, columns),
                ctypes.byref(ctypes.c_float(1)),
                *(weight, kind, columns),
                *(x, kind, columns),
                ctypes.byref(ctypes.c_float(0)),
                *(out, _TYPES[self.out.dtype], rows),
                _COMPUTE_FLOAT32,
                _ANY_ALGORITHM,
            )


@functools.cache
def _library() -> ctypes.CDLL | None:
    pathfinder = import_extra("cuda.pathfinder")
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


@functools.cache
def _handle(device: int) -> ctypes.c_void_p:
    """`device` must be current."""
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetMathMode", handle, _NO_NARROWER_PARTIAL_SUMS)
    return handle


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DeviceError(f"{name} failed with cuBLAS's status {status}")
