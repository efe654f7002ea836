"""An RMSNorm as an argument of another op: the host's side of cuda_src/common/rms.cuh.

`Op.run` takes arrays apart from options. So `split` takes an RMSNorm apart. The op's functions get
it whole again, with a Layout, Rows or a NumPy array for its weight.
"""

from typing import Any

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.fusion import RMSNorm
from cukern.geometry import require
from cukern.ops import norms
from cukern.runtime.layout import Layout
from cukern.runtime.op import types_of
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team_rows import require_rows
from cukern.values import FLOAT32, Array, finite, flag, require_dtype


def operand(*path: str) -> Operand:
    """For the weight of the norm that is the option, or the field of one, at `path`."""
    return Operand(
        f"{path[-1]}.weight",
        optional=True,
        suits=lambda rows: not rows.phase,
        field=(*path, "weight"),
    )


def split(name: str, norm: RMSNorm | None) -> tuple[Array | None, Any]:
    """Its weight, and an option with all the rest, which `parse` checks."""
    if norm is None:
        return None, None
    if not isinstance(norm, RMSNorm):
        raise wrong_type(name, "an RMSNorm", type_name(norm))
    settings = norm[1:]
    return norm.weight, (settings, types_of(settings))


def parse(name: str, option: Any) -> RMSNorm | None:
    if option is None:
        return None
    (eps, weight_shift, cast_before_weight), _ = option
    return RMSNorm(
        None,
        norms.not_negative(f"{name}.eps", eps),
        finite(f"{name}.weight_shift", weight_shift),
        flag(f"{name}.cast_before_weight", cast_before_weight),
    )


def check(name: str, norm: RMSNorm | None, x: Layout) -> None:
    """For a norm over the last axis of `x`."""
    if not norm:
        return
    require_rows("x", x)
    if norm.weight:
        require_dtype(f"{name}.weight", norm.weight.dtype, x.dtype, FLOAT32)
        require(f"{name}.weight", x.shape[-1:], norm.weight.shape)
    elif norm.weight_shift:
        expected = "0 when there is no weight to shift"
        raise wrong_value(f"{name}.weight_shift", expected, norm.weight_shift)


def _members(name: str, norm: RMSNorm) -> dict[str, Any]:
    shift = norm.weight_shift if norm.weight else 1  # a missing weight reads as zeros
    return norm._asdict() | {"weight_shift": shift, "enabled": True}


declare_struct(
    "RmsNorm<T>",
    "Parameters<T> weight; float eps, weight_shift; bool cast_before_weight, enabled",
    _members,
)
