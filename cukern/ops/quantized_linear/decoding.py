"""The powers of two that keep a tiled weight's terms, and their products, in a 16-bit type.

In float16 a decoded weight stays under 2^15, which leaves the most exponents below it. In bfloat16,
where x may be as large as any float32, it stays under 2, so that sums stay near x in size. The
epilogue's gain and each row's factor undo this. Weights whose terms are float16 keep their size.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from cukern.ops.quantized_linear.tiles import Tiles
from cukern.quantized.formats.tiling import WHOLE_ROW, Tiling
from cukern.runtime.structs import declare_struct
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, DType

TOP = 2.0**14
_EXPONENT, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF  # of a float32's bits
_E4M3_SIZE = {FLOAT16: 2.0**-8, BFLOAT16: 2.0**-120}  # what from_e4m3_bytes() makes of 1

declare_struct(
    "DecoderParams",
    "u16 table[16]; u32 unit, columns, block_size, pair_stride, within_pair; Tiles tiles",
)


@dataclass(frozen=True, eq=False)
class Decoding:
    """All that decides the values of a layer's tiles, but for the rows' factors.

    It is in the key of every call. So it compares by identity, and `decoding_of` makes it.
    """

    tiles: Tiles
    tiling: Tiling
    gate_rows: int = 0
    """If not 0, the weight is a stack of matrices that have so many gate rows, and then as many up
    rows. The tiles have the two kinds in turn."""

    @property
    def factor_mask(self) -> int:
        """The bits of a row's largest scale that are its factor: see tile_terms in tiles.cu.

        A power of two leaves float16 scales exact. Where a row has one scale, or few of float32,
        it is better to have the largest exact.
        """
        if self.tiling.in_float16:
            return 0
        few = self.tiling.scale == WHOLE_ROW or self.tiling.levels == "e4m3"
        return _MAGNITUDE if few else _EXPONENT

    @property
    def top(self) -> float:
        """The stored value of a scale that equals its row's factor.

        Where scales and minimums are stored as they are, it is the bound on them instead.
        """
        most_level = 2.0**self.tiles.bits if self.tiling.levels == "integers" else 1
        if self.tiling.in_float16:
            return 8 if self.tiling.sub_scale else 2 * TOP / most_level
        return TOP / most_level

    def in_type(self, dtype: DType) -> tuple[dict[str, Any], float]:
        """The DecoderParams that give Fragments of `dtype`, and the gain for the epilogue."""
        tiles, tiling = self.tiles, self.tiling
        has_e4m3, relative = tiles.decoder.has_e4m3, tiles.scale.mask and not tiling.in_float16
        size = (self.top if relative else 1) * (_E4M3_SIZE[dtype] if has_e4m3 else 1)
        unit, entries = 1.0, list[int]()
        if dtype == BFLOAT16 and (relative or tiling.table):
            unit = (_E4M3_SIZE[FLOAT16] / _E4M3_SIZE[BFLOAT16] if has_e4m3 else 1) / TOP
        if tiling.table:
            entries, multiple = _narrowed(tiling.table, dtype, unit * (1 if relative else TOP))
        params = {
            "table": entries,
            "unit": int(np.full(2, unit, BFLOAT16).view(np.uint32)[0]),
            "columns": tiles.columns,
            "block_size": tiling.run_on or 0,
            "pair_stride": tiles.columns * (1 if self.gate_rows else 2),
            "within_pair": tiles.columns * (self.gate_rows or 1) % 2**32,
            "tiles": tiles,
        }
        return params, tiling.gain / (size * (multiple if tiling.table else unit))


decoding_of = functools.lru_cache(maxsize=1024)(Decoding)


@functools.lru_cache(maxsize=64)
def _narrowed(table: bytes, dtype: DType, most: float) -> tuple[list[int], float]:
    """The bits in `dtype` of a float32 table times a multiplier, and that multiplier.

    Any will do that leaves no entry above `most`, since the gain undoes it. So take one that rounds
    well.
    """
    exact = np.frombuffer(table, FLOAT32).astype(np.float64)
    power = 2.0 ** np.ceil(np.log2(abs(exact).max() or 1))
    multiples = most / power * np.linspace(1, 0.5, 2048, endpoint=False)[:, None]
    rounded = (exact * multiples).astype(dtype)
    best = np.square(rounded.astype(np.float64) / multiples - exact).sum(axis=1).argmin()
    return rounded[best].view(np.uint16).tolist(), float(multiples[best, 0])
