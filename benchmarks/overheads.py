"""What a call costs besides its kernel and its host time: compiling, and memory."""

import os
import subprocess
import sys
import tempfile

import cupy

import cukern
from benchmarks.measure import random

_FIRST_CALL = """
import time, cupy, cukern
from cukern.testing.data import random_floats
x = cupy.asarray(random_floats((64, {columns})))
{setup}
start = time.perf_counter()
{call}
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""
_LAYER = "layer = cukern.QuantizedLinear(cukern.quantize(cupy.tile(x, (64, 1))))"
_CALLS = [
    ("cukern.rms_norm(x)", 4096, ""),
    ("cukern.add_rms_norm(x, x)", 4099, ""),  # the row op's variant that takes longest to compile
    ("layer.warm_up(2000, x.dtype)", 4096, _LAYER),
]


def rows() -> list[list[str]]:
    table = [["Measure", "Value"]]
    for call, columns, setup in _CALLS:
        cold, warm = _first_calls(_FIRST_CALL.format(call=call, columns=columns, setup=setup))
        title = f"First `{call.removeprefix('cukern.')}` of a process, width {columns}"
        table.append([f"{title}: cold cache, warm cache", f"{cold:.2f} s, {warm:.2f} s"])
    x = cupy.from_dlpack(random(64, 4096))
    with cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
        extra = -cukern.rms_norm(x[:, :2048]).nbytes + pool.total_bytes()
    table.append(["Device memory beyond the output, for row-strided input", f"{extra} bytes"])
    return table


def _first_calls(program: str) -> list[float]:
    """Seconds in two new processes that share a cache: empty for the first."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", program]
        return [float(subprocess.check_output(command, env=env)) for _ in range(2)]
