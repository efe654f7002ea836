"""CI has no GPU, so the tests of what attention computes also run its kernels in the emulator."""

import numpy as np
import pytest

import cukern
from cukern.ops import attention
from tests.support.plans import TARGETS


@pytest.fixture(
    params=[
        "reference",
        "emulator",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "planned_for_sm_86")),
    ]
)
def anywhere(request):
    """The array module, for each place where attention runs."""
    if request.param == "emulator":
        with cukern.emulate():
            yield np
        return
    if request.param == "planned_for_sm_86":
        request.getfixturevalue("plan_for")(attention._OP, TARGETS[86])
    yield np if request.param == "reference" else request.getfixturevalue("cupy")
