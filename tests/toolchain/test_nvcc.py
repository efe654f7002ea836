"""Finding nvcc, its environment variables, and static libraries."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import cukern
from cukern.errors import BuildError, CompileError
from cukern.toolchain import nvcc_search
from cukern.toolchain.nvcc_search import ROOT_VARIABLES, find_nvcc
from tests.support import kernel_code

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses shell scripts")

LAUNCHER = """#include <cstdio>
#include "value.h"
__global__ void put(int* out) { *out = VALUE; }
extern "C" int run_kernel() {
  int *on_gpu, value = 0;
  cudaMalloc(&on_gpu, sizeof value);
  put<<<1, 1>>>(on_gpu);
  cudaMemcpy(&value, on_gpu, sizeof value, cudaMemcpyDeviceToHost);
  return value;
}
#ifndef CUDA_API_PER_THREAD_DEFAULT_STREAM
#error the default stream is not per thread
#endif
"""
# This is plain C++: it launches a declared template by its address, with no nvcc.
PROGRAM = """#include <cstdio>
extern "C" int run_kernel(), cudaMalloc(void*, size_t), cudaMemcpy(void*, void*, size_t, int);
struct dim3 { unsigned x = 1, y = 1, z = 1; };
extern "C" int cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, void*);
template <class T> void put_value(T* out, T value);
int main() {
  float *on_gpu, value = 2.5f, result = 0;
  void* arguments[] = {&on_gpu, &value};
  cudaMalloc(&on_gpu, sizeof result);
  cudaLaunchKernel((const void*)&put_value<float>, {}, {}, arguments, 0, nullptr);
  cudaMemcpy(&result, on_gpu, sizeof result, 2);
  std::printf("%d %g", run_kernel(), result);
}
"""


@pytest.fixture
def no_nvcc(project, monkeypatch):
    for name in ("NVCC", *ROOT_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(project.src))
    monkeypatch.setattr(nvcc_search, "USUAL_PLACES", [(project.root, "cuda-*")])
    wheels = SimpleNamespace(submodule_search_locations=[project.root / "nvidia"])
    util = SimpleNamespace(find_spec=lambda name: wheels)
    monkeypatch.setattr(nvcc_search, "importlib", SimpleNamespace(util=util))


def test_each_place_comes_before_the_last(project, no_nvcc, monkeypatch):
    def install(root):
        return project.script(project.root / root / "bin" / "nvcc", "")

    for root in ("nvidia/cu13", "cuda-9.2", "cuda-13.0"):
        program = install(root)
        assert find_nvcc() == [str(program)]
    for variable in ("PATH", *reversed(ROOT_VARIABLES), "NVCC"):
        program = install(variable)
        value = {"PATH": program.parent, "NVCC": program}.get(variable, program.parents[1])
        monkeypatch.setenv(variable, str(value))
        assert find_nvcc() == [str(program)]
    program = install("given")
    assert find_nvcc(program) == find_nvcc(program.parents[1]) == [str(program)]


def test_a_root_without_nvcc_is_passed_over_but_a_name_is_not(project, no_nvcc, monkeypatch):
    program = project.script("bin/nvcc", "")
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.setenv("CUDA_HOME", str(project.src))
    assert find_nvcc() == [str(program)]
    with pytest.raises(BuildError, match=r"nvcc is .*neither a program nor a toolkit"):
        find_nvcc(project.src)
    monkeypatch.setenv("NVCC", "nvcc -ccbin g++")
    assert find_nvcc() == [str(program), "-ccbin", "g++"]
    monkeypatch.setenv("NVCC", "absent")
    with pytest.raises(BuildError, match="NVCC is 'absent'"):
        find_nvcc()


def test_without_nvcc(project, no_nvcc):
    project.write("k.cu")
    assert project.rebuilt() == ["k"]
    with pytest.raises(BuildError, match=r"nvcc was not found .*pip install"):
        project.build(compiler="nvcc")
    with pytest.raises(BuildError, match=r"(?s)is not nvcc.*hello"):
        project.build(nvcc=project.script("impostor", "echo hello"))


@pytest.mark.nvcc
def test_the_host_compiler_and_its_flags(project, monkeypatch):
    project.write("k.cu", kernel_code(value="A + B"))
    log = project.root.parent.parent / "log"
    host = project.script("host/g++", f'echo "$@" >> {log}; exec g++ "$@"')
    monkeypatch.setenv("NVCC_CCBIN", str(host))
    monkeypatch.setenv("CUDA_NVCC_FLAGS", "-DA=1000 -DB=111")
    project.build(compiler="nvcc")
    assert "-DA=1000 -DB=111" in log.read_text()
    assert "__NV_NO_HOST_COMPILER_CHECK" in log.read_text(), "-allow-unsupported-compiler"
    assert " 1111;" in project.ptx("k")
    monkeypatch.setenv("CUDA_NVCC_FLAGS", "-DA=2000 -DB=222")
    project.build(compiler="nvcc")
    assert " 2222;" in project.ptx("k")
    monkeypatch.setenv("NVCC_CCBIN", "/absent/g++")
    with pytest.raises(CompileError, match=r"(?s)/absent/g\+\+.*Set NVCC_CCBIN"):
        project.build(compiler="nvcc")


@pytest.mark.nvcc
def test_an_nvcc_that_writes_an_empty_cubin(project):
    project.write("k.cu")
    real = find_nvcc()[0]
    body = f'"{real}" "$@" || exit; for last; do :; done; case $last in *.cubin) : > "$last";; esac'
    with pytest.raises(CompileError, match=r"wrote nothing to k\.cubin"):
        project.build(nvcc=project.script("nvcc", body))


@pytest.fixture
def link(project):
    """Builds a static library, and links a C++ program and a shared library against it."""
    project.write("value.h", "#define VALUE 42\n")
    project.write("a/k.cu", LAUNCHER)
    path = project.write(
        "b/k.cu", "template <class T> __global__ void put_value(T* p, T v) { *p = v; }"
    )
    declared = cukern.Kernel(path, "put_value", {"p": "T*", "v": "T"}, variants={"T": ["float"]})
    main, program = project.write("main.cpp", PROGRAM), project.root / "program"

    def link(**options):
        options |= {"include": project.src, "static_library": project.root / "lib" / "libk.a"}
        built = project.build([project.src, declared], **options)
        subprocess.run(["g++", main, *built.link_flags, "-o", program], check=True)
        subprocess.run(
            ["g++", "-shared", "-fPIC", main, *built.link_flags, "-o", f"{program}.so"], check=True
        )
        return built, program

    return link


@pytest.mark.nvcc
def test_a_static_library_links_and_is_rebuilt_by_the_file(project, link):
    assert len(link()[0].compiled) == 4
    library = project.root / "lib" / "libk.a"
    written = library.stat().st_mtime_ns
    assert link()[0].compiled == []
    assert library.stat().st_mtime_ns == written
    project.write("value.h", "#define VALUE 43\n")
    assert link()[0].compiled == [("a/k", "sm_80, compute_80"), ("a/k", "object")]
    assert library.stat().st_mtime_ns != written
    library.write_text("my notes")
    with pytest.raises(BuildError, match="is not a static library"):
        link()


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("targets", [{"arch": None}, {"arch": "none", "ptx": 75}], ids=str)
def test_a_linked_program_runs_its_kernels(link, targets):
    assert subprocess.check_output([link(**targets)[1]], text=True) == "42 2.5"
