"""Dense stand-ins for arrays whose layout a kernel cannot address."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cukern.errors import import_extra
from cukern.geometry import ceil_div, product
from cukern.interrupts import with_cleanup
from cukern.runtime import capture
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import VECTOR_BYTES, Layout, merge_axes
from cukern.runtime.structs import declare_struct

_THREADS = 256
_MOST_KEPT_BYTES = 512 * 1024
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {VECTOR_BYTES: "uint4"}

declare_struct("Axis", "Divisor extent; i64 source_stride, target_stride")
declare_struct("Axes", "i64 count; Axis axis[48]")
RESTRIDE = built_in(
    "restride.cu",
    "restride",
    "const void* source; void* target; Axes axes; i64 words",
    combinations(Word=_WORDS.values()),
)


def plan_copy(source: Layout, source_slot: int, target: Layout, target_slot: int) -> Launch:
    """The launch that copies one layout to another of the same shape and dtype."""
    # Each run of bytes that is contiguous on both sides moves in the widest words that align.
    in_bytes = (*source.shape, source.dtype.itemsize), (*source.strides, 1), (*target.strides, 1)
    axes = merge_axes(*in_bytes)
    run = axes.pop()[0] if axes and axes[-1][1:] == (1, 1) else 1
    strides = (stride for _, *both in axes for stride in both)
    word = math.gcd(VECTOR_BYTES, run, source.phase, target.phase, *strides)
    axes += [(run // word, word, word)] * (run > word)
    words = product(*(extent for extent, *_ in axes))
    fastest_first = [
        {"extent": n, "source_stride": a, "target_stride": b} for n, a, b in axes[::-1]
    ]
    return RESTRIDE.variant(Word=_WORDS[word]).launch(
        grid=ceil_div(words, _THREADS),
        block=_THREADS,
        source=source.start(source_slot),
        target=target.start(target_slot),
        axes={"count": len(axes), "axis": fastest_first},
        words=words,
    )


def with_scratch(sizes: Sequence[int], stream: Any, work: Callable[[list[int]], None]) -> None:
    """Gives `work` the addresses of buffers, for what it enqueues on `stream`, the current one.

    A graph that CuPy captures holds small ones for as long as it lives. Others become its memory
    nodes, across which no kernel starts early. That would cost a short call 1.5 µs.
    """
    cupy = import_extra("cupy")
    cuda = cupy.cuda
    if not stream.is_capturing():
        buffers = [cuda.alloc(size) for size in sizes]
        return work([buffer.ptr for buffer in buffers])

    if sum(sizes) <= _MOST_KEPT_BYTES and (kept := capture.kept_by_graph(stream)) is not None:
        buffers = capture.relaxed(lambda: [*map(cupy.get_default_memory_pool().malloc, sizes)])
        kept.append(buffers)
        return work([buffer.ptr for buffer in buffers])

    # CuPy's pool would lend the buffers out again while the graph still writes to them. These
    # become nodes of the graph, which then owns the memory.
    addresses: list[int] = []

    def run() -> None:
        addresses.extend(cuda.runtime.mallocAsync(size, stream.ptr) for size in sizes)
        work(addresses)

    def free() -> None:
        while addresses:
            cuda.runtime.freeAsync(addresses.pop(), stream.ptr)

    return with_cleanup(run, free)
