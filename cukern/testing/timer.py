"""Device time of a call, by the method of docs/performance.md."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cukern.errors import import_extra, wrong_value
from cukern.geometry import ceil_div
from cukern.ops.probes import COPY
from cukern.runtime.driver import Launcher
from cukern.runtime.layout import VECTOR_BYTES, Layout, per_vector
from cukern.testing import gpu
from cukern.values import FLOAT32

_ROTATED_BYTES = 256 * 2**20  # five times an H100's L2
_MOST_SETS = 64
_FEWEST_CALLS = 16
_WARM_UPS, _REPLAYS = 3, 15
_THREADS = 256


def buffer_sets(nbytes: int) -> int:
    """How many sets of buffers to rotate over, for a call that reads and writes `nbytes`."""
    return min(ceil_div(_ROTATED_BYTES, max(nbytes, 1)), _MOST_SETS)


def time_calls(
    calls: Sequence[Callable[[], object]],
    then: Callable[[Any, Sequence[object]], None] | None = None,
) -> float:
    """Microseconds a call, from the median replay of a CUDA graph that goes round `calls`.

    Each call works on its own set of inputs, on CuPy's current stream. Its result is kept until its
    next turn, so that the outputs rotate too. `then` gets the graph and those results.
    """
    cuda = import_extra("cupy").cuda
    rounds = ceil_div(_FEWEST_CALLS, len(calls))
    results: list[object] = []

    def go_round() -> None:
        for turn, call in list(enumerate(calls)) * rounds:
            results[turn] = None
            results[turn] = call()

    def replay(stream: Any) -> list[Any]:
        results.extend(call() for call in calls)  # compiles, and fills the memory pools
        stream.synchronize()
        graph, _ = gpu.capture(stream, go_round)
        if not import_extra("cuda.bindings.driver").cuGraphGetNodes(graph.graph)[2]:
            raise wrong_value("function", "one that works on the stream", "an empty graph")
        marks = []
        for _ in range(_WARM_UPS + _REPLAYS + 1):
            graph.launch(stream)
            marks.append(stream.record())
        stream.synchronize()
        if then:
            then(graph, results)
        return marks

    gpu.synchronize()
    marks = gpu.on_own_stream(replay)
    replays = map(cuda.get_elapsed_time, marks[_WARM_UPS:], marks[_WARM_UPS + 1 :])
    return 1000 * float(statistics.median(replays)) / (rounds * len(calls))


def time_copy(nbytes: int) -> float:
    """Microseconds for the copy kernel to move `nbytes`: half of them in, and half out."""
    cupy = import_extra("cupy")
    vectors = max(nbytes // 2 // VECTOR_BYTES, 1)
    layout = Layout.dense((vectors * per_vector(FLOAT32),), FLOAT32)
    launcher = Launcher(
        COPY.variant().launch(
            grid=ceil_div(vectors, _THREADS),
            block=_THREADS,
            source=layout.rows(0, slot=0),
            target=layout.rows(0, slot=1),
            size=layout.size,
        ),
        cupy.cuda.Device().id,
    )

    def copy(source: Any, target: Any) -> None:
        launcher.enqueue([source.data.ptr, target.data.ptr], cupy.cuda.get_current_stream().ptr)

    noise = np.resize(np.random.default_rng(0).random(2**20, np.float32), layout.size)
    sets = [
        (cupy.asarray(noise), cupy.empty(layout.size, FLOAT32)) for _ in range(buffer_sets(nbytes))
    ]
    return time_calls([functools.partial(copy, *each) for each in sets])
