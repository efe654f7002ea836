"""Tuning results as text, as a table and as a plot."""

import contextlib
import functools
import io
import math
from collections.abc import Sequence
from typing import Any

from cukern import display
from cukern.errors import MissingDependencyError, import_extra
from cukern.testing.tuning.results import Result, label, quickest


def text(name: str, gpu: str, results: Sequence[Result]) -> str:
    lines = [f"<Tuned {name} on {gpu}"]
    for each in results:
        if best := quickest([each], ()):
            lines.append(f"  {_title(each)}: {best}, {each.trials[best].microseconds:.2f} µs")
    return "\n".join(map(display.printable, lines)) + ">"


def problems(results: Sequence[Result], whole: bool = False) -> str:
    """A line for each choice that was skipped, or the `whole` of its message."""
    return "\n".join(
        f"  {choice}, at {_title(each)}: {trial.problem if whole else _summary(trial.problem)}"
        for each in results
        for choice, trial in each.trials.items()
        if trial.problem
    )


def table(name: str, gpu: str, results: Sequence[Result]) -> str:
    winners = [quickest([each], ()) for each in results]

    def cell(choice: str, result: Result, winner: str | None) -> display.Html:
        if math.isinf(taken := _time(result, choice)):
            return display.escaped("skipped")
        return display.Html(f"<strong>{taken:.2f}</strong>" if choice == winner else f"{taken:.2f}")

    rows = [["µs", *(display.code(_title(each)) for each in results)]]
    rows += [
        [display.code(c), *map(functools.partial(cell, c), results, winners)]
        for c in _choices(results)
    ]
    sections = [display.table(rows, left=1)]
    if skipped := problems(results):
        sections.append(display.folded("Why choices were skipped", display.listing(skipped)))
    return display.card("Tuned", [display.code(name), display.code(gpu)], *sections)


def plot(results: Sequence[Result]) -> Any:
    """A panel for each sample, with a bar for each choice."""
    choices = _choices(results)
    size = 2 + 2.2 * len(results), 1 + 0.2 * len(choices)
    figure = import_extra("matplotlib.figure").Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, max(len(results), 1), sharey=True, squeeze=False)[0]
    for panel, result in zip(panels, results, strict=False):
        times = [0 if math.isinf(t := _time(result, each)) else t for each in choices]
        winner = quickest([result], ())
        colors = ["C1" if each == winner else "C0" for each in choices]
        panel.barh(range(len(choices)), times, color=colors)
        panel.set_title(_title(result), size="medium", parse_math=False)
        panel.set_xlabel("µs")
    panels[0].set_yticks(range(len(choices)), choices, size="small", parse_math=False)
    panels[0].invert_yaxis()
    return figure


def show(tuned: Any, results: Sequence[Result]) -> None:
    """In IPython: the table, and the plot if there is matplotlib."""
    from IPython.display import display as publish

    publish({"text/plain": repr(tuned), "text/html": tuned._repr_html_()}, raw=True)
    with contextlib.suppress(MissingDependencyError):
        plot(results).savefig(image := io.BytesIO(), format="png")
        publish({"image/png": image.getvalue()}, raw=True)


def _choices(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(choice for each in results for choice in each.trials))


def _time(result: Result, choice: str) -> float:
    return result.trials[choice].microseconds if choice in result.trials else math.inf


def _title(result: Result) -> str:
    return label(result.sizes) or "any size"


def _summary(problem: str) -> str:
    """A message's first line is a headline, and its second the first detail."""
    return " ".join(f"{line.rstrip(':')}:" for line in problem.splitlines()[:2]).rstrip(":")
