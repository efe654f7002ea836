"""Attention over a KV cache."""

from collections.abc import Callable
from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import INT64_MAX, integer, product, require
from cukern.ops.attention import kernels, plans
from cukern.ops.attention.problem import Bias
from cukern.runtime.heads import (
    MAX_EXTENT,
    Heads,
    Indexes,
    require_cache,
    require_heads,
    require_indexes,
    require_starts,
    require_values,
    slots_of,
)
from cukern.runtime.layout import Layout, broadcasts
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.values import BOOL, FLOAT32, FLOATS, Array, Shape, between, flag, require_dtype


def attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
    starts: Array | None = None,
    pages: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """softmax(q kᵀ * scale) v, over the first `lengths[sequence]` slots of the cache, or all.

    `q` is (batch, tokens, heads, width), and `k` and `v` (batch, slots, kv_heads, width), where
    each KV head serves heads / kv_heads neighbouring heads. The heads of `v` may be narrower.
    `scale` is 1 / sqrt(width) by default. The queries are their sequence's last tokens.

    - `causal`: a query sees no key after its own.
    - `window`: a query sees only keys less than this far from its own.
    - `softcap`: scores become softcap * tanh(score / softcap), before any mask.
    - `sinks`, (heads,): a logit that joins each head's softmax, and has no value.
    - `mask`, broadcast to (batch, heads, tokens, slots): True where seen, or added to the scores.
    - `starts`, (sequences + 1,): a batch of one holds packed sequences, between these slots.
    - `pages`, (batch, n): each sequence's pages, in caches of (pages, page_size, kv_heads, width).

    A query that sees no key gives zeros. A length, a start or a page out of range gives NaN.
    """
    arrays = [q, k, v, lengths, sinks, mask, starts, pages, out]
    return _OP.run(arrays, (causal, scale, window, softcap), stream)[0]


def _between(least: float, most: float) -> Callable[[str, Any], float | None]:
    """The check of an optional number."""
    return lambda name, value: None if value is None else between(name, value, least, most)


def _window(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, 1, INT64_MAX)


def _check(
    q: Layout,
    k: Layout,
    v: Layout,
    lengths: Layout | None,
    sinks: Layout | None,
    mask: Layout | None,
    starts: Layout | None,
    pages: Layout | None,
) -> Outputs:
    require_dtype("q", q.dtype, *FLOATS)
    require_heads("q", q)
    batch, tokens, heads, width = q.shape
    outer, kv_heads = require_cache("k", k, pages, batch), k.shape[2]
    if not 0 < width <= kernels.MAX_WIDTH:
        raise wrong_value("q", f"heads of 1 to {kernels.MAX_WIDTH} columns", f"shape {q.shape}")
    for name, each in (("k", k), ("v", v)):
        require_dtype(name, each.dtype, q.dtype)
    require("k", (*outer, kv_heads, width), k.shape)
    value_width = require_values("v", v, k.shape[:3], width)
    if not kv_heads or heads % kv_heads:
        raise wrong_value("k", f"a number of heads that divides q's {heads}", kv_heads)
    if product(batch, tokens, heads) > 4 * MAX_EXTENT:
        raise wrong_value("q", f"at most {4 * MAX_EXTENT} heads in all", f"shape {q.shape}")
    if lengths:
        require_indexes("lengths", lengths, (batch,))
    if sinks:
        require_dtype("sinks", sinks.dtype, q.dtype, FLOAT32)
        require("sinks", (heads,), sinks.shape)
    if mask:
        require_dtype("mask", mask.dtype, BOOL, q.dtype, FLOAT32)
        _require_broadcast("mask", mask.shape, (batch, heads, tokens, slots_of(k, pages)))
    if starts:
        _check_starts(starts, batch, kv_heads)
    return [((batch, tokens, heads, value_width), q.dtype)]


def _require_broadcast(name: str, shape: Shape, whole: Shape) -> None:
    if not broadcasts(shape, whole):
        expected = f"a shape that broadcasts to (batch, heads, tokens, slots), here {whole}"
        raise wrong_value(name, expected, shape)


def _check_starts(starts: Layout, batch: int, kv_heads: int) -> None:
    require_starts(starts, MAX_EXTENT // kv_heads)
    if batch != 1:
        raise wrong_value("starts", "a batch of one, which holds all the sequences", batch)


_OP = Op(
    kernels.HOPPER[kernels.TENSOR_CORE_TYPES[0]],
    [
        Operand("q", view=Heads.of, suits=plans.can_address),
        *(Operand(name, view=Heads.of, suits=plans.can_stream) for name in ("k", "v")),
        Operand("lengths", optional=True, view=Indexes.of),
        *(Operand(name, optional=True, view=Bias.of) for name in ("sinks", "mask")),
        *(Operand(name, optional=True, view=Indexes.of) for name in ("starts", "pages")),
    ],
    [Operand("out", view=Heads.of, suits=plans.can_address)],
    options={
        "causal": flag,
        "scale": _between(1e-30, 1e30),
        "window": _window,
        "softcap": _between(1e-6, 1e6),
    },
    check=_check,
    plan=plans.plan,
    reference=reference.attention,
)
