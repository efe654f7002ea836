import numpy as np

from cukern.fusion import RMSNorm
from cukern.reference.rms_norm import normalized
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, DType

_PADDING_BITS = {BFLOAT16: 0x7FD5, FLOAT16: 0x7EA8, FLOAT32: 0x7FD50000}


def padding(dtype: DType) -> np.ndarray:
    """The NaN of a token at a negative position, by which `attention` knows it for padding.

    No arithmetic makes this payload, and a cast to a wider float keeps it.
    """
    if dtype not in _PADDING_BITS:
        return padding(FLOAT32).astype(dtype)
    return np.array(_PADDING_BITS[dtype], f"u{dtype.itemsize}").view(dtype)


@np.errstate(all="ignore")
def rotary(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    positions: np.ndarray,
    *,
    interleaved: bool = False,
    norm: RMSNorm | None = None,
) -> np.ndarray:
    """(a cos - b sin, b cos + a sin) for each pair (a, b), with every step rounded to float32."""
    pairs = np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    positions = np.broadcast_to(positions, x.shape[:2])
    known = (positions >= 0) & (positions < len(cos))
    c, s = (table[positions[known], None].astype(np.float32) for table in (cos, sin))

    heads = normalized(x[known], norm).astype(np.float32)
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * c - b * s, b * c + a * s
    result = np.full(x.shape, np.nan, x.dtype)
    result[known], result[positions < 0] = heads, padding(x.dtype)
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
    pages: np.ndarray | None = None,
    q_norm: RMSNorm | None = None,
    k_norm: RMSNorm | None = None,
) -> np.ndarray:
    """rotary(q), after storing rotary(k) and v in the caches, at their positions."""
    pages = np.arange(len(q))[:, None] if pages is None else pages
    page_size = k_cache.shape[1]
    cos, sin = (table[: pages.shape[1] * page_size] for table in (cos, sin))
    positions = np.broadcast_to(positions, q.shape[:2]).astype(np.int64)
    known = (positions >= 0) & (positions < len(cos))
    page = np.full(positions.shape, -1)
    page[known] = pages[known.nonzero()[0], positions[known] // page_size]
    stored = (page >= 0) & (page < len(k_cache))
    positions[known & ~stored] = len(cos)
    slots = page[stored], positions[stored] % page_size
    k_cache[slots] = rotary(k, cos, sin, positions, interleaved=interleaved, norm=k_norm)[stored]
    v_cache[slots] = v[stored]
    return rotary(q, cos, sin, positions, interleaved=interleaved, norm=q_norm)
