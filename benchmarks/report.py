"""Results as Markdown tables and a chart."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from pathlib import Path

import cupy
import matplotlib
from matplotlib.figure import Figure

from benchmarks.measure import Result
from benchmarks.page import markdown


def setting() -> str:
    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    peers = (
        "torch",
        "liger-kernel",
        "bitsandbytes",
        "humming-kernels",
        "vllm",
        "transformers",
        "diffusers",
        "pillow",
        "safetensors",
    )
    versions = ", ".join(f"{peer} {importlib.metadata.version(peer)}" for peer in peers)
    return f"Measured on one {gpu}, with CuPy {cupy.__version__}, NVRTC {nvrtc}, {versions}."


def show(time: float | None) -> str:
    return "refused" if time is None else f"{time:.{2 if time < 20 else 1}f}"


def table(op: str, results: Sequence[Result]) -> str:
    yardstick, peers = results[0].yardstick, results[0].peers
    rows = [["Work", yardstick, "cukern", *peers, f"Of {yardstick} speed", "Against the best peer"]]
    for r in results:
        times = map(show, (r.floor, r.ours, *r.peers.values()))
        rows.append([r.title, *times, f"{r.floor / r.ours:.1%}", f"{r.best_peer / r.ours:.2f}×"])
    return markdown(op, rows)


def chart(path: Path, results: Mapping[str, Sequence[Result]]) -> None:
    rows = [(f"{op}  {result.title}", result) for op, each in results.items() for result in each]
    figure = Figure(figsize=(8.5, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    series = [
        ("cukern", "#1f77b4", -0.2, [100 * r.floor / r.ours for _, r in rows]),
        ("best peer", "#bbbbbb", 0.2, [100 * r.floor / r.best_peer for _, r in rows]),
    ]
    for name, color, shift, shares in series:
        axes.barh([row + shift for row in range(len(rows))], shares, 0.4, label=name, color=color)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [title for title, _ in rows], fontsize=9)
    axes.set(xlabel="% of copy speed (longer is faster)", ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """The same figures give the same bytes."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cukern"}):
        figure.savefig(path, metadata={"Date": None})
