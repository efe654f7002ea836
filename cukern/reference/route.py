import numpy as np

from cukern.reference.softmax import softmax
from cukern.reference.top_k import top_k


@np.errstate(all="ignore")
def route(
    logits: np.ndarray, k: int, *, scoring: str = "softmax", normalize: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the `k` largest logits, in float64 and rounded to float32, and their indices.

    With `normalize` they are divided by their sum. That is a softmax of their logarithms.
    """
    wide = logits.astype(np.float64)
    _, experts = top_k(wide, k)
    logs = wide if scoring == "softmax" else -np.logaddexp(0, -wide)
    if normalize:
        weights = softmax(np.take_along_axis(logs, experts, axis=-1))
    else:
        scores = softmax(logs) if scoring == "softmax" else np.exp(logs)
        weights = np.take_along_axis(scores, experts, axis=-1)
    return weights.astype(np.float32), experts.astype(np.int32)
