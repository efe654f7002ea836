"""Many calls from many threads, and running out of memory. `--soak` makes both full size."""

import dataclasses
import gc
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import cukern
from cukern.testing import Guarded, Sample, assert_close
from cukern.testing.case import flatten
from cukern.testing.data import random_floats
from cukern.values import FLOAT32, FLOATS
from tests.support import KINDS, assert_same_array, assert_same_bits, get, put

pytestmark = pytest.mark.gpu

THREADS, ROUNDS, WARM_UP_ROUNDS = 8, 10, 4
MIB = 2**20

# Counts a result's bytes, and the wrong ones. Then it spoils them, or a later result that got the
# same memory could be right without being written.
TALLY = """
extern "C" __global__ void tally(unsigned char* result, const unsigned char* expected,
                                 long long size, unsigned long long* counts) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i == 0) atomicAdd(&counts[0], size);
  if (i >= size) return;
  if (result[i] != expected[i]) atomicAdd(&counts[1], 1);
  result[i] = ~expected[i];
}"""


@dataclasses.dataclass
class Job:
    shape: tuple
    call: Callable
    """From a stream to a list of arrays."""
    expected: list


def new_job(cupy, seed):
    """A call of a random op on a random shape, with its result, checked against the reference."""
    rng = random.Random(seed)
    shape, dtype = (rng.randint(1, 24), int(2 ** rng.uniform(3, 13))), rng.choice(FLOATS)
    format, nested = rng.choice(KINDS)
    op, options, ulps = rng.choice(
        [
            (cukern.rms_norm, {}, {each: 8 if each == FLOAT32 else 1 for each in FLOATS}),
            (cukern.add_rms_norm, {}, {each: 8 if each == FLOAT32 else 1 for each in FLOATS}),
            (cukern.patch_layout, {"dtype": rng.choice(FLOATS)}, 0),
            (cukern.quantize, {"format": format, "nested": nested}, 0),
            (cukern.dequantize, {}, 0),
        ]
    )
    if op is cukern.patch_layout:
        shape = (shape[0], 3, 2, shape[1] // 6)
    host = [Sample(shape, dtype, seed=seed).make()]
    if op is cukern.dequantize:
        host = [cukern.quantize(host[0], format, nested=nested)]
        arguments = [host[0].to_device()]
    else:
        host += [random_floats(shape, dtype, seed + 1)] * (op is cukern.add_rms_norm)
        host += [random_floats(shape[-1:], dtype, seed)] * op.__name__.endswith("norm")
        layout = rng.choice(["dense", "dense", "dense", "offset", "odd_rows", "transposed"])
        arguments = [Guarded(cupy, each, layout, guard=0).array for each in host]

    def call(stream):
        return list(flatten("", op(*arguments, **options, stream=stream)).values())

    expected = call(None)
    for result, values in zip(expected, flatten("", op(*host, **options)).values(), strict=True):
        assert_close(result, values, ulps=ulps)
    return Job(shape, call, expected)


def test_many_calls_from_eight_threads(cupy, pytestconfig, capsys):
    full = pytestconfig.getoption("--soak")
    calls, jobs = (1_000_000, 6000) if full else (24_000, 60)
    jobs = [new_job(cupy, seed) for seed in range(jobs)]
    tally, pool = cupy.RawKernel(TALLY, "tally"), cupy.get_default_memory_pool()
    counts = put(cupy, np.zeros(2, np.uint64))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(THREADS)]

    def work(stream, seed):
        checked = 0
        for job in random.Random(seed).choices(jobs, k=calls // THREADS // ROUNDS):
            for result, expected in zip(job.call(stream), job.expected, strict=True):
                size = result.nbytes
                tally((size // 256 + 1,), (256,), (result, expected, size, counts), stream=stream)
                checked += size
        stream.synchronize()
        return checked

    def memory():
        gc.collect()
        free, total = cupy.cuda.runtime.memGetInfo()
        return psutil.Process().memory_info().rss, total - free, pool.total_bytes()

    gc.collect()
    held, checked, marks, start = pool.used_bytes(), 0, [], time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        for round in range(ROUNDS):
            checked += sum(threads.map(work, streams, range(THREADS * round, 2**31)))
            marks.append(memory())
    with capsys.disabled():
        shapes, seconds = len({job.shape for job in jobs}), time.perf_counter() - start
        print(f"\n{calls:,} calls on {shapes:,} shapes in {seconds:.0f} s. MiB after each tenth:")
        for name, sizes in zip(("host", "GPU", "pool"), np.transpose(marks), strict=True):
            print(f"{name:>5}", *(f"{size / MIB:7.1f}" for size in sizes))

    assert get(counts).tolist() == [checked, 0]
    assert pool.used_bytes() == held
    host, gpu, pooled = np.subtract(marks[-1], marks[WARM_UP_ROUNDS - 1])  # the caches are full
    assert host < 8 * MIB
    assert pooled < 8 * MIB
    assert gpu < 8 * MIB or not full  # other processes may share the GPU


def test_an_output_that_no_gpu_could_hold(cupy):
    row = put(cupy, random_floats((4096,)))
    expected, stream = cukern.rms_norm(row), cupy.cuda.Stream()
    for op in (cukern.rms_norm, cukern.quantize):
        with pytest.raises(MemoryError):
            op(cupy.broadcast_to(row, (2**30, 4096)), stream=stream)
    assert cupy.cuda.get_current_stream() == cupy.cuda.Stream.null
    assert_same_bits(cukern.rms_norm(row), expected)


def test_a_failure_of_each_allocation_in_turn(cupy):
    values = random_floats((64, 256))
    x, pool = Guarded(cupy, values, "transposed").array, cupy.cuda.MemoryPool()
    failures = 0
    with cupy.cuda.using_allocator(pool.malloc):
        for limit in range(512, 2**16, 512):
            pool.free_all_blocks()
            pool.set_limit(limit)
            try:
                q = cukern.quantize(x, nested=True)
                break
            except MemoryError:
                failures += 1
            assert pool.used_bytes() == 0
    assert failures > 64  # its outputs, its dense copy and its other scratch buffers
    assert_same_array(q, cukern.quantize(values, nested=True))


def test_a_gpu_that_is_full(cupy, pytestconfig):
    if not pytestconfig.getoption("--soak"):
        pytest.skip("needs --soak")
    values = random_floats((4096, 4099))
    x, hoard = put(cupy, values), []
    for size in (2**30, 2**25, 2**21):
        with pytest.raises(MemoryError):
            hoard.extend(cupy.cuda.alloc(size) for _ in range(2**20))
    with pytest.raises(MemoryError):
        cukern.rms_norm(x)
    del hoard[:]
    assert_close(cukern.rms_norm(x), cukern.rms_norm(values), ulps=1)
    cupy.get_default_memory_pool().free_all_blocks()
