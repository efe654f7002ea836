import functools
from collections.abc import Iterator

import cupy
import torch

import cukern
from benchmarks.measure import Call, Workload, near, random
from benchmarks.read import time_read


def workloads() -> Iterator[Workload]:
    for tokens in (1, 8, 16):
        yield _workload(128256, 4096, tokens)
    for shape in [(49152, 576), (4096, 4096), (14336, 4096), (4096, 14336)]:
        yield _workload(*shape, tokens=1)


def _workload(rows: int, columns: int, tokens: int) -> Workload:
    def contenders() -> dict[str, Call]:
        tensors = random(tokens, columns), random(rows, columns)
        return {
            "cukern": functools.partial(cukern.linear, *map(cupy.from_dlpack, tensors)),
            "cuBLAS": functools.partial(torch.nn.functional.linear, *tensors),
        }

    title = f"{rows} × {columns}, {tokens} token{'s' * (tokens > 1)}"
    return Workload(title, 2 * rows * columns, contenders, check=near(4e-3), yardstick=time_read)
