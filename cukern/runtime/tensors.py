"""PyTorch's tensors as arrays, read by their addresses. This never imports PyTorch.

DLPack would drop what PyTorch keeps beside the memory: a lazy negation, autograd's version counter,
and the streams that its allocator waits for.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.runtime.layout import VECTOR_BYTES, Layout
from cukern.values import Array, DType, dtype_or_none

Tensor: TypeAlias = Any


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


@functools.cache
def numpy_dtype(name: str, dtype: Any) -> DType:
    """The two libraries have the same names for their dtypes."""
    if (found := dtype_or_none(str(dtype).removeprefix("torch."))) is None:
        raise wrong_type(name, "a dtype that NumPy or ml_dtypes has", dtype)
    return found


def layout_of(name: str, tensor: Tensor) -> Layout:
    dtype = numpy_dtype(name, tensor.dtype)
    strides = tuple([dtype.itemsize * step for step in tensor.stride()])
    return Layout(tuple(tensor.shape), strides, dtype, tensor.data_ptr() % VECTOR_BYTES)


def refuse_gradient(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        cure = "Call it under torch.no_grad(), or detach the tensor"
        got = f"one that requires one, which this op cannot give. {cure}"
        raise wrong_type(name, "a tensor that needs no gradient", got)
    refuse_tangent(name, tensor)


def refuse_tangent(name: str, tensor: Tensor) -> None:
    if sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise wrong_type(name, "a tensor that needs no gradient", "a dual one of forward-mode AD")


def in_memory(name: str, tensor: Tensor, written: bool) -> Tensor:
    """The tensor, if its memory holds its values; or else, for an input, a copy whose does."""
    refuse_gradient(name, tensor)
    if tensor.is_neg():
        if written:
            raise wrong_value(name, "a tensor that is not lazily negated", "one that is")
        return tensor.resolve_neg()
    try:
        if tensor.stride() is not None and (tensor.data_ptr() or not tensor.numel()):
            return tensor
    except RuntimeError:
        pass
    got = f"a {type_name(tensor)} of layout {tensor.layout} that has none"
    raise wrong_type(name, "a strided tensor with memory of its own", got)


def cupy_view(cupy: Any, name: str, tensor: Tensor) -> Array:
    """The view keeps the tensor alive. No stream waits for another."""
    shape, strides, dtype, _ = layout_of(name, tensor)
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    memory = cupy.cuda.UnownedMemory(start, storage.nbytes(), storage, tensor.get_device())
    offset = tensor.storage_offset() * dtype.itemsize
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides)


def current_stream(device: int) -> int:
    """PyTorch's, as the driver's handle."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))


def record_use(tensors: Iterable[Tensor], device: int, stream: int) -> None:
    """Keeps PyTorch from reusing their memory ahead of the work on `stream`, its current one."""
    for tensor in tensors:
        tensor.record_stream(_current_stream_object(device, stream))


def record_writes(tensors: Iterable[Tensor]) -> None:
    """So that autograd refuses a backward pass that had saved their old values."""
    sys.modules["torch"].autograd.graph.increment_version(tensors)


@functools.lru_cache(maxsize=64)
def _current_stream_object(device: int, stream: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(device)
