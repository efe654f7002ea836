"""The host's time for a call: at a shape that it has seen, and at a new one."""

import functools
import gc
import itertools
import random as python_random
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import bitsandbytes
import cupy
import torch

import cukern
import cukern.torch
from benchmarks.measure import Call, random
from benchmarks.ops.quantize import as_quantized_array, by_bitsandbytes

_BURST, _BURSTS = 200, 51
_MOST_ROWS = 2000


def repeated_rows() -> list[list[str]]:
    with torch.no_grad():
        times = _host_times(_norm_calls() | _tuned_calls()) | _host_times(_linear_calls())
    return [["Call", "µs"], *([name, f"{taken:.1f}"] for name, taken in times.items())]


def new_shape_rows() -> list[list[str]]:
    tensor, norm = random(_MOST_ROWS, 4096), random(4096)
    x, weight = cupy.from_dlpack(tensor), cupy.from_dlpack(norm)
    layer = cukern.QuantizedLinear(cukern.quantize(random(4096, 4096)))
    layer.warm_up(_MOST_ROWS, x.dtype)
    module: Any = cukern.torch.Linear(layer)
    q = x.reshape(1, -1, 32, 128)
    k, v = cupy.from_dlpack(random(2, 1, _MOST_ROWS, 8, 128))
    partial = functools.partial
    calls: dict[str, Callable[[int], Call]] = {
        "`rms_norm`, rows": lambda n: partial(cukern.rms_norm, x[:n], weight),
        "`QuantizedLinear`, tokens": lambda n: partial(layer, x[:n]),
        "`attention`, slots": lambda n: partial(cukern.attention, q[:, :1], k[:, :n], v[:, :n]),
        "`attention`, tokens": lambda n: partial(cukern.attention, q[:, :n], k[:, :n], v[:, :n]),
        "`cukern.torch.rms_norm`, rows": lambda n: partial(cukern.torch.rms_norm, tensor[:n], norm),
        "`cukern.torch.Linear`, tokens": lambda n: partial(module, tensor[:n]),
    }
    table = [["Call, and what is new", "Median", "Mean", "Median when seen again"]]
    for name, make in calls.items():
        first, again = _times_by_size(make)
        figures = statistics.median(first), statistics.mean(first), statistics.median(again)
        table.append([name, *(f"{each:.1f}" for each in figures)])
    return table


def _norm_calls() -> dict[str, Call]:
    tensor, norm = random(64, 4096), random(4096)
    x, weight = cupy.from_dlpack(tensor), cupy.from_dlpack(norm)
    out, rms_norm, theirs = cupy.empty_like(x), cukern.rms_norm, torch.nn.functional.rms_norm
    for_tensors = cukern.torch.rms_norm
    code = "__global__ void first(const __nv_bfloat16* x, __nv_bfloat16* y, int n) { y[n] = x[n]; }"
    parameters = {"x": "const bf16*", "y": "bf16*", "n": "int"}
    kernel = cukern.Kernel(f"#include <cuda_bf16.h>\n{code}", "first", parameters)
    places = itertools.cycle(range(x.size))
    return {
        "`rms_norm`": lambda: rms_norm(x, weight),
        "`rms_norm` with `out`": lambda: rms_norm(x, weight, out=out),
        "`rms_norm` on torch tensors": lambda: rms_norm(tensor, norm),
        "`cukern.torch.rms_norm`": lambda: for_tensors(tensor, norm),
        "torch's `rms_norm`": lambda: theirs(tensor, (4096,), norm, 1e-6),
        "a `Kernel` with two arrays and a new scalar": lambda: kernel(
            x, out, next(places), grid=1, block=1
        ),
    }


def _tuned_calls() -> dict[str, Call]:
    x, weight = cupy.from_dlpack(random(64, 4096)), cupy.from_dlpack(random(4096))

    def norm(x: Any, weight: Any, eps: float) -> Any:
        return cukern.rms_norm(x, weight, eps=eps)

    tuned = cukern.tune(
        norm,
        {"eps": [1e-6]},
        reference=cukern.reference.rms_norm,
        by={"width": lambda x: x.shape[-1], "dtype": lambda x: x.dtype},
        ulps=1,
        progress=False,
    )
    return {
        "a function around `rms_norm`": lambda: norm(x, weight, eps=1e-6),
        "the same, tuned by width and dtype": lambda: tuned(x, weight),
    }


def _linear_calls() -> dict[str, Call]:
    """Each takes the next of several tokens, as the layers of a model would."""
    weight, tensors = random(4096, 4096), [random(1, 4096) for _ in range(8)]
    codes, state = by_bitsandbytes(weight, "nf4", nested=False)
    layer = cukern.QuantizedLinear(as_quantized_array(weight, "nf4", codes, state))
    module: Any = cukern.torch.Linear(layer)
    arrays, tokens = itertools.cycle(map(cupy.from_dlpack, tensors)), itertools.cycle(tensors)
    return {
        "`QuantizedLinear`": lambda: layer(next(arrays)),
        "`QuantizedLinear` on a torch tensor": lambda: layer(next(tokens)),
        "`cukern.torch.Linear`": lambda: module(next(tokens)),
        "bitsandbytes' `matmul_4bit`": lambda: bitsandbytes.matmul_4bit(next(tokens), codes, state),
    }


def _host_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """Median microseconds to enqueue each call. The bursts take turns, so that drift hits all."""
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_BURSTS):
        for name, call in calls.items():
            call()
            cupy.cuda.Device().synchronize()
            start = time.perf_counter()
            for _ in range(_BURST):
                call()
            bursts[name].append((time.perf_counter() - start) / _BURST * 1e6)
    return {name: statistics.median(times) for name, times in bursts.items()}


def _times_by_size(make: Callable[[int], Call]) -> tuple[list[float], list[float]]:
    """For a call of each size, in random order; and then for the last thousand of them again."""
    sizes = python_random.Random(0).sample(range(2, _MOST_ROWS), _MOST_ROWS - 2)
    with ThreadPoolExecutor(1) as other:  # it shares the kernels and the pools, but not the plans
        other.submit(_single_times, make, sizes).result()
    gc.collect()  # a full collection takes 0.3 s with PyTorch loaded, and would fall on any row
    return _single_times(make, sizes), _single_times(make, sizes[-1000:])


def _single_times(make: Callable[[int], Call], sizes: list[int]) -> list[float]:
    """Microseconds to enqueue each call."""
    times = []
    for first in range(0, len(sizes), _BURST):
        calls = [make(size) for size in sizes[first : first + _BURST]]
        cupy.cuda.Device().synchronize()
        for call in calls:
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
    return times
