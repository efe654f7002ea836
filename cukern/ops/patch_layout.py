"""Vision patches from channel-first to channel-last."""

from typing import Any

from ml_dtypes import bfloat16
from numpy.typing import DTypeLike

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, product
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.values import FLOATS, Array, DType, float_dtype, require_dtype


def patch_layout(
    x: Array, *, dtype: DTypeLike = bfloat16, out: Array | None = None, stream: Any = None
) -> Array:
    """(tokens, C, T, *area) to (tokens, T, *area, C), rounded to nearest even in `dtype`."""
    return _OP.run([x, out], (dtype,), stream)[0]


def _check(x: Layout, dtype: DType) -> Outputs:
    require_dtype("x", x.dtype, *FLOATS)
    if len(x.shape) < 3:
        raise wrong_value("x", "shape (tokens, C, T, *area)", x.shape)
    tokens, channels, *positions = x.shape
    return [((tokens, *positions, channels), dtype)]


def _plan(x: Rows, out: Rows, dtype: DType) -> Launch:
    _, channels, *positions = x.shape
    return _KERNEL.variant(In=x.dtype, Out=dtype).launch(
        grid=ceil_div(out.size, _THREADS * per_vector(dtype)),
        block=_THREADS,
        x=x,
        out=out,
        channels=channels,
        positions=product(*positions),
        vectored=out.vectored if per_vector(dtype) <= x.columns <= 2**30 else 0,
    )


_THREADS = 256  # kThreads
_KERNEL = built_in(
    "patch_layout.cu",
    "patch_layout",
    "Rows<const In> x; Rows<Out> out; Divisor channels; i64 positions, vectored",
    combinations(In=FLOATS, Out=FLOATS),
)
_OP = Op(
    _KERNEL,
    [Operand("x", row_axis=1)],
    [Operand("out", row_axis=1)],
    options={"dtype": float_dtype},
    check=_check,
    plan=_plan,
    reference=reference.patch_layout,
)
