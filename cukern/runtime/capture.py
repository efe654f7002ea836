"""What a call needs while its stream is being captured into a CUDA graph."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from cukern.interrupts import with_cleanup
from cukern.runtime import libcuda

_T = TypeVar("_T")
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def relaxed(work: Callable[[], _T]) -> _T:
    """Runs `work` in the relaxed stream capture mode, in which it may call cudaMalloc.

    PyTorch captures in the global mode, where that call would invalidate the capture.
    """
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
    """A list that keeps its items alive as long as the graph that CuPy is capturing on `stream`.

    CuPy has it for the arguments of host nodes. It is None unless the capture began on `stream`.
    The driver's own way to tie things to a graph, a user object, would serve any library. But with
    one, each launch of the graph waits for the one before it.
    """
    return getattr(stream, "_graph_host_funcargs", None)
