import numpy as np

_SCORES_AT_ONCE = 2**20


@np.errstate(all="ignore")
def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    lengths: np.ndarray | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
) -> np.ndarray:
    """softmax(q kᵀ * scale) v in float64, over the keys that each query sees."""
    (batch, tokens, heads, width), (_, slots, kv_heads, _) = q.shape, k.shape
    scale = width**-0.5 if scale is None else scale
    result = np.zeros(q.shape)
    for b, h in np.ndindex(batch, heads):
        length = slots if lengths is None else int(lengths[b])
        if not 0 <= length <= slots:
            result[b] = np.nan
            continue
        keys, values = (x[b, :length, h * kv_heads // heads].astype(np.float64) for x in (k, v))
        last = np.arange(length - tokens, length) if causal else np.full(tokens, length - 1)
        seeing, step = np.flatnonzero(last >= 0), max(_SCORES_AT_ONCE // max(length, 1), 1)
        for rows in np.split(seeing, range(step, len(seeing), step)):
            scores = q[b, rows, h].astype(np.float64) @ keys.T * scale
            scores[np.arange(length) > last[rows, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
            result[b, rows, h] = weights @ values / weights.sum(axis=1, keepdims=True)
    return result.astype(q.dtype)
