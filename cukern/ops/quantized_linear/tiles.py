"""A weight into the tiles of cuda_src/linear/tiles.cuh, and its codes back out of them."""

import functools
from typing import Any, NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.linear import STRIP_ROWS
from cukern.ops.weight import Parts, WeightKernel, part_operands
from cukern.quantized import QuantizedArray
from cukern.quantized.formats import OWN
from cukern.quantized.formats.format import Format, Spec
from cukern.runtime import cpp
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import Rows
from cukern.runtime.op import Op, Outputs, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, Array, DType

TILE_COLUMNS = 64  # kTileColumns
LINE_BYTES = 2 * TILE_COLUMNS  # of one token of x, beside a tile
MAX_EXTENT = 2**30  # TMA's coordinates are int32, and run past the edges

_MOST_GROWTH = 1.15


class Decoder(NamedTuple):
    """A tile decoder of cuda_src/linear/decoders.cuh."""

    codes: str
    """What a format's `tile_decoder` calls it."""
    template: str
    bits: int
    scale_sets: int
    """In each tile. With none, the weight's own scales are the rows' factors."""
    shared_bytes: int
    column_granule: int
    block_granule: int
    """What K and the block size must be multiples of."""

    def type_for(self, dtype: DType) -> str:
        return self.template.format(cpp.spell(dtype))

    def suits(self, weight: QuantizedArray) -> bool:
        ragged = weight.shape[1] % self.column_granule or weight.block_size % self.block_granule
        return self.codes == weight.spec.format.tile_decoder and not ragged


DECODERS = [  # the quickest first
    Decoder("table", "TableDecoder<{}, 1>", 4, 1, 32768, column_granule=64, block_granule=64),
    Decoder("table", "TableDecoder<{}, 2>", 4, 2, 32768, column_granule=32, block_granule=32),
    Decoder("table", "StraddlingDecoder<{}>", 4, 2, 32768, column_granule=1, block_granule=64),
    Decoder("int8", "Int8Decoder<{}>", 8, 0, 0, column_granule=1, block_granule=1),
]


class Tiles(NamedTuple):
    """The tiles of one weight."""

    rows: int
    columns: int
    decoder: Decoder

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, STRIP_ROWS)

    @property
    def per_strip(self) -> int:
        return ceil_div(self.columns, TILE_COLUMNS)

    @property
    def tile_bytes(self) -> int:
        return STRIP_ROWS * (TILE_COLUMNS * self.decoder.bits // 8 + 2 * self.decoder.scale_sets)

    @property
    def nbytes(self) -> int:
        return self.strips * self.per_strip * self.tile_bytes

    @property
    def code_bytes(self) -> int:
        """Before tiling."""
        return ceil_div(self.rows * self.columns * self.decoder.bits, 8)

    @property
    def members(self) -> dict[str, int]:
        """Those of the kernels' struct."""
        codes = {"bits": self.decoder.bits, "scale_sets": self.decoder.scale_sets}
        return codes | {"tile_bytes": self.tile_bytes, "per_strip": self.per_strip}


def tiles_for(weight: QuantizedArray) -> Tiles | None:
    """None if the weight does not go into tiles, or would grow too much with their padding."""
    rows, columns = weight.shape
    if not (suited := [decoder for decoder in DECODERS if decoder.suits(weight)]):
        return None
    tiles = Tiles(rows, columns, suited[0])
    factor_bytes = rows * FLOAT32.itemsize * bool(tiles.decoder.scale_sets)
    held = weight.nbytes - tiles.code_bytes + tiles.nbytes + factor_bytes
    fits = 0 < min(rows, columns) <= max(rows, columns) <= MAX_EXTENT
    return tiles if fits and held <= _MOST_GROWTH * weight.nbytes else None


def tile(weight: QuantizedArray, tiles: Tiles) -> tuple[Array, Array]:
    """The tiles' bytes, in the dtype of the codes; and each row's factor."""
    arrays = [*weight.parts.values(), None, None]
    tiled, factors = _tile_op(weight.spec.format).run(arrays, (weight.spec, tiles), None)
    return tiled, weight.scales if factors is None else factors


def untile(tiled: Array, tiles: Tiles) -> Array:
    return _UNTILE.run([tiled, None], (tiles,), None)[0]


def plan_untile(tiled: Rows, codes: Rows, tiles: Tiles) -> Launch:
    return _UNTILE_CODES.variant().launch(tiled=tiled, codes=codes, **_geometry(tiles))


def _check_tile(weight: Parts, tiles: Tiles) -> Outputs:
    factors = ((tiles.rows,), FLOAT32) if tiles.decoder.scale_sets else None
    return [((tiles.nbytes,), weight["codes"].dtype), factors]


def _plan_tile(
    weight: Parts, tiled: Rows, factors: Rows | None, spec: Spec, tiles: Tiles
) -> list[Launch]:
    common = {"tiled": tiled, **_geometry(tiles)}
    scales = [_TILE_SCALES.launch(spec, weight, factors=factors, **common)] if factors else []
    return [_TILE_CODES.variant().launch(codes=weight["codes"], **common), *scales]


@functools.cache
def _tile_op(format: Format) -> Op:
    inputs, outputs = part_operands("weight", format), [Operand("tiled"), Operand("factors")]
    options = {"spec": unchecked, "tiles": unchecked}
    return Op(_TILE_CODES, inputs, outputs, options=options, check=_check_tile, plan=_plan_tile)


def _geometry(tiles: Tiles) -> dict[str, Any]:
    """A warp for each row of every strip."""
    grid = tiles.strips * STRIP_ROWS * WARP // _THREADS
    sizes = {"tiles": tiles.members, "rows": tiles.rows, "columns": tiles.columns}
    return {"grid": grid, "block": _THREADS, **sizes}


declare_struct("Tiles", "u32 bits, scale_sets, tile_bytes, per_strip")
_FILE, _THREADS = "linear/tiles.cu", 256  # kThreads
_SIZES = "Tiles tiles; i64 rows; u32 columns"
_built_in = functools.partial(built_in, _FILE, overlaps=False)
_TILE_CODES = _built_in("tile_codes", f"const void* codes; void* tiled; {_SIZES}")
_UNTILE_CODES = _built_in("untile_codes", f"const void* tiled; void* codes; {_SIZES}")
_TILE_SCALES = WeightKernel(
    _FILE,
    "tile_scales",
    f"u8* tiled; float* factors; {_SIZES}",
    formats=[f for f in OWN for d in DECODERS if d.codes == f.tile_decoder and d.scale_sets],
    overlaps=False,
)
_UNTILE = Op(
    _UNTILE_CODES,
    [Operand("tiled")],
    [Operand("codes")],
    options={"tiles": unchecked},
    check=lambda tiled, tiles: [((tiles.code_bytes,), tiled.dtype)],
    plan=plan_untile,
)
