import functools
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cukern import CukernError, build, testing
from cukern.devices import count_gpus
from cukern.runtime.loader import AS_GPU, OLDER_GPUS
from cukern.testing import gpu
from cukern.toolchain.nvcc_search import find_nvcc
from tests.support import Project, forbid_compiling
from tests.support.variants import to_compile

settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False
)
settings.register_profile("sanitizer", settings.get_profile("quick"), max_examples=20)
settings.load_profile("quick")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
# An earlier test's garbage, if it were freed during a capture by PyTorch, would invalidate it.
os.environ.setdefault("TORCH_CUDAGRAPH_GC", "1")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that cannot run")
    parser.addoption(
        "--interop",
        action="store_true",
        help="also test against transformers, diffusers and bitsandbytes, with models from the Hub",
    )
    parser.addoption(
        "--soak",
        action="store_true",
        help="make a million calls in the soak test, and fill the GPU's memory",
    )
    parser.addoption(
        "--exact-allocations",
        action="store_true",
        help="turn CuPy's memory pool off, so that compute-sanitizer sees each array's bounds",
    )
    parser.addoption(
        "--no-compiler",
        action="store_true",
        help="make every compilation fail, to test the ops from CUKERN_BUNDLE",
    )
    parser.addoption(
        "--as-gpu", choices=OLDER_GPUS, help="compile and plan as this GPU, on the one at hand"
    )
    parser.addoption(
        "--all-variants",
        action="store_true",
        help="compile every variant of every kernel, and not only a covering sample",
    )


def pytest_configure(config):
    if config.getoption("--exact-allocations"):
        import cupy

        cupy.cuda.set_allocator(None)
    if config.getoption("--no-compiler"):
        forbid_compiling()
    if older := config.getoption("--as-gpu"):
        os.environ[AS_GPU] = older


def pytest_collection_modifyitems(config, items):
    """On NumPy arrays an op is its own reference. One such case is enough to try a test's code."""
    seen, kept, dropped = set(), [], []
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        on_numpy = "against_reference" in markers and "gpu" not in markers
        (dropped if on_numpy and item.function in seen else kept).append(item)
        if on_numpy:
            seen.add(item.function)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@functools.cache
def why_no_gpu():
    try:
        count_gpus()
    except CukernError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail(why_no_gpu(), pytrace=False)
        pytest.skip(why_no_gpu())
    if item.get_closest_marker("interop") and not item.config.getoption("--interop"):
        pytest.skip("needs --interop")
    if item.get_closest_marker("nvcc"):
        try:
            find_nvcc()
        except CukernError:
            pytest.skip("nvcc was not found")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder for sources, with an awkward name, and no build settings from outside."""
    for name in ("CUKERN_CUDA_ARCHES", "CUKERN_PTX_ARCH", "CUDA_COMPUTE_CAP", "CUDA_NVCC_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    return Project(tmp_path / "a b" / "é[1]")


@pytest.fixture(params=["nvrtc", pytest.param("nvcc", marks=pytest.mark.nvcc)])
def compiler(request):
    return request.param


@pytest.fixture(scope="session", params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    """NumPy, then CuPy."""
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


@pytest.fixture(scope="session")
def device(xp):
    """`xp` as load_checkpoint names it."""
    return "cpu" if xp is np else "cuda"


@pytest.fixture
def check(device, request):
    """testing.check, in `xp`. Guard bands would hide a stray read from compute-sanitizer."""
    guard = 0 if request.config.getoption("--exact-allocations") else None
    few = device == "cpu" and request.node.get_closest_marker("against_reference")
    return functools.partial(testing.check, device=device, guard=guard, examples=5 if few else None)


@pytest.fixture(scope="session")
def bundled_variants(pytestconfig):
    """Those in `ptx_only`. With a GPU that is all of them, since the ops then run from it."""
    return to_compile(pytestconfig.getoption("--all-variants") or not why_no_gpu())


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that is the same for all of pytest-xdist's workers."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session")
def ptx_only(shared_folder, bundled_variants):
    """A bundle of cukern's kernels, for compute_75. pytest-xdist's workers share one build."""
    declared = [
        SimpleNamespace(source=replace(each.kernel.source, instances=(each.instance,)))
        for each in bundled_variants
    ]
    built = build(declared, out=shared_folder / "ptx_only", arch="none", ptx="compute_75")
    assert not built.warnings
    return built.bundle


@pytest.fixture(scope="session")
def cupy():
    """For tests marked gpu."""
    import cupy

    return cupy


@pytest.fixture
def used_stream(cupy):
    """A stream that `use()` has made current."""
    previous = cupy.cuda.get_current_stream()
    yield cupy.cuda.Stream(non_blocking=True).use()
    previous.use()


@pytest.fixture
def plan_for(cupy, monkeypatch, request):
    """Makes an Op plan as for an older GPU. The one at hand runs the plans, with its own code."""
    if os.environ.get(AS_GPU):
        pytest.skip("the code of an older GPU cannot run the plans of others")

    def pretend(op, target):
        monkeypatch.setattr("cukern.runtime.op.target_of", lambda kernel, device: target)
        op.forget_plans()
        request.addfinalizer(op.forget_plans)

    return pretend


@pytest.fixture(scope="session")
def stall(cupy):
    """Keeps the current stream busy for about 50 ms."""
    gpu.stall(0)  # loads it
    return functools.partial(gpu.stall, 0.05)
