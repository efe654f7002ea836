"""What a `Kernel`'s parameters may be, and kernels whose types the compiler tells."""

import dataclasses
import pickle
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import cukern
from cukern import Kernel, testing
from cukern.errors import BundleError, CompileError
from cukern.runtime import cpp
from tests.support import assert_same_bits, get, put, run_python

ONE = {"grid": 1, "block": 1}
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)


@pytest.fixture(autouse=True)
def numpy_arrays_in_the_emulator():
    with cukern.emulate():
        yield


TOTAL = """
#include <stdint.h>
template <class T> struct Wider { using type = float; };
template <> struct Wider<double> { using type = double; };
using Count = int64_t;
template <class T>
__global__ void total(T const* __restrict__ x, const float* bias, typename Wider<T>::type* sum,
                      const Count count, T start) {
  *sum = typename Wider<T>::type(start) + (bias ? *bias : 0);
  for (Count i = 0; i < count; ++i) *sum += typename Wider<T>::type(x[i]);
}"""


def undeclared(**changed):
    settings = {"variants": {"T": ["bfloat16", "float64"]}, "optional": 1}
    return Kernel(TOTAL, "total", **settings | changed)


def test_the_compiler_tells_the_types():
    kernel = undeclared()
    assert repr(kernel) == "<Kernel total<T>(...)>"
    assert [*kernel.parameters] == ["arg0", "arg1", "arg2", "arg3", "arg4"]
    assert kernel.parameters["arg0"] == "const __nv_bfloat16* or const double*"
    assert cpp.SCALARS[kernel.parameters["arg3"]] == np.int64
    assert pickle.loads(pickle.dumps(kernel)).parameters == kernel.parameters


@pytest.mark.parametrize(("dtype", "wider"), [("bfloat16", "float32"), ("float64", "float64")])
def test_an_undeclared_kernel_runs_and_checks(xp, dtype, wider):
    kernel, x, out = undeclared(), put(xp, np.arange(4).astype(dtype)), put(xp, np.zeros(1, wider))
    kernel(x, None, out, 4, 0.5, **ONE)
    assert get(out) == 6.5
    for arguments, message in [
        ((x, None, put(xp, np.zeros(1, "int32")), 4, 0), f"arg2: expected dtype {wider}"),
        ((None, None, out, 4, 0), "arg0: expected an array"),
        ((x, None, out, 2**63, 0), "arg3: "),
        ((x, None, out, 4), "total: expected each of the arguments"),
    ]:
        with pytest.raises(cukern.CukernError, match=f"^{message}"):
            kernel(*arguments, **ONE)


def test_an_edit_changes_the_types(project):
    path = project.write("k.cu", 'extern "C" __global__ void k() {}')
    kernel = Kernel(path, "k")
    assert kernel.parameters == {}
    project.write("k.cu", 'extern "C" __global__ void k(volatile unsigned* a, signed char) {}')
    assert kernel.parameters == {"arg0": "volatile unsigned int*", "arg1": "signed char"}
    assert kernel.resources("sm_80")["k"].registers > 0


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("__global__ void other() {}", CompileError, "declaration of k"),
        (
            "__global__ void k(int) {}\n__global__ void k(float) {}",
            CompileError,
            "declaration of k",
        ),
        ("struct P { int n; };\n__global__ void k(P) {}", TypeError, "arg0: .*'P'.*`structs`"),
    ],
)
def test_types_that_cannot_be_told(code, error, message):
    with pytest.raises(error, match=message):
        Kernel(code, "k").resources("sm_80")


def test_an_undeclared_kernel_takes_its_types_from_its_bundle(project, compiler):
    kernel = undeclared(bundle=project.out)
    with pytest.raises(BundleError, match="there is no manifest"):
        kernel.resources(80)
    project.build(kernel, compiler=compiler)
    printed = run_python(f"""
import os
os.environ["CUPY_CACHE_DIR"] = {str(project.root / "empty")!r}
from tests.support import forbid_compiling
from tests.runtime.kernel.test_parameters import undeclared
forbid_compiling()
kernel = undeclared(bundle={str(project.out)!r})
print(len(kernel.resources(80)), kernel.parameters["arg2"])""")
    assert printed == "2 float* or double*"


@pytest.mark.parametrize(
    ("kind", "dtype", "value"),
    [
        ("float4", "float32", (1, 2.5, -0.0, 4)),
        ("float3", "float32", np.float32([1, 2, 3])),
        ("uchar2", "uint8", [255, 1]),
        ("longlong2", "int64", (-(2**63), 5)),
        ("__half2", "float16", (0.1, 3)),
        ("dim3", "uint32", (7, 8, 9)),
    ],
)
def test_vectors_by_value(xp, kind, dtype, value):
    code = f"#include <cuda_fp16.h>\n__global__ void k(char, {kind} v, {kind}* out) {{ *out = v; }}"
    kernel, expected = Kernel(code, "k"), np.array(value, dtype)
    record = expected.view([(name, dtype) for name in "xyzw"[: len(value)]])  # as CuPy takes one
    for each in (value, record):
        kernel(0, each, out := put(xp, np.zeros_like(expected)), **ONE)
        assert_same_bits(out, expected)
    with pytest.raises(TypeError, match=f"^arg1: expected {len(value)} values, got 1"):
        kernel(0, value[:1], out, **ONE)


FILTER = """
namespace dsp {
struct alignas(16) Gain { bool on; float2 by; };
template <class T>
struct Filter { const T* __restrict__ x; T *y, *spare; short taps[2][3]; const int n; Gain gain; };
}
template <class T> __global__ void filter(char tag, const dsp::Filter<T> f) {
  for (int i = 0; i < f.n; ++i) {
    f.y[i] = float(f.x[i]) * f.taps[1][i] * (f.gain.on ? f.gain.by.y : 1) + tag;
  }
}"""
STRUCTS = {
    "dsp::Gain": "alignas(16) bool on; float2 by;  // x is unused",
    "dsp::Filter<T>": """const T* __restrict__ x; T *y,*spare;
        short taps[2][3]; const int n; dsp::Gain gain""",
}


def new_filter(**changed):
    settings = {
        "variants": {"T": ["float32", "float16"]},
        "structs": STRUCTS,
        "optional": "f.spare",
    }
    parameters = {"tag": "char", "f": "dsp::Filter<T>"}
    return Kernel(FILTER, "filter", **{"parameters": parameters} | settings | changed)


class Gain(NamedTuple):
    by: tuple
    on: bool


def members(xp):
    x, y = (put(xp, np.float16(values)) for values in ([1, 2, 3], [0, 0, 0]))
    return {
        "x": x,
        "y": y,
        "spare": None,
        "taps": [[0] * 3, [4, 5, 6]],
        "n": 3,
        "gain": Gain((0, 2), True),
    }


@pytest.mark.parametrize("changed", [{}, {"parameters": None, "optional": "arg1.spare"}], ids=str)
def test_structs_by_value(xp, changed):
    kernel, names = new_filter(**changed), [*members(xp)]
    as_object = dataclasses.make_dataclass("Filter", names)
    for form in (dict, lambda **each: [*each.values()], as_object):
        kernel(1, form(**(given := members(xp))), **ONE)
        assert get(given["y"]).tolist() == [9, 21, 37]
    kernel(0, given | {"gain": np.array((False, (0, 2)), [("on", "?"), ("by", "2f4")])}, **ONE)
    assert get(given["y"]).tolist() == [4, 10, 18]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m | {"y": m["x"]}, r"f\.y: .*apart from f\.x"),
        (lambda m: m | {"y": None}, r"f\.y: expected an array"),
        (lambda m: m | {"y": m["y"].view("int16")}, r"f\.y: expected dtype float16"),
        (lambda m: m | {"x": m["x"][::2]}, r"f\.x: expected a C-contiguous"),
        (lambda m: m | {"taps": [[0] * 3, [0, 2**15, 0]]}, r"f\.taps\[1\]\[1\]: "),
        (lambda m: m | {"taps": [[0] * 3]}, r"f\.taps: expected 2 values"),
        (lambda m: m | {"gain": {"on": True}}, r"f\.gain: expected the members"),
        (lambda m: m | {"m": 1}, "f: expected the members"),
        (lambda m: None, "f: expected the members"),
    ],
)
def test_a_structs_members_are_checked_as_parameters_are(xp, change, message):
    with pytest.raises(cukern.CukernError, match=f"^{message}"):
        new_filter()(0, change(members(xp)), **ONE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("alignas(16) ", ""), ("[2][3]", "[3][2]"), ("const T*", "T*"), ("int n", "unsigned n")],
)
def test_a_false_struct_neither_compiles_nor_loads(project, compiler, old, new):
    false = {name: text.replace(old, new) for name, text in STRUCTS.items()}
    with pytest.raises(CompileError, match="the Python declaration of dsp::"):
        project.build(new_filter(structs=false), compiler=compiler)
    if compiler == "nvrtc" or not new:
        project.build(new_filter(), compiler=compiler)
        with pytest.raises(BundleError, match="not from this declaration"):
            new_filter(structs=false, bundle=project.out).resources(80)


@pytest.mark.parametrize(
    ("structs", "message"),
    [
        (["P"], "structs: expected a mapping"),
        ({"P": ""}, "structs: expected the members of P"),
        ({"P": "int"}, "structs: expected members such as"),
        ({"P": "int steps[kAxes]"}, "p: .*lengths out"),
        ({"P": "P inner"}, "p: "),
    ],
)
def test_bad_structs(structs, message):
    with pytest.raises(cukern.CukernError, match=f"^{message}"):
        Kernel("__global__ void k() {}", "k", {"p": "P"}, structs=structs)


def test_an_array_of_structs(xp):
    code = """struct Cell { char tag; float mass; };
    __global__ void k(const Cell* cells, float* out) { *out = cells[1].tag * cells[1].mass; }"""
    kernel, fields = (
        Kernel(code, "k", structs={"Cell": "char tag; float mass"}),
        [("tag", "i1"), ("mass", "f4")],
    )
    cells, out = np.array([(1, 2), (3, 4)], np.dtype(fields, align=True)), put(xp, np.zeros(1, "f"))
    kernel(put(xp, cells), out, **ONE)
    assert get(out) == 12
    with pytest.raises(TypeError, match=r"^arg0: expected dtype"):
        kernel(put(xp, cells.astype(fields)), out, **ONE)


COMPLEX = {
    "CuPy": ("#include <cupy/complex.cuh>", "complex<float>", "a * x[i]"),
    "std": ("#include <complex>", "std::complex<float>", "a * x[i]"),
    "cuComplex": ("#include <cuComplex.h>", "cuComplex", "cuCmulf(a, x[i])"),
}


@pytest.mark.parametrize("library", COMPLEX)
def test_complex_numbers(xp, library):
    include, kind, product = COMPLEX[library]
    code = f"""{include}
    __global__ void k({kind} a, const {kind}* x, {kind}* out) {{
      const int i = threadIdx.x;
      out[i] = {product};
    }}"""
    kernel = Kernel(code, "k")
    assert kernel.resources("sm_80")["k"].registers > 0
    if xp is np and library == "CuPy":
        return  # that header is not for a host compiler
    x, out = testing.Sample(32, "complex64", values="integers"), testing.Output(32, "complex64")
    testing.check_case(
        lambda x, out: kernel(2 - 3j, x, out, grid=1, block=32),
        lambda x: (2 - 3j) * x.astype("complex128"),
        {"x": x, "out": out},
        ulps=0.5,
        device="emulator" if xp is np else "cuda",
    )


@pytest.mark.gpu
def test_complex_dtypes_as_template_arguments(cupy):
    code = "template <class T> __global__ void k(T* out, T value) { *out = value; }"
    kernel = Kernel(
        code, "k", {"out": "T*", "value": "T"}, variants={"T": ["complex64", "complex128"]}
    )
    for dtype in ("complex64", "complex128"):
        for value in (0.1 + 2j, 3, 0j, complex(0, -0.0)):
            kernel(out := cupy.empty(1, dtype), value, **ONE)
            assert out.get().tobytes() == np.array(value, dtype).tobytes()


@pytest.mark.parametrize("dtype", [E4M3, np.dtype(ml_dtypes.float8_e5m2)], ids=str)
def test_8_bit_floats(xp, dtype):
    code = """template <class T> __global__ void k(const T* x, T* out, T a) {
      out[threadIdx.x] = T(float(a) * float(x[threadIdx.x]));
    }"""
    kernel = Kernel(code, "k", variants={"T": ["float8_e4m3fn", "float8_e5m2"]})
    testing.check_case(
        lambda x, out: kernel(x, out, 1.5, grid=1, block=64),
        lambda x: 1.5 * x.astype("float64"),
        {"x": testing.Sample(64, dtype), "out": testing.Output(64, dtype)},
        ulps=0.5,
        device="emulator" if xp is np else "cuda",
    )


@pytest.mark.parametrize("value", [500, np.inf])
def test_a_number_that_e4m3_cannot_hold(value):
    kernel = Kernel("__global__ void k() {}", "k", {"a": "__nv_fp8_e4m3"})
    with pytest.raises(ValueError, match=r"^a: .*range of float8_e4m3fn"):
        kernel(value, **ONE)
