"""`measure`: a case's time on the current GPU, with a check of the results that were timed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cukern.devices import count_gpus
from cukern.errors import import_extra
from cukern.geometry import INT64_MAX, integer, product
from cukern.testing import gpu
from cukern.testing.case import Call, Case, Poison, flatten
from cukern.testing.compare import Ulps
from cukern.testing.guarded import LEAST_GUARD
from cukern.testing.judge import Judge
from cukern.testing.runs import GpuRuns, Results, failure
from cukern.testing.timer import buffer_sets, time_calls, time_copy

_POISON = Poison()


@dataclasses.dataclass(frozen=True)
class Speed:
    microseconds: float
    """For one call."""
    copy_microseconds: float
    """For a plain copy that moves as many bytes."""
    nbytes: int

    @property
    def share_of_copy(self) -> float:
        return self.copy_microseconds / self.microseconds

    def __repr__(self) -> str:
        rate = f"{self.nbytes / self.microseconds / 1000:.0f} GB/s"
        return f"<{self.microseconds:.2f} µs, {rate}, {self.share_of_copy:.0%} of copy speed>"


def measure(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    *,
    nbytes: int | None = None,
    reference: Callable[..., Any] | None = None,
    ulps: Ulps = 0,
    atol: Any = 0,
) -> Speed:
    """The time of a call on the current GPU, beside that of a copy.

    `arguments` are as for `check_case`. `nbytes` is what the call must move: by default, each input
    read once and each result written once. Results unlike a `reference`'s are a CheckFailure.
    """
    __tracebackhide__ = True
    count_gpus()
    case = Case(function, arguments)
    bench = Bench(case, None if reference is None else Judge(case, reference, ulps, atol))
    microseconds = bench.time({})
    nbytes = integer("nbytes", bench.nbytes if nbytes is None else nbytes, 1, INT64_MAX)
    return Speed(microseconds, time_copy(nbytes), nbytes)


class Bench:
    """A case's sets of buffers, which serve any number of timings."""

    def __init__(self, case: Case, judge: Judge | None) -> None:
        self.case, self.judge, self._guard = case, judge, LEAST_GUARD if judge else 0
        self._cupy, self._runs = import_extra("cupy"), GpuRuns(case, self._guard)
        self.first = self._new_call()
        self._others: list[Call] = []
        self.nbytes = 0
        """Of the inputs and the results, once it has been timed."""

    def run(self, choice: Mapping[str, Any]) -> Any:
        """One checked call, with a tuning choice's arguments too. Gives what the call returns."""
        self._restore()
        allocator = gpu.GuardedAllocator(self._guard, _POISON.outputs)
        with self._cupy.cuda.using_allocator(allocator):
            returned = gpu.on_own_stream(functools.partial(self.first, **choice))
        gpu.synchronize()
        if self.judge:
            results = self._runs.finish(self.first, returned, allocator)
            self._require(results, "it disagrees with the reference")
        return returned

    def time(self, choice: Mapping[str, Any]) -> float:
        """In microseconds."""
        returned = self.run(choice)
        if not self.nbytes:
            self.nbytes = self._traffic(returned)
            self._others = [self._new_call() for _ in range(buffer_sets(self.nbytes) - 1)]
        calls = [
            functools.partial(c, gpu.own_stream(), **choice) for c in (self.first, *self._others)
        ]
        # A replay may update an array several times, which the reference does not describe.
        in_place = any(name in self.case.inputs for name in self.case.written)
        checks = self.judge and not in_place
        return time_calls(
            calls, functools.partial(self._check_replay, returned) if checks else None
        )

    def _check_replay(self, eager: Any, graph: Any, results: Sequence[Any]) -> None:
        """The graph must write its results, and not find them there from an earlier call."""

        def allocations(returned: Any) -> dict[int, Any]:
            arrays = flatten("result", None if self.case.written else returned).values()
            return {a.data.mem.ptr: a.data.mem for a in arrays if isinstance(a, self._cupy.ndarray)}

        shared = allocations(eager)  # what both calls return is a constant or an input
        for address, memory in allocations(results[0]).items():
            if memory.size and address not in shared:
                self._cupy.cuda.MemoryPointer(memory, 0).memset(_POISON.outputs, memory.size)
        self._restore()
        graph.launch(gpu.own_stream())
        gpu.synchronize()
        self._require(
            self._runs.collect(self.first, results[0]), "the graph that was timed is wrong"
        )

    def _require(self, results: Results, headline: str) -> None:
        if self.judge and (wrong := self.judge.report(results)):
            raise failure("values", f"{headline}\n{wrong}")

    def _new_call(self) -> Call:
        return Call(self.case, self._cupy, self._guard, _POISON)

    def _restore(self) -> None:
        gpu.synchronize()
        for each in self.first.buffers.values():
            each.buffer.set(each.before)
        gpu.synchronize()

    def _traffic(self, returned: Any) -> int:
        """An element that is broadcast counts once."""

        def distinct(array: Any) -> int:
            axes = zip(array.shape, array.strides, strict=True)
            return product(array.itemsize, *(n if stride else min(n, 1) for n, stride in axes))

        case, buffers = self.case, self.first.buffers
        arrays = [buffer.array for buffer in buffers.values()]
        arrays += [buffers[name].array for name in case.written if name in case.inputs]
        arrays += [] if case.written else flatten("result", returned).values()
        return sum(map(distinct, arrays))
