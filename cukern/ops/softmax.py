"""The softmax of each row, and its logarithm."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cukern import reference
from cukern.runtime.declaration import Launch, combinations
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand, result_dtype
from cukern.runtime.target import Target
from cukern.runtime.team_rows import RowKernel, require_rows
from cukern.values import FLOATS, Array, DType, between, flag, float_dtype_or_none


def softmax(
    x: Array,
    *,
    scale: float = 1.0,
    log: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """softmax(x * scale) over the last axis, or with `log` its logarithm. -inf is a masked element.

    It is computed in float32 and rounded once, to `dtype`: by default that of `out`, or else x's.
    `out` may be `x`.
    """
    return _OP.run([x, out], (scale, log, dtype), stream)[0]


def _check(x: Layout, out: Layout | None, dtype: DType | None) -> Outputs:
    require_rows("x", x)
    return [(x.shape, result_dtype(dtype, out, x.dtype))]


def _plan(target: Target, x: Rows, out: Rows, scale: float, log: bool) -> Launch:
    types = {"T": x.dtype, "Out": out.dtype}
    return _KERNEL.launch(target, types, scale=scale, log=log, x=x, out=out)


def _reference(
    x: np.ndarray, out: np.ndarray | None, scale: float, log: bool, dtype: DType | None
) -> np.ndarray:
    return reference.softmax(x, scale=scale, log=log, dtype=result_dtype(dtype, out, x.dtype))


_KERNEL = RowKernel(
    "softmax.cu",
    "softmax",
    "float scale; bool log; Rows<const T> x; Rows<Out> out",
    combinations(T=FLOATS, Out=FLOATS),
    held=(2, 4, 8),
)
_OP = Op(
    _KERNEL.declaration,
    [Operand("x", row_axis=-1, in_place=True)],
    [Operand("out", row_axis=-1)],
    options={
        "scale": functools.partial(between, least=1e-30, most=1e30),
        "log": flag,
        "dtype": float_dtype_or_none,
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)
