"""Vision patches from channel-first to channel-last."""

from typing import Any

from ml_dtypes import bfloat16
from numpy.typing import DTypeLike

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, product
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.values import FLOATS, Array, DType, Shape, float_dtype, require_dtype


def patch_layout(
    x: Array, *, dtype: DTypeLike = bfloat16, out: Array | None = None, stream: Any = None
) -> Array:
    """(tokens, C, T, *area) to (tokens, T, *area, C), rounded to nearest even in `dtype`."""
    return _OP.run([x, out], (dtype,), stream)[0]


def _check(x: Layout, out: Layout | None, dtype: DType) -> list[tuple[Shape, DType]]:
    require_dtype("x", x.dtype, *FLOATS)
    if len(x.shape) < 3:
        raise wrong_value("x", "shape (tokens, C, T, *area)", x.shape)
    tokens, channels, *positions = x.shape
    return [((tokens, *positions, channels), dtype)]


def _plan(target: Target, x: Rows, out: Rows, dtype: DType) -> Launch:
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
    {
        "x": "Rows<const In>",
        "out": "Rows<Out>",
        "channels": "Divisor",
        "positions": "i64",
        "vectored": "i64",
    },
    variants=combinations(In=FLOATS, Out=FLOATS),
    overlaps=True,
)
_OP = Op(
    Signature(
        kernel=_KERNEL,
        inputs=[Operand("x", row_axis=1)],
        outputs=[Operand("out", row_axis=1)],
        settle=lambda dtype: float_dtype("dtype", dtype),
        check=_check,
        plan=_plan,
        reference=lambda x, out, dtype: [reference.patch_layout(x, dtype=dtype)],
    )
)
