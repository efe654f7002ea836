"""The yardstick for an op that writes next to nothing: a kernel that only loads."""

import functools

import cupy

import cukern
from benchmarks.measure import random
from cukern.geometry import ceil_div
from cukern.testing import timer

_THREADS, _VECTORS = 256, 4

_SOURCE = f"""
__global__ void read(const uint4* source, long long count, unsigned* sink) {{
  unsigned mixed = 0;
#pragma unroll
  for (int i = 0; i < {_VECTORS}; ++i) {{
    const long long at = (blockIdx.x * {_VECTORS}LL + i) * {_THREADS} + threadIdx.x;
    const uint4 v = source[min(at, count - 1)];
    mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  }}
  if (mixed == 0x2545f491) *sink = mixed;  // so that the loads are not optimised away
}}"""
_READ = cukern.Kernel(
    _SOURCE, "read", {"source": "const uint4*", "count": "long long", "sink": "unsigned*"}
)


def time_read(nbytes: int) -> float:
    """Microseconds to load `nbytes`."""
    count, sink = ceil_div(nbytes, 16), cupy.empty(1, "uint32")
    sets = [
        cupy.from_dlpack(random(8 * count)).view("uint32") for _ in range(timer.buffer_sets(nbytes))
    ]
    launch = functools.partial(_READ, grid=ceil_div(count, _THREADS * _VECTORS), block=_THREADS)
    return timer.time_calls([functools.partial(launch, each, count, sink) for each in sets])
