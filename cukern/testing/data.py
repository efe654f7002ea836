"""Seeded random inputs."""

from typing import Any

import numpy as np

from cukern.geometry import ceil_div, product
from cukern.quantized import QuantizedArray
from cukern.tables import BITS
from cukern.values import BFLOAT16, DType, Shape


def random_floats(shape: Shape, dtype: DType = BFLOAT16, seed: int = 0) -> np.ndarray:
    """Standard normal values."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def random_quantized(
    shape: Shape,
    format: str,
    *,
    block_size: int = 64,
    nested: bool = False,
    nested_block_size: int = 256,
    dtype: DType = BFLOAT16,
    seed: int = 0,
) -> QuantizedArray:
    """Random codes, scales and tables. int8 ignores `block_size` and `nested`."""
    rng, size = np.random.default_rng(seed), product(*shape)

    def codes(count: int) -> np.ndarray:
        return rng.integers(0, 256, count, np.uint8)

    def floats(count: int) -> np.ndarray:
        return rng.standard_normal(count, np.float32)

    parts: dict[str, Any]
    if format == "int8":
        block_size = shape[-1]
        parts = {"codes": codes(size).view(np.int8), "scales": floats(product(*shape[:-1]))}
    else:
        blocks = ceil_div(size, block_size)
        parts = {
            "codes": codes(ceil_div(size * BITS[format], 8)),
            "scales": codes(blocks) if nested else floats(blocks),
            "table": floats(2 ** BITS[format]),
        }
        if nested:
            parts["nested_scales"] = floats(ceil_div(blocks, nested_block_size))
            parts["nested_table"], parts["nested_offset"] = floats(256), floats(1)
    return QuantizedArray(
        format=format,
        shape=shape,
        dtype=dtype,
        block_size=block_size,
        nested_block_size=nested_block_size,
        **parts,
    )
