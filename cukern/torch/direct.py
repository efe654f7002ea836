"""The quick way to run an op: on the tensors' own addresses, with no dispatcher and no views."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from cukern.devices import on_device
from cukern.errors import CukernError, import_extra
from cukern.runtime import tensors
from cukern.runtime.layout import VECTOR_BYTES
from cukern.runtime.op import Op, Runner
from cukern.runtime.prepared import CACHED_CALLS, Call
from cukern.runtime.tensors import Tensor
from cukern.torch.views import native_option, torch_dtype
from cukern.values import Shape

PLAIN = (torch.Tensor, torch.nn.Parameter)
_SCRATCH_ALIGNMENT = 512  # as if each buffer had an allocation of its own
# What Inductor's code allocates by, on the current GPU. It takes a third of torch.empty's time.
_empty = torch._C._dynamo.guards._empty_strided_cuda


def is_intercepted(arguments: Sequence[Any]) -> bool:
    """Whether something in PyTorch must see each op: a compiler, a tracer, a mode or a subclass."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._has_torch_function(arguments)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


class Unsuited(Exception):
    """From `DIRECT`, before it has done anything: the call needs views or the dispatcher."""


class _Direct(Runner):
    """For plain tensors on one GPU that need no gradient. It mirrors `Op.run`."""

    def run(
        self, op: Op, arrays: list[Tensor], options: tuple[Any, ...], scalars: Sequence[bytes]
    ) -> Sequence[Tensor]:
        layouts: list[Any] = []
        addresses = []
        device = None
        for tensor in arrays:
            if tensor is None:
                layouts.append(None)
                addresses.append(0)
                continue
            if type(tensor) not in PLAIN or not tensor.is_cuda or tensor.is_neg():
                raise Unsuited
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Unsuited
            if device is None:
                device = tensor.get_device()
            elif device != tensor.get_device():
                raise Unsuited
            if not (address := tensor.data_ptr()) and tensor.numel():
                raise Unsuited
            layouts.append((tensor.shape, tensor.stride(), tensor.dtype, address % VECTOR_BYTES))
            addresses.append(address)
        if device is None:
            raise Unsuited
        if device != _current_device()():
            return on_device(device, functools.partial(self.run, op, arrays, options, scalars))

        try:
            call, new, given = _THREAD.calls_of(op)(device, tuple(layouts), *options)
        except TypeError as error:
            if not isinstance(error, CukernError):
                op.parse(*map(native_option, options))  # names the one that could not be hashed
            raise
        if call.refuse_overlaps:
            call.refuse_overlaps(addresses)
        if given:
            tensors.record_writes([arrays[slot] for slot in given])
        for slot, shape, strides, dtype in new:
            arrays[slot] = tensor = _empty(shape, strides, dtype)
            addresses[slot] = tensor.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(device)
        if call.scratch:
            _enqueue_with_scratch(call, addresses, stream, scalars)
        else:
            call.enqueue(addresses, stream, scalars)
        return arrays[op.first_output :]


DIRECT = _Direct()


@functools.cache
def _current_device() -> Any:
    return import_extra("cupy").cuda.runtime.getDevice


def _enqueue_with_scratch(
    call: Call, addresses: list[int], stream: int, scalars: Sequence[bytes]
) -> None:
    offsets = [0]
    for size in call.scratch:
        offsets.append(offsets[-1] + size + -size % _SCRATCH_ALIGNMENT)
    buffer = _empty((offsets.pop(),), (1,), torch.uint8)
    start = buffer.data_ptr()
    call.enqueue(addresses + [start + offset for offset in offsets], stream, scalars)


def _prepare(op: Op, device: int, given: Sequence[Any], *options: Any) -> tuple[Any, ...]:
    """The call; the outputs to allocate; and the slots of those that were given."""
    layouts, written = list(given), []
    for slot, own in enumerate(given):
        if own:
            layouts[slot] = layout = tensors.layout(*own)
            if layout[2] is None:  # a dtype that NumPy lacks
                raise Unsuited
            if slot >= op.first_output:
                written.append(slot)
    call = op.calls.prepare(device, layouts, *map(native_option, options))
    new = [
        (slot, shape, _contiguous_strides(shape), torch_dtype(kind))
        for slot, shape, kind in call.new
    ]
    return call, new, written


def _contiguous_strides(shape: Shape) -> Shape:
    strides: Shape = ()
    stride = 1
    for size in shape[::-1]:
        strides, stride = (stride, *strides), stride * (size or 1)
    return strides


class _ThreadCache(threading.local):
    def __init__(self) -> None:
        cached = functools.lru_cache(CACHED_CALLS, typed=True)
        self.calls_of = functools.cache(lambda op: cached(functools.partial(_prepare, op)))


_THREAD = _ThreadCache()
