"""Check, then time, cukern and its peers on one workload."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import torch

from cukern.testing import timing

Call = Callable[[], Any]


@dataclass(frozen=True)
class Workload:
    title: str
    nbytes: int
    """Each input read once, and each output written once."""
    contenders: Callable[[], Mapping[str, Call]]
    """Makes a new set of random inputs, and gives each library's call on them, "cukern" first."""
    tolerance: float = 0
    """How far, relatively, a peer's result may lie from cukern's."""


@dataclass(frozen=True)
class Result:
    title: str
    copy: float
    ours: float
    peers: Mapping[str, float | None]
    """Microseconds a call, or None for a peer that refuses the workload."""

    @property
    def best_peer(self) -> float:
        return min(time for time in self.peers.values() if time)


class Refused(Exception):
    """A peer does not support the workload."""


def random(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, dtype=dtype, device="cuda")


def compiled(function: Callable[..., Any]) -> Any:
    """torch.compile's kernel for the one shape that it is about to see."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def measure(workload: Workload) -> Result:
    print(f"measuring {workload.title}", file=sys.stderr)
    sets = [workload.contenders() for _ in range(timing.buffer_sets(workload.nbytes))]
    expected = _tensors(sets[0]["cukern"]())
    peers: dict[str, float | None] = {}
    for name in list(sets[0])[1:]:
        try:
            actual = _tensors(sets[0][name]())
        except Refused:
            peers[name] = None
            continue
        torch.testing.assert_close(actual, expected, rtol=workload.tolerance, atol=0)
        peers[name] = timing.time_calls([functools.partial(_in_torch, s[name]) for s in sets])
    ours = timing.time_calls([each["cukern"] for each in sets])
    result = Result(workload.title, timing.time_copy(workload.nbytes), ours, peers)
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    return result


def _tensors(result: Any) -> Sequence[Any]:
    return [torch.from_dlpack(each) for each in (result if isinstance(result, tuple) else [result])]


def _in_torch(call: Call) -> Any:
    """Runs a peer on CuPy's current stream, the one being captured."""
    with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
        return call()
