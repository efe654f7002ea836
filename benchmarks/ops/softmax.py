import functools
from collections.abc import Iterator

import torch

import cukern
from benchmarks.measure import Workload, compiled, near, on_tensors, random
from benchmarks.ops.layer_norm import LARGE


def workloads() -> Iterator[Workload]:
    for rows, columns in [*LARGE, (2048, 50257), (1024, 151936)]:
        yield _workload(rows, columns, log=False)
    yield _workload(1024, 151936, log=True)


def _workload(rows: int, columns: int, log: bool) -> Workload:
    def eager(x: torch.Tensor) -> torch.Tensor:
        return x.log_softmax(-1) if log else x.softmax(-1)

    ours = functools.partial(cukern.softmax, log=log)
    peers = {"torch": eager, "torch.compile": compiled(eager)}
    return Workload(
        f"{rows} × {columns}{', log' * log}",
        4 * rows * columns,
        lambda: on_tensors(ours, peers, [random(rows, columns)]),
        check=near(4e-3),
    )
