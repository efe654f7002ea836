"""`cukern.Kernel`. Its checks come before its need for a GPU, so NumPy arrays exercise them too."""

import ctypes
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cukern
from cukern import Kernel
from cukern.errors import BundleError, CompileError, DeviceError
from cukern.runtime import cpp
from cukern.testing import Guarded
from cukern.testing.data import random_floats
from tests.support import assert_same_bits, kernel_code, put, run_python

gpu = pytest.mark.gpu
ONE = {"grid": 1, "block": 1}

SCALE = """
template <class T, bool kNegate>
__global__ void scale(const T* __restrict__ x, const float* bias, T* y, float a, unsigned n) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = (kNegate ? -a : a) * float(x[i]) + (bias ? *bias : 0);
}
"""
PARAMETERS = {
    "x": "T const * __restrict__",
    "bias": "const float*",
    "y": "T*",
    "a": "float",
    "n": "u32",
}
VARIANTS = {"T": [np.float32, bfloat16], "kNegate": [False, True]}


def declare(**changed):
    arguments = {"source": SCALE, "name": "scale", "parameters": PARAMETERS, "variants": VARIANTS}
    return Kernel(**arguments | {"optional": "bias"} | changed)


scale = declare()


def read(cupy, kernel, dtype="int32", *arguments, **launch):
    out = cupy.empty(1, dtype)
    kernel(out, *arguments, **ONE | launch)
    return out.get()[0]


def test_it_shows_its_declaration():
    expected = "scale<T, kNegate>(const T* x, const float* bias, T* y, float a, u32 n)"
    assert repr(scale) == f"<Kernel {expected}>"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"source": "absent.cu"}, ValueError, "source: .*absent.cu"),
        ({"source": b"code"}, TypeError, "source: "),
        ({"variants": {"T": [np.generic]}}, TypeError, "T: expected a dtype of numbers"),
        ({"name": "scale<float>"}, ValueError, "name: "),
        ({"parameters": ["float"]}, TypeError, "parameters: "),
        ({"parameters": {"a": np.float32}}, TypeError, r"a: expected a C\+\+ type"),
        ({"parameters": {"a": "Thing"}, "optional": ()}, TypeError, "a: .*Thing"),
        ({"parameters": {"a": "float**"}, "optional": ()}, TypeError, "a: "),
        ({"parameters": {"grid": "int"}}, ValueError, "parameters: .*grid"),
        ({"variants": [{}]}, TypeError, r"x: .*const T\*"),
        ({"variants": {"T": []}}, ValueError, "variants: "),
        ({"variants": [{"T": "int"}, {"U": "int"}]}, ValueError, "variants: "),
        ({"variants": {"T": [1.5]}}, TypeError, "T: "),
        ({"optional": "a"}, ValueError, "optional: .*'a'"),
        ({"options": "-ftz=false"}, ValueError, "options: .*CuPy would override"),
        ({"arch": "hopper"}, ValueError, "arch: "),
    ],
    ids=str,
)
def test_bad_declarations(change, error, message):
    with pytest.raises(error, match=f"^{message}") as caught:
        declare(**change)
    assert isinstance(caught.value, cukern.CukernError)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda b: {"x": b.view("float64")}, TypeError, "x: .*float32 or bfloat16, got float64"),
        (lambda b: {"y": b[:8].view(bfloat16)}, TypeError, "y: .*float32, got bfloat16"),
        (lambda b: {"bias": b.view("int32")}, TypeError, "bias: .*float32, got int32"),
        (lambda b: {"T": bfloat16}, TypeError, "x: .*bfloat16, got float32"),
        (lambda b: {"x": b[::2]}, ValueError, "x: expected a C-contiguous"),
        (lambda b: {"y": b.reshape(4, 4).T}, ValueError, "y: expected a C-contiguous"),
        (lambda b: {"x": b[:8], "y": b[1:9]}, ValueError, "y: .*apart from x, got an overlap"),
        (lambda b: {"x": b, "y": b}, ValueError, "y: .*apart from x, got an overlap"),
        (lambda b: {"x": None}, TypeError, "x: .*None"),
        (lambda b: {"y": None}, TypeError, "y: .*None"),
        (lambda b: {"x": [1.0]}, TypeError, "x: .*list"),
        (lambda b: {"n": 2**32}, ValueError, "n: .*4294967296"),
        (lambda b: {"n": 8.0}, TypeError, "n: .*integer"),
        (lambda b: {"a": 1e39}, ValueError, "a: .*range of float32"),
        (lambda b: {"a": 10**400}, ValueError, "a: .*range of float32"),
        (lambda b: {"a": b[:1]}, TypeError, "a: expected a number"),
        (lambda b: {"grid": [1]}, TypeError, "grid: .*list"),
        (lambda b: {"grid": -1}, ValueError, "grid: "),
        (lambda b: {"grid": (0, -1)}, ValueError, "grid: "),
        (lambda b: {"grid": 0, "n": -1}, ValueError, "n: "),
        (lambda b: {"block": 2048}, ValueError, "block: "),
        (lambda b: {"kNegate": 2}, ValueError, "kNegate: .*false or true, got 2"),
        (lambda b: {"colour": 2}, TypeError, "scale: .*got colour"),
    ],
)
def test_bad_calls(xp, change, error, message):
    x, y, buffer = (put(xp, np.zeros(16, np.float32)) for _ in range(3))
    arguments = {"x": x, "y": y, "a": 2, "n": 8, "kNegate": False, **ONE}
    with pytest.raises(error, match=f"^{message}") as caught:
        scale(**arguments | change(buffer))
    assert isinstance(caught.value, cukern.CukernError)


def test_arguments_that_are_missing_or_doubled(xp):
    x, y = (put(xp, np.zeros(4, np.float32)) for _ in range(2))
    with pytest.raises(TypeError, match=r"template arguments \['kNegate'\]"):
        scale(x, None, y, 1, 4, **ONE)
    for arguments, named in [((x, None, y, 1), {}), ((x, None, y, 1, 4), {"x": x}), ((1,) * 6, {})]:
        with pytest.raises(TypeError, match=r"^scale: expected each of the arguments"):
            scale(*arguments, **named, kNegate=True, **ONE)


def test_numpy_arrays_are_refused_by_name():
    with pytest.raises(TypeError, match=r"^x: expected an array on a GPU"):
        scale(np.zeros(4, "f"), None, np.zeros(4, "f"), 1, 4, kNegate=True, **ONE)


@gpu
def test_pointers_need_their_alignment(cupy):
    kernel = Kernel("__global__ void k(float4*, float*) {}", "k", {"a": "float4*", "b": "float*"})
    values = np.zeros(8, np.float32)
    with pytest.raises(ValueError, match=r"^a: .*16-byte boundary, got one 4 past"):
        kernel(Guarded(cupy, values, "offset").array, put(cupy, values), **ONE)
    with pytest.raises(ValueError, match=r"^b: .*4-byte boundary, got one 1 past"):
        kernel(Guarded(cupy, values).array, Guarded(cupy, values, "odd_byte").array, **ONE)


def compile_on(xp, kernel):
    return kernel.resources("sm_90") if xp is np else read(xp, kernel)


def test_errors_point_at_the_users_file_and_line(xp, project):
    path = project.write("k.cu", "\n\n" + kernel_code(value="oops"))
    with pytest.raises(CompileError, match=re.escape(f"{path}(3): error")):
        compile_on(xp, Kernel(path, "fill", {"out": "int*"}))

    code = """__global__ void k(int* out) {
      *out = not_declared;
    }"""
    with pytest.raises(CompileError, match=r"test_kernel\.py\((\d+)\): error") as caught:
        compile_on(xp, Kernel(code, "k", {"out": "int*"}))
    line = int(re.search(r"test_kernel\.py\((\d+)\)", str(caught.value))[1])
    assert Path(__file__).read_text().splitlines()[line - 1].strip() == "*out = not_" + "declared;"

    project.write("latin.h", b"#error caf\xe9\n")
    latin = Kernel(kernel_code("k", 1, "latin.h"), "k", {"out": "int*"}, include=project.src)
    with pytest.raises(CompileError, match=r"latin\.h\(1\)"):
        compile_on(xp, latin)


def test_a_false_declaration_does_not_compile(xp):
    with pytest.raises(CompileError, match=r"(?s)Python declaration of fill.*those of the source"):
        compile_on(xp, Kernel("__global__ void fill(float*) {}", "fill", {"out": "int*"}))


def test_a_bundle_must_be_from_this_source_and_declaration(project):
    path = project.write("k.cu")
    kernel = Kernel(path, "fill", {"out": "int*"}, bundle=project.out)
    with pytest.raises(BundleError, match=r"there is no manifest\.json"):
        kernel.resources(80)
    project.build()
    with pytest.raises(BundleError, match=r"not from this declaration of fill.*cukern\.build"):
        kernel.resources(80)
    project.build(kernel)
    assert kernel.resources(80)["fill"].registers > 0
    with pytest.raises(BundleError, match="not from this declaration"):
        Kernel(path, "fill", {"out": "float*"}, bundle=project.out).resources(80)
    with pytest.raises(BundleError, match=r"another k\.cu, or other headers or options"):
        Kernel(path, "fill", {"out": "int*"}, options="-DA", bundle=project.out).resources(80)
    project.write("k.cu", kernel_code(value=2))
    with pytest.raises(BundleError, match=r"another k\.cu"):
        kernel.resources(80)


@gpu
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_it_runs_in_place_and_by_name(cupy, dtype):
    values = random_floats((1000,), np.dtype(dtype))
    x, y = put(cupy, values), Guarded.poisoned(cupy, values)
    scale(x, None, y.array, 2, np.int64(1000), kNegate=True, grid=4, block=256)
    assert_same_bits(y.read(), values * dtype(-2))
    bias = put(cupy, np.float32([0.5]))
    declare(in_place="x")(x, bias, n=1000, a=4.0, y=x, kNegate=False, grid=4, block=256)
    assert_same_bits(x, (4 * values.astype(np.float32) + 0.5).astype(dtype))
    with pytest.raises(TypeError, match=r"^y: .*like x, got a NumPy array"):
        scale(x, None, values, 2, 1000, kNegate=True, **ONE)


@gpu
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [0.0, -0.0, np.inf, np.nan, 1, 0.1]),
        ("float64", [0.1, -0.0, 0.0, 1e300]),
        ("bfloat16", [1.00390625, 3e38, np.float32(0), np.float32(-0.0)]),
        ("float16", [65504, 0.1]),
        ("bool", [True, False]),
        ("int8", [-128, 127]),
        ("int16", [-32768, np.int8(-1)]),
        ("int64", [-(2**63), -1]),
        ("uint64", [2**64 - 1]),
    ],
)
@pytest.mark.parametrize("templated", [False, True])
def test_scalars_arrive_as_their_declared_type(cupy, dtype, values, templated):
    code = "template <class T> __global__ void k(T* out, char, T value) { *out = value; }"
    kernel = Kernel(
        code,
        "k",
        {"out": "T*", "_": "char", "value": "T" if templated else cpp.spell(np.dtype(dtype))},
        variants={"T": [dtype]},
    )
    for value in values:
        assert read(cupy, kernel, dtype, 0, value).tobytes() == np.array(value, dtype).tobytes()


@gpu
def test_a_strided_array_goes_as_it_lies(cupy):
    code = "__global__ void k(int* out, const int* x, long long step) { *out = x[2 * step]; }"
    kernel = Kernel(
        code, "k", {"out": "int*", "x": "const int*", "step": "i64"}, strided=["x", "out"]
    )
    x = put(cupy, np.arange(10, dtype=np.int32))[::-3]
    assert read(cupy, kernel, "int32", x, x.strides[0] // 4) == 3
    with pytest.raises(ValueError, match=r"^out: .*not a broadcast"):
        kernel(cupy.broadcast_to(cupy.empty(1, "int32"), (2,)), x, 0, **ONE)


@gpu
def test_an_empty_grid_launches_nothing_and_a_kernel_needs_no_array(cupy, capfd):
    kernel = Kernel('__global__ void k(int n) { printf("ran %d;", n); }', "k", {"n": "int"})
    kernel(1, grid=(0, 5), block=1)
    kernel(2, **ONE)
    cupy.cuda.Device().synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "ran 2;"
    empty = cupy.empty((0, 8), "float32")
    scale(empty, None, empty.copy(), 1, 0, kNegate=True, grid=0, block=256)


@gpu
def test_shared_memory_and_the_limits_of_the_code(cupy):
    code = """__global__ void __launch_bounds__(64) k(int* out, int last) {
      extern __shared__ volatile int words[];
      words[last] = last;
      *out = words[last];
    }"""
    kernel = Kernel(code, "k", {"out": "int*", "last": "int"})
    for size in (1024, 65536, 50000, 65536):
        assert read(cupy, kernel, "int32", size // 4 - 1, shared_bytes=size) == size // 4 - 1
    with pytest.raises(ValueError, match=r"^shared_bytes: expected at most \d+ on this GPU"):
        read(cupy, kernel, "int32", 0, shared_bytes=2**20)
    with pytest.raises(ValueError, match=r"^block size: expected at most 64"):
        read(cupy, kernel, "int32", 0, block=128)


@gpu
def test_hoppers_own_instructions_and_clusters(cupy):
    code = """__global__ void k(int* out) {
      asm volatile("wgmma.fence.sync.aligned;");
      asm volatile("mov.u32 %0, %%cluster_nctarank;" : "=r"(*out));
    }"""
    with pytest.raises(DeviceError, match="is declared for sm_100a, and this GPU"):
        read(cupy, Kernel(code, "k", {"out": "int*"}, arch="sm_100a"))
    if cupy.cuda.Device().compute_capability == "90":
        kernel = Kernel(code, "k", {"out": "int*"}, arch="sm_90a")
        assert read(cupy, kernel, grid=4, block=128, cluster=2) == 2
        assert kernel.resources()["k"].registers > 0


@gpu
def test_fast_math_can_be_left_out(cupy):
    code, x = "__global__ void k(float* out, float x) { *out = sinf(x); }", 12345.678
    errors = [
        abs(
            read(cupy, Kernel(code, "k", {"out": "float*", "x": "float"}, fast_math=fast), "f", x)
            - np.sin(np.float32(x))
        )
        for fast in (False, True)
    ]
    assert errors[0] < 1e-6 < errors[1]


@gpu
def test_streams_graphs_and_threads(cupy):
    def work(number):
        x, y = put(cupy, np.ones(64, np.float32)), cupy.empty(64, "float32")
        stream = cupy.cuda.Stream(non_blocking=True)
        scale(x, None, y, 0, 64, kNegate=False, grid=1, block=64, stream=stream)
        stream.begin_capture()
        scale(x, None, y, number, 64, kNegate=False, grid=1, block=64, stream=stream)
        graph = stream.end_capture()
        before = y.get(stream)[0]
        graph.launch(stream)
        return before, y.get(stream)[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == [(0, number) for number in range(16)]


@gpu
def test_torch_tensors(cupy):
    torch = pytest.importorskip("torch")
    x = torch.ones(8, dtype=torch.bfloat16, device="cuda")
    y = torch.empty_like(x)
    scale(x, None, y, 3, 8, kNegate=True, grid=1, block=8)
    cupy.cuda.Device().synchronize()
    assert y.tolist() == [-3] * 8


@gpu
def test_edits_are_picked_up(cupy, project):
    header = project.write("deep/value.h", "#define VALUE 1\n")
    project.write("outer.h", '#include "deep/value.h"\n')
    path = project.write("k.cu", kernel_code("k", "VALUE", "outer.h"))
    kernel, frozen = (Kernel(path, "k", {"out": "int*"}, reload=each) for each in (True, False))
    assert read(cupy, kernel) == read(cupy, frozen) == 1
    old = header.stat()
    header.write_text("#define VALUE 2\n")
    os.utime(header, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert (read(cupy, kernel), read(cupy, frozen)) == (2, 1)
    project.write("k.cu", "broken")
    with pytest.raises(CompileError):
        read(cupy, kernel)
    project.write("k.cu", kernel_code("k", "10 * VALUE", "outer.h"))
    assert read(cupy, kernel) == 20


@gpu
def test_from_a_bundle_with_no_compiler(cupy, project, compiler):
    project.build(scale, arch=None, compiler=compiler)
    printed = run_python(f"""
import cupy, numpy
from tests.support import forbid_compiling
from tests.runtime.kernel.test_kernel import declare
forbid_compiling()
x, y = cupy.asarray(numpy.ones(1, "bfloat16")), cupy.empty(1, "bfloat16")
declare(bundle={str(project.out)!r})(x, None, y, 3, 1, kNegate=True, grid=1, block=1)
print(y.get()[0])""")
    assert printed == "-3"


@gpu
@pytest.mark.skipif(not os.path.isdir("/proc"), reason="needs a folder that even root cannot write")
def test_a_cache_that_cannot_be_written_has_its_cure():
    code = """
import cupy, cukern
try:
    cukern.rms_norm(cupy.empty(8, "float32"))
except cukern.CukernError as error:
    print(error)"""
    assert "Set CUPY_CACHE_DIR" in run_python(code, env=os.environ | {"CUPY_CACHE_DIR": "/proc"})


@gpu
@pytest.mark.parametrize(
    "change",
    [{"N": True}, {"N": 1.0}, {"grid": (4.0, 1)}, {"grid": (4, True)}, {"block": (1.0,)}],
    ids=str,
)
def test_what_a_first_call_refuses_a_later_one_does_too(cupy, change):
    code = "template <int N> __global__ void fill(int* out) { *out = N; }"
    fill = Kernel(code, "fill", {"out": "int*"}, variants={"N": [1]})
    good, out = {"N": 1, "grid": (4, 1), "block": (1,)}, cupy.empty(1, "int32")
    for _ in ("cold", "warm"):
        with pytest.raises(cukern.CukernError, match=f"^{next(iter(change))}: "):
            fill(out, **good | change)
        fill(out, **good)


@gpu
def test_cudas_and_cupys_headers(cupy):
    code = """
#include <cupy/complex.cuh>
#include <mma.h>
__global__ void length(int* out) { *out = abs(complex<float>(3, 4)) + 0.5f; }
"""
    assert read(cupy, Kernel(code, "length", {"out": "int*"})) == 5
