"""RMS normalisation, alone and after a residual addition."""

from typing import Any, NamedTuple

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.runtime.driver import Target
from cukern.runtime.kernel import Kernel, Launch, combinations
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.toolchain.options import CUDA_SRC
from cukern.values import FLOAT32, FLOATS, Array, DType, Shape, finite, flag, require_dtype


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_shift: float = 0.0,
    cast_before_weight: bool = False,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """x / sqrt(mean(x², -1) + eps) * (weight + weight_shift), in float32, rounded once.

    `weight` has one value a column, in x's dtype or float32. `cast_before_weight` rounds the
    quotient to x's dtype first, as Llama does. `out` may be `x`.
    """
    normed, _ = _RMS_NORM(
        [x, None, weight, out, None],
        _options(weight, eps, weight_shift, cast_before_weight),
        stream,
        lambda: [
            reference.rms_norm(
                x, weight, eps=eps, weight_shift=weight_shift, cast_before_weight=cast_before_weight
            ),
            None,
        ],
    )
    return normed


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_shift: float = 0.0,
    cast_before_weight: bool = False,
    out: Array | None = None,
    residual_out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """(rms_norm(summed), summed), where summed is x + residual rounded to their dtype.

    `out` and `residual_out` may each be `x` or `residual`.
    """
    normed, summed = _ADD_RMS_NORM(
        [x, residual, weight, out, residual_out],
        _options(weight, eps, weight_shift, cast_before_weight),
        stream,
        lambda: reference.add_rms_norm(
            x,
            residual,
            weight,
            eps=eps,
            weight_shift=weight_shift,
            cast_before_weight=cast_before_weight,
        ),
    )
    return normed, summed


def _options(weight: Array, eps: float, shift: float, cast: bool) -> tuple[float, float, bool]:
    eps, shift = finite("eps", eps), finite("weight_shift", shift)
    if eps < 0:
        raise wrong_value("eps", "a number that is not negative", eps)
    if weight is None and shift:
        raise wrong_value("weight_shift", "0 when there is no weight to shift", shift)
    return eps, shift, flag("cast_before_weight", cast)


def _check(
    x: Layout, residual: Layout | None, weight: Layout | None, *_: object
) -> list[tuple[Shape, DType]]:
    require_dtype("x", x.dtype, *FLOATS)
    if not x.shape or not x.shape[-1]:
        raise wrong_value("x", "at least one column", f"shape {x.shape}")
    if residual:
        require("residual", x.shape, residual.shape)
        require_dtype("residual", residual.dtype, x.dtype)
    if weight:
        require("weight", x.shape[-1:], weight.shape)
        require_dtype("weight", weight.dtype, x.dtype, FLOAT32)
    return [(x.shape, x.dtype)] * (2 if residual else 1)


_WARP = 32
_MAX_THREADS = 512  # team::kMaxThreads
_MAX_BLOCKS = 8  # team::kMaxBlocks
_SHARED_BLOCK = 128  # threads in a block of several rows
_HELD_VECTORS = (2, 4, 8)


class Team(NamedTuple):
    """The threads that share a row: see cuda_src/team.cuh."""

    vectors: int
    """For each thread."""
    threads: int
    blocks: int = 1


def _team(target: Target, vectors: int) -> Team:
    """The team for a row of this many vectors. Nothing else decides it, so nor the row's bits."""
    if vectors <= 2 * _WARP:
        return Team(2, 1 << (ceil_div(vectors, 2) - 1).bit_length())
    each = 2 if vectors <= 2 * _MAX_THREADS else 4
    blocks = 1
    while target.has_clusters and blocks < _MAX_BLOCKS and vectors > each * _MAX_THREADS * blocks:
        blocks *= 2
    if vectors > each * _MAX_THREADS * blocks:
        each = max(8, ceil_div(vectors, _MAX_THREADS * blocks))
    return Team(each, _WARP * ceil_div(vectors, each * blocks * _WARP), blocks)


def _plan(
    target: Target,
    x: Rows,
    residual: Rows | None,
    weight: Rows | None,
    out: Rows,
    summed: Rows | None,
    eps: float,
    weight_shift: float,
    cast_before_weight: bool,
) -> Launch:
    team = _team(target, ceil_div(x.columns, per_vector(x.dtype)))
    types = {"T": x.dtype, "W": weight.dtype if weight else x.dtype, "kAdd": residual is not None}
    aligned = all(rows.aligned for rows in (x, residual, weight, out, summed) if rows)
    if aligned and team.vectors in _HELD_VECTORS:
        variant = _HELD.variant(**types, kVectors=team.vectors)
    else:
        variant = _STREAMED.variant(**types)
    rows_in_block = _SHARED_BLOCK // team.threads if team.threads <= _WARP else 1
    return variant.launch(
        grid=(ceil_div(x.number, rows_in_block), team.blocks),
        block=(team.threads, rows_in_block),
        cluster=(1, team.blocks),
        x=x,
        residual=residual,
        weight=weight,
        out=out,
        summed=summed,
        eps=eps,
        weight_shift=weight_shift if weight else 1.0,  # a missing weight reads as zeros
        cast_before_weight=cast_before_weight,
    )


def _declare(name: str, **more: tuple[int, ...]) -> Kernel:
    choices = combinations(T=FLOATS, W=FLOATS, kAdd=(False, True), **more)
    return Kernel(
        CUDA_SRC / "rms_norm.cu",
        name,
        {
            "x": "Rows<const T>",
            "residual": "Rows<const T>",
            "weight": "const W*",
            "out": "Rows<T>",
            "summed": "Rows<T>",
            "eps": "float",
            "weight_shift": "float",
            "cast_before_weight": "bool",
        },
        variants=[choice for choice in choices if choice["W"] in (choice["T"], FLOAT32)],
        optional=("residual", "weight", "summed"),
        overlaps=True,
    )


def _op(add: bool) -> Op:
    inputs = [
        Operand("x", row_axis=-1, in_place=True),
        Operand("residual", row_axis=-1, in_place=True, optional=not add),
        Operand("weight", optional=True),
    ]
    outputs = [Operand("out", row_axis=-1), Operand("residual_out", row_axis=-1)]
    return Op(Signature(inputs, outputs, _check, _plan))


_HELD = _declare("rms_norm_held", kVectors=_HELD_VECTORS)
_STREAMED = _declare("rms_norm_streamed")
_RMS_NORM = _op(add=False)
_ADD_RMS_NORM = _op(add=True)
