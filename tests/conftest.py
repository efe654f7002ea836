import functools

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cukern import CukernError
from cukern.quantized import count_gpus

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


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that cannot run")
    parser.addoption(
        "--exact-allocations",
        action="store_true",
        help="turn CuPy's memory pool off, so that compute-sanitizer sees each array's bounds",
    )


def pytest_configure(config):
    if config.getoption("--exact-allocations"):
        import cupy

        cupy.cuda.set_allocator(None)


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


@pytest.fixture(scope="session", params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    """NumPy, then CuPy."""
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


@pytest.fixture(scope="session")
def cupy():
    """For tests marked gpu."""
    import cupy

    return cupy
