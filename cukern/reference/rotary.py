import numpy as np


@np.errstate(all="ignore")
def rotary(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    positions: np.ndarray,
    *,
    interleaved: bool = False,
) -> np.ndarray:
    """(a cos - b sin, b cos + a sin) for each pair (a, b), with every step rounded to float32."""
    pairs = np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    positions = np.broadcast_to(positions, x.shape[:2])
    known = (positions >= 0) & (positions < len(cos))
    c, s = (table[positions[known], None].astype(np.float32) for table in (cos, sin))

    heads = x[known].astype(np.float32)
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * c - b * s, b * c + a * s
    result = np.full(x.shape, np.nan, x.dtype)
    result[known] = heads
    return result


def rotary_append(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    positions: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    *,
    interleaved: bool = False,
) -> np.ndarray:
    """rotary(q), after storing rotary(k) and v in the caches, at their positions."""
    cos, sin = cos[: k_cache.shape[1]], sin[: k_cache.shape[1]]
    positions = np.broadcast_to(positions, q.shape[:2])
    known = (positions >= 0) & (positions < len(cos))
    slots = known.nonzero()[0], positions[known]
    k_cache[slots] = rotary(k, cos, sin, positions, interleaved=interleaved)[known]
    v_cache[slots] = v[known]
    return rotary(q, cos, sin, positions, interleaved=interleaved)
