from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import ArrayLike, DTypeLike

from cukern.reference.resize import resize


@np.errstate(over="ignore")
def patchify(
    frames: np.ndarray | Sequence[np.ndarray],
    *,
    patch_size: int,
    mean: ArrayLike,
    std: ArrayLike,
    temporal_patch_size: int = 2,
    merge_size: int = 2,
    size: Any = None,
    order: str = "cthw",
    dtype: DTypeLike = bfloat16,
    pillow: str | None = None,
) -> tuple[np.ndarray, Any]:
    """(frames / 255 - mean) / std in float32, as a row for each patch; and the grid (t, h, w)."""

    def one(frames: np.ndarray, size: Any) -> tuple[np.ndarray, tuple[int, int, int]]:
        frames = frames if frames.ndim == 4 else frames[None]
        if size is not None:
            frames = resize(frames, (int(size[0]), int(size[1])), pillow)
        p, m, depth = int(patch_size), int(merge_size), int(temporal_patch_size)
        frames = np.concatenate([frames, *[frames[-1:]] * (-len(frames) % depth)])
        values = frames.astype(np.float32) / 255 - np.asarray(mean, np.float32)
        values = (values / np.asarray(std, np.float32)).astype(dtype)

        count, height, width, channels = values.shape
        t, h, w = count // depth, height // p, width // p
        values = values.reshape(t, depth, h // m, m, p, w // m, m, p, channels)
        within = {"cthw": (8, 1, 4, 7), "thwc": (1, 4, 7, 8)}[order]
        patches = np.ascontiguousarray(values.transpose(0, 2, 5, 3, 6, *within))
        return patches.reshape(t * h * w, channels * depth * p * p), (t, h, w)

    if isinstance(frames, np.ndarray):
        return one(frames, size)
    results = list(map(one, frames, each_size(size, len(frames))))
    return np.concatenate([patches for patches, _ in results]), [grid for _, grid in results]


def each_size(size: Any, count: int) -> list[Any]:
    """`size` is one for all the images, or a list with one for each."""
    size = size.tolist() if isinstance(size, np.ndarray) else size
    nested = (tuple, list, np.ndarray, type(None))
    if isinstance(size, tuple | list) and all(isinstance(each, nested) for each in size):
        return list(size)
    return [size] * count
