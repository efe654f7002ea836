"""QuantizedLinear's results as Markdown tables and a chart."""

import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.page import markdown
from benchmarks.quantized_linear import Result
from benchmarks.report import save, show

_COLORS = {"cukern": "#1f77b4", "Humming": "#ff7f0e", "bitsandbytes": "#888888"}
_MOST_TOKENS_BY_READ = 16  # with more, arithmetic counts too


def tables(results: Mapping[str, Sequence[Result]]) -> list[str]:
    each = [_table(name, rows) for name, rows in results.items()]
    return [_summary(results["NF4"]), *each]


def _summary(results: Sequence[Result]) -> str:
    peers = ("bitsandbytes", "Humming", "cuBLAS")
    rows = [["Tokens", *(f"Against {peer}" for peer in peers)]]
    for tokens in sorted({r.tokens for r in results}):
        chosen = [r for r in results if r.tokens == tokens]
        rows.append([str(tokens), *(_spread(_gains(chosen, peer)) for peer in peers)])
    return markdown("NF4 on four shapes, plain and nested: geometric mean (least to most)", rows)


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
        share = ", ".join(shares) if r.tokens <= _MOST_TOKENS_BY_READ else ""
        rows.append([_name(r), str(r.tokens), *map(show, r.times.values()), share])
    return markdown(title, rows)


def _name(result: Result) -> str:
    return " × ".join(map(str, result.shape))


def chart(path: Path, results: Sequence[Result]) -> None:
    groups = [(name, list(group)) for name, group in itertools.groupby(results, _name)]
    figure = Figure(figsize=(10.5, 3.3), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True)
    for axes, (name, group) in zip(panels, groups, strict=True):
        places = range(len(group))
        for contender, color in _COLORS.items():
            gains = [r.times["cuBLAS"] / r.times[contender] for r in group]
            axes.plot(places, gains, "o-", color=color, label=contender, markersize=4)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, [str(r.tokens) for r in group], fontsize=8)
        axes.set(title=name, xlabel="tokens")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="times as fast as cuBLAS", ylim=(0, None))
    lines = panels[0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside upper center", ncols=len(_COLORS), frameon=False)
    save(figure, path)
