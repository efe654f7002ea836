"""What the tests of images share."""

import numpy as np
from PIL import Image

import cukern
from tests.support import get

CLIP = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
QWEN2 = {"patch_size": 14, **CLIP}
QWEN3 = {"patch_size": 16, "mean": (0.5,) * 3, "std": (0.5,) * 3}


def noise(*shape, seed=0):
    """Its left half is black and white, which makes the cubic overshoot."""
    pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    left = pixels[..., : shape[-2] // 2, :]
    left[...] = np.where(left < 128, 0, 255)
    return pixels


def resized(image, size, **options):
    """The bytes that patchify resizes one image to: each pixel is a patch of its own."""
    plain = {"patch_size": 1, "temporal_patch_size": 1, "merge_size": 1, "mean": 0, "std": 1}
    patches, _ = cukern.patchify(image, size=size, dtype=np.float32, **plain, **options)
    return np.rint(255 * get(patches)).astype(np.uint8).reshape(*size, -1)


def by_pillow(image, size):
    """RGB as it is, and any other number of channels one at a time."""
    if image.shape[-1] == 3:
        return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))
    planes = (Image.fromarray(image[..., c]) for c in range(image.shape[-1]))
    return np.dstack([plane.resize(size[::-1], Image.Resampling.BICUBIC) for plane in planes])
