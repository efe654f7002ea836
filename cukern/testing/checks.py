"""All the checks of one case, in the order that gives the clearest diagnosis."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from cukern import emulator
from cukern.devices import gpu_number
from cukern.errors import (
    BuildError,
    BundleError,
    CheckFailure,
    CompileError,
    KernelFault,
    MissingDependencyError,
    wrong_value,
)
from cukern.runtime.placement import run_on
from cukern.testing import gpu
from cukern.testing.case import Case, Poison
from cukern.testing.compare import Ulps
from cukern.testing.guarded import HUGE, NAN, filled, guard_bytes
from cukern.testing.judge import Judge, difference, warn_if_loose
from cukern.testing.pattern import describe_places
from cukern.testing.runs import EmulatedRuns, GpuRuns, HostRuns, Results, failure
from cukern.testing.samples import Output
from cukern.testing.sanitizer import Sanitizer, Tools

SKIPPABLE = ("repeat", "stream", "graph")
_POISON, _OTHER_POISON = Poison(), Poison(inputs=HUGE, outputs=NAN, shared=HUGE)
_CONFIRMATIONS = 4
_RACE = "it is wrong in ways that change from run to run (a race?)"
_READS = {
    "inputs": "it reads outside its inputs (an ignored stride, or a missing bound?)",
    "outputs": "it reads an output or an allocation before writing it",
    "shared": "it reads shared memory before it is written (a missing barrier?)",
}


def check_case(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Mapping[str, Any],
    *,
    ulps: Ulps = 0,
    atol: Any = 0,
    skip: str | Collection[str] = (),
    device: str = "cuda",
    guard: int | None = None,
    sanitizer: Tools = False,
) -> None:
    """What `check` does with each case that it draws. Raises a `CheckFailure` at the first fault.

    An argument is a `Sample`, a `QuantizedSample`, an `Output`, an array or any other value.
    """
    __tracebackhide__ = True
    watcher = Sanitizer(sanitizer, gpu_of(device))
    try:
        verdict = run_checks(function, reference, arguments, ulps, atol, skip, device, guard)
    except CheckFailure as error:
        watcher.explain(error, function, arguments)
        raise
    if found := watcher.first_finding(function, [arguments]):
        raise found[1]
    warn_if_loose([verdict])


def run_checks(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Mapping[str, Any],
    ulps: Ulps,
    atol: Any,
    skip: str | Collection[str],
    device: str,
    guard: int | None,
) -> dict[str, bool]:
    """Those that run in this process. If they pass, it gives the judge's `passes_zeros`."""
    __tracebackhide__ = True
    plain = contextvars.copy_context()  # samples and references are never emulated
    plain.run(emulator.CURRENT.set, None)
    case = plain.run(Case, function, arguments)
    skipped, number = skipped_checks(skip), gpu_of(device)
    guard_bytes(guard)
    judge = plain.run(Judge, case, reference, ulps, atol, repeats="repeat" not in skipped)
    emulation = emulator.CURRENT.get()
    if device == "emulator" or (number is None and emulation):
        runs = EmulatedRuns(case, guard, emulation or emulator.start())
        return judge.passes_zeros(_check_plain_runs(runs, judge))
    if number is None:
        return judge.passes_zeros(_check_plain_runs(HostRuns(case, guard), judge))

    def check_on_gpu(_: Any) -> Results:
        __tracebackhide__ = True
        gpu.synchronize()
        runs = GpuRuns(case, guard)
        first = _check_plain_runs(runs, judge)
        for name, check in (("stream", _check_stream_order), ("graph", _check_graph)):
            if name not in skipped:
                _unless_a_race(name, functools.partial(check, runs, judge, first))
        return first

    return judge.passes_zeros(run_on(number, None, check_on_gpu))


def gpu_of(device: str) -> int | None:
    """Which GPU `device` names, or None if a case runs on NumPy arrays."""
    if isinstance(device, str) and device.startswith("cuda"):
        return gpu_number(device)
    if device not in ("cpu", "emulator"):
        raise wrong_value("device", '"cpu", "cuda", "cuda:<number>" or "emulator"', repr(device))
    return None


def skipped_checks(skip: str | Collection[str]) -> tuple[str, ...]:
    names = tuple(skip) if isinstance(skip, Collection) and not isinstance(skip, str) else (skip,)
    if any(name not in SKIPPABLE for name in names):
        raise wrong_value("skip", f"names among {SKIPPABLE}", repr(skip))
    return names


def _check_plain_runs(runs: HostRuns, judge: Judge) -> Results:
    def run(poison: Poison) -> Results:
        with _blaming(runs, "raised", "it raised"):
            return runs.plain(poison)

    first, other = run(_POISON), run(_OTHER_POISON)
    _require_written(runs.case, first, other)
    if wrong := judge.report(first) or judge.report(other):
        fault, headline = "values", "it disagrees with the reference"
        if difference(first, other):
            fault, headline = _why_runs_differ(run) or ("repeat", _RACE)
        raise failure(fault, f"{headline}\n{wrong}")
    for results in (other, run(_POISON)):
        judge.require(results, first, "repeat", _RACE)
    return first


def _why_runs_differ(run: Callable[[Poison], Results]) -> tuple[str, str] | None:
    """Changes one poison at a time. With a race, a few runs could point to any of them."""
    usual = run(_POISON)
    for kind, diagnosis in _READS.items():
        changed = _POISON._replace(**{kind: getattr(_OTHER_POISON, kind)})
        trials = (
            difference(usual, run(changed)) and not difference(usual, run(_POISON))
            for _ in range(_CONFIRMATIONS)
        )
        if all(trials):
            return "poison", diagnosis
    return None


def _require_written(case: Case, first: Results, other: Results) -> None:
    """An element that was not written holds one poison in one run, and the other in the other."""

    def poisoned(array: np.ndarray, poison: Poison) -> np.ndarray:
        bits = f"V{array.dtype.itemsize}"
        return np.asarray(array.view(bits) == filled((), array.dtype, poison.outputs).view(bits))

    for name, values in first.items():
        in_place = name in case.written and not isinstance(case.arguments[name], Output)
        if in_place or name not in other or other[name].shape != values.shape:
            continue
        if (missed := poisoned(values, _POISON) & poisoned(other[name], _OTHER_POISON)).any():
            count = f"{missed.sum()} of the {missed.size} elements of {name}"
            where = describe_places(missed)
            raise failure("unwritten", f"it never wrote {count}\n  where: {where}")


def _check_stream_order(runs: GpuRuns, judge: Judge, first: Results) -> None:
    ways = [False] * (not runs.case.needs_stream) + [True] * runs.case.takes_stream
    for as_argument in ways:
        stream = "the stream that it is given" if as_argument else "CuPy's current stream"
        with _blaming(runs, "stream", f"on {stream}, it raised"):
            results = runs.behind_a_stall(_POISON, as_argument)
        judge.require(results, first, "stream", f"its work is not in order on {stream}")


def _check_graph(runs: GpuRuns, judge: Judge, first: Results) -> None:
    with _blaming(runs, "graph", 'it cannot be captured in a graph (skip="graph" allows that):'):
        for number, results in enumerate(runs.replayed(_POISON), 1):
            judge.require(results, first, "graph", f"replay {number} of its graph is wrong")


def _unless_a_race(fault: str, check: Callable[[], None]) -> None:
    """A race may happen to strike in this check. Its own fault would show again, most times."""

    def attempt() -> CheckFailure | None:
        try:
            check()
        except CheckFailure as error:
            if error.fault != fault:
                raise
            return error
        return None

    if error := attempt():
        again = sum(attempt() is not None for _ in range(_CONFIRMATIONS))
        raise error if 2 * again > _CONFIRMATIONS else failure("repeat", f"{_RACE} Once, {error}")


@contextlib.contextmanager
def _blaming(runs: HostRuns, fault: str, headline: str) -> Iterator[None]:
    """Turns an error of the function into a failure, unless no case could do better."""
    try:
        yield
    except (CheckFailure, BuildError, BundleError, CompileError, MissingDependencyError):
        raise
    except KernelFault as error:
        raise failure(error.fault, str(error)) from error
    except Exception as error:
        if isinstance(runs, GpuRuns) and gpu.is_lost():
            cure = "This process can no longer use the GPU. sanitizer=True names the line"
            raise failure("crash", f"it crashed: {error}\n{cure}") from error
        raise failure(fault, f"{headline} {type(error).__name__}: {error}") from error
