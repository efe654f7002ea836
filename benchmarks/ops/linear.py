import functools
import math
from collections.abc import Iterator, Sequence

import torch

import cukern
from benchmarks.measure import Call, Workload, near, on_tensors, random
from benchmarks.read import time_read
from cukern.values import Shape


def workloads() -> Iterator[Workload]:
    for tokens in (1, 8, 16):
        yield _workload(128256, 4096, tokens)
    for shape in [(49152, 576), (4096, 4096), (14336, 4096), (4096, 14336)]:
        yield _workload(*shape, tokens=1)


def biased_workloads() -> Iterator[Workload]:
    for tokens, columns, rows in [(32768, 384, 1536), (32768, 1536, 384), (2048, 4096, 4096)]:
        shapes = [(tokens, columns), (rows, columns), (rows,)]
        nbytes = 2 * (sum(map(math.prod, shapes)) + tokens * rows)
        title = f"{rows} × {columns}, {tokens} tokens"
        yield Workload(title, nbytes, functools.partial(_contenders, shapes), check=near(4e-3))


def _workload(rows: int, columns: int, tokens: int) -> Workload:
    contenders = functools.partial(_contenders, [(tokens, columns), (rows, columns)])
    title = f"{rows} × {columns}, {tokens} token{'s' * (tokens > 1)}"
    return Workload(title, 2 * rows * columns, contenders, check=near(4e-3), yardstick=time_read)


def _contenders(shapes: Sequence[Shape]) -> dict[str, Call]:
    tensors = [random(*shape) for shape in shapes]
    return on_tensors(cukern.linear, {"cuBLAS": torch.nn.functional.linear}, tensors)
