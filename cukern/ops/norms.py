"""What rms_norm and layer_norm share: the host's side of cuda_src/common/norm.cuh."""

from typing import Any

from cukern.errors import wrong_value
from cukern.geometry import require
from cukern.runtime.declaration import mixed_precisions
from cukern.runtime.layout import Layout
from cukern.runtime.op import Outputs
from cukern.runtime.operands import Operand
from cukern.runtime.team_rows import require_rows
from cukern.values import FLOAT32, finite, require_dtype

CHOICES = mixed_precisions(kAdd=(False, True))
OUTPUTS = [Operand("out", row_axis=-1), Operand("residual_out", row_axis=-1)]


def inputs(add: bool) -> list[Operand]:
    return [
        Operand("x", row_axis=-1, in_place=True),
        Operand("residual", row_axis=-1, in_place=True, optional=not add),
    ]


def not_negative(name: str, value: Any) -> float:
    if finite(name, value) < 0:
        raise wrong_value(name, "a number that is not negative", value)
    return float(value)


def check(
    x: Layout, residual: Layout | None, weight: Layout | None, weight_shift: float
) -> Outputs:
    """All but the weight's shape."""
    require_rows("x", x)
    if residual:
        require("residual", x.shape, residual.shape)
        require_dtype("residual", residual.dtype, x.dtype)
    if weight:
        require_dtype("weight", weight.dtype, x.dtype, FLOAT32)
    elif weight_shift:
        raise wrong_value("weight_shift", "0 when there is no weight to shift", weight_shift)
    return [(x.shape, x.dtype)] * (2 if residual else 1)
