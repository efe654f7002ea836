"""Where a call runs: its arrays' device, its stream, and GPU arrays of other libraries."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from cukern.devices import on_device
from cukern.errors import import_extra, type_name, wrong_type, wrong_value
from cukern.interrupts import with_cleanup
from cukern.runtime import capture, loans, tensors
from cukern.values import Array

_T = TypeVar("_T")
_DLPACK_GPU_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def common_device(arrays: Mapping[str, Array]) -> int | None:
    """The number of the GPU that holds all the arrays, or None if they are all NumPy's."""
    devices = {name: _device_of(name, array) for name, array in arrays.items()}
    leader = next(iter(devices), "")
    for name, device in devices.items():
        if device != devices[leader]:
            refuse = wrong_type if None in (device, devices[leader]) else wrong_value
            raise refuse(name, f"{_describe(devices[leader])}, like {leader}", _describe(device))
    return devices.get(leader)


def run_on(device: int, stream: Any, work: Callable[[Any], _T]) -> _T:
    """`work` gets `stream` as CuPy's, with it and `device` current. Both are then put back."""
    return on_device(device, lambda: on_stream(import_extra("cupy").cuda, device, stream, work))


def on_stream(cuda: Any, device: int, stream: Any, work: Callable[[Any], _T]) -> _T:
    """The same, if `device` is current already.

    CuPy's `with stream:` would not do: it goes back to the stream of the `with` around it, and so
    forgets one that the caller has set by `use()`.
    """
    previous = cuda.get_current_stream(device)
    chosen = previous if stream is None else _cupy_stream(cuda, stream, device)

    def run() -> _T:
        chosen.use()
        return capture.relaxed(lambda: work(chosen)) if chosen.is_capturing() else work(chosen)

    return with_cleanup(run, previous.use)


def with_views(
    arrays: Mapping[str, Array],
    device: int,
    stream: Any,
    work: Callable[[dict[str, Array]], _T],
    written: Collection[str] = (),
) -> _T:
    """`work` gets CuPy views of GPU arrays, with `stream` current and after their producers.

    Arrays that come by DLPack become loans. `written` names those that `work` may change.
    """
    if (torch := sys.modules.get("torch")) and tensors.under_compiler():
        return cast(_T, torch.compiler.disable(with_views)(arrays, device, stream, work, written))
    cupy = import_extra("cupy")
    torch_tensors = {
        name: tensors.in_memory(name, array, name in written)
        for name, array in arrays.items()
        if tensors.is_tensor(array)
    }
    foreign = [
        n for n, a in arrays.items() if not (n in torch_tensors or isinstance(a, cupy.ndarray))
    ]

    def run(current: Any) -> _T:
        views = {n: _view(cupy, n, torch_tensors.get(n, array)) for n, array in arrays.items()}
        if not foreign or current.is_capturing():
            return work(views)

        def lend() -> None:
            finished = current.record(cupy.cuda.Event(disable_timing=True))
            loans.add(finished, [views[name] for name in foreign])

        return with_cleanup(lambda: work(views), lend)

    if not torch_tensors:
        return run_on(device, stream, run)
    every = list(torch_tensors.values())
    changed = [tensor for name, tensor in torch_tensors.items() if name in written]
    return run_on(
        device, stream, functools.partial(tensors.with_ordering, cupy, device, every, changed, run)
    )


def with_native(name: str, array: Array, stream: Any, work: Callable[[Array], _T]) -> _T:
    """`work` gets `array` as NumPy's or CuPy's, for an op that itself reads its shape or dtype."""
    native = getattr(sys.modules.get("cupy"), "ndarray", None)
    if type(array) is native or (device := _device_of(name, array)) is None:
        return work(array)
    return with_views({name: array}, device, stream, lambda views: work(views[name]))


def _cupy_stream(cuda: Any, stream: Any, device: int) -> Any:
    if not isinstance(stream, cuda.Stream | cuda.ExternalStream):
        if not hasattr(stream, "__cuda_stream__"):
            raise wrong_type("stream", "a CuPy stream or one with __cuda_stream__", repr(stream))
        stream = cuda.Stream.from_external(stream)
    if stream.device_id not in (-1, device):
        raise wrong_value("stream", f"a stream of cuda:{device}", f"one of cuda:{stream.device_id}")
    return stream


def _view(cupy: Any, name: str, array: Array) -> Array:
    if isinstance(array, cupy.ndarray):
        return array.view(type=cupy.ndarray)
    if tensors.is_tensor(array):
        return tensors.cupy_view(cupy, array)
    try:
        return cupy.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise wrong_type(name, "an array that DLPack can share", f"a refusal: {error}") from error


def _device_of(name: str, array: Array) -> int | None:
    if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
        return None
    if tensors.is_tensor(array):
        if array.is_cuda:
            return int(array.get_device())
    elif hasattr(array, "__dlpack_device__"):
        kind, number = array.__dlpack_device__()
        if kind in _DLPACK_GPU_TYPES:
            return int(number)
    raise wrong_type(name, "a NumPy array or an array on a CUDA GPU", type_name(array))


def _describe(device: int | None) -> str:
    return "a NumPy array" if device is None else f"an array on cuda:{device}"
