"""What `tune` gives: a function that looks its choice up."""

import contextvars
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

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
        self._defaults = {each.name: each.default for each in own if each.default is not each.empty}
        self._by = {name: _of_arguments(name, size, own) for name, size in by.items()}
        self._sizers = list(self._by.values())
        self._ready: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self.gpu = results.gpu_name()
        self.results: list[Result] = []
        """For each sample: its `sizes`, and in `trials` each choice's time or its problem."""

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        given = self._defaults | named
        given.update(zip(self._positional, arguments))  # noqa: B905
        key: tuple[Any, ...] = ()
        try:
            for size, needed in self._sizers:
                key += (size(needed(given)),)
            ready = self._ready[key]
        except KeyError:
            pass
        else:
            return ready(*arguments, **named)
        return self._first_call(key, arguments, named)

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
        if sizes.keys() != self._by.keys():
            raise wrong_type("sizes", list(self._by), list(sizes))
        return dict(self._choices[self._pick({n: results.as_size(sizes[n]) for n in self._by})[0]])

    def save(self, path: PathLike) -> None:
        """Write the results to a JSON file, for `tune(..., saved=path)`."""
        results.save(as_path("path", path), self.gpu, self.results)

    def sizes_of(self, given: Mapping[str, Any]) -> Sizes:
        """From a call's arguments, by name."""
        given, sizes = {**self._defaults, **given}, {}
        for name, (size, needed) in self._by.items():
            try:
                values = needed(given)
            except KeyError as error:
                raise wrong_type(self._name, f"the argument {error}", "none") from None
            sizes[name] = results.as_size(size(values))
        return sizes

    def add(self, found: Sequence[Result]) -> None:
        """Results that were saved may have choices that are no longer offered."""
        for sizes, trials in found:
            self.results.append(
                Result(sizes, {c: t for c, t in trials.items() if c in self._choices})
            )

    @property
    def _name(self) -> str:
        return getattr(self._function, "__name__", "function")

    def _first_call(self, key: tuple[Any, ...], arguments: Sequence[Any], named: Choice) -> Any:
        given = dict(zip(self._positional, arguments, strict=False), **named)
        sizes = self.sizes_of(given)
        if self._sweep and self._unseen == "tune" and all(r.sizes != sizes for r in self.results):
            self.add(self._sweep.run_like(given, self.sizes_of))
        chosen, sources = self._pick(sizes)
        ready, context = (
            functools.partial(self._function, **self._choices[chosen]),
            contextvars.copy_context(),
        )
        if not self._sweep and not OBSERVER.get():
            context.run(OBSERVER.set, functools.partial(_require_tuned, sources))
        result = context.run(ready, *arguments, **named)
        self._ready[key] = ready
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


def _of_arguments(
    name: str, size: Callable[..., Any], parameters: Sequence[inspect.Parameter]
) -> tuple[Callable[[Any], Any], Callable[[Mapping[str, Any]], Any]]:
    """`size` as a function of one value, and what takes that value from a call's arguments."""
    needs = list(inspect.signature(size).parameters) if callable(size) else []
    names = [each.name for each in parameters]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    if not needs or not (takes_any or set(needs) <= set(names)):
        raise wrong_value(
            f"by[{name!r}]", f"a function of arguments among {names}", needs or repr(size)
        )
    return size if len(needs) == 1 else functools.partial(_spread, size), operator.itemgetter(
        *needs
    )


def _spread(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    return function(*values)


def _require_tuned(sources: set[str], kernel: Declaration, stream: Any) -> Any:
    if kernel.snapshot.digest not in sources:
        problem = f"the saved results are for another {kernel.source.file_name}, or other options"
        raise TuningError(f"{problem}. Tune and save again")
    return stream
