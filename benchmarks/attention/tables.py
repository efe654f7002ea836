"""The calls that are timed, and their tables."""

import dataclasses
from collections.abc import Sequence

import torch

from benchmarks.attention.contenders import PEERS, ours
from benchmarks.attention.work import Work
from benchmarks.measure import Call, Result, Workload, measure, near
from benchmarks.read import time_read
from benchmarks.report import show

Rows = list[list[str]]

DECODING = [
    *(
        Work(f"{b} × {n}", b, 1, n)
        for b, n in [(1, 512), (1, 4096), (1, 32768), (16, 4096), (64, 1024)]
    ),
    Work("16 × 4096, width 64", 16, 1, 4096, width=64),
    Work("16 × 4096, 16 and 8 heads of 256", 16, 1, 4096, 16, 8, 256),
    Work("the same with a soft cap", 16, 1, 4096, 16, 8, 256, softcap=50),
    Work("1 × 4096, in pages of 16", 1, 1, 4096, page_size=16),
    Work("16 × 4096, in pages of 16", 16, 1, 4096, page_size=16),
    Work("1 × 32768, a window of 4096", 1, 1, 32768, window=4096),
    Work("16 × 16384, a window of 4096", 16, 1, 16384, window=4096),
]
_CAUSAL = Work("1 × 4096", 1, 4096, 4096)
_OF_72 = Work("not causal, 1 × 4096, 16 heads of 72", 1, 4096, 4096, 16, 16, 72, causal=False)
_OF_24 = Work("not causal, 1 × 4608, 24 heads", 1, 4608, 4608, 24, 24, causal=False)
_WIDE = Work("1 × 4096, 16 and 8 heads of 256", 1, 4096, 4096, 16, 8, 256)
_TURN = Work("64 queries over 32768 keys", 1, 64, 32768)
_MIXED = (700, 2900, 130, 1500, 64, 1100, 333, 1465)
PROMPTS = [
    Work("1 × 512", 1, 512, 512),
    Work("8 × 1024", 8, 1024, 1024),
    _CAUSAL,
    Work("1 × 16384", 1, 16384, 16384),
    Work("1 × 4096, width 64", 1, 4096, 4096, width=64),
    _WIDE,
    Work("1 × 4096, 16 heads of 192 and 128", 1, 4096, 4096, 16, 16, 192, 128),
    _OF_72,
    _OF_24,
    Work("not causal, 64 × 256, 12 heads of 32", 64, 256, 256, 12, 12, 32, causal=False),
    _TURN,
    Work("1 × 16384, a window of 1024", 1, 16384, 16384, window=1024),
    Work("1 × 4096, a soft cap", 1, 4096, 4096, softcap=50),
    Work("1 × 4096, 64 and 8 heads of 64, sinks", 1, 4096, 4096, 64, 8, 64, sinks=True),
    Work("1 × 4096, in pages of 16", 1, 4096, 4096, page_size=16),
    Work("8 × 1024, packed", 1, 8192, 8192, packed=[1024] * 8),
    Work("8 of 64 to 2900 tokens, packed", 1, 8192, 8192, packed=_MIXED),
    Work(
        "not causal, 8 × 512, 64 heads of 64, a bias",
        8,
        512,
        512,
        64,
        64,
        64,
        causal=False,
        bias=True,
    ),
]
IN_FLOAT32 = [
    Work("not causal, 1 × 2048, 16 heads of 64", 1, 2048, 2048, 16, 16, 64, causal=False),
    Work("1 × 2048, 16 heads of 128", 1, 2048, 2048, 16, 16),
]
_FAST = ("FlashAttention-2", "cuDNN", "FlashAttention-3")


def measured(work: Work, peers: Sequence[str]) -> Result:
    """A peer's time is that of its best setting, or None if it cannot do the work."""

    def contenders() -> dict[str, Call]:
        tensors = work.arrays()
        calls = {f"{n}/{i}": call for n in peers for i, call in enumerate(PEERS[n](work, tensors))}
        return {"cukern": ours(work, tensors)} | calls

    check = near(1e-5 if work.dtype == torch.float32 else 8e-3)
    result = measure(
        Workload(work.title, work.nbytes, contenders, check=check, yardstick=time_read)
    )

    def best(peer: str) -> float | None:
        times = (time for name, time in result.peers.items() if name.startswith(f"{peer}/"))
        return min(filter(None, times), default=None)

    return dataclasses.replace(result, peers={peer: best(peer) for peer in peers})


def _times(result: Result) -> list[str]:
    return [show(time) if time else "" for time in (result.ours, *result.peers.values())]


def decoding() -> Rows:
    rows = [["Work", "read", "cukern", *_FAST, "Of read speed", "Against the best peer"]]
    for r in (measured(work, _FAST) for work in DECODING):
        shares = f"{r.floor / r.ours:.1%}", f"{r.best_peer / r.ours:.2f}×"
        rows.append([r.title, show(r.floor), *_times(r), *shares])
    return rows


def prompts(works: Sequence[Work] = PROMPTS, peers: Sequence[str] = _FAST) -> Rows:
    rows = [["Work", "cukern", *peers, "TFLOP/s", "Against the best peer"]]
    for work in works:
        r = measured(work, peers)
        rate, gain = work.flops / r.ours / 1e6, r.best_peer / r.ours
        rows.append([r.title, *_times(r), f"{rate:.0f}", f"{gain:.2f}×"])
    return rows


def prompts_in_float32() -> Rows:
    works = [each._replace(dtype=torch.float32) for each in IN_FLOAT32]
    return prompts(works, ["torch, efficient", "torch, math"])


def prompts_by_mma() -> Rows:
    return prompts([_CAUSAL, _WIDE, _OF_72, _OF_24, _TURN], ["FlashAttention-2"])
