"""Antialiased bicubic resizing, with the bytes of Pillow's."""

import functools
import importlib
import re

import numpy as np

FRACTION_BITS = 22


def resize(images: np.ndarray, size: tuple[int, int], pillow: str | None = None) -> np.ndarray:
    """uint8 (..., H, W, C) to (..., *size, C), an axis at a time, with bytes in between."""
    passes = [(-2, size[1]), (-3, size[0])]
    if height_first(images.shape[-3:-1], size, release_of(pillow)):
        passes.reverse()
    for axis, length in passes:
        if length != images.shape[axis]:
            images = np.moveaxis(_resample(np.moveaxis(images, axis, 0), length), 0, axis)
    return images


@functools.lru_cache
def release_of(pillow: str | None) -> tuple[int, ...]:
    """(major, minor). None stands for the Pillow that is installed, or 13 if there is none."""
    if pillow is None:
        try:
            pillow = str(importlib.import_module("PIL").__version__)
        except ImportError:
            return 13, 0
    return tuple(map(int, [*re.findall(r"\d+", pillow), "0"][:2]))


def height_first(source: tuple[int, ...], size: tuple[int, int], release: tuple[int, ...]) -> bool:
    """The order of the passes shows in the rounding, and Pillow has changed it twice."""
    (height, width), (new_height, new_width) = source, size
    if release >= (13, 0):
        return height - new_height > max(0, 2 * (width - new_width))
    return release >= (12, 2) and height > max(new_height, 100 * width)


def _resample(pixels: np.ndarray, size: int) -> np.ndarray:
    """Along the first axis."""
    pixels, result = np.ascontiguousarray(pixels), np.empty((size, *pixels.shape[1:]), np.uint8)
    scale = len(pixels) / size
    stretch = max(scale, 1)
    for i in range(size):
        centre = (i + 0.5) * scale
        first = max(int(centre - 2 * stretch + 0.5), 0)
        end = min(int(centre + 2 * stretch + 0.5), len(pixels))
        weights = _cubic(abs((np.arange(first, end) - centre + 0.5) * (1 / stretch)))
        weights = weights / weights.cumsum()[-1] * 2**FRACTION_BITS  # summed in order
        whole = np.trunc(weights + np.copysign(0.5, weights))
        sums = np.tensordot(whole, pixels[first:end], 1)  # of integers, so exact in any order
        result[i] = np.clip(np.floor(sums / 2**FRACTION_BITS + 0.5), 0, 255)
    return result


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys' kernel with a = -1/2."""
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return np.where(x < 1, near, np.where(x < 2, far, 0))
