"""Many calls from many threads, and running out of memory. `--soak` makes both full size."""

import contextlib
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
from cukern.quantized import parts_of
from cukern.testing import Guarded, Sample, assert_close
from cukern.testing.data import random_floats
from cukern.values import FLOAT32, FLOATS
from tests.support import KINDS, assert_same_array, assert_same_bits, get, put
from tests.support.cases import CASES, Case
from tests.support.images import QWEN2

pytestmark = pytest.mark.gpu

THREADS, ROUNDS, WARM_UP_ROUNDS = 8, 10, 4
BATCH = 100
MIB = 2**20

# A block for each result: it counts the bytes, and the wrong ones. Then it spoils them, or a later
# result that got the same memory could be right without being written.
TALLY = """
struct Pair { unsigned char *result, *expected; long long size; };
extern "C" __global__ void tally(const Pair* pairs, unsigned long long* counts) {
  const auto [result, expected, size] = pairs[blockIdx.x];
  for (long long i = threadIdx.x; i < size; i += blockDim.x) {
    if (result[i] != expected[i]) atomicAdd(&counts[1], 1);
    result[i] = ~expected[i];
  }
  if (threadIdx.x == 0) atomicAdd(&counts[0], size);
}"""


@dataclasses.dataclass
class Job:
    shape: tuple
    call: Callable
    """From a stream to a list of arrays."""
    expected: list


def arrays_in(result):
    if isinstance(result, cukern.QuantizedArray):
        return tuple(parts_of(result).values())
    return result if isinstance(result, tuple) else (result,)


def patches_of(image, **options):
    return cukern.patchify(image, **QWEN2, **options)[0]


def appended(x, cos, sin, positions, stream=None):
    """rotary_append, into new caches that it fills."""
    with stream or contextlib.nullcontext():
        caches = [np.empty_like(x) for _ in "kv"]  # CuPy's, if x is
    return cukern.rotary_append(x, x, x, cos, sin, positions, *caches, stream=stream), *caches


def appended_inputs(rows, seed):
    rotary = next(each for each in CASES if each.name == "rotary").make(rows, seed)
    return rotary | {"positions": np.tile([1, 0], (rows, 1))}


EVERY_OP = [*CASES, Case("rotary_append", appended, appended_inputs)]


def job_of(cupy, case, seed):
    """A call on a random number of rows, with its result, checked against the reference."""
    rows = random.Random(seed).randint(3, 150)
    arguments = case.inputs(cupy, rows, seed % 64)
    expected = case(**arguments)
    for result, values in zip(expected, case(**case.inputs(np, rows, seed % 64)), strict=True):
        assert_close(result, values, ulps=case.ulps if result.dtype.kind != "i" else 0)
    return Job((case.name, rows), lambda stream: case(**arguments, stream=stream), expected)


def new_job(cupy, seed):
    """The same for a random op of a few, with any width, dtype and layout."""
    rng = random.Random(seed)
    shape, dtype = (rng.randint(1, 24), int(2 ** rng.uniform(3, 13))), rng.choice(FLOATS)
    format, nested = rng.choice(KINDS)
    op, options, ulps = rng.choice(
        [
            (cukern.rms_norm, {}, {each: 8 if each == FLOAT32 else 1 for each in FLOATS}),
            (cukern.add_rms_norm, {}, {each: 8 if each == FLOAT32 else 1 for each in FLOATS}),
            (cukern.patch_layout, {"dtype": rng.choice(FLOATS)}, 0),
            (patches_of, {"size": (28 * rng.randint(1, 3), 28 * rng.randint(1, 3))}, 0),
            (cukern.quantize, {"format": format, "nested": nested}, 0),
            (cukern.dequantize, {}, 0),
        ]
    )
    if op is cukern.patch_layout:
        shape = (shape[0], 3, 2, shape[1] // 6)
    if op is patches_of:
        shape, dtype = (shape[0], shape[1] // 6, 3), np.uint8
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
        return arrays_in(op(*arguments, **options, stream=stream))

    expected = call(None)
    for result, values in zip(expected, arrays_in(op(*host, **options)), strict=True):
        assert_close(result, values, ulps=ulps)
    return Job(shape, call, expected)


def test_many_calls_from_eight_threads(cupy, pytestconfig, capsys):
    full = pytestconfig.getoption("--soak")
    calls, jobs = (1_000_000, 3000) if full else (24_000, len(EVERY_OP))
    jobs = [
        job
        for seed in range(jobs)
        for job in (new_job(cupy, seed), job_of(cupy, EVERY_OP[seed % len(EVERY_OP)], seed))
    ]
    tally, pool = cupy.RawKernel(TALLY, "tally", ("-std=c++17",)), cupy.get_default_memory_pool()
    counts = put(cupy, np.zeros(2, np.uint64))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(THREADS)]

    def work(stream, seed):
        """Half of the threads pass their stream, and the others make it current."""
        chosen, checked = random.Random(seed).choices(jobs, k=calls // THREADS // ROUNDS), 0
        passed = stream if seed % 2 else None
        for start in range(0, len(chosen), BATCH):
            with cupy.cuda.Stream.null if passed else stream:
                done = [(job.call(passed), job.expected) for job in chosen[start : start + BATCH]]
            pairs = (pair for each in done for pair in zip(*each, strict=True))
            table = np.array([(a.data.ptr, b.data.ptr, a.nbytes) for a, b in pairs], np.int64)
            with stream:
                tally((len(table),), (1024,), (cupy.asarray(table), counts))
            checked += int(table[:, 2].sum())
        stream.synchronize()
        return checked

    def memory():
        """The host's, the GPU's, and what the pool has free, which it gives back first."""
        gc.collect()
        spare = pool.free_bytes()
        pool.free_all_blocks()
        free, total = cupy.cuda.runtime.memGetInfo()
        return psutil.Process().memory_info().rss, total - free, spare

    gc.collect()
    held, checked, marks, start = pool.used_bytes(), 0, [], time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads, capsys.disabled():
        print(f"\n{len({job.shape for job in jobs}):,} shapes")
        for round in range(ROUNDS):
            checked += sum(threads.map(work, streams, range(THREADS * round, 2**31)))
            marks.append(memory())
            sizes = "host {:.1f}, GPU {:.1f}, spare {:.1f} MiB".format(*np.divide(marks[-1], MIB))
            seconds = time.perf_counter() - start
            print(f"{len(marks) * calls // ROUNDS:9,} calls, {seconds:3.0f} s: {sizes}", flush=True)

    assert get(counts).tolist() == [checked, 0]
    assert pool.used_bytes() == held
    early, late = marks[WARM_UP_ROUNDS - 1], marks[-1]  # by then the caches are full
    assert late[0] - early[0] < 8 * MIB
    assert late[1] - early[1] < 8 * MIB or not full  # other processes may share the GPU
    assert late[2] < 1.5 * early[2]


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
