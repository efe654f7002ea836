"""Hopper runs both tiled kernels, so these tests put layers through each."""

import numpy as np
import pytest

from cukern.ops import quantized_linear
from cukern.ops.quantized_linear import hopper, mma
from cukern.runtime.loader import target_of

KERNELS = {"hopper": hopper, "mma": mma}


@pytest.fixture(
    scope="session", params=["numpy", *(pytest.param(n, marks=pytest.mark.gpu) for n in KERNELS)]
)
def xp(request):
    """NumPy, then CuPy for each kernel."""
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


@pytest.fixture(scope="session", params=KERNELS)
def kernel(request):
    """The module of each kernel in turn."""
    return KERNELS[request.param]


@pytest.fixture(autouse=True)
def new_layers_take_that_kernel(request, monkeypatch):
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if module := KERNELS.get(params.get("kernel") or params.get("xp")):
        device = request.getfixturevalue("cupy").cuda.Device().id
        if module is hopper and quantized_linear.tiled_op(device) is not hopper.OP:
            pytest.skip("needs code for sm_90a")
        if module is mma and target_of(mma.OP.kernel, device).has_wgmma:
            pytest.skip("a bundle's cubin for Hopper lacks this kernel")
        monkeypatch.setattr(quantized_linear, "tiled_op", lambda device: module.OP)
