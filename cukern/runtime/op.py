"""Runs an op wherever its arrays are, and keeps the promises that all ops share."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cukern.errors import wrong_type, wrong_value
from cukern.runtime import placement, restride
from cukern.runtime.driver import Launcher, target_of
from cukern.runtime.layout import VECTOR_BYTES, Layout
from cukern.runtime.signature import Signature
from cukern.values import Array

Reference = Callable[[], Sequence[Array]]

_CACHED_CALLS = 1024  # for each op, in each thread


class Op(threading.local):
    """A signature, with the calling thread's cache of prepared calls.

    Checks and plans depend only on layouts and options, so a repeated call skips them: it reads its
    arrays' addresses, allocates and launches.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._prepare = functools.lru_cache(_CACHED_CALLS)(functools.partial(_Call, signature))

    def __call__(
        self,
        arrays: list[Array | None],
        options: tuple[object, ...],
        stream: Any,
        reference: Reference,
    ) -> Sequence[Array]:
        """The outputs. `arrays` has one entry an operand; `options` are checked and hashable."""
        cupy: Any = sys.modules.get("cupy")
        native = getattr(cupy, "ndarray", None)
        layouts: list[Any] = []
        addresses = []
        device = None
        for array in arrays:
            if array is None:
                layouts.append(None)
                addresses.append(0)
                continue
            if type(array) is not native:
                return self._call_elsewhere(arrays, options, stream, reference)
            memory = array.data
            if device is None:
                device = memory.device_id
            elif device != memory.device_id:
                return self._call_elsewhere(arrays, options, stream, reference)
            address = memory.ptr
            layouts.append((array.shape, array.strides, array.dtype, address % VECTOR_BYTES))
            addresses.append(address)
        if device is None:
            return self._call_elsewhere(arrays, options, stream, reference)

        cuda = cupy.cuda
        if device != cuda.runtime.getDevice():
            with cuda.Device(device):
                return self(arrays, options, stream, reference)
        call = self._prepare(device, tuple(layouts), options)
        current = cuda.get_current_stream(device)
        if stream is None or stream is current:
            return call(cupy, arrays, addresses, current)
        with placement.cupy_stream(stream, device) as current:  # CuPy allocates on the current one
            return call(cupy, arrays, addresses, current)

    def _call_elsewhere(
        self,
        arrays: list[Array | None],
        options: tuple[object, ...],
        stream: Any,
        reference: Reference,
    ) -> Sequence[Array]:
        """For all but plain CuPy arrays on one GPU."""
        names = [operand.name for operand in self.signature.operands]
        given = {n: array for n, array in zip(names, arrays, strict=True) if array is not None}
        device = placement.common_device(given)
        if device is None:
            results = _call_on_host(self.signature, arrays, options, stream, reference)
        else:
            with placement.borrow(given, device, stream) as views:
                results = self([views.get(name) for name in names], options, None, reference)
        outs = arrays[len(self.signature.inputs) :]
        return [new if out is None else out for new, out in zip(results, outs, strict=True)]


class _Call:
    """All that the GPU calls with one set of layouts and options share."""

    def __init__(
        self, signature: Signature, device: int, given: tuple[Any, ...], options: tuple[object, ...]
    ) -> None:
        self._signature = signature
        self._first_output = len(signature.inputs)
        self._layouts = [each and Layout(*each) for each in given]
        self._neighbours = signature.neighbours(self._layouts)
        layouts = signature.complete(self._layouts, options)
        self._new = [
            (slot, layout.shape, layout.dtype)
            for slot, layout in enumerate(layouts)
            if layout and not given[slot]
        ]
        launches, self._scratch = signature.launches(target_of(device), layouts, options)
        self._launchers = [Launcher(launch) for launch in launches]

    def __call__(
        self, cupy: Any, arrays: list[Array], addresses: list[int], stream: Any
    ) -> Sequence[Array]:
        if self._neighbours:
            self._signature.refuse_overlaps(self._neighbours, self._layouts, addresses)
        if placement.on_loan:
            placement.return_loans(stream)
        for slot, shape, dtype in self._new:
            arrays[slot] = array = cupy.ndarray(shape, dtype)
            addresses[slot] = array.data.ptr
        if self._scratch:
            with restride.scratch(self._scratch, stream) as spares:
                for launcher in self._launchers:
                    launcher(addresses + spares, stream.ptr)
        else:
            for launcher in self._launchers:
                launcher(addresses, stream.ptr)
        return arrays[self._first_output :]


def _call_on_host(
    signature: Signature,
    arrays: list[Array | None],
    options: tuple[object, ...],
    stream: Any,
    reference: Reference,
) -> Sequence[Array]:
    """The reference, behind the same checks as the kernel."""
    layouts = [None if a is None else Layout(a.shape, a.strides, a.dtype) for a in arrays]
    addresses = [0 if a is None else a.ctypes.data for a in arrays]
    signature.complete(layouts, options)
    signature.refuse_overlaps(signature.neighbours(layouts), layouts, addresses)
    if stream is not None:
        raise wrong_type("stream", "None with NumPy arrays", repr(stream))
    outs = arrays[len(signature.inputs) :]
    for operand, out in zip(signature.outputs, outs, strict=True):
        if out is not None and not out.flags.writeable:
            raise wrong_value(operand.name, "a writable array", "a read-only one")
    results = reference()
    for out, result in zip(outs, results, strict=True):
        if out is not None:
            out[...] = result
    return results
