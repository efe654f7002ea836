"""What a call needs while its stream is being captured into a CUDA graph."""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from cukern.interrupts import with_cleanup
from cukern.runtime import libcuda
from cukern.values import Array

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


def keep_for_graph(stream: Any, arrays: list[Array]) -> None:
    """Ties the arrays to the object that will own the graph that `stream` is capturing.

    The driver's own way, a user object, would serve any library. But with one, each launch of the
    graph waits for the one before it.
    """
    # CuPy's graph takes over this list from the stream, for the arguments of its host functions.
    if (kept := getattr(stream, "_graph_host_funcargs", None)) is not None:
        kept.append(arrays)
    elif torch := sys.modules.get("torch"):
        with contextlib.suppress(AttributeError, RuntimeError):  # too old, or not its capture
            graph = torch.cuda.CUDAGraph.get_currently_capturing_graph()
            graph.__dict__.setdefault("_cukern_arrays", []).append(arrays)
