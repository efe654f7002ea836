"""What a call needs while its stream is being captured into a CUDA graph."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from cukern.interrupts import with_cleanup
from cukern.runtime import libcuda

_T = TypeVar("_T")
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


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


def kept_by_graph(stream: Any) -> list[Any] | None:
    """If CuPy began a capture on `stream`: a list that its graph will own, for host functions.

    The driver's own way to tie things to a graph, a user object, would serve any library. But with
    one, each launch of the graph waits for the one before it.
    """
    return getattr(stream, "_graph_host_funcargs", None)
