"""The integers of GPTQ, AWQ and compressed-tensors: (code - zero point) * scale."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cukern.devices import download
from cukern.geometry import ceil_div, product
from cukern.quantized.formats.format import Part, Spec
from cukern.quantized.formats.grouped import Grouped, unpack_codes
from cukern.quantized.formats.tiling import Tiling
from cukern.values import FLOAT32, FLOATS, UINT8, UINT16

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray

MAX_SHUFFLED_GROUPS = 2**16 - 1  # in a row, so that the largest uint16 is no group's number


class Integers(Grouped):
    """Without `zeros`, every zero point is 2^(bits - 1). `groups` has each column's group, for a
    weight whose groups are shuffled. Each row's codes fill whole words of 32 bits.
    """

    part_names = ("codes", "scales", "zeros", "groups")
    struct = "Integers<kBits, kShuffled>"
    members = """const u8* codes; const void* scales; const u8* zeros; const u16* groups;
        Divisor columns; SmallDivisor group_size; u32 row_groups, scale_type"""

    def __init__(self, bits: int) -> None:
        self.name, self.bits = f"int{bits}_grouped", bits
        self.variants = [{"kBits": bits, "kShuffled": shuffled} for shuffled in (False, True)]

    def row_bytes(self, columns: int) -> int:
        return 4 * ceil_div(columns * self.bits, 32)

    def parts(self, spec: Spec) -> dict[str, Part]:
        rows, columns, groups = self.grid(spec)
        parts = {
            "codes": Part(product(rows, self.row_bytes(columns)), [UINT8]),
            "scales": Part(rows * groups, FLOATS),
            "zeros": Part(rows * groups, [UINT8], optional=True),
        }
        if groups <= MAX_SHUFFLED_GROUPS:
            parts["groups"] = Part(columns, [UINT16], optional=True, common=True)
        return parts

    def arguments(self, spec: Spec, parts: Mapping[str, Any]) -> dict[str, Any]:
        return {"kBits": self.bits, "kShuffled": bool(parts["groups"])} | self.grouping(spec, parts)

    def can_fetch(self, spec: Spec, parts: Mapping[str, Any], count: int) -> bool:
        columns, groups = spec.shape[-1], parts["groups"]
        unpadded = 8 * self.row_bytes(columns) == columns * self.bits
        aligned = not groups or groups.phase % (count * UINT16.itemsize) == 0
        return unpadded and aligned and super().can_fetch(spec, parts, count)

    def tiling(self, q: "QuantizedArray") -> Tiling | None:
        """A symmetric weight's file may have zero points all the same. Tiles do without those."""
        if q.parts["groups"] is not None:
            return None
        tiling = Tiling("integers", self.group_columns(q.spec))
        if (zeros := q.parts["zeros"]) is None:
            return tiling
        symmetric = (download(zeros) == 2 ** (self.bits - 1)).all()
        return tiling._replace(
            zero=None if symmetric else tiling.scale, replaced=("codes", "zeros")
        )

    def decode(self, q: "QuantizedArray") -> np.ndarray:
        rows, columns, groups = self.grid(q.spec)
        padded = 8 * self.row_bytes(columns) // self.bits
        codes = unpack_codes(q.codes, self.bits).reshape(rows, padded)[:, :columns]
        group = q.parts["groups"]
        group = np.arange(columns) // q.block_size if group is None else group

        def of_group(part: np.ndarray) -> np.ndarray:
            return part.reshape(rows, groups).astype(FLOAT32).take(group, axis=1, mode="clip")

        zeros = q.parts["zeros"]
        zero = np.float32(2 ** (self.bits - 1)) if zeros is None else of_group(zeros)
        values: np.ndarray = (codes - zero) * of_group(q.scales)
        values[:, group.astype(np.int64) >= groups] = np.nan
        return values.ravel()

    def random_parts(self, spec: Spec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        parts = super().random_parts(spec, rng)
        parts["scales"] = parts["scales"].astype(FLOATS[rng.integers(len(FLOATS))])
        parts["zeros"] >>= 8 - self.bits
        if "groups" in parts:
            parts["groups"] = (rng.permutation(spec.shape[-1]) // spec.block_size).astype(UINT16)
        needed = (name for name in parts if not spec.parts[name].optional or rng.integers(2))
        return {name: parts[name] for name in needed}


INT4_GROUPED, INT8_GROUPED = Integers(4), Integers(8)
