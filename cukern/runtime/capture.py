"""What a call needs while its stream is being captured into a CUDA graph."""

import ctypes
import threading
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


class _Branch(threading.local):
    """The capture in which a thread last called `on_a_branch`, and that branch's last nodes."""

    end: tuple[int, list[int]] = (-1, [])


_branch = _Branch()


def on_a_branch(stream: Any, work: Callable[[], object]) -> None:
    """What `work` puts on `stream` follows all that is there, but later calls do not wait for it.

    `stream` must be being captured. Such work forms one chain in a graph, since each leaf node
    would add a microsecond to a replay.
    """
    capture, trunk = _dependencies(stream)
    last_capture, branch = _branch.end

    def run() -> None:
        _set_dependencies(stream, [*{*trunk, *branch}] if capture == last_capture else trunk)
        work()
        _branch.end = _dependencies(stream)

    with_cleanup(run, lambda: _set_dependencies(stream, trunk))


def _dependencies(stream: Any) -> tuple[int, list[int]]:
    """The capture's id, and the nodes that the next one on `stream` would depend on."""
    state, capture, count = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_size_t()
    nodes = ctypes.POINTER(ctypes.c_void_p)()
    answers = *map(ctypes.byref, (state, capture)), None, *map(ctypes.byref, (nodes, count))
    if status := libcuda.load().cuStreamGetCaptureInfo_v2(libcuda.as_pointer(stream.ptr), *answers):
        raise libcuda.refusal("describe a capture", status)
    return capture.value, nodes[: count.value]


def _set_dependencies(stream: Any, nodes: list[int]) -> None:
    """Makes the next node on `stream` depend on just these."""
    array, count = (ctypes.c_void_p * len(nodes))(*nodes), ctypes.c_size_t(len(nodes))
    update = libcuda.load().cuStreamUpdateCaptureDependencies
    if status := update(libcuda.as_pointer(stream.ptr), array, count, _SET):
        raise libcuda.refusal("branch a capture", status)


def kept_by_graph(stream: Any) -> list[Any] | None:
    """A list that keeps its items alive as long as the graph that CuPy is capturing on `stream`.

    CuPy has it for the arguments of host nodes. It is None unless the capture began on `stream`.
    The driver's own way to tie things to a graph, a user object, would serve any library. But with
    one, each launch of the graph waits for the one before it.
    """
    return getattr(stream, "_graph_host_funcargs", None)
