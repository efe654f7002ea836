"""What a call needs while its stream is being captured into a CUDA graph."""

import _thread
import ctypes
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from cukern.interrupts import with_cleanup
from cukern.runtime import libcuda
from cukern.values import Array

_T = TypeVar("_T")
# From cuda.h
_RELAXED, _NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 2, 1, 1

_kept: dict[int, dict[int, Array]] = {}
"""For each capture whose graph lives, by its number: the arrays that it keeps, by their `id`."""


def relaxed(work: Callable[[], _T]) -> _T:
    """The result of `work`, which may allocate. That would invalidate a capture of PyTorch's."""
    mode = ctypes.c_int(_RELAXED)

    def exchange() -> None:
        libcuda.load().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def run() -> _T:
        exchange()
        return work()

    def restore() -> None:
        if mode.value != _RELAXED:
            exchange()

    return with_cleanup(run, restore)


def keep_for_graph(stream: int, arrays: Iterable[Array]) -> None:
    """Keeps the arrays until the graph that `stream` is capturing is destroyed, with its copies."""
    state, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    results = map(ctypes.byref, (state, number, graph))
    libcuda.call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *results, None, None)
    if not graph:  # the capture has been invalidated
        return
    if number.value not in _kept:
        _when_destroyed(graph, lambda: _kept.pop(number.value, None))
    _kept.setdefault(number.value, {}).update((id(each), each) for each in arrays)


def _when_destroyed(graph: ctypes.c_void_p, callback: Callable[[], object]) -> None:
    """Gives the graph a user object. Its destructor runs on a thread of the driver's, where it may
    neither wait for the GIL nor free GPU memory. So it only releases a lock, on which a thread of
    ours waits.
    """
    lock = ctypes.c_void_p(_lock_function("allocate", ctypes.c_void_p)())
    acquire, release = _lock_function("acquire", ctypes.c_int), _lock_function("release", None)
    acquire(lock, True)
    owned = ctypes.c_void_p()
    libcuda.call("cuUserObjectCreate", ctypes.byref(owned), lock, release, 1, _NO_DESTRUCTOR_SYNC)
    libcuda.call("cuGraphRetainUserObject", graph, owned, 1, _MOVE_REFERENCE)

    def wait() -> None:
        acquire(lock, True)
        _lock_function("free", None)(lock)
        callback()

    _thread.start_new_thread(wait, ())


def _lock_function(verb: str, result: Any) -> Any:
    """From Python's C API, whose locks need no GIL."""
    return ctypes.CFUNCTYPE(result)((f"PyThread_{verb}_lock", ctypes.pythonapi))
