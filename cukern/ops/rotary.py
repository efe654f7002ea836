"""Rotary position embedding, alone and with an append to a KV cache."""

import struct
from typing import Any, NamedTuple

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, product, require
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.heads import Heads, Indexes, require_heads, require_indexes
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.parameters import encode_divisor
from cukern.runtime.signature import Operand, Signature
from cukern.values import FLOAT32, FLOATS, Array, DType, Shape, flag, require_dtype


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
    arrays = [x, None, None, cos, sin, positions, out, None, None]
    return _ROTARY.run(arrays, (interleaved,), stream)[0]


def rotary_append(
    q: Array,
    k: Array,
    v: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    k_cache: Array,
    v_cache: Array,
    *,
    interleaved: bool = False,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """rotary(q). The same launch stores rotary(k) and v at `cache[sequence, position]`.

    The caches are (batch, slots, kv_heads, width). A position outside them or the tables stores
    nothing, and makes its token of q NaN. A sequence's positions must differ from one another.
    """
    arrays = [q, k, v, cos, sin, positions, out, k_cache, v_cache]
    return _APPEND.run(arrays, (interleaved,), stream)[0]


def _check(*arguments: Any) -> list[tuple[Shape, DType] | None]:
    q, k, v, cos, sin, positions, _out, k_cache, _v_cache, _interleaved = arguments
    name = "q" if k else "x"
    require_dtype(name, q.dtype, *FLOATS)
    require_heads(name, q)
    batch, tokens, _, width = q.shape
    require_dtype("cos", cos.dtype, FLOAT32, q.dtype)
    if len(cos.shape) != 2 or not 0 < 2 * cos.shape[1] <= width:
        raise wrong_value(
            "cos", f"shape (positions, pairs), with 1 to {width // 2} pairs", cos.shape
        )
    require_dtype("sin", sin.dtype, cos.dtype)
    require("sin", cos.shape, sin.shape)
    require_indexes("positions", positions, (batch, tokens), (tokens,))
    cache = _check_append(q, k, v, k_cache) if k else None
    return [(q.shape, q.dtype), cache, cache]


def _check_append(q: Layout, k: Layout, v: Layout, k_cache: Layout) -> tuple[Shape, DType]:
    require_heads("k", k)
    require_heads("k_cache", k_cache, "slots")
    (batch, tokens, _, width), kv_heads = q.shape, k.shape[2]
    for name, each in (("k", k), ("v", v)):
        require_dtype(name, each.dtype, q.dtype)
        require(name, (batch, tokens, kv_heads, width), each.shape)
    return (batch, k_cache.shape[1], kv_heads, width), q.dtype


def _reference(*arguments: Any) -> list[Array]:
    q, k, v, *angles, _out, k_cache, v_cache, interleaved = arguments
    if k is None:
        return [reference.rotary(q, *angles, interleaved=interleaved), None, None]
    cos, sin, positions = angles
    turned = reference.rotary_append(
        q, k, v, cos, sin, positions, k_cache, v_cache, interleaved=interleaved
    )
    return [turned, k_cache, v_cache]


class Rotation(NamedTuple):
    """`Rotation` in rotary.cu."""

    per_head: int
    heads: int
    tokens: int
    threads: int
    positions: int
    q_heads: int
    kv_heads: int
    width: int
    pairs: int

    def __bytes__(self) -> bytes:
        divisors = b"".join(map(encode_divisor, self._fields, self[:3]))
        return divisors + struct.pack("2q4i", *self[3:])


def _plan(
    target: Target,
    q: Heads,
    k: Heads | None,
    v: Heads | None,
    cos: Rows,
    sin: Rows,
    positions: Indexes,
    out: Heads,
    k_cache: Heads | None,
    v_cache: Heads | None,
    interleaved: bool,
) -> Launch | list[Launch]:
    (batch, tokens, q_heads, width), kv_heads = q.shape, k.shape[2] if k else 0
    arrays: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "out": out,
        "k_cache": k_cache,
        "v_cache": v_cache,
    }
    aligned = all(each.aligned for each in (cos, sin, *arrays.values()) if each)
    vectors = aligned and cos.columns % per_vector(q.dtype) == 0
    per_head, heads = (
        ceil_div(width, 2 * per_vector(q.dtype) if vectors else 2),
        q_heads + 2 * kv_heads,
    )
    if not (threads := product(batch, tokens, heads, per_head)):
        return []
    limit = min(cos.number, k_cache.shape[1]) if k_cache else cos.number
    sizes = (per_head, heads, tokens, threads, limit, q_heads, kv_heads, width, cos.columns)
    return _KERNEL.variant(
        T=q.dtype, W=cos.dtype, kInterleaved=interleaved, kVectors=vectors
    ).launch(
        grid=ceil_div(threads, _THREADS),
        block=_THREADS,
        rotation=Rotation(*sizes),
        positions=positions,
        cos=cos,
        sin=sin,
        **arrays,
    )


def _op(append: bool) -> Op:
    inputs = [
        Operand("q" if append else "x", in_place=True, view=Heads.of),
        *(Operand(name, optional=not append, view=Heads.of) for name in ("k", "v")),
        *(Operand(name, row_axis=-1) for name in ("cos", "sin")),
        Operand("positions", view=Indexes.of),
    ]
    outputs = [
        Operand("out", view=Heads.of),
        *(Operand(name, updated=append, view=Heads.of) for name in ("k_cache", "v_cache")),
    ]
    return Op(Signature(_KERNEL, inputs, outputs, _settle, _check, _plan, _reference))


def _settle(interleaved: Any) -> bool:
    return flag("interleaved", interleaved)


_THREADS = 256  # kThreads
_KERNEL = built_in(
    "rotary.cu",
    "rotary",
    {
        "rotation": "Rotation",
        "positions": "Indexes",
        **dict.fromkeys(("cos", "sin"), "Rows<const W>"),
        **dict.fromkeys(("q", "k", "v"), "Heads<const T>"),
        **dict.fromkeys(("out", "k_cache", "v_cache"), "Heads<T>"),
    },
    variants=[
        choice
        for choice in combinations(
            T=FLOATS, W=FLOATS, kInterleaved=(False, True), kVectors=(True, False)
        )
        if choice["W"] in (choice["T"], FLOAT32)
    ],
    optional=("k", "v", "k_cache", "v_cache"),
    overlaps=True,
)
_ROTARY = _op(append=False)
_APPEND = _op(append=True)
