"""`check`: a search for the simplest case that fails."""

import dataclasses
import inspect
import math
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample, UnsatisfiedAssumption

from cukern.errors import CheckFailure, type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, integer
from cukern.testing import snippet
from cukern.testing.case import Arguments, parameters_of
from cukern.testing.checks import SKIPPABLE, gpu_of, run_checks, skipped_checks
from cukern.testing.compare import Ulps
from cukern.testing.judge import warn_if_loose
from cukern.testing.samples import Recipe
from cukern.testing.sanitizer import Sanitizer, Tools

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Passed:
    cases: int
    checks: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<{self.cases} cases passed: {', '.join(self.checks)}>"


def check(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Arguments | st.SearchStrategy[Arguments],
    *,
    ulps: Ulps = 0,
    atol: Any = 0,
    skip: str | Collection[str] = (),
    device: str = "cuda",
    guard: int | None = None,
    sanitizer: Tools = False,
    examples: int | None = None,
    seed: int | None = None,
) -> Passed:
    """Run `function` on many cases, against a NumPy `reference`. Both take `arguments` by name.

    Each argument is a strategy, a value, or a function of earlier arguments that gives either. The
    results are the `outputs` among them, or else what `function` returns. A fault is shrunk, and
    raised as a `CheckFailure` with the code that reproduces it. docs/testing.md has the details.
    """
    __tracebackhide__ = True
    skipped, number = skipped_checks(skip), gpu_of(device)
    watcher, on_gpu = Sanitizer(sanitizer, number), number is not None
    options: dict[str, Any] = {
        "ulps": ulps,
        "atol": atol,
        "skip": skipped,
        "device": device,
        "guard": guard,
    }
    settings = hypothesis.settings()
    wanted = settings.max_examples if examples is None else integer("examples", examples, 1, 2**31)
    if seed is not None or settings.derandomize:
        seed = integer("seed", seed or 0, 0, INT64_MAX)
    search = _Search(lambda case: run_checks(function, reference, case, **options), on_gpu)
    found = search.run(_cases(arguments), wanted, random.Random(seed))
    if found and isinstance(found.error, CheckFailure):
        watcher.explain(found.error, function, found.case)
    elif not found and (seen := watcher.first_finding(function, sorted(search.cases, key=_size))):
        found = _Found(*seen)
    if found is None:
        warn_if_loose(search.verdicts)
        checks = [name for name in (SKIPPABLE if on_gpu else ["repeat"]) if name not in skipped]
        return Passed(
            search.passed, ("values", "bounds", "input", "unwritten", *checks, *watcher.tools)
        )

    (case, error), frame = found, inspect.currentframe()
    code = snippet.write(
        frame and frame.f_back, function, reference, case, options | {"sanitizer": sanitizer}
    )
    if not isinstance(error, CheckFailure):
        error.add_note(f"In this case:\n\n{code}")
        raise error
    paragraphs = [str(error), f"To reproduce it:\n\n{code}"]
    if (first := search.first) and first.error is not error:  # a pattern shows better when large
        shapes = [f"{n} {each.shape}" for n, each in first.case.items() if isinstance(each, Recipe)]
        paragraphs.append(f"Before shrinking, with {', '.join(shapes) or 'others'}: {first.error}")
    error.args, error.snippet = ("\n\n".join(paragraphs),), code
    raise error.with_traceback(None)  # the harness's own frames would bury the message


class _Found(NamedTuple):
    case: Arguments
    error: Exception


class _Stop(BaseException):
    """Gets past Hypothesis, which would go on to shrink an Exception."""


class _Search:
    """Runs no case twice: a race may not show again, and Hypothesis would call that an error."""

    def __init__(self, check: Callable[[Arguments], dict[str, bool]], on_gpu: bool) -> None:
        self._check, self._on_gpu = check, on_gpu
        self._passed: set[str] = set()
        self._failed: dict[str, CheckFailure] = {}
        self.first: _Found | None = None
        self.cases: list[Arguments] = []
        """Those that passed."""
        self.verdicts: list[dict[str, bool]] = []
        """Whether zeros would have passed in those."""

    @property
    def passed(self) -> int:
        return len(self._passed)

    def run(
        self, cases: st.SearchStrategy[Arguments], examples: int, source: random.Random
    ) -> _Found | None:
        """The simplest case that fails as the first did.

        In one long search, Hypothesis spends most examples on variations of a few, and may never
        try some layout. So this makes many short ones, each for one fresh case. The simplest case,
        with which each of them starts, is put off to the end: a fault shows no pattern there.
        """
        # The fresh case never has the first draw of the simplest, so that must be an idle one.
        marked, found = st.tuples(st.integers(), cases), None

        def fails(drawn: tuple[int, Arguments]) -> bool:
            return bool(drawn[0] or self.first) and self._fails(drawn[1])

        try:
            for _ in range(2 * examples):  # there may not be so many different cases
                if found or self.passed >= examples - 1:
                    break
                found = _find(marked, fails, 2, source)
            found = _find(marked, lambda drawn: self._fails(drawn[1]), 1, source) or found
        except _Stop as stop:
            return _Found(*stop.args)
        return None if found is None else _Found(found[1], self._failed[snippet.spell(found[1])])

    def _fails(self, case: Arguments) -> bool:
        key = snippet.spell(case)
        if key not in self._passed and key not in self._failed:
            try:
                self.verdicts.append(self._check(case))
                self.cases.append(case)
                self._passed.add(key)
            except UnsatisfiedAssumption:
                raise
            except Exception as error:
                if not isinstance(error, CheckFailure) or (error.fault == "crash" and self._on_gpu):
                    raise _Stop(case, error) from None
                self._failed[key], self.first = error, self.first or _Found(case, error)
        faults = [each.fault for each in self._failed.values()]
        return key in self._failed and self._failed[key].fault == faults[0]


def _size(case: Arguments) -> int:
    return sum(math.prod(getattr(each, "shape", ())) for each in case.values())


def _find(
    cases: st.SearchStrategy[_T], fails: Callable[[_T], bool], examples: int, source: random.Random
) -> _T | None:
    phases = Phase.generate, Phase.shrink
    short = hypothesis.settings(max_examples=examples, deadline=None, database=None, phases=phases)
    try:
        return hypothesis.find(cases, fails, settings=short, random=source)
    except NoSuchExample:
        return None


def _cases(arguments: Any) -> st.SearchStrategy[Arguments]:
    if isinstance(arguments, st.SearchStrategy):
        return arguments
    if not isinstance(arguments, Mapping):
        raise wrong_type("arguments", "a mapping, or a strategy for one", type_name(arguments))
    needs = {
        n: list(parameters_of(each)) for n, each in arguments.items() if inspect.isfunction(each)
    }
    for name, wanted in needs.items():
        earlier = list(arguments)[: list(arguments).index(name)]
        if not set(wanted) <= set(earlier):
            raise wrong_value(name, f"a function of earlier arguments, among {earlier}", wanted)

    @st.composite
    def cases(draw: st.DrawFn) -> Arguments:
        case: dict[str, Any] = {}
        for name, each in arguments.items():
            given = each(**{n: case[n] for n in needs[name]}) if name in needs else each
            case[name] = draw(given) if isinstance(given, st.SearchStrategy) else given
        return case

    return cases()
