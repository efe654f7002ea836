"""QuantizedLinear's fused forms, against the layer alone and against the separate ops."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import cupy

import cukern
from benchmarks.measure import PAUSE, near, random
from benchmarks.report import show
from cukern.testing import timer

SIDE, RANK, TOKENS = 4096, 16, (1, 16, 4096)

Forms = dict[str, tuple[Callable[[], Any], Callable[[], Any]]]


def rows() -> list[list[str]]:
    table = [["Form", "Tokens", "The layer alone", "Fused", "Separate ops", "Of the layer's time"]]
    for tokens in TOKENS:
        print(f"measuring the fused forms, {tokens} tokens", file=sys.stderr)
        count = timer.buffer_sets(SIDE * SIDE // 2 + 4 * tokens * SIDE)
        alone, sets = zip(*(_calls(tokens) for _ in range(count)), strict=True)
        plain = _time(alone)
        for name, (first, second) in sets[0].items():
            near(1e-2)(first(), second())
            fused, separate = map(_time, zip(*(each[name] for each in sets), strict=True))
            times = map(show, (plain, fused, separate))
            table.append([name, str(tokens), *times, f"{fused / plain:.2f}×"])
    return table


def _calls(tokens: int) -> tuple[Callable[[], Any], Forms]:
    """On one new set of inputs: the layer alone; and each form, fused and as separate ops."""
    shapes = [(SIDE, SIDE), (tokens, SIDE), (tokens, SIDE), (SIDE,), (RANK, SIDE), (SIDE, RANK)]
    dense, x, residual, weight, a, b = (cupy.from_dlpack(random(*each)) for each in shapes)
    layer = cukern.QuantizedLinear(quantized := cukern.quantize(dense, "nf4"))
    gated = cukern.QuantizedLinear(quantized, activation="silu", gated=True)
    plain = functools.partial(layer, x)
    return plain, {
        "`norm`": (
            lambda: plain(norm=cukern.RMSNorm(weight)),
            lambda: layer(cukern.rms_norm(x, weight)),
        ),
        "a gate": (lambda: gated(x), lambda: cukern.gated_activation(*cupy.split(plain(), 2, -1))),
        "`residual`": (lambda: plain(residual=residual), lambda: plain() + residual),
        f"`lora` of rank {RANK}": (
            lambda: plain(lora=cukern.LoRA(a, b)),
            lambda: plain() + cukern.linear(cukern.linear(x, a), b),
        ),
    }


def _time(calls: Any) -> float:
    time.sleep(PAUSE)
    return timer.time_calls(calls)
