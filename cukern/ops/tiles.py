"""A weight into the tiles of cuda_src/tiles.cuh, and its codes back out of them."""

import math
import struct
from typing import Any, NamedTuple

from cukern.geometry import ceil_div
from cukern.ops import blockwise
from cukern.quantized import QuantizedArray
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Rows
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, INT8, UINT8, Array, DType, Shape

STRIP_ROWS, TILE_COLUMNS, SCALE_EXPONENT = 16, 64, 14
MAX_EXTENT = 2**30  # the copy engine's coordinates are int32, and run past the edges

_MOST_GROWTH = 1.15


class Tiles(NamedTuple):
    """The tiles of one weight. Its bytes are the kernels' struct of the same name."""

    rows: int
    columns: int
    scales: int
    """For each row of a tile: 1 or 2, or 0 for int8."""

    def __bytes__(self) -> bytes:
        return struct.pack("2I", self.scales, self.per_strip)

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, STRIP_ROWS)

    @property
    def per_strip(self) -> int:
        return ceil_div(self.columns, TILE_COLUMNS)

    @property
    def tile_bytes(self) -> int:
        return STRIP_ROWS * (TILE_COLUMNS // 2 + 2 * self.scales if self.scales else TILE_COLUMNS)

    @property
    def nbytes(self) -> int:
        return self.strips * self.per_strip * self.tile_bytes

    @property
    def code_bytes(self) -> int:
        """Before tiling."""
        return self.rows * self.columns // (2 if self.scales else 1)


def tiles_for(weight: QuantizedArray) -> Tiles | None:
    """None if the weight does not go into tiles, or would grow too much with their padding."""
    rows, columns = weight.shape
    if weight.format == "int8":
        if columns % 8:  # x's rows could not be whole 16-byte vectors
            return None
        tiles, factor_bytes = Tiles(rows, columns, 0), 0
    else:
        sharing = math.gcd(weight.block_size, columns, TILE_COLUMNS)
        if weight.format == "dynamic8" or sharing < TILE_COLUMNS // 2:
            return None
        tiles, factor_bytes = Tiles(rows, columns, TILE_COLUMNS // sharing), rows * FLOAT32.itemsize
    held = weight.nbytes - tiles.code_bytes + tiles.nbytes + factor_bytes
    fits = 0 < min(rows, columns) <= max(rows, columns) <= MAX_EXTENT
    return tiles if fits and held <= _MOST_GROWTH * weight.nbytes else None


def tile(weight: QuantizedArray, tiles: Tiles) -> tuple[Array, Array]:
    """The tiles' bytes, and each row's factor."""
    parts = [weight.codes, weight.scales, *(getattr(weight, name) for name in blockwise.NESTED)]
    sizes = (weight.block_size, weight.nested_block_size)
    tiled, factors = _TILE.run([*parts, None, None], (tiles, *sizes), None)
    return tiled, factors if tiles.scales else weight.scales


def untile(tiled: Array, tiles: Tiles) -> Array:
    return _UNTILE.run([tiled, None], (tiles,), None)[0]


def plan_untile(_: Target, tiled: Rows, codes: Rows, tiles: Tiles) -> Launch:
    return _UNTILE_CODES.variant().launch(tiled=tiled, codes=codes, **_geometry(tiles))


def code_dtype(tiles: Tiles) -> DType:
    return UINT8 if tiles.scales else INT8


def _check_tile(*arguments: Any) -> list[tuple[Shape, DType] | None]:
    tiles = arguments[-1][0]
    return [((tiles.nbytes,), UINT8), ((tiles.rows,), FLOAT32) if tiles.scales else None]


def _plan_tile(_: Target, codes: Rows, scales: Rows, *arguments: Any) -> list[Launch]:
    *nested, tiled, factors, (tiles, block_size, nested_block_size) = arguments
    launches = [_TILE_CODES.variant().launch(codes=codes, tiled=tiled, **_geometry(tiles))]
    if tiles.scales:
        launch = _TILE_SCALES.variant(Scale=scales.dtype).launch(
            scales=scales,
            **dict(zip(blockwise.NESTED, nested, strict=True)),
            **blockwise.sizes(block_size, nested_block_size),
            tiled=tiled,
            factors=factors,
            **_geometry(tiles),
        )
        launches.append(launch)
    return launches


def _geometry(tiles: Tiles) -> dict[str, Any]:
    """A warp for each row of every strip."""
    grid = tiles.strips * STRIP_ROWS * WARP // _THREADS
    sizes = {"tiles": tiles, "rows": tiles.rows, "columns": tiles.columns}
    return {"grid": grid, "block": _THREADS, **sizes}


_THREADS = 256  # kThreads
_SIZES = {"tiles": "Tiles", "rows": "i64", "columns": "u32"}
_TILE_CODES = built_in("tiles.cu", "tile_codes", {"codes": "const void*", "tiled": "u8*", **_SIZES})
_UNTILE_CODES = built_in(
    "tiles.cu", "untile_codes", {"tiled": "const u8*", "codes": "void*", **_SIZES}
)
_TILE_SCALES = built_in(
    "tiles.cu",
    "tile_scales",
    {
        "scales": "const Scale*",
        **dict.fromkeys(blockwise.NESTED, "const float*"),
        **blockwise.SIZES,
        "tiled": "u8*",
        "factors": "float*",
        **_SIZES,
    },
    variants=combinations(Scale=(FLOAT32, UINT8)),
    optional=blockwise.NESTED,
)
_TILE = Op(
    Signature(
        kernel=_TILE_CODES,
        inputs=[Operand(part, optional=True) for part in ("codes", "scales", *blockwise.NESTED)],
        outputs=[Operand("tiled"), Operand("factors")],
        settle=lambda *options: options,
        check=_check_tile,
        plan=_plan_tile,
        reference=None,
    )
)
_UNTILE = Op(
    Signature(
        kernel=_UNTILE_CODES,
        inputs=[Operand("tiled")],
        outputs=[Operand("codes")],
        settle=lambda tiles: tiles,
        check=lambda _tiled, _codes, tiles: [((tiles.code_bytes,), code_dtype(tiles))],
        plan=plan_untile,
        reference=None,
    )
)
