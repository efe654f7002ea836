"""The layout of a weight in the tiles of cuda_src/linear/tiles.cuh. This is pure."""

from collections.abc import Mapping
from typing import NamedTuple

from cukern.geometry import ceil_div, log2
from cukern.ops.linear.product import STRIP_ROWS
from cukern.ops.quantized_linear.decoders import DECODERS, Decoder
from cukern.quantized.formats.format import Spec
from cukern.quantized.formats.tiling import WHOLE_ROW, Tiling
from cukern.runtime.layout import VECTOR_BYTES
from cukern.runtime.structs import declare_struct

TILE_COLUMNS = 64  # kTileColumns
LINE_BYTES = 2 * TILE_COLUMNS  # of one token of x, beside a tile
MAX_EXTENT = 2**30  # TMA's coordinates are int32, and run past the edges

_TERMS = ("scale", "minimum", "sub_scale", "zero")  # in the order of their Fields
_PAIR_COLUMNS = 2 * TILE_COLUMNS
_SIX_BITS = 63

declare_struct("Field", "u32 offset, log2_columns, mask, usual")
declare_struct(
    "Tiles",
    "u32 bits, tile_bytes, per_strip; bool for_table; Field scale, minimum, zero, sub_scale",
)


class Field(NamedTuple):
    offset: int
    log2_columns: int
    mask: int
    usual: int


class Tiles(NamedTuple):
    """The tiles of one weight."""

    rows: int
    columns: int
    decoder: Decoder
    tile_bytes: int
    scale: Field
    minimum: Field
    sub_scale: Field
    zero: Field

    @classmethod
    def of(cls, rows: int, columns: int, decoder: Decoder, sets: Mapping[str, int]) -> "Tiles":
        """`sets` has, for each term in the tiles, the columns that share one."""
        in_nibbles = sets.get("sub_scale") == 32
        entries = {  # the bytes of an entry, and the bits of a term
            "scale": (2, 0xFFFF),
            "minimum": (2, 0xFFFF),
            "sub_scale": (1, _SIX_BITS) if in_nibbles else (2, 0xFF),
            "zero": (1, _SIX_BITS if in_nibbles else 2**decoder.bits - 1),
        }
        usual = {"sub_scale": 1, "zero": 1 if "minimum" in sets else 2 ** (decoder.bits - 1)}
        fields, end = [], STRIP_ROWS * TILE_COLUMNS * decoder.bits // 8
        for term in _TERMS:
            if term in sets:
                size, mask = entries[term]
                covered = sets[term] * (2 if term == "sub_scale" else 1)
                fields.append(Field(end, log2(covered), mask, usual=0))
                end += STRIP_ROWS * TILE_COLUMNS * size // covered
            else:  # a decoder reads it all the same
                fields.append(Field(0, log2(_PAIR_COLUMNS), mask=0, usual=usual.get(term, 0)))
        return cls(rows, columns, decoder, VECTOR_BYTES * ceil_div(end, VECTOR_BYTES), *fields)

    @property
    def bits(self) -> int:
        return self.decoder.bits

    @property
    def for_table(self) -> bool:
        return self.decoder.levels == "table"

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, STRIP_ROWS)

    @property
    def per_strip(self) -> int:
        return ceil_div(self.columns, TILE_COLUMNS)

    @property
    def nbytes(self) -> int:
        return self.strips * self.per_strip * self.tile_bytes


def tiles_for(spec: Spec, tiling: Tiling) -> Tiles | None:
    """The layout for the quickest decoder that takes the weight, if any does."""
    rows, columns = spec.shape
    if not 0 < min(rows, columns) <= max(rows, columns) <= MAX_EXTENT:
        return None
    for decoder in DECODERS.values():
        same_codes = (decoder.levels, decoder.bits) == (tiling.levels, spec.format.bits)
        if same_codes and (sets := _sets(decoder, tiling, columns)) is not None:
            return Tiles.of(rows, columns, decoder, sets)
    return None


def _sets(decoder: Decoder, tiling: Tiling, columns: int) -> dict[str, int] | None:
    """For each term, the decoder's largest group size that divides the weight's; or else None."""
    shared = {term: each for term in _TERMS if (each := getattr(tiling, term)) is not None}
    if decoder.straddles:
        if not tiling.run_on or tiling.run_on % TILE_COLUMNS:
            return None
        shared["scale"] = tiling.run_on
    if not decoder.scale and shared.pop("scale") != WHOLE_ROW:
        return None
    in_pairs = ceil_div(columns, TILE_COLUMNS) % 2 == 0
    sets = {}
    for term, count in shared.items():
        sizes = [size for size in getattr(decoder, term) if size < _PAIR_COLUMNS or in_pairs]
        if not (fitting := [size for size in sizes if count % size == 0]):
            return None
        sets[term] = fitting[0]
    return sets
