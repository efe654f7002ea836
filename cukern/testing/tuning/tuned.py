"""What `tune` gives: a function that looks its choice up."""

import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from cukern.devices import gpu_name
from cukern.errors import TuningError, type_name, wrong_type, wrong_value
from cukern.runtime.declaration import Declaration
from cukern.runtime.kernel import OBSERVER
from cukern.testing.tuning import report, results
from cukern.testing.tuning.results import Choice, Result, Sizes, label
from cukern.toolchain.discovery import PathLike
from cukern.values import as_path

if TYPE_CHECKING:
    from cukern.testing.tuning.sweep import Sweep

UNSEEN = ("tune", "nearest", "refuse")


class Tuned:
    """Call it as the function that was tuned, without the arguments that it chooses."""

    def __init__(
        self,
        function: Callable[..., Any],
        choices: Mapping[str, Choice],
        by: Mapping[str, Callable[..., Any]],
        unseen: str,
        sweep: "Sweep | None",
    ) -> None:
        if not isinstance(by, Mapping):
            raise wrong_type("by", "a mapping from names to functions", type_name(by))
        self._function, self._choices, self._unseen, self._sweep = function, choices, unseen, sweep
        chosen = {name for choice in choices.values() for name in choice}
        own = [p for n, p in inspect.signature(function).parameters.items() if n not in chosen]
        self._positional = [each.name for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._names, self._key = list(by), _key_function(self._name, own, by)
        self._known: dict[tuple[Any, ...], Choice] = {}
        self.gpu = gpu_name()
        self.results: list[Result] = []
        """For each sample: its `sizes`, and in `trials` each choice's time or its problem."""

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if (choice := self._known.get(key := self._key(*arguments, **named))) is None:
            return self._first_call(key, arguments, named)
        return self._function(*arguments, **named, **choice)

    def __repr__(self) -> str:
        return report.text(self._name, self.gpu, self.results)

    def _repr_html_(self) -> str:
        return report.table(self._name, self.gpu, self.results)

    def _ipython_display_(self) -> None:
        report.show(self, self.results)

    def plot(self) -> Any:
        """A matplotlib Figure of each choice's time."""
        return report.plot(self.results)

    def choice(self, /, **sizes: Any) -> dict[str, Any]:
        """What a call at these sizes gets. This never tunes."""
        if sizes.keys() != set(self._names):
            raise wrong_type("sizes", self._names, list(sizes))
        return dict(self._choices[self._pick(self._as_sizes(map(sizes.get, self._names)))[0]])

    def save(self, path: PathLike) -> None:
        """Write the results to a JSON file, for `tune(..., saved=path)`."""
        results.save(as_path("path", path), self.gpu, self.results)

    def sizes_of(self, given: Mapping[str, Any]) -> Sizes:
        """From a call's arguments, by name."""
        return self._as_sizes(self._key(**given))

    def add(self, found: Sequence[Result]) -> None:
        """Results that were saved may have choices that are no longer offered."""
        for sizes, trials in found:
            self.results.append(
                Result(sizes, {c: t for c, t in trials.items() if c in self._choices})
            )

    @property
    def _name(self) -> str:
        return getattr(self._function, "__name__", "function")

    def _as_sizes(self, key: Iterable[Any]) -> Sizes:
        return dict(zip(self._names, map(results.as_size, key), strict=True))

    def _first_call(self, key: tuple[Any, ...], arguments: Sequence[Any], named: Choice) -> Any:
        sizes = self._as_sizes(key)
        if self._sweep and self._unseen == "tune" and all(r.sizes != sizes for r in self.results):
            given = dict(zip(self._positional, arguments, strict=False), **named)
            self.add(self._sweep.run_like(given, self.sizes_of))
        (chosen, sources), context = self._pick(sizes), contextvars.copy_context()
        if not self._sweep and not OBSERVER.get():
            context.run(OBSERVER.set, functools.partial(_require_tuned, sources))
        result = context.run(self._function, *arguments, **named, **self._choices[chosen])
        self._known[key] = self._choices[chosen]
        return result

    def _pick(self, sizes: Sizes) -> tuple[str, set[str]]:
        """The choice's label, and the digests of the kernels that were tuned."""
        timed = right = [each for each in self.results if each.sizes == sizes]
        if not timed and self._unseen == "nearest":
            right = [r for r in self.results if results.distance(r.sizes, sizes) < math.inf]
            timed = sorted(right, key=lambda each: results.distance(each.sizes, sizes))[:1]
        if not timed:
            known = [label(each.sizes) for each in self.results]
            cure = 'Add a sample, round the sizes in `by`, or pass unseen="nearest"'
            raise TuningError(f"{self._name} is tuned for {known}, not {label(sizes)!r}. {cure}")
        if (chosen := results.quickest(timed, right)) is None:
            among = [label(each.sizes) for each in right]
            raise TuningError(f"none of the choices for {self._name} has passed on all of {among}")
        return chosen, {s for each in self.results for t in each.trials.values() for s in t.sources}


def _key_function(
    title: str, parameters: Sequence[inspect.Parameter], by: Mapping[str, Callable[..., Any]]
) -> Callable[..., tuple[Any, ...]]:
    """From a call's arguments to its sizes.

    It runs before every launch. So it is generated with the function's own parameters, and the
    interpreter binds them, in a third of the time that a loop would take.
    """
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = positional + [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    needs = {n: [*inspect.signature(s).parameters] if callable(s) else [] for n, s in by.items()}
    for name, own in needs.items():
        if not own or not (takes_any or set(own) <= set(names)):
            raise wrong_value(f"by[{name!r}]", f"a function of arguments among {names}", own)

    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    by_name = {each for own in needs.values() for each in own} - set(positional)
    listed = [*positional, "*_rest", *by_name, "**_named"]
    head = ", ".join(f"{n}=_defaults[{n!r}]" if n in defaults else n for n in listed)
    body = "".join(f"_sizes[{n}]({', '.join(own)}), " for n, own in enumerate(needs.values()))
    key = eval(f"lambda {head}: ({body})", {"_defaults": defaults, "_sizes": [*by.values()]})
    key.__qualname__ = title  # for the message about a missing argument
    return cast(Callable[..., tuple[Any, ...]], key)


def _require_tuned(sources: set[str], kernel: Declaration, stream: Any) -> Any:
    if kernel.snapshot.digest not in sources:
        problem = f"the saved results are for another {kernel.source.file_name}, or other options"
        raise TuningError(f"{problem}. Tune and save again")
    return stream
