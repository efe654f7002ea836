"""QuantizedLinear's results as Markdown tables and a chart."""

import itertools
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.page import markdown
from benchmarks.quantized_linear.suites import Batch, Result
from benchmarks.report import save, show

_COLORS = {
    "cukern": "#1f77b4",
    "Humming": "#ff7f0e",
    "Marlin": "#2ca02c",
    "Machete": "#9467bd",
    "bitsandbytes": "#888888",
}
_MOST_TOKENS_BY_READ = 16  # with more, arithmetic counts too


def tables(results: Mapping[str, Sequence[Result]]) -> list[str]:
    """A summary of the first, and then each in full."""
    return [_summary(*next(iter(results.items()))), *itertools.starmap(_table, results.items())]


def _summary(title: str, results: Sequence[Result]) -> str:
    peers = [name for name in results[0].times if not re.search("cukern|nested", name)]
    rows = [["Tokens", *(f"Against {peer}" for peer in peers)]]
    for batch in dict.fromkeys(r.batch for r in results):
        chosen = [r for r in results if r.batch == batch]
        rows.append([_tokens(batch), *(_spread(_gains(chosen, peer)) for peer in peers)])
    return markdown(
        f"{title} on four shapes, plain and nested: geometric mean (least to most)", rows
    )


def _gains(results: Iterable[Result], peer: str) -> list[float]:
    return [
        r.times.get(peer + kind, r.times[peer]) / r.times[f"cukern{kind}"]
        for r in results
        for kind in ("", " nested")
    ]


def _spread(gains: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(gains):.2f}× ({min(gains):.2f} to {max(gains):.2f})"


def _table(title: str, results: Sequence[Result]) -> str:
    rows = [["N × K", "Tokens", *results[0].times, "Of read speed"]]
    for r in results:
        shares = (f"{read / r.times[name]:.0%}" for name, read in r.reads.items())
        by_read = r.batch.tokens <= _MOST_TOKENS_BY_READ and not r.batch.chained
        share = ", ".join(shares) if by_read else ""
        rows.append([_name(r), _tokens(r.batch), *map(show, r.times.values()), share])
    return markdown(title, rows)


def _name(result: Result) -> str:
    return " × ".join(map(str, result.shape))


def _tokens(batch: Batch) -> str:
    return f"{batch.tokens}{', chained' * batch.chained}"


def chart(path: Path, results: Sequence[Result]) -> None:
    results = [r for r in results if not r.batch.chained]
    groups = [(name, list(group)) for name, group in itertools.groupby(results, _name)]
    figure = Figure(figsize=(10.5, 3.3), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True)
    for axes, (name, group) in zip(panels, groups, strict=True):
        places = range(len(group))
        for contender, color in _COLORS.items():
            gains = [r.times["cuBLAS"] / r.times[contender] for r in group]
            axes.plot(places, gains, "o-", color=color, label=contender, markersize=4)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, [_tokens(r.batch) for r in group], fontsize=8)
        axes.set(title=name, xlabel="tokens")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="times as fast as cuBLAS", ylim=(0, None))
    lines = panels[0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside upper center", ncols=len(_COLORS), frameon=False)
    save(figure, path)
