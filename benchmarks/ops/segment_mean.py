from collections.abc import Iterator
from typing import Any

import torch

import cukern
from benchmarks.measure import Call, Workload, near, on_tensors, random
from benchmarks.read import time_read


def workloads() -> Iterator[Workload]:
    yield _workload(256, 128, 384)
    yield _workload(64, 512, 4096)
    yield _workload(1, 32768, 1024)


def _workload(sequences: int, tokens: int, width: int) -> Workload:
    def mean(x: Any, starts: Any) -> Any:
        """It has the easier task: sequences of one length."""
        return x.view(sequences, tokens, width).mean(1)

    def contenders() -> dict[str, Call]:
        starts = tokens * torch.arange(sequences + 1, device="cuda")
        tensors = random(sequences * tokens, width), starts
        return on_tensors(cukern.segment_mean, {"torch": mean}, tensors)

    title, nbytes = f"{sequences} of {tokens} × {width}", 2 * sequences * tokens * width
    return Workload(title, nbytes, contenders, check=near(4e-3), yardstick=time_read)
