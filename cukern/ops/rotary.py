"""Rotary position embedding, alone and with an append to a KV cache."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.fusion import RMSNorm
from cukern.geometry import ceil_div, product, require
from cukern.ops import fused_norm
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.heads import (
    Heads,
    Indexes,
    Pages,
    require_cache,
    require_heads,
    require_indexes,
    require_values,
    slots_of,
)
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, FLOATS, Array, DType, Updated, flag, require_dtype


def rotary(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    *,
    interleaved: bool = False,
    norm: RMSNorm | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Each pair (a, b) of a head becomes (a cos - b sin, b cos + a sin), in float32, rounded once.

    `x` is (batch, tokens, heads, width), and `positions` (batch, tokens) or (tokens,). A token
    takes its position's row of the tables, which have a column for each pair: columns i and
    i + pairs, or if `interleaved` 2i and 2i + 1. Any further columns of a head are copied.
    A position outside the tables makes its token NaN. A `norm` applies to each head first. `out`
    may be `x`.
    """
    weight, option = fused_norm.split("norm", norm)
    return _ROTARY.run([x, cos, sin, positions, weight, out], (interleaved, option), stream)[0]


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
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """rotary(q). The same launch stores rotary(k) and v at `cache[sequence, position]`.

    The caches are (batch, slots, kv_heads, width), or with `pages` as `attention` takes them. The
    heads of v may be narrower. A position outside the caches or the tables stores nothing, and
    makes its token of q NaN. A sequence's positions must differ from one another. `q_norm` and
    `k_norm` apply to each head first.
    """
    q_weight, q_option = fused_norm.split("q_norm", q_norm)
    k_weight, k_option = fused_norm.split("k_norm", k_norm)
    arrays = [q, k, v, cos, sin, positions, pages, q_weight, k_weight, out, k_cache, v_cache]
    return _APPEND.run(arrays, (interleaved, q_option, k_option), stream)[0]


def _check_rotation(name: str, q: Layout, cos: Layout, sin: Layout, positions: Layout) -> Outputs:
    require_dtype(name, q.dtype, *FLOATS)
    require_heads(name, q)
    batch, tokens, _, width = q.shape
    require_dtype("cos", cos.dtype, FLOAT32, q.dtype)
    if len(cos.shape) != 2 or not 0 < 2 * cos.shape[1] <= width:
        expected = f"shape (positions, pairs), with 1 to {width // 2} pairs"
        raise wrong_value("cos", expected, cos.shape)
    require_dtype("sin", sin.dtype, cos.dtype)
    require("sin", cos.shape, sin.shape)
    require_indexes("positions", positions, (batch, tokens), (tokens,))
    return [(q.shape, q.dtype)]


def _check(x: Layout, cos: Layout, sin: Layout, positions: Layout, norm: RMSNorm | None) -> Outputs:
    result = _check_rotation("x", x, cos, sin, positions)
    fused_norm.check("norm", norm, x)
    return result


def _check_append(
    q: Layout,
    k: Layout,
    v: Layout,
    cos: Layout,
    sin: Layout,
    positions: Layout,
    pages: Layout | None,
    k_cache: Layout,
    q_norm: RMSNorm | None,
    k_norm: RMSNorm | None,
) -> Outputs:
    result = _check_rotation("q", q, cos, sin, positions)
    fused_norm.check("q_norm", q_norm, q)
    fused_norm.check("k_norm", k_norm, q)
    require_heads("k", k)
    (batch, tokens, _, width), kv_heads = q.shape, k.shape[2]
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
    positions: Indexes,
    out: Heads,
    interleaved: bool,
    norm: RMSNorm | None,
) -> Launch | list[Launch]:
    return _plan_append(
        x, None, None, cos, sin, positions, None, out, None, None, interleaved, norm, None
    )


def _plan_append(
    q: Heads,
    k: Heads | None,
    v: Heads | None,
    cos: Rows,
    sin: Rows,
    positions: Indexes,
    pages: Indexes | None,
    out: Heads,
    k_cache: Heads | None,
    v_cache: Heads | None,
    interleaved: bool,
    q_norm: RMSNorm | None,
    k_norm: RMSNorm | None,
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
    limit = min(cos.count, slots_of(k_cache, pages)) if k_cache else cos.count
    rotation = {"per_head": per_head, "heads": heads, "tokens": tokens, "threads": threads}
    rotation |= {
        "positions": limit,
        "run_pairs": run_pairs,
        "q_heads": q_heads,
        "kv_heads": kv_heads,
    }
    rotation |= {"width": width, "value_width": (v or q).shape[3], "pairs": cos.columns}
    variant = _KERNEL.variant(
        T=q.dtype, W=cos.dtype, kInterleaved=interleaved, kVectors=vectors, kNormed=normed
    )
    return variant.launch(
        grid=ceil_div(threads, _THREADS),
        block=_THREADS,
        rotation=rotation | {"pages": Pages.of(pages, k_cache)},
        positions=positions,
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
    """Divisor per_head, heads, tokens; i64 threads, positions;
    int run_pairs, q_heads, kv_heads, width, value_width, pairs; Pages pages""",
)
_THREADS = 256  # kThreads
_CHOICES = combinations(
    T=FLOATS, W=FLOATS, kInterleaved=(False, True), kVectors=(True, False), kNormed=(False, True)
)
_KERNEL = built_in(
    "rotary.cu",
    "rotary",
    """Rotation rotation; Indexes positions; Rows<const W> cos, sin;
    Heads<const T> q, k, v; Heads<T> out, k_cache, v_cache; RmsNorm<T> q_norm, k_norm""",
    [each for each in _CHOICES if each["W"] in (each["T"], FLOAT32)],
    optional=("k", "v", "k_cache", "v_cache", "q_norm", "k_norm"),
)
_ANGLES = [Operand("cos", -1), Operand("sin", -1), Operand("positions", view=Indexes.of)]
_OUT = Operand("out", view=Heads.of)
_ROTARY = Op(
    _KERNEL,
    [Operand("x", in_place=True, view=Heads.of), *_ANGLES, fused_norm.operand("norm")],
    [_OUT],
    options={"interleaved": flag, "norm": fused_norm.parse},
    check=_check,
    plan=_plan,
    reference=reference.rotary,
)
_APPEND = Op(
    _KERNEL,
    [
        *(Operand(name, in_place=name == "q", view=Heads.of) for name in "qkv"),
        *_ANGLES,
        Operand("pages", optional=True, view=Indexes.of),
        *map(fused_norm.operand, ("q_norm", "k_norm")),
    ],
    [_OUT, *(Operand(name, updated=True, view=Heads.of) for name in ("k_cache", "v_cache"))],
    options={"interleaved": flag, "q_norm": fused_norm.parse, "k_norm": fused_norm.parse},
    check=_check_append,
    plan=_plan_append,
    reference=reference.rotary_append,
)
