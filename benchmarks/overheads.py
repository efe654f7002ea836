"""What a call costs besides its kernel: host time, the first call, and memory."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

import bitsandbytes
import cupy
import torch

import cukern
from benchmarks.measure import Call, random
from benchmarks.quantize import as_quantized_array, by_bitsandbytes

_BURST, _BURSTS = 200, 51

_FIRST_CALL = """
import time, cupy, cukern
from cukern.testing.data import random_floats
x = cupy.asarray(random_floats((64, {columns})))
start = time.perf_counter()
cukern.{call}
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""


def rows() -> list[list[str]]:
    tensor, weight_tensor = random(64, 4096), random(4096)
    x, weight = cupy.from_dlpack(tensor), cupy.from_dlpack(weight_tensor)
    out, rms_norm, torch_norm = cupy.empty_like(x), cukern.rms_norm, torch.nn.functional.rms_norm
    code = "__global__ void first(const __nv_bfloat16* x, __nv_bfloat16* y, int n) { y[n] = x[n]; }"
    parameters = {"x": "const bf16*", "y": "bf16*", "n": "int"}
    kernel = cukern.Kernel(f"#include <cuda_bf16.h>\n{code}", "first", parameters)
    places = itertools.cycle(range(x.size))
    host = _host_times(
        {
            "`rms_norm`, allocating its output": lambda: rms_norm(x, weight),
            "torch's `rms_norm`": lambda: torch_norm(tensor, (4096,), weight_tensor, 1e-6),
            "`rms_norm` with `out`": lambda: rms_norm(x, weight, out=out),
            "`rms_norm` on torch tensors, by DLPack": lambda: rms_norm(tensor, weight_tensor),
            "a `Kernel` with two arrays and a new scalar": lambda: kernel(
                x, out, next(places), grid=1, block=1
            ),
        }
    )
    host |= _host_times(_linear_calls())
    table = [["Measure", "Value"]]
    table += [[f"Host time of {name}", f"{taken:.1f} µs"] for name, taken in host.items()]
    # The second needs the variant that takes longest to compile.
    for call, columns in [("rms_norm(x)", 4096), ("add_rms_norm(x, x)", 4099)]:
        cold, warm = _first_calls(_FIRST_CALL.format(call=call, columns=columns))
        title = f"First `{call}` of a process, width {columns}: cold cache, warm cache"
        table.append([title, f"{cold:.2f} s, {warm:.2f} s"])
    with cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
        extra = -rms_norm(x[:, :2048]).nbytes + pool.total_bytes()
    table.append(["Device memory beyond the output, for row-strided input", f"{extra} bytes"])
    return table


def _linear_calls() -> dict[str, Call]:
    """Each takes the next of several inputs, as the layers of a model would."""
    weight, tensors = random(4096, 4096), [random(1, 4096) for _ in range(8)]
    codes, state = by_bitsandbytes(weight, "nf4", nested=False)
    layer = cukern.QuantizedLinear(as_quantized_array(weight, "nf4", codes, state))
    ours, theirs = itertools.cycle(map(cupy.from_dlpack, tensors)), itertools.cycle(tensors)
    return {
        "`QuantizedLinear`, one token": lambda: layer(next(ours)),
        "bitsandbytes' `matmul_4bit`": lambda: bitsandbytes.matmul_4bit(next(theirs), codes, state),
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


def _first_calls(program: str) -> list[float]:
    """Seconds in two new processes that share a cache: empty for the first."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", program]
        return [float(subprocess.check_output(command, env=env)) for _ in range(2)]
