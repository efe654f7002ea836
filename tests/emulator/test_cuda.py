"""CUDA's own functions in the emulator: against their definitions, and against a GPU."""

import numpy as np
import pytest

import cukern
from cukern.devices import download, upload

T = np.arange(64)
LANE, WARP = T % 32, T // 32 * 32
# Each expression of the thread's number t, and what it gives in a block of 64.
VALUES = {
    "__shfl_sync(~0u, t, 35)": WARP + 3,
    "__shfl_sync(~0u, t, 1, 8)": T // 8 * 8 + 1,
    "__shfl_up_sync(~0u, t, 3, 16)": np.where(T % 16 < 3, T, T - 3),
    "__shfl_down_sync(~0u, t, 5)": np.where(LANE > 26, T, T + 5),
    "__shfl_xor_sync(~0u, t, 9)": T ^ 9,
    "__shfl_xor_sync(~0u, t, 9, 8)": np.where(T & 8, T ^ 9, T),
    "__half2float(__shfl_xor_sync(~0u, __float2half(t), 1))": T ^ 1,
    "__ballot_sync(~0u, t % 16 == 1)": 0x20002,
    "t % 32 < 4 ? __ballot_sync(15, t % 2) : 0": np.where(LANE < 4, 10, 0),
    "__any_sync(~0u, t == 40)": T >= 32,
    "__all_sync(~0u, t != 40)": T < 32,
    "__syncthreads_count(t % 3)": 42,
    "__syncthreads_or(t == 9) + 2 * __syncthreads_and(t)": 1,
    "after([&] { atomicAdd(&cell, t); })": 5 + T.sum(),
    "after([&] { atomicMax(&cell, t); })": 63,
    "after([&] { atomicCAS(&cell, 5, 77); })": 77,
    "after([&] { atomicInc((unsigned*)&cell, 9); })": (5 + 64) % 10,
    "__popc(t) + 8 * __clz(t)": [t.bit_count() + 8 * (32 - t.bit_length()) for t in range(64)],
    "__brev(t << 26)": [int(f"{t:06b}"[::-1], 2) for t in T],
    "__byte_perm(t, 0x0900, 0x7750)": T + 0x0900,
    "__funnelshift_l(1u << 31, t, 1)": 2 * T + 1,
    "__umulhi(t << 20, 1u << 14)": 4 * T,
    "__dp4a(0xff02 + 0 * t, t * 0x0101, 1)": T + 1,
    "__float2int_rn(t + 0.5f)": np.rint(T + 0.5),
    "__float2int_rz(t * 1e10f)": np.where(T, 2**31 - 1, 0),
    "fmaxf(t, __int_as_float(0x7f800001 + t))": T,
    "__bfloat162float(__float2bfloat16(257 + 2 * t))": np.rint((257 + 2 * T) / 4) * 4,
    "__half2float(hsqrt(__float2half(t % 32 * (t % 32))))": LANE,
    "rintf(__high2float(h2exp2(__floats2bfloat162_rn(0, t % 6))))": 2 ** (T % 6),
    "float(__nv_fp8_e4m3(32.0f + t % 32))": np.rint((32 + LANE) / 4) * 4,
    "make_float4(1, 2, t, 4).z + __high2float(__floats2half2_rn(1, t))": 2 * T,
}
SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
__global__ void values(int* out) {
  __shared__ int cell;
  const int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const auto after = [&](auto update) {
    __syncthreads();
    if (t == 0) cell = 5;
    __syncthreads();
    update();
    __syncthreads();
    return cell;
  };
"""
SOURCE += "".join(f"out[{64 * i} + t] = {each};\n" for i, each in enumerate(VALUES)) + "}"
STRICT = """
#include <cuda_pipeline.h>
__global__ void strict(const int* x, int* out) {
  extern __shared__ int staged[];
  __shared__ int unwritten[1];
  out[3 + atomicAdd(out + 2, 1)] = blockIdx.x * blockDim.x + threadIdx.x;
  if (blockIdx.x || threadIdx.x) return;
  staged[0] = 0;
  __pipeline_memcpy_async(staged, x, 4);
  __pipeline_commit();
  out[0] = staged[0] & unwritten[0];
  __pipeline_wait_prior(0);
  out[1] = staged[0];
  printf("%d arrived\\n", staged[0]);
}"""


def test_each_function_gives_what_cuda_defines(xp):
    out = np.zeros((len(VALUES), 64), np.int32)
    out = out if xp is np else upload(out, None)
    with cukern.emulate():
        cukern.Kernel(SOURCE, "values", {"out": "int*"})(out, grid=1, block=(8, 4, 2))
    for (expression, expected), actual in zip(VALUES.items(), download(out), strict=True):
        assert (actual == expected).all(), expression


def test_an_output_that_an_op_allocates_starts_as_poison(monkeypatch):
    monkeypatch.setattr("cukern.emulator.process.run", lambda *arguments: None)
    with cukern.emulate():
        assert np.isnan(cukern.rms_norm(np.ones((2, 8), np.float32))).all()


def test_it_poisons_delays_copies_and_orders_threads_by_the_seed(capsys):
    kernel = cukern.Kernel(STRICT, "strict", {"x": "const int*", "out": "int*"})

    def order():
        out = np.zeros(3 + 128, np.int32)
        kernel(np.int32([7]), out, grid=2, block=64, shared_bytes=4)
        assert out[:3].tolist() == [-1, 7, 128]
        assert sorted(out[3:]) == list(range(128))
        return out[3:].tolist()

    def orders(seed):
        with cukern.emulate(seed=seed):
            return order(), order()

    first, second = orders(1)
    assert first != second
    assert (first, second) == orders(1) != orders(2)
    assert capsys.readouterr().out == "7 arrived\n" * 6
    with pytest.raises(TypeError, match=r"only within cukern.emulate\(\)"):
        order()
