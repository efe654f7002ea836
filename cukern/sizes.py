"""The size to give an image, from a budget of pixels."""

import math

from cukern.errors import wrong_value
from cukern.geometry import INT64_MAX, integer

MAX_SIDE = 2**24
"""Pillow passes an image's sides through float32, and the kernels count a line's bytes in int32."""


def fit_size(
    height: int,
    width: int,
    *,
    patch_size: int,
    min_pixels: int,
    max_pixels: int,
    merge_size: int = 2,
) -> tuple[int, int]:
    """The `size` for `patchify` that Qwen's image processors would pick.

    Each side goes to the nearest multiple of `patch_size * merge_size`. If that area is outside the
    budget, the image is scaled to just inside it instead. No side is ever zero.
    """
    height, width = integer("height", height, 1, MAX_SIDE), integer("width", width, 1, MAX_SIDE)
    unit = integer("patch_size", patch_size, 1, MAX_SIDE)
    unit *= integer("merge_size", merge_size, 1, MAX_SIDE)
    most = integer("max_pixels", max_pixels, 1, INT64_MAX)
    least = integer("min_pixels", min_pixels, 0, INT64_MAX)
    if least > most:
        raise wrong_value("min_pixels", f"at most max_pixels, {most}", least)

    down, across = round(height / unit), round(width / unit)
    if down * across * unit**2 > most:
        shrink = math.sqrt(height * width / most)
        down, across = (math.floor(side / shrink / unit) for side in (height, width))
    elif down * across * unit**2 < least:
        grow = math.sqrt(least / (height * width))
        down, across = (math.ceil(side * grow / unit) for side in (height, width))
    return max(down, 1) * unit, max(across, 1) * unit
