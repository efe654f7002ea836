"""Calls on a GPU, made ready once for each set of layouts and options. Each thread has its own."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cukern.devices import with_room
from cukern.errors import DeviceMemoryError
from cukern.runtime import loader
from cukern.runtime.cublas import Product
from cukern.runtime.driver import Launcher
from cukern.runtime.layout import Layout
from cukern.tracing import Sizes, Specialized

if TYPE_CHECKING:
    from cukern.runtime.op import Op, Plan

CACHED_CALLS = 1024
_CACHED_PLANNERS = 256


class Call:
    """A plan, with its launches ready for the current device."""

    __slots__ = ("_launchers", "new", "refuse_overlaps", "scratch")

    def __init__(self, plan: "Plan", device: int) -> None:
        self.new, overlaps, steps, self.scratch = plan
        self.refuse_overlaps = overlaps.refuse if overlaps.pairs else None
        self._launchers = [s if type(s) is Product else Launcher(s, device) for s in steps]  # type: ignore[arg-type]

    def enqueue(self, addresses: Sequence[int], stream: int, scalars: Sequence[bytes]) -> None:
        """`addresses` has one for each operand, and then one for each scratch buffer."""
        for launcher in self._launchers:
            try:
                launcher.enqueue(addresses, stream, scalars)
            except DeviceMemoryError:  # the driver may load a kernel as late as its first launch
                with_room(functools.partial(launcher.enqueue, addresses, stream, scalars))


class Calls(threading.local):
    """An op's calls, at two levels. Being a thread's own, they need no lock.

    `cached` finds a call by all of its layouts and options. For one that is new, `prepare` finds a
    planner by all but the sizes among them, and that planner traces the op's checks and plan.
    """

    def __init__(self, op: "Op") -> None:
        prepare = functools.partial(_prepare, op, _planners(op))
        self.prepare, self.cached = prepare, functools.lru_cache(CACHED_CALLS, typed=True)(prepare)


def _prepare(op: "Op", planners: Any, device: int, layouts: Sequence[Any], *options: Any) -> Call:
    """Each of `layouts` is None, or a plain tuple with the fields of a Layout."""
    kinds: list[Any] = []
    sizes: Sizes = ()
    for layout in layouts:
        if layout:
            shape, strides, dtype, phase = layout
            sizes += shape + strides
            kinds += len(shape), dtype, phase
        else:
            kinds += None, None, None
    if op.size_options:
        options, own = _without_sizes(options, op.size_options)
        sizes += own
    return Call(planners(device, tuple(kinds), *options)(sizes), device)


class _Count(int):
    """Stands for a size option in a planner's key: its tuple's length, or 0 for a bare integer."""


def _without_sizes(options: Sequence[Any], places: Sequence[int]) -> tuple[tuple[Any, ...], Sizes]:
    others, sizes = list(options), list[int]()
    for place in places:
        value = options[place]
        own = value if type(value) is tuple else (value,)
        if {*map(type, own)} == {int}:
            others[place] = _Count(len(own) if own is value else 0)
            sizes += own
    return tuple(others), tuple(sizes)


def _planners(op: "Op") -> Any:
    @functools.lru_cache(_CACHED_PLANNERS, typed=True)
    def planner(device: int, kinds: tuple[Any, ...], *options: Any) -> Specialized["Plan"]:
        loader.enter(device)

        def plan(sizes: Sizes) -> "Plan":
            rest = iter(sizes)

            def take(count: int) -> Sizes:
                return tuple(itertools.islice(rest, count))

            each = zip(kinds[::3], kinds[1::3], kinds[2::3], strict=True)
            layouts = [None if n is None else Layout(take(n), take(n), *more) for n, *more in each]
            values = [(take(v) or next(rest)) if type(v) is _Count else v for v in options]
            return op.plan(device, layouts, op.parse(*values))

        return Specialized(plan)

    return planner
