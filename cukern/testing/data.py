"""Seeded random inputs."""

import ml_dtypes
import numpy as np

from cukern.geometry import product
from cukern.quantized import QuantizedArray
from cukern.quantized.formats import FORMATS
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
    if dtype.kind == "c":
        parts = random_values(kind, (*shape, 2), np.finfo(dtype).dtype, seed, scale)
        return parts.view(dtype).reshape(shape)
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
    """Random codes, scales and tables. A format ignores the options that it has no choice in."""
    rng, spec = np.random.default_rng(seed), FORMATS[format].spec(shape, block_size, nested)
    spec = spec._replace(nested_block_size=nested_block_size)
    return QuantizedArray.assemble(spec, dtype, spec.format.random_parts(spec, rng))
