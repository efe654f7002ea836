import numpy as np


@np.errstate(all="ignore")
def top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `k` of a stable sort along the last axis: NaN, and then from the largest down."""
    wide = x.astype(np.float64)
    indices = np.lexsort((-wide, ~np.isnan(wide)))[..., :k].astype(np.int64, order="C")
    return np.take_along_axis(x, indices, axis=-1), indices
