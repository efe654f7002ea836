"""A checkpoint of about 2 GB, from the page cache to the GPU."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import torch
from safetensors.torch import load_file

import cukern
from benchmarks.measure import random

_RUNS = 5
# The width of the model, of its keys and of its MLP; its layers; and whether they are quantized.
_MODELS = [
    (4096, 1024, 14336, 5, False),
    (4096, 1024, 14336, 18, True),
    (2048, 512, 8192, 64, True),
]


def rows() -> list[list[str]]:
    table = [["Checkpoint", "cukern", "safetensors with torch", "Against it"]]
    for width, keys, mlp, layers, quantized in _MODELS:
        shapes = [(width, width), (keys, width)] * 2 + [(mlp, width)] * 3
        weights = (cupy.from_dlpack(random(*shape)) for shape in shapes * layers)
        tensors = {
            f"{number}.weight": cukern.quantize(x, nested=True) if quantized else x
            for number, x in enumerate(weights)
        }
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.safetensors")
            cukern.save_checkpoint(file, tensors)
            title = f"{len(tensors)} weights in {'nested nf4' if quantized else 'bfloat16'}"
            del tensors
            table.append([f"{title}, {file.stat().st_size / 1e9:.1f} GB", *_compare(file)])
    return table


def _compare(file: Path) -> list[str]:
    loaders: list[Callable[[], Any]] = [
        lambda: dict(cukern.load_checkpoint(file, device="cuda")),
        lambda: load_file(file, device="cuda"),
    ]
    _check(*(load() for load in loaders))
    runs = [[seconds(load) for load in loaders] for _ in range(_RUNS)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    return [f"{1000 * ours:.0f} ms", f"{1000 * theirs:.0f} ms", f"{theirs / ours:.2f}×"]


def _check(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for name, value in ours.items():
        array = value.codes if isinstance(value, cukern.QuantizedArray) else value
        assert torch.equal(torch.from_dlpack(array).flatten(), theirs[name].flatten()), name


def seconds(load: Callable[[], Any]) -> float:
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    start = time.perf_counter()
    loaded = load()
    torch.cuda.synchronize()
    taken = time.perf_counter() - start
    del loaded
    return taken
