"""Rotary position embedding, alone and with an append to a KV cache."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, product, require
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
from cukern.values import FLOAT32, FLOATS, Array, Updated, flag, require_dtype


def rotary(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    *,
    interleaved: bool = False,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Each pair (a, b) of a head becomes (a cos - b sin, b cos + a sin), in float32, rounded once.

    `x` is (batch, tokens, heads, width), and `positions` (batch, tokens) or (tokens,). A token
    takes its position's row of the tables, which have a column for each pair: columns i and
    i + pairs, or if `interleaved` 2i and 2i + 1. Any further columns of a head are copied.
    A position outside the tables makes its token NaN. `out` may be `x`.
    """
    return _ROTARY.run([x, cos, sin, positions, out], (interleaved,), stream)[0]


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
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """rotary(q). The same launch stores rotary(k) and v at `cache[sequence, position]`.

    The caches are (batch, slots, kv_heads, width), or with `pages` as `attention` takes them. The
    heads of v may be narrower. A position outside the caches or the tables stores nothing, and
    makes its token of q NaN. A sequence's positions must differ from one another.
    """
    arrays = [q, k, v, cos, sin, positions, pages, out, k_cache, v_cache]
    return _APPEND.run(arrays, (interleaved,), stream)[0]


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


def _check_append(
    q: Layout,
    k: Layout,
    v: Layout,
    cos: Layout,
    sin: Layout,
    positions: Layout,
    pages: Layout | None,
    k_cache: Layout,
) -> Outputs:
    result = _check_rotation("q", q, cos, sin, positions)
    require_heads("k", k)
    (batch, tokens, _, width), kv_heads = q.shape, k.shape[2]
    outer = require_cache("k_cache", k_cache, pages, batch)
    for name, each in (("k", k), ("v", v)):
        require_dtype(name, each.dtype, q.dtype)
    require("k", (batch, tokens, kv_heads, width), k.shape)
    widths = width, require_values("v", v, k.shape[:3], width)
    return [*result, *(((*outer, kv_heads, each), q.dtype) for each in widths)]


def _plan(
    x: Heads, cos: Rows, sin: Rows, positions: Indexes, out: Heads, interleaved: bool
) -> Launch | list[Launch]:
    return _plan_append(x, None, None, cos, sin, positions, None, out, None, None, interleaved)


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
) -> Launch | list[Launch]:
    (batch, tokens, q_heads, width), kv_heads = q.shape, k.shape[2] if k else 0
    arrays: dict[str, Any] = {"q": q, "k": k, "v": v, "out": out}
    arrays |= {"k_cache": k_cache, "v_cache": v_cache}
    aligned = all(each.aligned for each in (cos, sin, *arrays.values()) if each)
    vectors = aligned and cos.columns % per_vector(q.dtype) == 0
    per_head = ceil_div(width, 2 * per_vector(q.dtype) if vectors else 2)
    heads = q_heads + 2 * kv_heads
    if not (threads := product(batch, tokens, heads, per_head)):
        return []
    limit = min(cos.count, slots_of(k_cache, pages)) if k_cache else cos.count
    rotation = {"per_head": per_head, "heads": heads, "tokens": tokens, "threads": threads}
    rotation |= {"positions": limit, "q_heads": q_heads, "kv_heads": kv_heads}
    rotation |= {"width": width, "value_width": (v or q).shape[3], "pairs": cos.columns}
    variant = _KERNEL.variant(T=q.dtype, W=cos.dtype, kInterleaved=interleaved, kVectors=vectors)
    return variant.launch(
        grid=ceil_div(threads, _THREADS),
        block=_THREADS,
        rotation=rotation | {"pages": Pages.of(pages, k_cache)},
        positions=positions,
        cos=cos,
        sin=sin,
        **arrays,
    )


declare_struct(
    "Rotation",
    """Divisor per_head, heads, tokens; i64 threads, positions;
    int q_heads, kv_heads, width, value_width, pairs; Pages pages""",
)
_THREADS = 256  # kThreads
_CHOICES = combinations(T=FLOATS, W=FLOATS, kInterleaved=(False, True), kVectors=(True, False))
_KERNEL = built_in(
    "rotary.cu",
    "rotary",
    """Rotation rotation; Indexes positions; Rows<const W> cos, sin;
    Heads<const T> q, k, v; Heads<T> out, k_cache, v_cache""",
    [each for each in _CHOICES if each["W"] in (each["T"], FLOAT32)],
    optional=("k", "v", "k_cache", "v_cache"),
)
_ANGLES = [Operand("cos", -1), Operand("sin", -1), Operand("positions", view=Indexes.of)]
_OUT = Operand("out", view=Heads.of)
_ROTARY = Op(
    _KERNEL,
    [Operand("x", in_place=True, view=Heads.of), *_ANGLES],
    [_OUT],
    options={"interleaved": flag},
    check=lambda x, cos, sin, positions: _check_rotation("x", x, cos, sin, positions),
    plan=_plan,
    reference=reference.rotary,
)
_APPEND = Op(
    _KERNEL,
    [
        *(Operand(name, in_place=name == "q", view=Heads.of) for name in "qkv"),
        *_ANGLES,
        Operand("pages", optional=True, view=Indexes.of),
    ],
    [_OUT, *(Operand(name, updated=True, view=Heads.of) for name in ("k_cache", "v_cache"))],
    options={"interleaved": flag},
    check=_check_append,
    plan=_plan_append,
    reference=reference.rotary_append,
)
