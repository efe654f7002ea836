"""Check, then time, cukern and its peers on one workload."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import torch

from cukern.testing import timer

Call = Callable[[], Any]

PAUSE = 0.05  # seconds, so that one contender does not run on the clocks that another's heat left


@dataclass(frozen=True)
class Workload:
    title: str
    nbytes: int
    """Each input read once, and each output written once."""
    contenders: Callable[[], Mapping[str, Call]]
    """Makes a new set of random inputs, and gives each library's call on them, "cukern" first."""
    tolerance: float = 0
    """How far, relatively, a peer's result may lie from cukern's."""
    check: Callable[[Any, Any], None] | None = None
    """In place of that comparison: raises unless a peer's result and cukern's agree."""
    peers_capture: bool = True
    """False if the peers ignore the current stream, and so cannot be timed in a graph."""
    yardstick: Callable[[int], float] = timer.time_copy
    """time_copy or time_read."""


@dataclass(frozen=True)
class Result:
    title: str
    yardstick: str
    floor: float
    """Microseconds for the yardstick."""
    ours: float
    peers: Mapping[str, float | None]
    """Microseconds a call, or None for a peer that refuses the workload."""

    @property
    def best_peer(self) -> float:
        return min(filter(None, self.peers.values()))


class Refused(Exception):
    """A peer does not support the workload."""


def random(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, dtype=dtype, device="cuda")


def on_tensors(ours: Any, peers: Mapping[str, Any], tensors: Sequence[Any]) -> dict[str, Call]:
    """The contenders that call functions on the same tensors, which cukern gets as CuPy arrays."""
    calls: dict[str, Call] = {"cukern": functools.partial(ours, *map(cupy.from_dlpack, tensors))}
    return calls | {name: functools.partial(peer, *tensors) for name, peer in peers.items()}


def compiled(function: Callable[..., Any]) -> Any:
    """torch.compile's kernel for the one shape that it is about to see."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def near(most: float) -> Callable[[Any, Any], None]:
    """A check on the norm of the difference, for results that are rounded in other places."""

    def check(theirs: Any, ours: Any) -> None:
        for their, our in zip(_tensors(theirs), _tensors(ours), strict=True):
            error = float((their.float() - our.float()).norm() / our.float().norm())
            assert error < most, f"the results are {error:.2%} apart"

    return check


def measure(workload: Workload) -> Result:
    print(f"measuring {workload.title}", file=sys.stderr)
    sets = [workload.contenders() for _ in range(timer.buffer_sets(workload.nbytes))]
    expected = sets[0]["cukern"]()
    peers: dict[str, float | None] = {}
    for name in list(sets[0])[1:]:
        try:
            actual = sets[0][name]()
        except Refused:
            peers[name] = None
            continue
        if workload.check:
            workload.check(actual, expected)
        else:
            pair = _tensors(actual), _tensors(expected)
            torch.testing.assert_close(*pair, rtol=workload.tolerance, atol=0)
        time.sleep(PAUSE)
        if workload.peers_capture:
            peers[name] = timer.time_calls([functools.partial(in_torch, s[name]) for s in sets])
        else:
            peers[name] = time_by_events([each[name] for each in sets])
    time.sleep(PAUSE)
    ours = timer.time_calls([each["cukern"] for each in sets])
    yardstick = workload.yardstick.__name__.removeprefix("time_")
    result = Result(workload.title, yardstick, workload.yardstick(workload.nbytes), ours, peers)
    release_memory()
    return result


def release_memory() -> None:
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def time_by_events(calls: Sequence[Call]) -> float:
    """Microseconds a call on the default stream, for calls that take longer than their launches."""
    marks = []
    for _ in range(16):
        for call in calls:
            call()
        marks.append(cupy.cuda.Stream.null.record())
    marks[-1].synchronize()
    rounds = map(cupy.cuda.get_elapsed_time, marks, marks[1:])
    return 1000 * float(statistics.median(rounds)) / len(calls)


def _tensors(result: Any) -> Sequence[Any]:
    return [torch.from_dlpack(each) for each in (result if isinstance(result, tuple) else [result])]


def in_torch(call: Call) -> Any:
    """Runs a peer on CuPy's current stream, the one being captured."""
    pointer = cupy.cuda.get_current_stream().ptr  # for 0, ExternalStream would make a new stream
    stream = torch.cuda.ExternalStream(pointer) if pointer else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        return call()
