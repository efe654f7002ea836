"""The general way to run any of cukern's functions on tensors: through views of their memory.

CPU tensors become NumPy arrays. CUDA tensors become CuPy arrays, and CuPy then works on PyTorch's
current stream and allocates from PyTorch, so that each result's memory is a tensor's already.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from cukern.errors import import_extra, type_name, wrong_type, wrong_value
from cukern.interrupts import with_cleanup
from cukern.runtime import placement, tensors
from cukern.runtime.tensors import Tensor
from cukern.values import Array, DType

_T = TypeVar("_T")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""By size: the dtypes in which bytes cross to NumPy, since `Tensor.numpy` lacks many others."""


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def native_option(value: Any) -> Any:
    """An argument that is not an array, as cukern's own functions take it."""
    return tensors.numpy_dtype("dtype", value) if type(value) is torch.dtype else value


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise wrong_type(name, "a torch.Tensor", type_name(value))


def common_device(given: Mapping[str, Tensor]) -> Any:
    leader, device = next(((name, each.device) for name, each in given.items()), ("", None))
    for name, tensor in given.items():
        if tensor.device != device:
            raise wrong_value(
                name, f"a tensor on {device}, like {leader}", f"one on {tensor.device}"
            )
    return torch.device("cpu") if device is None else device


def with_arrays(
    given: Mapping[str, Tensor],
    work: Callable[[dict[str, Array]], _T],
    written: Collection[str] = (),
) -> _T:
    """`work` gets a view of each tensor. `as_tensor` takes any array that it sees or allocates."""
    device = common_device(given)
    if device.type == "cuda":
        return _with_cupy_arrays(given, device, work, written)
    if device.type != "cpu":
        raise wrong_value(
            next(iter(given)), "a tensor on the CPU or a CUDA GPU", f"one on {device}"
        )
    views = {n: _numpy_view(n, tensors.in_memory(n, t, n in written)) for n, t in given.items()}
    tensors.record_writes([given[name] for name in written if name in given])
    return work(views)


def as_tensor(array: Array) -> Tensor:
    """A tensor with the memory of an array from `with_arrays`, or of any NumPy array."""
    dtype, item = torch_dtype(array.dtype), array.dtype.itemsize
    if isinstance(array, np.ndarray | np.generic):
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device="cpu")
        dense = np.require(np.asarray(array), requirements=["C", "W"])
        return torch.from_numpy(dense.view(f"i{item}")).view(dtype)
    place = torch.device("cuda", array.device.id)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=place)
    storage = array.data.mem._owner
    offset, strides = array.data.ptr - storage.data_ptr(), [n // item for n in array.strides]
    return torch.empty(0, dtype=dtype, device=place).set_(
        storage, offset // item, array.shape, strides
    )


def _numpy_view(name: str, tensor: Tensor) -> np.ndarray:
    dtype = tensors.numpy_dtype(name, tensor.dtype)
    view: np.ndarray = tensor.detach().view(_INTEGERS[dtype.itemsize]).numpy()
    return view.view(dtype)


def _with_cupy_arrays(
    given: Mapping[str, Tensor],
    device: Any,
    work: Callable[[dict[str, Array]], _T],
    written: Collection[str],
) -> _T:
    cuda = import_extra("cupy").cuda
    previous = cuda.memory._get_thread_local_allocator()

    def allocate(size: int) -> Any:
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        return cuda.MemoryPointer(
            cuda.UnownedMemory(storage.data_ptr(), size, storage, device.index), 0
        )

    def run() -> _T:
        # Not `with using_allocator`, whose cleanup an interrupt could cut short.
        cuda.memory._set_thread_local_allocator(allocate)
        stream = torch.cuda.current_stream(device)
        return placement.with_views(given, device.index, stream, work, written)

    return with_cleanup(run, lambda: cuda.memory._set_thread_local_allocator(previous))
