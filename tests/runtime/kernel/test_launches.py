"""A `Kernel`'s dependent launch, cooperative launch, resources and occupancy."""

import os

import numpy as np
import pytest

import cukern
from cukern import Kernel
from cukern.errors import DeviceError
from cukern.runtime import loader
from tests.support import get, put

STEP = """
#include <cukern/dependent_launch.cuh>
__global__ void step(const int* before, int* after) {
  await_earlier_kernels();
  after[threadIdx.x] = before[31 - threadIdx.x] + 1;
}"""


def test_a_chain_of_dependent_launches(xp):
    step = Kernel(STEP, "step", dependent_launch=True)
    arrays, steps = [put(xp, np.zeros(32, np.int32)) for _ in range(2)], 4 if xp is np else 1000
    with cukern.emulate():
        for n in range(steps):
            step(arrays[n % 2], arrays[1 - n % 2], grid=1, block=32)
    assert get(arrays[0]).tolist() == [steps] * 32


@pytest.mark.gpu
@pytest.mark.parametrize("dependent", [False, True])
def test_only_a_dependent_launch_starts_before_the_last_kernel_ends(cupy, dependent):
    if cupy.cuda.Device().compute_capability != "90" or os.environ.get(loader.AS_GPU):
        pytest.skip("needs Hopper")
    code = """#include <cukern/dependent_launch.cuh>
    __global__ void first(volatile int* flags) {
      admit_next_kernel();
      for (int i = 0; i < 100000 && !flags[0]; ++i) __nanosleep(1000);
      flags[1] = flags[0];
    }
    __global__ void second(volatile int* flags) { flags[0] = 1, await_earlier_kernels(); }"""
    first, second = Kernel(code, "first"), Kernel(code, "second", dependent_launch=dependent)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in ("loads the kernels", "runs"):
            flags = put(cupy, np.zeros(2, np.int32))
            first(flags, grid=1, block=1)
            second(flags, grid=1, block=1)
            saw_the_second = get(flags)[1]
    assert saw_the_second == dependent


def test_the_header_is_there_for_both_compilers(project, compiler):
    project.build(Kernel(STEP, "step", dependent_launch=True), arch="sm_90", compiler=compiler)
    assert "griddepcontrol.wait" in project.ptx("step")


def test_a_dependent_kernel_must_wait():
    with pytest.raises(ValueError, match=r"^dependent_launch: .*never waits"):
        Kernel("__global__ void k() {}", "k", {}, dependent_launch=True)


REVERSE = """
#include <cooperative_groups.h>
__global__ void reverse(int* x) {
  const int other = x[gridDim.x - 1 - blockIdx.x];
  cooperative_groups::this_grid().sync();
  x[blockIdx.x] = other;
}"""
reverse = Kernel(REVERSE, "reverse", {"x": "int*"}, cooperative=True)


@pytest.mark.gpu
def test_a_cooperative_launch_fills_the_gpu_and_no_more(cupy):
    processors = cupy.cuda.Device().attributes["MultiProcessorCount"]
    most = reverse.resources(block=256)["reverse"].blocks * processors
    x = put(cupy, np.arange(most + 1, dtype=np.int32))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        reverse(x, grid=most, block=256)
        assert get(x)[:most].tolist() == [*range(most)][::-1]
        stream.begin_capture()
        reverse(x, grid=most, block=256)
        stream.end_capture().launch(stream)
        assert get(x).tolist() == [*range(most + 1)]
    with pytest.raises(ValueError, match=f"^grid: expected at most {most} such blocks"):
        reverse(x, grid=most + 1, block=256)


def test_the_emulator_refuses_a_cooperative_launch():
    with cukern.emulate(), pytest.raises(DeviceError, match="reverse is cooperative"):
        reverse(np.zeros(2, np.int32), grid=2, block=1)


HELD = """template <int N> __global__ void k(float* x) {
  __shared__ float shared[25 * N];
  float held[N];
  for (int i = 0; i < N; ++i) held[i] = x[i];
  shared[threadIdx.x] = held[0];
  __syncthreads();
  for (int i = 0; i < N; ++i) x[i] = held[N - 1 - i] * shared[i];
}"""
held = Kernel(HELD, "k", {"x": "float*"}, variants={"N": [2, 40, 100]})


def test_resources():
    code = HELD.replace("25 * N", "100").replace("void", "void __launch_bounds__(1024, 2)")
    kernel = Kernel(code, "k", {"x": "float*"}, variants={"N": [2, 64]})
    small, large = kernel.resources("sm_90").values()
    assert (small.shared_bytes, small.stack_bytes, small.spill_bytes) == (400, 0, 0)
    assert 0 < small.registers < large.registers == 32
    assert large.stack_bytes >= large.spill_bytes > 0
    assert kernel.resources("sm_90", N=2) == {"k<2>": small}


@pytest.mark.parametrize(
    ("arch", "n", "block", "shared_bytes", "blocks", "occupancy"),
    [
        ("sm_90", 2, 1024, 0, 2, 1),  # by threads
        ("sm_86", 2, 1024, 0, 1, 2 / 3),
        ("sm_86", 2, 32, 0, 16, 1 / 3),  # by blocks
        ("sm_90", 2, 128, 100_000, 2, 1 / 8),  # by shared memory
        ("sm_90", 100, 1024, 0, 0, 0),  # by registers
    ],
)
def test_occupancy_needs_no_gpu(arch, n, block, shared_bytes, blocks, occupancy):
    (found,) = held.resources(arch, N=n, block=block, shared_bytes=shared_bytes).values()
    assert (found.blocks, found.occupancy) == (blocks, occupancy)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "shared_bytes"), [(32, 0), (96, 0), (200, 31000), (64, 6000), (640, 0)]
)
def test_occupancy_is_the_drivers(cupy, block, shared_bytes):
    if os.environ.get(loader.AS_GPU):
        pytest.skip("the driver knows only the GPU at hand")
    found = held.resources(block=block, shared_bytes=shared_bytes)
    for variant in held._current().kernel.variants:
        function = loader.load(variant, 0).kernel.ptr
        ask = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        assert found[str(variant)].blocks == ask(function, block, shared_bytes)
