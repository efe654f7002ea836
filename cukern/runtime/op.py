"""Runs an op wherever its arrays are, and keeps the promises that all ops share."""

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

from cukern.errors import CukernError, wrong_type, wrong_value
from cukern.runtime import placement, restride
from cukern.runtime.cublas import Product
from cukern.runtime.driver import Launcher
from cukern.runtime.layout import VECTOR_BYTES, Layout
from cukern.runtime.loader import target_of
from cukern.runtime.signature import Signature
from cukern.values import Array

_CACHED_CALLS = 1024  # for each op, in each thread


class Op:
    """Checks and plans depend only on layouts and options, so a repeated call skips them: it reads
    its arrays' addresses, allocates and launches. That path is written to be short in bytecodes.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._thread = _ThreadCache(signature)

    def run(
        self,
        arrays: list[Array],
        scalars: tuple[Any, ...],
        stream: Any,
        device: int | None = None,
        words: Sequence[int] = (),
    ) -> Sequence[Array]:
        """The outputs, from the caller's own arguments. `arrays` has an entry for each operand.

        `device` is for a call that has no array to tell it. `words` fill the slots after the
        operands', and may change from call to call at no cost.
        """
        cupy: Any = sys.modules.get("cupy")
        native = getattr(cupy, "ndarray", None)
        layouts: list[Any] = []
        addresses = []
        for array in arrays:
            if array is None:
                layouts.append(None)
                addresses.append(0)
                continue
            if type(array) is not native:
                return self._run_elsewhere(arrays, scalars, stream, words)
            memory = array.data
            if device is None:
                device = memory.device_id
            elif device != memory.device_id:
                return self._run_elsewhere(arrays, scalars, stream, words)
            address = memory.ptr
            layouts.append((array.shape, array.strides, array.dtype, address % VECTOR_BYTES))
            addresses.append(address)
        if device is None:
            return self._run_elsewhere(arrays, scalars, stream, words)

        cuda = cupy.cuda
        if device != cuda.runtime.getDevice():
            with cuda.Device(device):
                return self.run(arrays, scalars, stream, device, words)
        try:
            call = self._thread.prepare(device, tuple(layouts), *scalars)
        except TypeError as error:
            if not isinstance(error, CukernError):
                self.signature.settle(*scalars)  # names the argument that could not be hashed
            raise
        addresses += words
        current = cuda.get_current_stream(device)
        if stream is None or stream is current:
            return call.run(native, arrays, addresses, current)
        with placement.cupy_stream(stream, device) as current:  # CuPy allocates on the current one
            return call.run(native, arrays, addresses, current)

    def _run_elsewhere(
        self, arrays: list[Array], scalars: tuple[Any, ...], stream: Any, words: Sequence[int]
    ) -> Sequence[Array]:
        """For all but plain CuPy arrays on one GPU."""
        names = [operand.name for operand in self.signature.operands]
        given = {n: array for n, array in zip(names, arrays, strict=True) if array is not None}
        device = placement.common_device(given)
        if device is None:
            results = _run_on_host(self.signature, arrays, scalars, stream)
        else:
            with placement.borrow(given, device, stream) as views:
                results = self.run([views.get(n) for n in names], scalars, None, device, words)
        outs = arrays[len(self.signature.inputs) :]
        return [new if out is None else out for new, out in zip(results, outs, strict=True)]


class _ThreadCache(threading.local):
    """Each thread prepares its own calls, so that they need no lock."""

    def __init__(self, signature: Signature) -> None:
        cached = functools.lru_cache(_CACHED_CALLS, typed=True)
        self.prepare = cached(functools.partial(_Call, signature))


class _Call:
    """All that the GPU calls with one set of layouts and options share."""

    def __init__(self, signature: Signature, device: int, given: Any, *scalars: Any) -> None:
        options = signature.settle(*scalars)
        self._signature = signature
        self._first_output = len(signature.inputs)
        given = [each and Layout(*each) for each in given]
        layouts = signature.complete(given, options)
        self._neighbours = signature.neighbours(given)
        self._new = [
            (slot, layout.shape, layout.dtype)
            for slot, layout in enumerate(layouts)
            if layout and not given[slot]
        ]
        target = target_of(signature.kernel, device)
        steps, self._scratch = signature.launches(target, layouts, options)
        self._launchers = [each if isinstance(each, Product) else Launcher(each) for each in steps]

    def run(
        self, ndarray: Any, arrays: list[Array], addresses: list[int], stream: Any
    ) -> list[Array]:
        if self._neighbours:
            self._signature.refuse_overlaps(self._neighbours, addresses)
        if placement.on_loan:
            placement.return_loans(stream)
        for slot, shape, dtype in self._new:
            # As in NumPy, __new__ does all the work; calling the class would add an empty __init__.
            arrays[slot] = array = ndarray.__new__(ndarray, shape, dtype)
            addresses[slot] = array.data.ptr
        if self._scratch:
            with restride.scratch(self._scratch, stream) as spares:
                for launcher in self._launchers:
                    launcher.enqueue(addresses + spares, stream.ptr)
        else:
            for launcher in self._launchers:
                launcher.enqueue(addresses, stream.ptr)
        return arrays[self._first_output :]


def _run_on_host(
    signature: Signature, arrays: list[Array], scalars: tuple[Any, ...], stream: Any
) -> Sequence[Array]:
    """The reference, behind the same checks as the kernel."""
    options = signature.settle(*scalars)
    signature.examine(arrays, options)
    if stream is not None:
        raise wrong_type("stream", "None with NumPy arrays", repr(stream))
    outs = arrays[len(signature.inputs) :]
    for operand, out in zip(signature.outputs, outs, strict=True):
        if out is not None and not out.flags.writeable:
            raise wrong_value(operand.name, "a writable array", "a read-only one")
    assert signature.reference
    results = signature.reference(*arrays, options)
    for out, result in zip(outs, results, strict=True):
        if out is not None:
            out[...] = result
    return results
