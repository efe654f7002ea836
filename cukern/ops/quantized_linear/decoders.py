"""The tile decoders of cuda_src/linear/decoders.cuh, and which weights each of them takes."""

from collections.abc import Sequence
from typing import NamedTuple

from cukern.quantized.formats.tiling import Levels
from cukern.runtime import cpp
from cukern.values import DType

_TABLE_BYTES = 32768  # TableCodes::kSharedBytes
_ANY = (128, 64, 32)  # each number of columns that can share a term in tiles


class Decoder(NamedTuple):
    """A tile decoder. For each term of a Tiling, it lists the group sizes that it can take."""

    name: str
    levels: Levels
    bits: int
    instructions: int
    """How many a warp issues for a tile and 8 bfloat16 tokens on Hopper, to rank schedules by."""
    scale: Sequence[int] = ()
    """With none, the weight's only scale is the row's factor."""
    minimum: Sequence[int] = ()
    zero: Sequence[int] = ()
    sub_scale: Sequence[int] = ()
    span: int = 1
    """kSpan: the tiles whose terms it takes at once."""
    straddles: bool = False
    """Whether a row of a tile may lie in two blocks, of 64 or more."""
    has_few_registers: bool = False
    """kFewRegisters: whether two of the mma kernel's largest blocks fit, for a single token."""

    @property
    def shared_bytes(self) -> int:
        return _TABLE_BYTES if self.levels == "table" else 0

    @property
    def has_e4m3(self) -> bool:
        """Whether its codes or its sub-scales are E4M3 floats."""
        return self.levels == "e4m3" or (self.levels == "table" and bool(self.sub_scale))

    def type_for(self, dtype: DType) -> str:
        return f"{self.name}Decoder<{cpp.spell(dtype)}>"


DECODERS = {  # the quickest first
    each.name: each
    for each in (
        Decoder("Table64", "table", 4, 67, scale=(64,), has_few_registers=True),
        Decoder("Table32", "table", 4, 71, scale=(32,), has_few_registers=True),
        Decoder("Straddling", "table", 4, 116, scale=(32,), straddles=True),
        Decoder("Table16", "table", 4, 78, sub_scale=(16,)),
        Decoder(
            "Int4", "integers", 4, 67, scale=(128,), zero=(128,), span=2, has_few_registers=True
        ),
        Decoder("Affine4", "integers", 4, 100, _ANY, _ANY, _ANY, sub_scale=(32,), span=2),
        Decoder("Affine5", "integers", 5, 117, _ANY, _ANY, _ANY, sub_scale=(32,), span=2),
        Decoder("Int6", "integers", 6, 104, scale=(128,), sub_scale=(16,), span=2),
        Decoder("Int8", "integers", 8, 71),
        Decoder("Affine8", "integers", 8, 113, scale=_ANY, zero=_ANY, span=2),
        Decoder("Fp8", "e4m3", 8, 92, scale=(64,)),
    )
}
PLAIN = Decoder("Plain", "plain", 16, 30)
"""For experts whose weights are plain 16-bit floats. No quantized format takes it."""
