"""An op of the tests' own, with scratch memory and with scalars that need no new plan."""

import numpy as np
import pytest

from cukern.runtime.declaration import Declaration
from cukern.runtime.op import Op
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.toolchain.source import Inline, Source
from cukern.values import FLOAT32, flag
from tests.support import get, put

SOURCE = """
struct Line { const float* x; short shift; float slope; };
__global__ void apply(Line line, float* out) {
  out[threadIdx.x] = line.slope * line.x[threadIdx.x] + line.shift;
}"""
declare_struct("Line", "const float* x; short shift; float slope")
KERNEL = Declaration(
    Source(Inline(SOURCE, "apply", "<apply>", 1)), "apply", {"line": "Line", "out": "float*"}
)


@pytest.fixture
def op():
    def plan(x, out, twice, slope, shift, scratch):
        made.plans += 1
        between = scratch(x.shape, x.dtype)
        return [
            KERNEL.variant().launch(
                grid=1, block=x.size, line={"x": a, "shift": shift, "slope": slope}, out=b
            )
            for a, b in ([(x, between), (between, out)] if twice else [(x, out)])
        ]

    def reference(shift, slope, twice, x):
        return slope * (slope * x + shift if twice else x) + shift

    made = Op(
        KERNEL,
        [Operand("x")],
        [Operand("out")],
        options={"twice": flag},
        scalars={"slope": "float", "shift": "short"},
        check=lambda x: [(x.shape, FLOAT32)],
        plan=plan,
        reference=reference,
    )
    made.plans = 0
    return made


def test_scalars_change_without_a_new_plan(xp, op):
    x = put(xp, np.arange(8, dtype=FLOAT32))[::2]  # its dense copy takes scratch too
    for slope, shift, expected in [(2, 1, [3, 11, 19, 27]), (0.5, -4, [-6, -5.5, -5, -4.5])]:
        assert get(op.run([x, None], (True,), None, (slope, shift))[0]).tolist() == expected
    assert op.plans == (xp is not np)


def test_scalars_are_checked_in_every_call(xp, op):
    x = put(xp, np.ones(4, FLOAT32))
    op.run([x, None], (False,), None, (1, 1))
    with pytest.raises(ValueError, match=r"^shift: .*32767"):
        op.run([x, None], (False,), None, (1, 2**15))
