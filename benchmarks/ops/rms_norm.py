from collections.abc import Iterator
from typing import Any

import torch
from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward
from liger_kernel.ops.rms_norm import rms_norm_forward

import cukern
from benchmarks.measure import Call, Refused, Workload, compiled, on_tensors, random
from benchmarks.ops.layer_norm import NARROW

EPS = 1e-6
ONE_ULP = 2**-7
LIGER_MAX_COLUMNS = 65536


def torch_norm(x: Any, weight: Any) -> Any:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)


def torch_add_norm(x: Any, residual: Any, weight: Any) -> Any:
    summed = x + residual
    return torch_norm(summed, weight), summed


def liger_norm(x: Any, weight: Any) -> Any:
    if len(weight) > LIGER_MAX_COLUMNS:
        raise Refused
    return rms_norm_forward(x, weight, EPS, 0.0, "gemma", None)[0]


def liger_add_norm(x: Any, residual: Any, weight: Any) -> Any:
    return fused_add_rms_norm_forward(x, residual, weight, EPS, 0.0, "gemma")[:2]


def plain() -> Iterator[Workload]:
    small = [(1, 4096), (64, 4096), (2048, 4096)]
    large = [(32768, 4096), (1048576, 128), (262144, 576), (8192, 16384), (1024, 131072)]
    for rows, columns in [*small, *large, (32768, 4099), *NARROW]:
        yield _workload(rows, columns, 1, cukern.rms_norm, torch_norm, liger_norm)


def with_residual() -> Iterator[Workload]:
    for rows, columns in [(64, 4096), (8192, 4096), (32768, 4096)]:
        yield _workload(rows, columns, 2, cukern.add_rms_norm, torch_add_norm, liger_add_norm)


def _workload(rows: int, columns: int, inputs: int, ours: Any, eager: Any, liger: Any) -> Workload:
    peers = {"torch": eager, "torch.compile": compiled(eager), "Liger": liger}

    def contenders() -> dict[str, Call]:
        tensors = [*(random(rows, columns) for _ in range(inputs)), random(columns)]
        return on_tensors(ours, peers, tensors)

    nbytes = 2 * (2 * inputs * rows * columns + columns)
    # torch.compile normalises the sum before rounding it, which moves a result by one more ulp.
    return Workload(f"{rows} × {columns}", nbytes, contenders, inputs * ONE_ULP)
