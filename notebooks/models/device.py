"""Where the examples run: on a GPU if there is one, or else on the ops' NumPy references."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

try:
    import cupy

    DEVICE = "cuda" if cupy.cuda.runtime.getDeviceCount() else "cpu"
except (ImportError, RuntimeError):
    DEVICE = "cpu"

Array = Any
T = TypeVar("T")


def array_module(device: str) -> Any:
    return np if device == "cpu" else cupy


def progress(items: Iterable[T], title: str, shown: bool = True) -> Iterable[T]:
    """A bar on standard error, once the loop has taken a second."""
    return tqdm(items, title, leave=False, delay=1) if shown else items


def captured(step: Callable[[], object]) -> Callable[[], object]:
    """A function that replays the kernels of `step` as one CUDA graph. Capturing runs nothing."""
    pool = cupy.cuda.MemoryPool()  # has the graph's intermediate results, so must live as long
    current = cupy.cuda.get_current_stream()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        step()
        graph = stream.end_capture()
    current.use()  # `with` forgets a stream that use() had set
    return functools.partial(lambda _kept: graph.launch(), (pool, step))
