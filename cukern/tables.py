"""The formats, and the values that their codes stand for, as bitsandbytes has them."""

import numpy as np

from cukern.values import FLOAT32

BITS = {"nf4": 4, "fp4": 4, "dynamic8": 8, "int8": 8}

# Quantiles of a normal distribution, scaled to [-1, 1].
_NF4_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_FP4_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3)


def _dynamic8() -> np.ndarray:
    """Each of seven decades has twice the values of the one below: the middles of its equal parts.

    The edges are counted from the nearer end, which gives the bits of bitsandbytes.
    """
    low, decades = np.float32(0.1), []
    for decade in range(7):
        parts = 2**decade
        i, step = np.arange(parts + 1), float((1 - low) / parts)
        edges = np.where(2 * i < parts, low + step * i, 1 - step * (parts - i)).astype(FLOAT32)
        decades.append((edges[:-1] + edges[1:]) / 2 * np.float32(10.0 ** (decade - 6)))
    positive = np.concatenate(decades)
    return np.array([*-positive[::-1], 0, *positive, 1], FLOAT32)


TABLES = {
    "nf4": np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE], FLOAT32),
    "fp4": np.array(_FP4_TWELFTHS, FLOAT32) / 12,
    "dynamic8": _dynamic8(),
}
