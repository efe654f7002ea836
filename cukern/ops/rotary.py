"""Rotary position embedding, alone and with an append to a KV cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern import reference
from cukern.errors import wrong_type, wrong_value
from cukern.fusion import RMSNorm
from cukern.geometry import ceil_div, product, require
from cukern.ops import fused_norm
from cukern.runtime.declaration import Launch, built_in, mixed_precisions
from cukern.runtime.heads import (
    Heads,
    Indexes,
    Pages,
    require_cache,
    require_heads,
    require_indexes,
    require_values,
    slots_of,
    steps_of,
)
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, FLOATS, Array, DType, Updated, flag, require_dtype

_MOST_AXES, _MOST_PAIRS = 4, 256  # by Positions::axis_of_pairs


def rotary(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    *,
    interleaved: bool = False,
    norm: RMSNorm | None = None,
    axes: Sequence[int] | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Each pair (a, b) of a head becomes (a cos - b sin, b cos + a sin), in float32, rounded once.

    `x` is (batch, tokens, heads, width), and `positions` (batch, tokens) or (tokens,). A token
    takes its position's row of the tables, which have a column for each pair: columns i and
    i + pairs, or if `interleaved` 2i and 2i + 1. Any further columns of a head are copied.
    A position outside the tables makes its token NaN. A `norm` applies to each head first. `out`
    may be `x`.

    With `axes`, which has a number for each pair, `positions` gets a last axis of coordinates,
    and pair i takes its row by coordinate `axes[i]`.
    """
    weight, option = fused_norm.split("norm", norm)
    options = interleaved, option, _as_bytes(axes)
    return _ROTARY.run([x, cos, sin, positions, weight, out], options, stream)[0]


def rotary_append(
    q: Array,
    k: Array,
    v: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    k_cache: Updated,
    v_cache: Updated,
    *,
    interleaved: bool = False,
    pages: Array | None = None,
    q_norm: RMSNorm | None = None,
    k_norm: RMSNorm | None = None,
    axes: Sequence[int] | None = None,
    slots: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """rotary(q). The same launch stores rotary(k) and v at `cache[sequence, slot]`.

    The caches are (batch, slots, kv_heads, width), or with `pages` as `attention` takes them. The
    heads of v may be narrower. A token's slot is its position, unless `slots` is given, as it must
    be with `axes`. A slot outside the caches or a position outside the tables stores nothing, and
    makes its token of q NaN. A sequence's slots must differ from one another. `q_norm` and
    `k_norm` apply to each head first.
    """
    q_weight, q_option = fused_norm.split("q_norm", q_norm)
    k_weight, k_option = fused_norm.split("k_norm", k_norm)
    arrays = [q, k, v, cos, sin, positions, slots, pages, q_weight, k_weight, out, k_cache, v_cache]
    return _APPEND.run(arrays, (interleaved, q_option, k_option, _as_bytes(axes)), stream)[0]


def _as_bytes(axes: Sequence[int] | None) -> bytes | None:
    """Bytes are a quick key to the prepared calls, and only integers convert to them."""
    try:
        return None if axes is None else bytes(iter(axes))
    except TypeError:
        raise wrong_type("axes", "a sequence of integers, on the host", repr(axes)) from None
    except ValueError:
        raise wrong_value("axes", f"numbers from 0 to {_MOST_AXES - 1}", axes) from None


class _Positions(NamedTuple):
    """Indexes on up to three axes."""

    last_two: Indexes
    first_stride: int

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "_Positions | None":
        last_two, stride = Indexes.of(layout, slot), (0, 0, *steps_of(layout))[-3]
        return cls(last_two, stride) if last_two and stride % layout.dtype.itemsize == 0 else None

    def struct(self, axes: bytes | None) -> dict[str, Any]:
        indexes, batch_stride = self
        if not axes:
            by_token = indexes._replace(outer_stride=indexes.inner_stride, inner_stride=0)
            indexes, batch_stride = by_token, indexes.outer_stride
        words = [0] * (_MOST_PAIRS // 16)
        for pair, axis in enumerate(axes or b""):
            words[pair // 16] |= axis << pair % 16 * 2
        count = indexes.shape[-1] if axes else 1
        return {
            "of_sequence": indexes,
            "batch_stride": batch_stride,
            "axes": count,
            "axis_of_pairs": words,
        }


def _check_rotation(
    name: str, q: Layout, cos: Layout, sin: Layout, positions: Layout, axes: bytes | None
) -> Outputs:
    require_dtype(name, q.dtype, *FLOATS)
    require_heads(name, q)
    batch, tokens, _, width = q.shape
    require_dtype("cos", cos.dtype, FLOAT32, q.dtype)
    if len(cos.shape) != 2 or not 0 < 2 * cos.shape[1] <= width:
        expected = f"shape (positions, pairs), with 1 to {width // 2} pairs"
        raise wrong_value("cos", expected, cos.shape)
    require_dtype("sin", sin.dtype, cos.dtype)
    require("sin", cos.shape, sin.shape)
    last = () if axes is None else (_count_axes(axes, cos.shape[1], positions),)
    require_indexes("positions", positions, (batch, tokens, *last), (tokens, *last))
    return [(q.shape, q.dtype)]


def _count_axes(axes: bytes, pairs: int, positions: Layout) -> int:
    if len(axes) != pairs or pairs > _MOST_PAIRS:
        expected = f"a number for each of the {pairs} pairs, and at most {_MOST_PAIRS}"
        raise wrong_value("axes", expected, f"{len(axes)} numbers")
    if max(axes) >= _MOST_AXES:
        raise wrong_value("axes", f"numbers from 0 to {_MOST_AXES - 1}", max(axes))
    if not positions.shape or not max(axes) < positions.shape[-1] <= _MOST_AXES:
        expected = f"a last axis of {max(axes) + 1} to {_MOST_AXES} coordinates"
        raise wrong_value("positions", expected, f"shape {positions.shape}")
    return positions.shape[-1]


def _check(
    x: Layout, cos: Layout, sin: Layout, positions: Layout, norm: RMSNorm | None, axes: bytes | None
) -> Outputs:
    result = _check_rotation("x", x, cos, sin, positions, axes)
    fused_norm.check("norm", norm, x)
    return result


def _check_append(
    q: Layout,
    k: Layout,
    v: Layout,
    cos: Layout,
    sin: Layout,
    positions: Layout,
    slots: Layout | None,
    pages: Layout | None,
    k_cache: Layout,
    q_norm: RMSNorm | None,
    k_norm: RMSNorm | None,
    axes: bytes | None,
) -> Outputs:
    result = _check_rotation("q", q, cos, sin, positions, axes)
    fused_norm.check("q_norm", q_norm, q)
    fused_norm.check("k_norm", k_norm, q)
    require_heads("k", k)
    (batch, tokens, _, width), kv_heads = q.shape, k.shape[2]
    if slots:
        require_indexes("slots", slots, (batch, tokens), (tokens,))
    elif axes:
        raise wrong_type("slots", "an array, since the positions have several axes", None)
    outer = require_cache("k_cache", k_cache, pages, batch)
    for name, each in (("k", k), ("v", v)):
        require_dtype(name, each.dtype, q.dtype)
    require("k", (batch, tokens, kv_heads, width), k.shape)
    widths = width, require_values("v", v, k.shape[:3], width)
    return [*result, *(((*outer, kv_heads, each), q.dtype) for each in widths)]


def _plan(
    x: Heads,
    cos: Rows,
    sin: Rows,
    positions: _Positions,
    out: Heads,
    interleaved: bool,
    norm: RMSNorm | None,
    axes: bytes | None,
) -> Launch | list[Launch]:
    no_cache: dict[str, Any] = dict.fromkeys(
        ("k", "v", "slots", "pages", "k_cache", "v_cache", "k_norm")
    )
    angles: dict[str, Any] = {"cos": cos, "sin": sin, "positions": positions, "axes": axes}
    return _plan_append(x, out=out, interleaved=interleaved, q_norm=norm, **angles, **no_cache)


def _plan_append(
    q: Heads,
    k: Heads | None,
    v: Heads | None,
    cos: Rows,
    sin: Rows,
    positions: _Positions,
    slots: Indexes | None,
    pages: Indexes | None,
    out: Heads,
    k_cache: Heads | None,
    v_cache: Heads | None,
    interleaved: bool,
    q_norm: RMSNorm | None,
    k_norm: RMSNorm | None,
    axes: bytes | None,
) -> Launch | list[Launch]:
    (batch, tokens, q_heads, width), kv_heads = q.shape, k.shape[2] if k else 0
    arrays: dict[str, Any] = {"q": q, "k": k, "v": v, "out": out}
    arrays |= {"k_cache": k_cache, "v_cache": v_cache}
    aligned = all(each.aligned for each in (cos, sin, *arrays.values()) if each)
    vectors = aligned and cos.columns % per_vector(q.dtype) == 0
    run_pairs = ceil_div(width, 2 * per_vector(q.dtype) if vectors else 2)
    normed = bool(q_norm or k_norm)
    per_head = _team_size(width, q.dtype) if normed else run_pairs
    heads = q_heads + 2 * kv_heads
    if not (threads := product(batch, tokens, heads, per_head)):
        return []
    rotation = {"per_head": per_head, "heads": heads, "tokens": tokens, "threads": threads}
    rotation |= {
        "slots": slots_of(k_cache, pages) if k_cache else cos.count,
        "run_pairs": run_pairs,
        "q_heads": q_heads,
        "kv_heads": kv_heads,
    }
    rotation |= {"width": width, "value_width": (v or q).shape[3], "pairs": cos.columns}
    # Only the variants with vectors are quick enough to gain by leaving out kAxes.
    variant = _KERNEL.variant(
        T=q.dtype,
        W=cos.dtype,
        kInterleaved=interleaved,
        kVectors=vectors,
        kNormed=normed,
        kAxes=bool(axes) or not vectors,
    )
    return variant.launch(
        grid=ceil_div(threads, _THREADS),
        block=_THREADS,
        rotation=rotation | {"pages": Pages.of(pages, k_cache)},
        positions=positions.struct(axes),
        slots=slots,
        cos=cos,
        sin=sin,
        **arrays,
        q_norm=q_norm,
        k_norm=k_norm,
    )


def _team_size(width: int, dtype: DType) -> int:
    """For a head that is normalised. It decides the order of a sum, so no layout may change it."""
    return min(1 << (ceil_div(width, 2 * per_vector(dtype)) - 1).bit_length(), WARP)


declare_struct(
    "Rotation",
    """Divisor per_head, heads, tokens; i64 threads, slots;
    int run_pairs, q_heads, kv_heads, width, value_width, pairs; Pages pages""",
)
declare_struct(
    "Positions", "Indexes of_sequence; i64 batch_stride; int axes; u32 axis_of_pairs[16]"
)
_THREADS = 256  # kThreads
_CHOICES = mixed_precisions(
    kInterleaved=(False, True),
    kVectors=(True, False),
    kNormed=(False, True),
    kAxes=(False, True),
)
_KERNEL = built_in(
    "rotary.cu",
    "rotary",
    """Rotation rotation; Positions positions; Indexes slots; Rows<const W> cos, sin;
    Heads<const T> q, k, v; Heads<T> out, k_cache, v_cache; RmsNorm<T> q_norm, k_norm""",
    [each for each in _CHOICES if each["kVectors"] or each["kAxes"]],
    optional=("slots", "k", "v", "k_cache", "v_cache", "q_norm", "k_norm"),
)
_ANGLES = [Operand("cos", -1), Operand("sin", -1), Operand("positions", view=_Positions.of)]
_OUT = Operand("out", view=Heads.of)
_ROTARY = Op(
    _KERNEL,
    [Operand("x", in_place=True, view=Heads.of), *_ANGLES, fused_norm.operand("norm")],
    [_OUT],
    options={"interleaved": flag, "norm": fused_norm.parse, "axes": unchecked},
    check=_check,
    plan=_plan,
    reference=reference.rotary,
)
_APPEND = Op(
    _KERNEL,
    [
        *(Operand(name, in_place=name == "q", view=Heads.of) for name in "qkv"),
        *_ANGLES,
        *(Operand(name, optional=True, view=Indexes.of) for name in ("slots", "pages")),
        *map(fused_norm.operand, ("q_norm", "k_norm")),
    ],
    [_OUT, *(Operand(name, updated=True, view=Heads.of) for name in ("k_cache", "v_cache"))],
    options={
        "interleaved": flag,
        "q_norm": fused_norm.parse,
        "k_norm": fused_norm.parse,
        "axes": unchecked,
    },
    check=_check_append,
    plan=_plan_append,
    reference=reference.rotary_append,
)
