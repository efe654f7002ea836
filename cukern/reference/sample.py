from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_WORD = 2**32


@np.errstate(all="ignore")
def sample(
    logits: np.ndarray,
    seeds: np.ndarray,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
) -> np.ndarray:
    """For each row, the id with the largest quotient of its probability and its variate.

    The variates are exponential and independent, so each id wins with just its probability.
    """
    ids = np.empty(logits.shape[:-1], np.int64)
    floats = (np.asarray(each, np.float32) for each in (temperature, top_p, min_p))
    settings = [np.broadcast_to(each, ids.shape) for each in (top_k, *floats)]
    for row in np.ndindex(ids.shape):
        chances = probabilities(logits[row], *(each[row].item() for each in settings))
        scores = chances / variates(int(seeds[row]), len(chances))
        ids[row] = scores.argmax() if chances.any() else -1
    return ids


@np.errstate(all="ignore")
def probabilities(
    logits: np.ndarray, top_k: int, temperature: float, top_p: float, min_p: float
) -> np.ndarray:
    """Of one row's ids, in float64. They are all 0 if there is nothing to choose."""
    logits, weights = logits.astype(np.float64), np.zeros(len(logits))
    valid = 0 <= temperature < np.inf and top_k >= 0 and 0 <= top_p <= 1 and 0 <= min_p <= 1
    if not (valid and logits.max() > -np.inf):  # nor is NaN
        return weights
    if temperature == 0 or logits.max() == np.inf:
        weights[logits.argmax()] = 1
        return weights

    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < logits[order[top_k - 1]]] = 0
    if top_p < 1:
        weight_before = np.cumsum(weights[order[:-1]])
        weights[order[1:][weight_before >= top_p * weights.sum()]] = 0
    weights[weights < min_p] = 0
    return np.asarray(weights / weights.sum())


def variates(seed: int, count: int) -> np.ndarray:
    """Id i has word i % 4 for the counter (i // 4, 0, the seed's low word, its high word)."""
    indexes = np.arange((count + 3) // 4, dtype=np.uint64)
    words = philox([indexes, 0, seed % _WORD, seed // _WORD % _WORD], key=[0, 0])
    uniform = (np.stack(words, axis=-1).ravel()[:count] + 0.5) / _WORD
    return np.asarray(-np.log1p(-uniform))


def philox(counter: Sequence[Any], key: Sequence[int]) -> Sequence[Any]:
    """Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC11), on 32-bit words in wider integers."""
    for _ in range(10):
        high_0, low_0 = divmod(0xD2511F53 * counter[0], _WORD)
        high_2, low_2 = divmod(0xCD9E8D57 * counter[2], _WORD)
        counter = [high_2 ^ counter[1] ^ key[0], low_2, high_0 ^ counter[3] ^ key[1], low_0]
        key = [(key[0] + 0x9E3779B9) % _WORD, (key[1] + 0xBB67AE85) % _WORD]
    return counter
