from collections.abc import Sequence

import numpy as np

from cukern.values import UINT8


def split_rows(
    words: np.ndarray, rows: int, order: Sequence[int], addend: int, paired: bool
) -> np.ndarray:
    """Field j of the word (r, c), after `addend`, is element (r * len(order) + order[j], c)."""
    bits, added = 32 // len(order), words.view(np.uint32) + np.uint32(addend)
    fields = [(added >> bits * order.index(i)).astype(UINT8) for i in range(len(order))]
    elements = np.stack(fields, axis=1).reshape(-1, words.shape[1])[:rows] & 2**bits - 1
    return np.asarray(elements[:, 0::2] | elements[:, 1::2] << 4 if paired else elements)
