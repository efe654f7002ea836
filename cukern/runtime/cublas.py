"""A dense product by cuBLAS, through its cuBLASLt interface, as a step among a plan's launches.

CuPy's own binding refuses to be captured in a graph, and cannot give a call a workspace, without
which the bits may depend on what other streams are doing.
"""

import ctypes
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern.errors import DeviceError, DeviceMemoryError, import_extra
from cukern.runtime import capture
from cukern.runtime.layout import VECTOR_BYTES, Rows, per_vector
from cukern.runtime.target import Target
from cukern.values import BFLOAT16, FLOAT16, FLOAT32

WORKSPACE_BYTES = 32 * 2**20
ABSENT = (
    "cuBLAS was not found, so linear layers may take ten times as long on many tokens. "
    "Run: pip install 'cuda-toolkit[cublas]==13.*' (or ==12.* with CuPy for CUDA 12)"
)

_MAX_SIZE = 2**31 - 1
# From library_types.h, cublas_api.h and cublasLt.h
_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_FLOAT32 = 68
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8  # attributes of an operation
_MOST_WORKSPACE, _SPLIT_K_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # of a preference
_ADD_BIAS, _SUMS_IN_FLOAT32 = 4, 2
_ALLOCATION_FAILED = 3
_LEAST_FREE_BYTES = 256 * 2**20  # with less, cuBLAS may fail under any status to load its kernels

_Descriptor = ctypes.c_uint64 * 64  # room for any of them
_ONE, _ZERO = (ctypes.pointer(ctypes.c_float(n)) for n in (1, 0))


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


def has_bias_epilogue(weight: Rows) -> bool:
    """Whether it adds a bias to products with this weight before it rounds them.

    If a side is not whole vectors, it adds the bias afterwards, which rounds 16-bit results twice.
    """
    whole = not any(side % per_vector(weight.dtype) for side in weight.shape)
    return whole or weight.dtype == FLOAT32


class Product(NamedTuple):
    """out = factor * x @ weight.T, summed in float32, plus the bias or what `out` holds.

    All are dense and aligned. `out` has x's dtype or float32, and a bias has that of `out`.
    """

    x: Rows
    weight: Rows
    out: Rows
    workspace: Rows
    bias: Rows | None = None
    accumulates: bool = False
    factor: float = 1

    def enqueue(self, addresses: Sequence[int], stream: int, scalars: object = ()) -> None:
        capture.relaxed(lambda: self._multiply(addresses, stream))  # cuBLAS allocates on first use

    def _multiply(self, addresses: Sequence[int], stream: int) -> None:
        x, weight, out, workspace = (ctypes.c_void_p(addresses[each.slot]) for each in self[:4])
        device = import_extra("cupy").cuda.runtime.getDevice()
        sizes = self.x.count, self.out.columns, self.x.columns
        kinds = _TYPES[self.x.dtype], _TYPES[self.out.dtype]
        problem = _problem(device, *sizes, *kinds, self.bias is not None)
        operation = problem.operation
        if self.bias:
            operation = _Descriptor.from_buffer_copy(operation)
            _set(operation, _BIAS_POINTER, ctypes.c_void_p(addresses[self.bias.slot]))
        _call(
            "cublasLtMatmul",
            *(_handle(device), operation),
            *(ctypes.byref(ctypes.c_float(self.factor)), weight, problem.weight, x, problem.x),
            *(_ONE if self.accumulates else _ZERO, out, problem.out, out, problem.out),
            problem.algorithm,
            *(workspace, ctypes.c_size_t(WORKSPACE_BYTES), ctypes.c_void_p(stream)),
        )


class _Problem(NamedTuple):
    """cuBLAS's descriptors. Its matrices are column-major, so it computes out.T = weight @ x.T."""

    operation: Any
    weight: Any
    x: Any
    out: Any
    algorithm: Any


@functools.lru_cache(maxsize=1024)
def _problem(
    device: int, tokens: int, rows: int, columns: int, kind: int, out_kind: int, has_bias: bool
) -> _Problem:
    def matrix(kind: int, height: int, width: int) -> Any:
        return _new("MatrixLayout", kind, *map(ctypes.c_int64, (height, width, height)))

    operation = _new("MatmulDesc", _COMPUTE_FLOAT32, _TYPES[FLOAT32])
    _set(operation, _TRANSPOSE_A, ctypes.c_int(1))
    if has_bias:
        _set(operation, _EPILOGUE, ctypes.c_int(_ADD_BIAS))
    weight, x = matrix(kind, columns, rows), matrix(kind, columns, tokens)
    out = matrix(out_kind, rows, tokens)

    preference = _new("MatmulPreference")
    _set(preference, _MOST_WORKSPACE, ctypes.c_size_t(WORKSPACE_BYTES), "MatmulPreference")
    _set(preference, _SPLIT_K_SCHEMES, ctypes.c_int(_SUMS_IN_FLOAT32), "MatmulPreference")
    for attribute in _ALIGNMENTS:
        _set(preference, attribute, ctypes.c_int(VECTOR_BYTES), "MatmulPreference")
    best, found = _Descriptor(), ctypes.c_int()  # a heuristic's result starts with its algorithm
    described = (operation, weight, x, out, out, preference)
    _call(
        "cublasLtMatmulAlgoGetHeuristic", _handle(device), *described, 1, best, ctypes.byref(found)
    )
    if not found:
        raise DeviceError(f"cuBLAS has no kernel for {tokens} tokens by {rows} × {columns}")
    return _Problem(operation, weight, x, out, best)


@functools.cache
def library() -> ctypes.CDLL | None:
    pathfinder = import_extra("cuda.pathfinder")
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


@functools.cache
def _warn_of_absence() -> None:
    warnings.warn(ABSENT, RuntimeWarning, stacklevel=1)


@functools.cache
def _handle(device: int) -> ctypes.c_void_p:
    """It holds no stream and no workspace, so threads share it."""
    handle = ctypes.c_void_p()
    _call("cublasLtCreate", ctypes.byref(handle))
    return handle


def _new(kind: str, *arguments: Any) -> Any:
    """A descriptor in Python's memory, as the header's inline `Init` functions make one."""
    descriptor = _Descriptor()
    size = ctypes.c_size_t(ctypes.sizeof(descriptor))
    _call(f"cublasLt{kind}Init_internal", descriptor, size, *arguments)
    return descriptor


def _set(descriptor: Any, attribute: int, value: Any, kind: str = "MatmulDesc") -> None:
    size = ctypes.c_size_t(ctypes.sizeof(value))
    _call(f"cublasLt{kind}SetAttribute", descriptor, attribute, ctypes.byref(value), size)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        free_bytes = import_extra("cupy").cuda.runtime.memGetInfo()[0]
        full = status == _ALLOCATION_FAILED or free_bytes < _LEAST_FREE_BYTES
        kind = DeviceMemoryError if full else DeviceError
        raise kind(f"{name} failed with cuBLAS's status {status}")
