"""Mean pooling of packed sequences."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.heads import MAX_EXTENT, Indexes, require_starts
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand, result_dtype
from cukern.values import FLOATS, Array, DType, float_dtype_or_none, require_dtype


def segment_mean(
    x: Array,
    starts: Array,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Row i is the mean of x[starts[i] : starts[i + 1]], for x (tokens, width).

    It is computed in float32 and rounded once, to `dtype`: by default that of `out`, or else x's.
    An empty sequence gives zeros, and one whose starts are out of range or of order gives NaN.
    """
    return _OP.run([x, starts, out], (dtype,), stream)[0]


def _check(x: Layout, starts: Layout, out: Layout | None, dtype: DType | None) -> Outputs:
    require_dtype("x", x.dtype, *FLOATS)
    if len(x.shape) != 2 or x.shape[1] > MAX_EXTENT:
        raise wrong_value("x", f"shape (tokens, width), at most {MAX_EXTENT} wide", x.shape)
    require_starts(starts)
    return [((starts.size - 1, x.shape[1]), result_dtype(dtype, out, x.dtype))]


def _plan(x: Rows, starts: Indexes, out: Rows) -> Launch:
    column_blocks = ceil_div(x.columns, _LANES * per_vector(x.dtype))
    return _KERNEL.variant(T=x.dtype, Out=out.dtype).launch(
        grid=out.count * column_blocks,
        block=_LANES * _GROUPS,
        x=x,
        starts=starts,
        column_blocks=column_blocks,
        out=out,
    )


def _reference(
    x: np.ndarray, starts: np.ndarray, out: np.ndarray | None, dtype: DType | None
) -> np.ndarray:
    return reference.segment_mean(x, starts, dtype=result_dtype(dtype, out, x.dtype))


_LANES, _GROUPS = 8, 32  # kLanes, kGroups
_KERNEL = built_in(
    "segment_mean.cu",
    "segment_mean",
    "Rows<const T> x; Indexes starts; u32 column_blocks; Rows<Out> out",
    combinations(T=FLOATS, Out=FLOATS),
)
_OP = Op(
    _KERNEL,
    [Operand("x", row_axis=-1), Operand("starts", view=Indexes.of)],
    [Operand("out", row_axis=-1)],
    options={"dtype": float_dtype_or_none},
    check=_check,
    plan=_plan,
    reference=_reference,
)
