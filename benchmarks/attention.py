"""attention against torch's scaled_dot_product_attention, with each of its fast backends."""

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import cukern
from benchmarks.measure import Call, Workload, measure, near, random
from benchmarks.read import time_read
from benchmarks.report import show

BACKENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
LLAMA = (32, 8, 128)
"""Query heads, KV heads and their width."""


def decoding() -> Iterator[Workload]:
    for batch, slots in [(1, 512), (1, 4096), (1, 32768), (16, 4096), (64, 1024)]:
        yield _workload(f"{batch} × {slots}", batch, 1, slots, *LLAMA)
    yield _workload("16 × 4096, width 64", 16, 1, 4096, 32, 8, 64)
    yield _workload("16 × 4096, 16 and 8 heads of 256", 16, 1, 4096, 16, 8, 256)


def prompt_rows() -> list[list[str]]:
    rows = [["Work", "cukern", *BACKENDS, "TFLOP/s", "Against the best peer"]]
    for title, batch, tokens, heads in [
        ("1 × 512", 1, 512, LLAMA),
        ("8 × 1024", 8, 1024, LLAMA),
        ("1 × 4096", 1, 4096, LLAMA),
        ("1 × 16384", 1, 16384, LLAMA),
        ("1 × 4096, width 64", 1, 4096, (32, 8, 64)),
        ("1 × 4096, 16 and 8 heads of 256", 1, 4096, (16, 8, 256)),
    ]:
        r = measure(_workload(title, batch, tokens, tokens, *heads))
        rate = 2 * batch * tokens**2 * heads[0] * heads[2] / r.ours / 1e6
        times = map(show, (r.ours, *r.peers.values()))
        rows.append([title, *times, f"{rate:.0f}", f"{r.best_peer / r.ours:.2f}×"])
    return rows


def _sdpa(backend: Any, q: Any, k: Any, v: Any) -> Any:
    """It would line a single query up with the first key, so decoding is not called causal."""
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
        ).transpose(1, 2)


def _workload(
    title: str, batch: int, tokens: int, slots: int, heads: int, kv_heads: int, width: int
) -> Workload:
    def contenders() -> dict[str, Call]:
        """All read the same memory, which has the heads outside the tokens, as torch likes it."""
        tensors = [random(batch, heads, tokens, width)]
        tensors += [random(batch, kv_heads, slots, width) for _ in "kv"]
        q, k, v = (cupy.from_dlpack(each).swapaxes(1, 2) for each in tensors)
        ours = functools.partial(cukern.attention, q, k, v, cupy.full(batch, slots, "int32"))
        return {"cukern": ours} | {
            name: functools.partial(_sdpa, backend, *tensors) for name, backend in BACKENDS.items()
        }

    nbytes = 4 * batch * width * (slots * kv_heads + tokens * heads)
    return Workload(title, nbytes, contenders, check=near(8e-3), yardstick=time_read)
