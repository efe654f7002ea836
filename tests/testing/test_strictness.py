"""The warning of a loose tolerance, the sanitizer, and `measure` with a reference."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from cukern import Kernel, testing
from cukern.errors import MissingDependencyError
from cukern.testing import CheckFailure, Output, Sample, sanitizer

SMALL = {"x": testing.arrays(testing.shapes(1), "float32", scale=1e-4, values="special")}


def negate(x):
    return -x


@pytest.mark.parametrize("loose", [{"atol": 0.01}, {"ulps": 2**31}, {"atol": lambda x: 2 * abs(x)}])
def test_a_tolerance_that_zeros_would_pass(loose):
    with pytest.warns(UserWarning, match="zeros would pass for result, in") as caught:
        testing.check(negate, negate, SMALL, **loose, device="cpu", examples=10)
    assert [Path(each.filename) for each in caught] == [Path(__file__)]


def test_each_result_is_judged_by_itself():
    def both(x):
        return x, x / 1000

    with pytest.warns(UserWarning, match=r"for result\[1\], in 1 of 1") as caught:
        testing.check_case(both, both, {"x": Sample(99, "float32")}, atol=0.01, device="cpu")
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("function", "atol"),
    [(negate, 1e-9), (np.zeros_like, 1), (lambda x: np.append(np.full(500, 1e-9), 1), 0.1)],
)
def test_no_warning_where_zeros_are_wrong_or_are_the_answer(function, atol):
    with warnings.catch_warnings(action="error"):
        call = lambda x: function(x)  # noqa: E731
        testing.check(call, call, SMALL, atol=atol, device="cpu", examples=10)


FAULTS = """
template <int kFault>
__global__ void reverse(const float* x, float* out, int n) {
  __shared__ float staged[32];
  const int i = threadIdx.x;
  if (i < n + (kFault == 1 && n == 7)) staged[i] = x[i];  // the stray read
  if (kFault == 2 && i == 40 && staged[0] == 123) *out = 0;  // a race that does no harm
  __syncthreads();
  if (i < n) out[i] = staged[n - 1 - i];
}"""
kernel = Kernel(FAULTS, "reverse", variants={"kFault": [0, 1, 2]})
needs_sanitizer = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no sanitizer")


def sanitized(fault, tools):
    def reverse(x, out):
        kernel(x, out, x.size, grid=1, block=32, kFault=fault)

    arguments = {
        "x": testing.arrays((testing.sizes(5, 8),), "float32", layouts="dense", values="normal"),
        "out": lambda x: testing.outputs(x.shape, x.dtype),
    }
    return testing.check(
        reverse, lambda x: x[::-1], arguments, sanitizer=tools, examples=30, seed=0
    )


@pytest.mark.gpu
@needs_sanitizer
def test_the_sanitizer_finds_a_read_that_changes_no_result():
    sanitized(1, False)
    with pytest.raises(
        CheckFailure, match=r"memcheck reports:\n.*Invalid __global__ read"
    ) as caught:
        sanitized(1, "memcheck")
    lines = Path(__file__).read_text().splitlines()
    line = 1 + next(n for n, text in enumerate(lines) if text.endswith("the stray read"))
    assert f"test_strictness.py:{line}\n" in str(caught.value)
    assert caught.value.fault == "sanitizer"
    assert "Sample((7,)" in caught.value.snippet
    assert "sanitizer='memcheck'" in caught.value.snippet


@pytest.mark.gpu
@needs_sanitizer
def test_the_sanitizer_finds_a_race():
    def reverse(x, out):
        kernel(x, out, 8, grid=1, block=64, kFault=2)

    case = {"x": Sample(8, "float32"), "out": Output(8, "float32")}
    with pytest.raises(CheckFailure, match=r"(?s)racecheck reports.*test_strictness\.py:\d+"):
        testing.check_case(reverse, lambda x: x[::-1], case, sanitizer="racecheck")


@pytest.mark.gpu
@needs_sanitizer
def test_a_right_kernel_passes_the_sanitizer():
    assert sanitized(0, True).checks[-2:] == ("memcheck", "racecheck")


def test_reading_the_sanitizers_report():
    start = "========= COMPUTE-SANITIZER\ncukern starts case\nprinted\ncukern starts case\n"
    finding = " Invalid __global__ read of size 4 bytes\n     at k(float*)+0x70 in k.cu:3"
    printed = "".join(f"========={line}\n" for line in finding.splitlines())
    end = "========= \n========= ERROR SUMMARY: 1 error\n"
    assert sanitizer.parse(start + printed + end) == (1, finding)
    assert sanitizer.parse(start + "========= ERROR SUMMARY: 0 errors\n") is None


def test_a_sanitizer_that_cannot_run(monkeypatch):
    for tools, message in [(True, "unless `device`"), ("memcheque", "one of memcheck")]:
        with pytest.raises(ValueError, match=f"^sanitizer: .*{message}"):
            testing.check(negate, negate, SMALL, device="cpu", sanitizer=tools)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingDependencyError, match="compute-sanitizer was not found"):
        sanitizer.Sanitizer(True, device=0)


LARGE = {"x": Sample(2**16, "float32"), "out": Output(2**16, "float32")}


@pytest.mark.gpu
def test_measure_checks_the_results(cupy):
    def right(x, out):
        cupy.negative(x, out=out)

    def in_place(x):
        cupy.negative(x, out=x)

    assert testing.measure(right, LARGE, reference=negate).nbytes == 2**19
    assert testing.measure(negate, {"x": LARGE["x"]}, reference=negate).nbytes == 2**19
    testing.measure(in_place, {"x": Sample(64, "float32", in_place=True)}, reference=negate)
    with pytest.raises(CheckFailure, match=r"(?s)disagrees with the reference.*the last 1 of"):
        testing.measure(lambda x, out: right(x[:-1], out[:-1]), LARGE, reference=negate)


@pytest.mark.gpu
@pytest.mark.parametrize("returns", [False, True])
def test_measure_catches_a_graph_that_skips_the_work(cupy, returns):
    def lazy(x, out=None):
        out = cupy.empty_like(x) if out is None else out
        done = 1 if cupy.cuda.get_current_stream().is_capturing() else x.size
        cupy.negative(x[:done], out=out[:done])
        return out

    with pytest.raises(CheckFailure, match="the graph that was timed is wrong"):
        testing.measure(lazy, {"x": LARGE["x"]} if returns else LARGE, reference=negate)
