from typing import Any

import numpy as np

from cukern.geometry import ceil_div, product
from cukern.quantized import NESTED_BLOCK_SIZE, QuantizedArray
from cukern.tables import BITS, TABLES

_SLAB = 2**20  # searchsorted gives 8 bytes an element, so it takes this many at a time


@np.errstate(all="ignore")
def quantize(
    x: np.ndarray, format: str = "nf4", *, block_size: int = 64, nested: bool = False
) -> QuantizedArray:
    """For each element, the code nearest to its share of its block's largest magnitude."""
    parts: dict[str, Any]
    if format == "int8":
        block_size = x.shape[-1]
        rows = x.astype(np.float32, order="C").reshape(product(*x.shape[:-1]), block_size)
        scales = _normalize(rows, top=127)
        parts = {"codes": np.rint(rows).astype(np.int8).ravel(), "scales": scales}
    else:
        codes, scales = _blockwise(x, format, block_size)
        parts = {"codes": codes, "scales": scales, "table": TABLES[format].copy()}
        if nested:
            offset = np.float32(_sum_in_pairs(np.nan_to_num(scales)) / max(scales.size, 1))
            centred = scales - offset
            parts["scales"], parts["nested_scales"] = _blockwise(
                centred, "dynamic8", NESTED_BLOCK_SIZE
            )
            parts["nested_table"] = TABLES["dynamic8"].copy()
            parts["nested_offset"] = np.array([offset])
    return QuantizedArray(
        format=format, shape=x.shape, dtype=x.dtype, block_size=block_size, **parts
    )


def _blockwise(x: np.ndarray, format: str, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the scales. Zeros fill the last block."""
    padded = np.zeros(ceil_div(x.size, block_size) * block_size, np.float32)
    padded[: x.size] = x.ravel()
    scales = _normalize(padded.reshape(-1, block_size), top=1)
    codes = _nearest(TABLES[format], padded)
    if BITS[format] == 4:
        codes = codes[0::2] << 4 | codes[1::2]
    return codes[: ceil_div(x.size * BITS[format], 8)], scales


def _normalize(blocks: np.ndarray, top: int) -> np.ndarray:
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


def _nearest(table: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A tie goes to the lower value, and of two codes for one value, to the first."""
    ascending, code_of = np.unique(table, return_index=True)
    midpoints = (ascending[:-1] + ascending[1:]) / 2
    slabs = np.split(values, range(_SLAB, values.size, _SLAB))
    return np.concatenate([code_of[midpoints.searchsorted(s)].astype(np.uint8) for s in slabs])


def _sum_in_pairs(values: np.ndarray) -> float:
    """Neighbours added in float64, then those sums, and so on. NumPy's own order is not fixed."""
    sums = values.astype(np.float64)
    while sums.size > 1:
        sums = np.append(sums, np.zeros(sums.size % 2))
        sums = sums[0::2] + sums[1::2]
    return float(sums.sum())
