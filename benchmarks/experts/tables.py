"""A whole expert layer, routing included: against reading the chosen experts, and against peers."""

import functools
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import cupy
import torch

from benchmarks.experts import contenders
from benchmarks.experts.contenders import Contender, Layer, Maker
from benchmarks.measure import PAUSE, Call, in_torch, random, release_memory
from benchmarks.page import markdown
from benchmarks.read import time_read
from benchmarks.report import show
from cukern.testing import timer

QWEN3 = Layer(experts=128, k=8, hidden=2048, inner=768)
GPT_OSS = Layer(32, 4, 2880, 2880, "clamped_swiglu", has_biases=True)
TOKENS = (1, 16, 512, 4096)
_COPIES = 4  # of a layer, so that no call finds its experts in L2
_ROUTINGS = 16
_CHECKED_TOKENS = 4


def own_code() -> list[str]:
    in_int4 = {"Humming": contenders.humming, "Marlin": contenders.marlin}
    return [
        table("Qwen3-30B-A3B in NF4", QWEN3, contenders.cukern_nf4),
        table("Qwen3-30B-A3B in int4", QWEN3, contenders.cukern_int4, in_int4),
        table(
            "Qwen3-30B-A3B in bfloat16",
            QWEN3,
            contenders.cukern_plain,
            {"torch": contenders.grouped_mm},
        ),
        table("gpt-oss-20b in MXFP4", GPT_OSS, contenders.cukern_mxfp4),
    ]


def as_sm_80() -> list[str]:
    peers = {"Marlin": contenders.marlin}
    return [table("Qwen3-30B-A3B in int4, as sm_80", QWEN3, contenders.cukern_int4, peers)]


def table(title: str, layer: Layer, ours: Maker, peers: Mapping[str, Maker] = {}) -> str:
    print(f"measuring {title}", file=sys.stderr)
    makers = {"cukern": ours, **peers}
    copies = {name: [make(layer) for _ in range(_COPIES)] for name, make in makers.items()}
    head = ["Tokens", "read", *makers, "Of read speed", *["Against the best peer"] * bool(peers)]
    rows, gains = [head], []
    for tokens in TOKENS:
        inputs = [random_inputs(layer, tokens) for _ in range(_ROUTINGS)]
        chosen = statistics.mean(len(each.topk(layer.k).indices.unique()) for _, each in inputs)
        read = time_read(int(copies["cukern"][0].checkpoint_bytes * chosen / layer.experts))
        own, *others = (quickest(name, layer, each, inputs) for name, each in copies.items())
        rows.append([str(tokens), *map(show, (read, own, *others)), f"{read / own:.0%}"])
        if others:
            gains.append(min(others) / own)
            rows[-1].append(f"{gains[-1]:.2f}×")
    if gains:
        rows.append(
            ["geometric mean", *[""] * (len(head) - 2), f"{statistics.geometric_mean(gains):.2f}×"]
        )
    del copies
    release_memory()
    return markdown(title, rows)


def random_inputs(layer: Layer, tokens: int) -> tuple[Any, Any]:
    """x, which gives gates of about 1, and logits that favour no expert."""
    x = random(tokens, layer.hidden) / layer.hidden**0.5
    return x, random(tokens, layer.experts, dtype=torch.float32)


def quickest(name: str, layer: Layer, copies: Sequence[Contender], inputs: Sequence[Any]) -> float:
    """Microseconds a call, with the best of a contender's settings."""
    first, times = copies[0], []
    exact = _exact(layer, first, *(each[-_CHECKED_TOKENS:] for each in inputs[0]))
    for functions in zip(*(each.settings for each in copies), strict=True):
        calls = calls_of(functions, inputs, by_cupy=bool(first.checkpoint_bytes))
        actual = torch.from_dlpack(calls[0]())[-_CHECKED_TOKENS:]
        error = float((actual - exact).norm() / exact.norm())
        assert error < first.most_error, f"{name} is off by {error}"
        time.sleep(PAUSE)
        times.append(timer.time_calls(calls))
    return min(times)


def calls_of(functions: Sequence[Any], inputs: Sequence[Any], by_cupy: bool) -> list[Call]:
    pairs = [(functions[i % len(functions)], each) for i, each in enumerate(inputs)]
    if by_cupy:
        return [functools.partial(f, *map(cupy.from_dlpack, each)) for f, each in pairs]
    return [functools.partial(in_torch, functools.partial(f, *each)) for f, each in pairs]


def _exact(layer: Layer, contender: Contender, x: Any, logits: Any) -> Any:
    """In float32."""
    best, experts = logits.topk(layer.k)
    weights = contender.weights()

    def product(which: int, inputs: Any) -> Any:
        sums = (weights[which][experts].float() @ inputs[..., None]).squeeze(-1)
        return sums if (bias := contender.biases[which]) is None else sums + bias[experts]

    both = product(0, x.float()[:, None])
    if layer.activation == "silu":
        gate, up = both.chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * up
    else:
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
    return (best.softmax(-1)[..., None] * product(1, inner)).sum(1)
