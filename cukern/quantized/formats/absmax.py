"""What bitsandbytes' formats share. cukern can quantize to these."""

import abc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cukern.quantized.formats.format import Format, Spec

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray


class Absmax(Format):
    """An element is its code's value times the scale of its block: the largest magnitude there."""

    @abc.abstractmethod
    def encode(self, x: np.ndarray, spec: Spec) -> dict[str, np.ndarray]:
        """The parts for `x`."""

    def joined_spec(self, arrays: Sequence["QuantizedArray"]) -> Spec:
        """With the largest block size at which no block has two scales."""
        sizes = [*(q.block_size for q in arrays), *(math.prod(q.shape) for q in arrays[:-1])]
        shape = (sum(q.shape[0] for q in arrays), *arrays[0].shape[1:])
        return Spec(self, shape, math.gcd(*sizes))


def scaled(values: np.ndarray, scales: np.ndarray, block_size: int) -> np.ndarray:
    return np.asarray(values * np.repeat(scales, block_size)[: values.size])


def normalize(blocks: np.ndarray, top: int) -> np.ndarray:
    """Multiply each block, in place, by top / its largest magnitude; and give those magnitudes.

    A block with a NaN or an infinity becomes zeros, with the scale NaN.
    """
    scales = np.abs(blocks).max(axis=1, initial=0)
    scales[~np.isfinite(scales)] = np.nan
    # This is exact, and lifts a tiny scale to where its reciprocal cannot overflow.
    boost = np.where(scales < 2.0**-100, np.float32(2**64), np.float32(1))
    blocks *= boost[:, None]
    blocks *= (1 / (scales * boost) * top)[:, None]
    blocks[~(scales > 0)] = 0
    return np.asarray(scales)
