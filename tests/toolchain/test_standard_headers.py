"""The standard library that NVRTC gets from cuda_src/std."""

import numpy as np
import pytest

import cukern
from cukern import Kernel
from cukern.toolchain import provided
from tests.support import get, kernel_code, put

FOR_NVCC = """
#include <assert.h>
#include <cuda.h>
#include <cuda_runtime.h>
#include <float.h>
#include <stdint.h>
#include <stdio.h>
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
using namespace std;

template <class T, typename = std::enable_if_t<std::is_floating_point_v<T>>>
__device__ T lowest() { return std::numeric_limits<T>::lowest(); }

__global__ void k(float* out, std::int32_t n, uint8_t small) {
  static_assert(INFINITY > FLT_MAX && UINT8_MAX == 255 && sizeof(uintptr_t) == 8);
  static_assert(is_same_v<decltype(std::sqrt(n)), double>);
  static_assert(is_same_v<decltype(std::exp(1.f)), float>);
  assert(n > 0);
  out[0] = std::sqrt(n) + sqrt(float(n)) + std::pow(2.0f, small);
  out[1] = std::max(lowest<float>(), -INFINITY);
  out[2] = std::isnan(NAN * *out) + std::clamp(n, 0, 2) + std::floor(M_PI);
  std::memcpy(out + 3, out, sizeof(float));
}"""


def test_a_file_that_was_written_for_nvcc_builds(project, compiler):
    assert not project.build(Kernel(FOR_NVCC, "k"), compiler=compiler).warnings


def test_it_runs(xp):
    with cukern.emulate():
        Kernel(FOR_NVCC, "k")(out := put(xp, np.zeros(4, "f")), 16, 3, grid=1, block=1)
    assert get(out).tolist() == [16, np.finfo("f").min, 6, 16]


def test_every_header_at_once(xp):
    names = [each.name for each in provided.STANDARD.iterdir() if each.name != "cukern_std.h"]
    code = "".join(f"#include <{name}>\n" for name in sorted(names) * 2)
    code += kernel_code("k", "std::get<1>(std::make_tuple(0, std::array<int, 7>{}.size()))")
    kernel = Kernel(code, "k", {"out": "int*"})
    if xp is np:
        assert kernel.resources("sm_80")["k"].registers > 0
    else:  # CuPy brings a libcu++ of its own
        kernel(out := put(xp, np.zeros(1, np.int32)), grid=1, block=1)
        assert get(out) == 7


@pytest.mark.parametrize("included", [False, True])
def test_only_a_source_that_includes_one_gets_the_folder(project, included):
    project.write("own.h", "#include <cstdint>\n" * included)
    snapshot = Kernel(project.write("k.cu", kernel_code("k", 1, "own.h")), "k", {}).source.read()
    assert (f"-I{provided.STANDARD}" in snapshot.program([]).options) == included
    assert (snapshot.cache_key() != snapshot.digest) == included
    assert not any(str(provided.STANDARD) in path for path in snapshot.headers.paths)


def test_a_users_own_header_comes_first(project):
    project.write("stdint.h", "#define OWN 1\n")
    path = project.write("k.cu", "#include <stdint.h>\n" + kernel_code("k", "OWN"))
    assert Kernel(path, "k", {"out": "int*"}).resources("sm_80")["k"].registers > 0
