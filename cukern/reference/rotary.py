from collections.abc import Sequence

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
    axes: Sequence[int] | None = None,
) -> np.ndarray:
    """(a cos - b sin, b cos + a sin) for each pair (a, b), with every step rounded to float32."""
    pairs = np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    positions = _coordinates(x, positions, axes)
    known = ((positions >= 0) & (positions < len(cos))).all(axis=-1)
    rows = positions[known][:, list(axes) if axes is not None else [0]]
    c, s = (table[rows, pairs][:, None].astype(np.float32) for table in (cos, sin))

    heads = normalized(x[known], norm).astype(np.float32)
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * c - b * s, b * c + a * s
    result = np.full(x.shape, np.nan, x.dtype)
    result[known], result[(positions < 0).any(axis=-1)] = heads, padding(x.dtype)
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
    axes: Sequence[int] | None = None,
    slots: np.ndarray | None = None,
) -> np.ndarray:
    """rotary(q), after storing rotary(k) and v in the caches, at their slots."""
    pages = np.arange(len(q))[:, None] if pages is None else pages
    page_size = k_cache.shape[1]
    slots = np.broadcast_to(positions if slots is None else slots, q.shape[:2]).astype(np.int64)
    in_cache = (slots >= 0) & (slots < pages.shape[1] * page_size)
    page = np.full(slots.shape, -1)
    page[in_cache] = pages[in_cache.nonzero()[0], slots[in_cache] // page_size]
    coordinates = _coordinates(q, positions, axes)
    in_tables = ((coordinates >= 0) & (coordinates < len(cos))).all(axis=-1)
    stored = in_tables & (page >= 0) & (page < len(k_cache))

    def turned(x: np.ndarray, norm: RMSNorm | None) -> np.ndarray:
        return rotary(x, cos, sin, positions, interleaved=interleaved, norm=norm, axes=axes)

    places = page[stored], slots[stored] % page_size
    k_cache[places], v_cache[places] = turned(k, k_norm)[stored], v[stored]
    result = turned(q, q_norm)
    result[~stored] = np.nan
    result[(slots < 0) | (coordinates < 0).any(axis=-1)] = padding(q.dtype)
    return result


def _coordinates(x: np.ndarray, positions: np.ndarray, axes: Sequence[int] | None) -> np.ndarray:
    """(batch, tokens, axes)."""
    positions = positions[..., None] if axes is None else positions
    return np.broadcast_to(positions, (*x.shape[:2], positions.shape[-1]))
