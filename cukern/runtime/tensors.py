"""PyTorch's tensors as arrays, read by their addresses. This never imports PyTorch.

DLPack would drop what PyTorch keeps beside the memory: a lazy negation, autograd's version counter,
and the streams that its allocator waits for.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.interrupts import with_cleanup
from cukern.runtime.layout import VECTOR_BYTES, Layout
from cukern.values import Array, DType, dtype_or_none

Tensor: TypeAlias = Any
_T = TypeVar("_T")


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def under_compiler() -> bool:
    """Whether the caller is under `torch.compile`, whose Dynamo would trace cukern's code too."""
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        return True
    # The plain ops also serve releases as old as PyTorch 2.4, which lacks this function.
    callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
    return bool(callback and callback())


def is_ready(array: Array) -> bool:
    """Whether `array` is a plain CUDA tensor that a kernel can take as it is.

    This is the quick test. `in_memory` takes more tensors, and says what is wrong with the rest.
    """
    torch = sys.modules.get("torch")
    return bool(
        torch
        and not under_compiler()
        and (type(array) is torch.Tensor or type(array) is torch.nn.Parameter)
        and array.is_cuda
        and array.layout is torch.strided
        and not array.is_neg()
        and not (array.requires_grad and torch.is_grad_enabled())
        and torch.autograd.forward_ad._current_level < 0
        and _found_dtype(array.dtype) is not None
        and array.data_ptr()
    )


def numpy_dtype(name: str, dtype: Any) -> DType:
    if (found := _found_dtype(dtype)) is None:
        raise wrong_type(name, "a dtype that NumPy or ml_dtypes has", dtype)
    return found


@functools.cache
def _found_dtype(dtype: Any) -> DType | None:
    return dtype_or_none(dtype_name(dtype))


def dtype_name(dtype: Any) -> str:
    """PyTorch and NumPy have the same names for their dtypes."""
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=256)
def layout(shape: Sequence[int], steps: Sequence[int], dtype: Any, phase: int) -> tuple[Any, ...]:
    """The fields of a Layout, from a tensor's own. Its strides count elements."""
    item = dtype.itemsize
    return tuple(shape), tuple([item * step for step in steps]), _found_dtype(dtype), phase


def layout_of(tensor: Tensor) -> Layout:
    phase = tensor.data_ptr() % VECTOR_BYTES
    return Layout(*layout(tensor.shape, tensor.stride(), tensor.dtype, phase))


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
    """A tensor whose memory holds its values: this one, or a copy of a lazily negated input."""
    refuse_gradient(name, tensor)
    numpy_dtype(name, tensor.dtype)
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


def cupy_view(cupy: Any, tensor: Tensor) -> Array:
    """The view keeps the tensor alive. No stream waits for another."""
    shape, strides, dtype, _ = layout_of(tensor)
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    memory = cupy.cuda.UnownedMemory(start, storage.nbytes(), storage, tensor.get_device())
    offset = tensor.storage_offset() * dtype.itemsize
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides)


def with_ordering(
    cupy: Any,
    device: int,
    used: Sequence[Tensor],
    written: Sequence[Tensor],
    work: Callable[[Any], _T],
    stream: Any,
) -> _T:
    """Runs `work(stream)` as if it were an op on PyTorch's current stream.

    That stream waits for the work, so no tensor need be kept: PyTorch is told, for any that it
    allocated on another stream, not to reuse its memory ahead of the current one.
    """
    theirs, ours = sys.modules["torch"]._C._cuda_getCurrentRawStream(device), stream.ptr

    def hand_back() -> None:
        _stream_wait(cupy, ours, theirs)
        current = _current_stream_object(device, theirs)
        for tensor in used:
            tensor.record_stream(current)
        if written:
            record_writes(written)

    _stream_wait(cupy, theirs, ours)
    return with_cleanup(functools.partial(work, stream), hand_back)


def record_writes(tensors: Sequence[Tensor]) -> None:
    """So that autograd refuses a backward pass that had saved their old values."""
    for tensor in tensors:  # PyTorch 2.4 takes no list
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def _stream_wait(cupy: Any, first: int, second: int) -> None:
    """Makes the second stream wait for all that is on the first."""
    if first != second:
        event = cupy.cuda.Event(disable_timing=True)
        cupy.cuda.runtime.eventRecord(event.ptr, first)
        cupy.cuda.runtime.streamWaitEvent(second, event.ptr)


@functools.lru_cache(maxsize=64)
def _current_stream_object(device: int, stream: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(device)
