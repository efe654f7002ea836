import itertools
from collections.abc import Iterator

import numpy as np

from cukern.reference.rotary import padding

_SCORES_AT_ONCE = 2**19


@np.errstate(all="ignore")
def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    lengths: np.ndarray | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    starts: np.ndarray | None = None,
    pages: np.ndarray | None = None,
) -> np.ndarray:
    """softmax(q kᵀ * scale) v in float64, over the keys that each query sees."""
    if pages is not None:
        k, v = _gathered(k, pages, np.nan), _gathered(v, pages, 0)
    (batch, tokens, heads, width), (_, slots, kv_heads, _) = q.shape, k.shape
    scale = width**-0.5 if scale is None else scale
    sinks = np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64)
    mask = np.broadcast_to(True if mask is None else mask, (batch, heads, tokens, slots))

    result = np.full((batch, tokens, heads, v.shape[3]), np.nan)
    for b in range(batch):
        length = slots if lengths is None else int(lengths[b])
        if not 0 <= length <= slots:
            continue
        for rows, keys in _sequences(tokens, length, starts, slots):
            behind = (rows + length - tokens)[:, None] - keys
            seen = (behind >= 0) | (not causal)
            seen &= window is None or abs(behind) < window
            keys, seen = keys[seen.any(axis=0)], seen[:, seen.any(axis=0)]
            for h in range(heads):
                of_k, of_v = (x[b, keys, h * kv_heads // heads].astype(np.float64) for x in (k, v))
                scores = q[b, rows, h].astype(np.float64) @ of_k.T * scale
                if softcap is not None:
                    scores = softcap * np.tanh(scores / softcap)
                scores = _masked(scores, seen, mask[b, h][np.ix_(rows, keys)])
                result[b, rows, h] = _weighted_mean(of_v, scores, sinks[h])

    bits = f"u{q.itemsize}"
    result[q[..., 0].view(bits) == padding(q.dtype).view(bits)] = 0
    return result.astype(q.dtype)


def _gathered(cache: np.ndarray, pages: np.ndarray, missing: float) -> np.ndarray:
    """A paged cache as (batch, slots, kv_heads, width), with `missing` for a page that it lacks."""
    dense = np.full((*pages.shape, *cache.shape[1:]), missing, cache.dtype)
    exists = (pages >= 0) & (pages < len(cache))
    dense[exists] = cache[pages[exists]]
    return dense.reshape(len(pages), pages.shape[1] * cache.shape[1], *cache.shape[2:])


def _sequences(
    tokens: int, length: int, starts: np.ndarray | None, slots: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The tokens of each sequence, a few at a time, with its keys. Padding has no keys."""
    positions = np.arange(length - tokens, length)
    for first, end, has_keys in (
        [(-tokens, length, True)] if starts is None else _packed(starts, slots)
    ):
        rows = np.flatnonzero((first <= positions) & (positions < end))
        keys = np.arange(max(first, 0), min(end, length)) if has_keys else np.arange(0)
        step = max(_SCORES_AT_ONCE // max(len(keys), 1), 1)
        yield from ((rows[at : at + step], keys) for at in range(0, len(rows), step))


def _packed(starts: np.ndarray, slots: int) -> Iterator[tuple[float, float, bool]]:
    """The positions between each two neighbouring starts, and those before and after them all.

    It leaves out any beside a start that is outside the cache, or out of order with one inside.
    """
    inside = (starts >= 0) & (starts <= slots)
    largest_before = np.maximum.accumulate(np.where(inside, starts, 0))
    least_after = np.minimum.accumulate(np.where(inside, starts, slots)[::-1])[::-1]
    valid = inside & (largest_before == starts) & (starts == least_after)
    edges = [(-np.inf, True), *zip(starts.tolist(), valid, strict=True), (np.inf, True)]
    for (first, first_is_valid), (end, end_is_valid) in itertools.pairwise(edges):
        if first_is_valid and end_is_valid:
            yield first, end, bool(np.isfinite(end - first))


def _masked(scores: np.ndarray, seen: np.ndarray, mask: np.ndarray) -> np.ndarray:
    terms = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
    return np.where(seen & (terms != -np.inf), scores + terms, -np.inf)


def _weighted_mean(values: np.ndarray, scores: np.ndarray, sink: float) -> np.ndarray:
    """By the softmax of each row of scores and the sink. A row of -inf gives zeros."""
    largest = scores.max(axis=1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - largest)
    total = weights.sum(axis=1, keepdims=True) + np.exp(sink - largest)
    return np.where(largest == -np.inf, 0, weights @ values / total)
