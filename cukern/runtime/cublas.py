"""A dense product by cuBLAS, as a step among a plan's launches.

CuPy's own binding refuses to be captured in a graph, and cannot give a call a workspace, without
which the bits may depend on what other streams are doing.
"""

import collections
import ctypes
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern.errors import DeviceError, DeviceMemoryError, import_extra
from cukern.runtime import capture
from cukern.runtime.layout import Rows
from cukern.runtime.target import Target
from cukern.values import BFLOAT16, FLOAT16, FLOAT32

WORKSPACE_BYTES = 32 * 2**20
ABSENT = (
    "cuBLAS was not found, so linear layers may take ten times as long on many tokens. "
    "Run: pip install 'cuda-toolkit[cublas]==13.*' (or ==12.* with CuPy for CUDA 12)"
)

_MAX_SIZE = 2**31 - 1
# From library_types.h and cublas_api.h
_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}
_PLAIN, _TRANSPOSED = 0, 1
_COMPUTE_FLOAT32, _ANY_ALGORITHM, _NO_NARROWER_PARTIAL_SUMS = 68, -1, 16
_ALLOCATION_FAILED = 3
_LEAST_FREE_BYTES = 256 * 2**20  # with less, cuBLAS may fail under any status to load its kernels

_idle_handles = collections.defaultdict[int, list[ctypes.c_void_p]](list)
"""By device. A handle holds a stream and a workspace, so a call takes one for itself."""


def serves(target: Target) -> bool:
    """In the emulator, NumPy stands in for it."""
    return target.emulated or library() is not None


def takes(target: Target, *sizes: int) -> bool:
    """Whether it can multiply matrices with such sides. Warns, once, if it is not installed."""
    if not all(0 < size <= _MAX_SIZE for size in sizes):
        return False
    if not serves(target):
        _warn_of_absence()
    return serves(target)


class Product(NamedTuple):
    """out = x @ weight.T, summed in float32. All are dense; `out` has x's dtype or float32."""

    x: Rows
    weight: Rows
    out: Rows
    workspace: Rows

    def enqueue(self, addresses: Sequence[int], stream: int, scalars: object = ()) -> None:
        capture.relaxed(lambda: self._multiply(addresses, stream))  # cuBLAS allocates on first use

    def _multiply(self, addresses: Sequence[int], stream: int) -> None:
        weight, x, out, workspace = (
            ctypes.c_void_p(addresses[each.slot])
            for each in (self.weight, self.x, self.out, self.workspace)
        )
        kind, rows, columns = _TYPES[self.x.dtype], self.out.columns, self.x.columns
        idle = _idle_handles[import_extra("cupy").cuda.runtime.getDevice()]
        try:
            handle = idle.pop()
        except IndexError:
            handle = _new_handle()
        try:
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
        finally:
            idle.append(handle)


@functools.cache
def library() -> ctypes.CDLL | None:
    pathfinder = import_extra("cuda.pathfinder")
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


@functools.cache
def _warn_of_absence() -> None:
    warnings.warn(ABSENT, RuntimeWarning, stacklevel=1)


def _new_handle() -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetMathMode", handle, _NO_NARROWER_PARTIAL_SUMS)
    return handle


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        free_bytes = import_extra("cupy").cuda.runtime.memGetInfo()[0]
        full = status == _ALLOCATION_FAILED or free_bytes < _LEAST_FREE_BYTES
        kind = DeviceMemoryError if full else DeviceError
        raise kind(f"{name} failed with cuBLAS's status {status}")
