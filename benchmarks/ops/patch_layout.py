import math
from collections.abc import Iterator
from typing import Any

import cupy
import torch

import cukern
from benchmarks.measure import Call, Workload, compiled, random


def torch_layout(x: Any) -> Any:
    return x.movedim(1, -1).to(torch.bfloat16, memory_format=torch.contiguous_format)


def workloads() -> Iterator[Workload]:
    for area in (196, 256):
        yield _workload((65536, 3, 2, area))


def _workload(shape: tuple[int, ...]) -> Workload:
    fused = compiled(torch_layout)

    def contenders() -> dict[str, Call]:
        x = random(*shape, dtype=torch.float32)
        array = cupy.from_dlpack(x)
        return {
            "cukern": lambda: cukern.patch_layout(array),
            "torch": lambda: torch_layout(x),
            "torch.compile": lambda: fused(x),
        }

    return Workload(" × ".join(map(str, shape)), 6 * math.prod(shape), contenders)
