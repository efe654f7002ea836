"""Seeded random inputs."""

from typing import Any

import ml_dtypes
import numpy as np

from cukern.geometry import ceil_div, product
from cukern.quantized import QuantizedArray
from cukern.tables import BITS
from cukern.values import BFLOAT16, DType, Shape

INTEGER_KINDS = ("normal", "positive", "integers", "bits")
FLOAT_KINDS = ("normal", "positive", "integers", "wide", "special", "extreme", "bits")


def random_floats(shape: Shape, dtype: DType = BFLOAT16, seed: int = 0) -> np.ndarray:
    """Standard normal values."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def random_bits(shape: Shape, dtype: DType, seed: int = 0) -> np.ndarray:
    """Every value that the dtype has: subnormals, infinities and NaNs too."""
    size = product(*shape, dtype.itemsize)
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


@np.errstate(all="ignore")
def random_values(kind: str, shape: Shape, dtype: DType, seed: int, scale: float = 1) -> np.ndarray:
    """`kind` is one of FLOAT_KINDS, which docs/testing.md describes."""
    if kind == "bits":
        return random_bits(shape, dtype, seed)
    rng, size = np.random.default_rng(seed), product(*shape)
    wide = np.float64 if dtype == np.float64 else np.float32
    values: np.ndarray
    if kind == "positive":
        values = rng.random(size, wide) + 0.5
    elif kind == "integers":
        values = rng.integers(-8, 9, size).astype(wide)
    else:
        values = rng.standard_normal(size, wide)
    if kind == "wide":
        reach = min(ml_dtypes.finfo(dtype).maxexp // 3, 20)
        values = np.ldexp(values, rng.integers(-reach, reach + 1, size, np.int32))
    values *= scale
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = np.rint(values if limits.min else abs(values)).astype(np.float64)
        values = values.clip(limits.min, np.nextafter(limits.max + 1.0, 0))
    values = values.astype(dtype)
    if kind in ("special", "extreme") and size:
        # So few that most rows have none, and a sum over them is still a test. Ends hide faults.
        pool = np.array([0, np.inf, np.nan], dtype) if kind == "special" else _extremes(dtype)
        places = [0, size - 1, *rng.integers(0, size, 2 + size // 4096)]
        chosen = rng.choice(places, 1 + rng.integers(len(places)), replace=False)
        values[chosen] = rng.choice(np.concatenate([pool, -pool]), chosen.size)
    return values.reshape(shape)


def _extremes(dtype: DType) -> np.ndarray:
    info = ml_dtypes.finfo(dtype)
    least, normal = float(info.smallest_subnormal), float(info.smallest_normal)
    ties = [1 + odd * 2.0**-bits for bits in (8, 11) for odd in (1, 3)]  # in bfloat16 and float16
    return np.array([float(info.max), normal, normal - least, least, *ties]).astype(dtype)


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
