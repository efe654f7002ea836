"""Attention over a KV cache."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import product, require
from cukern.ops.attention import plans
from cukern.runtime.heads import MAX_EXTENT, Heads, Indexes, require_heads, require_indexes
from cukern.runtime.layout import Layout
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.values import FLOATS, Array, flag, real, require_dtype

_LEAST_SCALE, _MOST_SCALE = 1e-30, 1e30


def attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """softmax(q kᵀ * scale) v, over the first `lengths[sequence]` slots of the cache, or all.

    `q` is (batch, tokens, heads, width), and `k` and `v` (batch, slots, kv_heads, width), where
    each KV head serves heads / kv_heads neighbouring heads. `scale` is 1 / sqrt(width) by default.
    If `causal`, the queries are their sequence's last tokens, and see no key after their own.
    A query that sees no key gives zeros. A length outside the cache makes its sequence NaN.
    """
    return _OP.run([q, k, v, lengths, out], (causal, scale), stream)[0]


def _scale(name: str, value: Any) -> float | None:
    if value is not None and not _LEAST_SCALE <= real(name, value) <= _MOST_SCALE:
        raise wrong_value(name, f"a number from {_LEAST_SCALE} to {_MOST_SCALE}", value)
    return None if value is None else float(value)


def _check(q: Layout, k: Layout, v: Layout, lengths: Layout | None) -> Outputs:
    require_dtype("q", q.dtype, *FLOATS)
    require_heads("q", q)
    require_heads("k", k, "slots")
    (batch, tokens, heads, width), (_batch, slots, kv_heads, _width) = q.shape, k.shape
    if not 0 < width <= plans.MAX_WIDTH:
        raise wrong_value("q", f"heads of 1 to {plans.MAX_WIDTH} columns", f"shape {q.shape}")
    for name, each in (("k", k), ("v", v)):
        require_dtype(name, each.dtype, q.dtype)
        require(name, (batch, slots, kv_heads, width), each.shape)
    if not kv_heads or heads % kv_heads:
        raise wrong_value("k", f"a number of heads that divides q's {heads}", kv_heads)
    if product(batch, tokens, heads) > 4 * MAX_EXTENT:
        raise wrong_value("q", f"at most {4 * MAX_EXTENT} heads in all", f"shape {q.shape}")
    if lengths:
        require_indexes("lengths", lengths, (batch,))
    return [(q.shape, q.dtype)]


_OP = Op(
    plans.HOPPER,
    [
        Operand("q", view=Heads.of, suits=plans.can_address),
        *(Operand(name, view=Heads.of, suits=plans.can_stream) for name in ("k", "v")),
        Operand("lengths", optional=True, view=Indexes.of),
    ],
    [Operand("out", view=Heads.of, suits=plans.can_address)],
    options={"causal": flag, "scale": _scale},
    check=_check,
    plan=plans.plan,
    reference=reference.attention,
)
