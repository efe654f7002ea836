"""The ways to run a case. Each gives its results, once it has checked the memory around them."""

import contextvars
import time
import zlib
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, TypeAlias
from unittest import mock

import numpy as np

from cukern import emulator
from cukern.devices import download, upload
from cukern.errors import CheckFailure, import_extra
from cukern.testing import gpu
from cukern.testing.case import Call, Case, Poison, flatten
from cukern.testing.compare import mismatch
from cukern.testing.guarded import filled
from cukern.testing.samples import Recipe

Results: TypeAlias = dict[str, np.ndarray]

_SHORTEST_STALL, _LONGEST_STALL = 0.002, 0.5
_EMPTY, _EMPTY_LIKE = np.empty, np.empty_like
_REPLAYS = 2  # the second shows a counter or a sum that is not reset


def failure(fault: str, message: str) -> CheckFailure:
    error = CheckFailure(message)
    error.fault = fault
    return error


class HostRuns:
    def __init__(self, case: Case, guard: int | None) -> None:
        self.case, self._guard = case, guard

    def plain(self, poison: Poison) -> Results:
        call = Call(self.case, np, self._guard, poison)
        return self.collect(call, call())

    def collect(self, call: Call, returned: Any) -> Results:
        """A call's results, if its inputs and the memory around its arrays are unchanged."""
        results = {} if self.case.written else flatten("result", returned)
        results = {name: download(array).copy() for name, array in results.items()}
        for name, buffer in call.buffers.items():
            try:
                values = buffer.read()
            except AssertionError as error:
                raise failure("bounds", f"it wrote outside {name}: {error}") from None
            if name in self.case.written:
                results[name] = values
            elif values.tobytes() != (given := buffer.given).tobytes():
                report = mismatch(values, given) or "in the payload of a NaN"
                raise failure("input", f"it changed its input {name}: {report}")
        return results


class EmulatedRuns(HostRuns):
    """Each run has another order of threads, which the case decides: a snippet fails again."""

    def __init__(self, case: Case, guard: int | None, emulation: emulator.Emulation) -> None:
        super().__init__(case, guard)
        recipes = [each for each in case.arguments.values() if isinstance(each, Recipe)]
        seed = zlib.crc32(repr((recipes, emulation.seeds.getstate())).encode())
        self._emulation = emulation._replace(seeds=Random(seed))

    def plain(self, poison: Poison) -> Results:
        call, context = Call(self.case, np, self._guard, poison), contextvars.copy_context()
        context.run(emulator.CURRENT.set, self._emulation._replace(poison=poison.shared))

        def poisoning(allocate: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
            def allocate_poisoned(*arguments: Any, **options: Any) -> np.ndarray:
                array = allocate(*arguments, **options)
                if emulator.CURRENT.get() and array.dtype.itemsize and not array.dtype.hasobject:
                    np.copyto(array, filled((), array.dtype, poison.outputs))
                return array

            return allocate_poisoned

        # NumPy takes another allocator only from C.
        with mock.patch.multiple(np, empty=poisoning(_EMPTY), empty_like=poisoning(_EMPTY_LIKE)):
            returned = context.run(call)
        return self.collect(call, returned)


class GpuRuns(HostRuns):
    """On the current GPU. What the function allocates from CuPy is poisoned and guarded too."""

    def __init__(self, case: Case, guard: int | None) -> None:
        super().__init__(case, guard)
        self._cupy, self._stream = import_extra("cupy"), gpu.own_stream()
        self._host_seconds = 0.0

    def plain(self, poison: Poison) -> Results:
        """With the GPU idle before and after, so that the stream does not matter."""
        call, allocator = self._prepare(poison)
        with self._stream:
            if self._guard != 0:  # that is for compute-sanitizer, which would trace every store
                gpu.poison_shared_memory(poison.shared)
            gpu.synchronize()
            start = time.perf_counter()
            returned = self._enqueue(call, allocator, self._stream)
            self._host_seconds = time.perf_counter() - start
            gpu.synchronize()
        return self.finish(call, returned, allocator)

    def behind_a_stall(self, poison: Poison, as_argument: bool) -> Results:
        """The arguments arrive on the stream, late: work on another one finds zeros, and is lost.

        The stream is either passed to the function or the current one.
        """
        call, allocator = self._prepare(poison)
        restore = self._withdraw(call)
        with self._stream:
            gpu.stall(min(_SHORTEST_STALL + 2 * self._host_seconds, _LONGEST_STALL))
            restore()
        with self._cupy.cuda.Stream.null if as_argument else self._stream:
            returned = self._enqueue(call, allocator, self._stream if as_argument else None)
        return self.finish(call, returned, allocator)

    def replayed(self, poison: Poison) -> Iterator[Results]:
        """From a graph that was captured while the arguments were zeros."""
        call, allocator = self._prepare(poison)
        restore = self._withdraw(call)
        with self._stream as stream:
            graph, returned = gpu.capture(stream, lambda: self._enqueue(call, allocator, stream))
        for _ in range(_REPLAYS):
            gpu.synchronize()
            allocator.poison_again()
            restore()
            graph.launch(stream)
            yield self.finish(call, returned, allocator)

    def _prepare(self, poison: Poison) -> tuple[Call, gpu.GuardedAllocator]:
        call = Call(self.case, self._cupy, self._guard, poison)
        return call, gpu.GuardedAllocator(self._guard, poison.outputs)

    def _enqueue(self, call: Call, allocator: gpu.GuardedAllocator, stream: Any) -> Any:
        with self._cupy.cuda.using_allocator(allocator):
            return call(stream)

    def _withdraw(self, call: Call) -> Callable[[], None]:
        """Fill the buffers with zeros, which are safe even as indexes. The result undoes it."""
        pairs = [(each.buffer, upload(each.before, None)) for each in call.buffers.values()]
        for buffer, _ in pairs:
            buffer.data.memset_async(0, buffer.size, self._stream)
        gpu.synchronize()

        def restore() -> None:
            for buffer, original in pairs:
                buffer.data.copy_from_device_async(original.data, buffer.size, self._stream)

        return restore

    def finish(self, call: Call, returned: Any, allocator: gpu.GuardedAllocator) -> Results:
        """Reads on the stream, so that work which it does not wait for may be missed."""
        try:
            with self._stream:
                results = self.collect(call, returned)
        finally:
            gpu.synchronize()
        if stray := allocator.stray_writes():
            raise failure("bounds", f"it wrote outside {stray}")
        return results
