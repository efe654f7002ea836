"""Random weights of the formats that cukern only reads, with the parts that usual files have."""

import functools

import numpy as np

from cukern import QuantizedArray
from cukern.testing.data import random_floats, random_quantized
from cukern.values import FLOAT16, FLOAT32, UINT8, UINT16, Shape

GROUP_SIZE = 128


@functools.lru_cache(maxsize=16)
def usual_weight(format: str, shape: Shape, shuffled: bool = False) -> QuantizedArray:
    """On the host."""
    q, rng = random_quantized(shape, format, block_size=GROUP_SIZE), np.random.default_rng(0)
    groups = (shape[0] * shape[1] // GROUP_SIZE,)
    if "zeros" in q.parts:
        zeros = rng.integers(0, 2**q.spec.format.bits, groups, UINT8)
        parts = {"scales": random_floats(groups, FLOAT16), "zeros": zeros}
        if shuffled:
            parts["groups"] = (rng.permutation(shape[1]) // GROUP_SIZE).astype(UINT16)
    elif "divisors" in q.parts:
        parts = {"scales": q.scales, "divisors": np.full(1, 7, FLOAT32)}
    elif q.spec.format.fixed_block_size:
        return q
    else:
        parts = {"scales": random_floats(groups, FLOAT32)}
    return q.with_parts({"codes": q.codes, **parts})
