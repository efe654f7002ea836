"""What a call needs while its stream is being captured into a CUDA graph."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from cukern.interrupts import with_cleanup
from cukern.runtime import libcuda

_T = TypeVar("_T")
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_SET = 1  # CU_STREAM_SET_CAPTURE_DEPENDENCIES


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


def on_a_branch(stream: Any, work: Callable[[], object]) -> None:
    """What `work` puts on `stream` follows all that is there already, but nothing follows it.

    The graph itself ends only when such a branch has. `stream` must be being captured.
    """
    driver, handle = libcuda.load(), libcuda.as_pointer(stream.ptr)
    state, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    answers = ctypes.byref(state), None, None, ctypes.byref(nodes), ctypes.byref(count)
    if status := driver.cuStreamGetCaptureInfo_v2(handle, *answers):
        raise libcuda.refusal("tell a capture's last nodes", status)
    last_nodes = (ctypes.c_void_p * count.value)(*nodes[: count.value])  # a launch changes `nodes`

    def rewind() -> None:
        # If the driver refuses, the capture has failed, or else later work waits for the branch.
        driver.cuStreamUpdateCaptureDependencies(handle, last_nodes, count, _SET)

    with_cleanup(work, rewind)


def kept_by_graph(stream: Any) -> list[Any] | None:
    """A list that keeps its items alive as long as the graph that CuPy is capturing on `stream`.

    CuPy has it for the arguments of host nodes. It is None unless the capture began on `stream`.
    The driver's own way to tie things to a graph, a user object, would serve any library. But with
    one, each launch of the graph waits for the one before it.
    """
    return getattr(stream, "_graph_host_funcargs", None)
