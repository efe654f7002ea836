"""The harness's tools on the current GPU: a stream, poison, a stall and graph capture."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cukern.errors import import_extra
from cukern.ops.probes import POISON, STALL
from cukern.runtime.kernel.direct import DirectCall
from cukern.runtime.loader import target_of
from cukern.runtime.placement import run_on
from cukern.testing.guarded import describe_stray, guard_bytes

_T = TypeVar("_T")
_CYCLES_A_SECOND = 2e9  # about; a stall need not be exact
_SHARED_STAY = 20e-6
_STALL, _POISON_SHARED = DirectCall(STALL, (), ()), DirectCall(POISON, (), ())


def own_stream(purpose: str = "calls") -> Any:
    """Always the same one, since CuPy's pool keeps the free memory of each stream apart."""
    return _stream(import_extra("cupy").cuda.runtime.getDevice(), purpose)


def on_own_stream(work: Callable[[Any], _T]) -> _T:
    """`work` gets the harness's stream, which is current meanwhile."""

    def run(_: Any) -> _T:
        with own_stream() as stream:  # a `with` in the function under test comes back to this one
            return work(stream)

    return run_on(import_extra("cupy").cuda.runtime.getDevice(), None, run)


@functools.cache
def _stream(device: int, purpose: str) -> Any:
    return import_extra("cupy").cuda.Stream(non_blocking=True)


def synchronize() -> None:
    import_extra("cupy").cuda.runtime.deviceSynchronize()


def is_lost() -> bool:
    """Whether a kernel has crashed. Every later CUDA call of the process then fails."""
    try:
        synchronize()
    except import_extra("cupy").cuda.runtime.CUDARuntimeError:
        return True
    return False


def stall(seconds: float) -> None:
    """Keep the current stream busy."""
    _probe(_STALL, [int(seconds * _CYCLES_A_SECOND)], (1, 1, 1, 0))


def poison_shared_memory(byte: int) -> None:
    target = target_of(POISON, import_extra("cupy").cuda.runtime.getDevice())
    blocks, nbytes = target.processors, target.block_shared_bytes
    values = [byte * 0x01010101, nbytes // 4, int(_SHARED_STAY * _CYCLES_A_SECOND)]
    _probe(_POISON_SHARED, values, (blocks, 256, 1, nbytes))


def _probe(call: DirectCall, values: list[int], shape: tuple[int, ...]) -> None:
    """In a context of its own: with no array to tell its place, `emulate` would take it."""
    contextvars.Context().run(call.run, values, {}, shape, None)


def capture(stream: Any, work: Callable[[], _T]) -> tuple[Any, _T]:
    """The graph of what `work` puts on `stream`, and its result."""
    stream.begin_capture()
    try:
        result = work()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # it would only say that there was an error
            stream.end_capture()
        raise
    return stream.end_capture(), result


class GuardedAllocator:
    """A CuPy allocator whose memory comes poisoned, with guard bands, and is kept to be checked."""

    def __init__(self, guard: int | None, poison: int) -> None:
        self._cupy = import_extra("cupy")
        self._allocate = self._cupy.cuda.get_allocator()
        self._guard, self._poison = guard_bytes(guard), poison
        self._buffers: list[Any] = []

    def __call__(self, size: int) -> Any:
        if not size:
            return self._allocate(size)
        whole = size + 2 * self._guard
        self._buffers.append(self._cupy.ndarray(whole, np.uint8, self._allocate(whole)))
        self._fill(self._buffers[-1:])
        return self._buffers[-1].data + self._guard

    def poison_again(self) -> None:
        self._fill(self._buffers)

    def stray_writes(self) -> str | None:
        for buffer in self._buffers:
            changed, end = buffer.get() != self._poison, buffer.size - self._guard
            changed[self._guard : end] = False
            if stray := describe_stray(changed, self._guard, end):
                return f"the {end - self._guard} bytes that it allocated: {stray}"
        return None

    def _fill(self, buffers: list[Any]) -> None:
        """At once: the stream of the call may be stalled, or in capture."""
        stream = own_stream("poison")
        for buffer in buffers:
            buffer.data.memset_async(self._poison, buffer.size, stream)
        stream.synchronize()
