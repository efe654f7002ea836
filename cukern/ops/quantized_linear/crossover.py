"""From how many tokens a tiled layer is quicker by `dequantize` and cuBLAS than by the mma kernel.

That route moves seven times the bytes, and wins them back only where cuBLAS multiplies faster. This
is an estimate from data sheets: the kernel's own costs were measured on an H100 alone.
"""

import math

from cukern.ops.linear.product import STRIP_ROWS
from cukern.ops.quantized_linear.tiles import TILE_COLUMNS, Tiles
from cukern.runtime.target import Target

_CUBLAS_SHARE = 0.85  # of the peak
_DECODING_CLOCKS = 45 / 128  # that the kernel adds to its MMAs, for one tile and one token
_LAUNCH_CLOCKS = 8000  # of the route's two further kernels


def most_tokens(tiles: Tiles, target: Target) -> float:
    """The most that the tiled kernel should take. It may be infinite."""
    rates, weights = target.rates, STRIP_ROWS * TILE_COLUMNS  # of a tile
    by_mma = 2 * weights / rates.mma_flops + _DECODING_CLOCKS
    by_cublas = 2 * weights / (rates.peak_flops * _CUBLAS_SHARE)
    if target.has_wgmma or by_mma <= by_cublas:
        return math.inf
    # Codes are read and written out of their tiles, and read again. The weight is then written.
    moved = 3 * tiles.tile_bytes + 2 * weights
    own_tiles = tiles.strips * tiles.per_strip / target.processors
    return (moved / rates.memory_bytes + _LAUNCH_CLOCKS / own_tiles) / (by_mma - by_cublas)
