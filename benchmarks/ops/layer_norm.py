import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from liger_kernel.ops.layer_norm import layer_norm_forward

import cukern
from benchmarks.measure import Call, Refused, Workload, compiled, near, on_tensors, random
from cukern.values import Shape

EPS = 1e-5
LARGE = [(349440, 384), (32768, 4096), (32768, 4099)]
NARROW = [(2097152, 46), (1048576, 100)]


def torch_norm(x: Any, weight: Any, bias: Any) -> Any:
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, EPS)


def torch_add_norm(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
    summed = x + residual
    return torch_norm(summed, weight, bias), summed


def torch_modulate(x: Any, scale: Any, shift: Any) -> Any:
    return torch.nn.functional.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def liger_norm(x: Any, weight: Any, bias: Any) -> Any:
    return layer_norm_forward(x, weight, bias, EPS)[0]


def refuse(*tensors: Any) -> Any:
    raise Refused


def workloads() -> Iterator[Workload]:
    for rows, columns in [(64, 4096), *LARGE, *NARROW]:
        shapes = [(rows, columns), (columns,), (columns,)]
        yield _workload(f"{rows} × {columns}", shapes, 1, cukern.layer_norm, torch_norm, liger_norm)
    shapes = [(32768, 4096), (32768, 4096), (4096,), (4096,)]
    title = "32768 × 4096, with a residual"
    yield _workload(title, shapes, 2, cukern.add_layer_norm, torch_add_norm, refuse)
    shapes = [(8, 4096, 3072), (8, 1, 3072), (8, 1, 3072)]
    modulate = functools.partial(cukern.layer_norm, weight_shift=1)
    yield _workload("8 × 4096 × 3072, modulated", shapes, 1, modulate, torch_modulate, refuse)


def _workload(
    title: str, shapes: Sequence[Shape], results: int, ours: Any, eager: Any, liger: Any
) -> Workload:
    peers = {"torch": eager, "torch.compile": compiled(eager), "Liger": liger}

    def contenders() -> dict[str, Call]:
        return on_tensors(ours, peers, [random(*shape) for shape in shapes])

    nbytes = 2 * (sum(map(math.prod, shapes)) + results * math.prod(shapes[0]))
    return Workload(title, nbytes, contenders, check=near(6e-3))
