from collections.abc import Iterator
from typing import Any

import torch

import cukern
from benchmarks.measure import Call, Workload, compiled, near, on_tensors, random


def torch_scale_add(x: Any, scale: Any, residual: Any) -> Any:
    return torch.addcmul(residual, x, scale)


def workloads() -> Iterator[Workload]:
    yield _workload(1, 4608, 3072)
    yield _workload(8, 4096, 3072)


def _workload(batch: int, tokens: int, width: int) -> Workload:
    peers = {"torch": torch_scale_add, "torch.compile": compiled(torch_scale_add)}

    def contenders() -> dict[str, Call]:
        tensors = [random(batch, rows, width) for rows in (tokens, 1, tokens)]
        return on_tensors(cukern.scale_add, peers, tensors)

    nbytes = 6 * batch * tokens * width
    return Workload(f"{batch} × {tokens} × {width}", nbytes, contenders, check=near(4e-3))
