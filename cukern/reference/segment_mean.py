import itertools

import numpy as np
from numpy.typing import DTypeLike


@np.errstate(all="ignore")
def segment_mean(
    x: np.ndarray, starts: np.ndarray, *, dtype: DTypeLike | None = None
) -> np.ndarray:
    """The mean of the rows from each start up to the next, in float64, rounded to `dtype`."""
    means = np.full((len(starts) - 1, x.shape[1]), np.nan)
    for sequence, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if 0 <= start <= end <= len(x):
            rows = x[start:end].astype(np.float64, order="C")
            means[sequence] = rows.sum(axis=0) / max(len(rows), 1)
    return means.astype(x.dtype if dtype is None else dtype)
