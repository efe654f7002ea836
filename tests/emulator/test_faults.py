"""What a faulty kernel, or a machine that lacks something, gives in the emulator."""

import os
import signal
import threading

import numpy as np
import pytest

import cukern
from cukern.errors import BuildError, CompileError, DeviceError, KernelFault

# For each fault: a statement, and the message. The statements share a kernel, to compile once.
FAULTS = {
    "barrier after an exit": (
        "if (t != 5) __syncthreads();",
        r"waits at a barrier that thread \(5, 0, 0\) never reaches: it has exited",
    ),
    "barrier and shuffle": (
        "if (t) __syncthreads(); else out[0] = __shfl_sync(~0u, t, 1);",
        r"waits at a warp's barrier that thread \(1, 0, 0\) never reaches: it waits at another",
    ),
    "mask without its caller": ("__syncwarp(1);", "with mask 0x00000001, which leaves it out"),
    "past the end": (
        "if (t == 7) out[64] = 1;",
        r"thread \(7, 0, 0\) writes 4 bytes outside .* at byte 256 of out, which spans 256",
    ),
    "before the start": ("out[t] = x[t - 1];", r"thread \(0, 0, 0\) reads .* at byte -4 of x"),
    "struct through a call": ("out[t] = first(((const int4*)x)[16]);", "reads .* outside"),
    "null": ("*(int*)size_t(x[0]) = 1;", "writes 4 bytes outside its arrays"),
    "input": ("const_cast<int*>(x)[t] = 1;", "writes 4 bytes of an input"),
    "misaligned": ("*(int4*)out = *(const int4*)(x + 1);", "16 bytes at a misaligned address"),
    "static shared": ("fixed[t + 1] = t;", r"thread \(63, 0, 0\) .*outside"),
    "dynamic shared": ("sized[t] = t;", r"writes 4 bytes outside its shared memory"),
    "inline PTX": ('asm volatile("mov.u32 %0, %%laneid;" : "=r"(out[t]));', "runs inline PTX"),
    "assertion": ("assert(t < 63);", r"thread \(63, 0, 0\) fails the assertion t < 63"),
    "division": ("out[t] = 1 / x[0];", "divides an integer by zero"),
    "shift": ("out[t] = 1 << (x[0] + 32);", "shifts by more bits"),
    "trap": ("__trap();", r"calls __trap\(\)"),
}
HEAD = """extern __shared__ int sized[];
__device__ int first(int4 four) { return four.x; }
__global__ void faulty(const int* x, int* out, int which) {
  __shared__ int fixed[64];
  const int t = threadIdx.x;
  if (blockIdx.x != 2) return;
  if (which < 0) for (;;) {}
"""
BODY = "".join(f"if (which == {i}) {{ {code} }}\n" for i, (code, _) in enumerate(FAULTS.values()))
FAULTY = cukern.Kernel(
    HEAD + BODY + "}", "faulty", {"x": "const int*", "out": "int*", "which": "int"}
)


def launch(which, out):
    with cukern.emulate():
        FAULTY(np.zeros(64, np.int32), out, which, grid=3, block=64, shared_bytes=128)


def run(body, declared=None, **options):
    source, out = f"__global__ void own(int* out) {{\n{body}\n}}", np.zeros(2, np.int32)
    with cukern.emulate():
        kernel = cukern.Kernel(source, "own", {"out": "int*"}, **declared or {})
        kernel(out, grid=2, block=2, **options)
    return out.tolist()


@pytest.mark.parametrize(("which", "name"), list(enumerate(FAULTS)))
def test_a_fault_names_the_kernel_the_block_the_thread_and_the_line(which, name):
    out = np.full(64, 9, np.int32)
    with pytest.raises(KernelFault, match=FAULTS[name][1]) as caught:
        launch(which, out)
    assert caught.match(r"^faulty: in block \(2, 0, 0\), thread \(\d+, 0, 0\) ")
    assert caught.match(rf"(?m)^  at <faulty>:{HEAD.count(chr(10)) + which + 1}$")
    assert (out == 9).all()


def test_between_the_elements_of_a_strided_array_it_may_read_and_not_write():
    source = "__global__ void gaps(int* out, int to) { out[to] = out[1]; }"
    kernel = cukern.Kernel(source, "gaps", {"out": "int*", "to": "int"}, strided="out")
    whole = np.arange(5, dtype=np.int32)
    with cukern.emulate():
        kernel(whole[::2], 4, grid=1, block=1)
        with pytest.raises(KernelFault, match="writes 4 bytes outside its arrays, at byte 12 of"):
            kernel(whole[::2], 3, grid=1, block=1)
    assert whole.tolist() == [0, 1, 2, 3, 1]


def test_two_barriers_are_not_one():
    with pytest.raises(KernelFault, match="never reaches: it waits at another"):
        run("if (threadIdx.x) __syncthreads();\nelse __syncthreads();")


def test_ctrl_c_stops_an_endless_kernel():
    out = np.zeros(64, np.int32)
    launch(len(FAULTS), out)  # compiles it
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        launch(-1, out)
    signal.signal(signal.SIGINT, previous)
    launch(len(FAULTS), out)


def test_what_it_lacks_is_an_error_at_the_users_line():
    with pytest.raises(CompileError, match=r"(?s):2:\d+: .*__activemask.*the emulator lacks"):
        run("*out = __activemask();")
    with pytest.raises(DeviceError, match="declared for sm_90a, and the emulator is sm_80"):
        run("", {"arch": "sm_90a"})


def test_a_missing_compiler_comes_with_the_cure(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no-such-compiler did not start.*apt install g\+\+"):
        run("*out = 1;")


def test_clang_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "echo clang version 18")
    with pytest.raises(BuildError, match=r"is Clang.*needs g\+\+"):
        run("*out = 1;")


def test_a_program_is_compiled_once(monkeypatch):
    assert run("out[blockIdx.x] = 3;") == [3, 3]
    monkeypatch.setattr("cukern.emulator.program._compile", None)
    assert run("out[blockIdx.x] = 3;") == [3, 3]


@pytest.mark.parametrize("options", [{"arch": "sm_90"}, {"arch": "x"}, {"seed": -1}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=r"^(arch|seed)"), cukern.emulate(**options):
        pass
