"""What the formats share whose scales are for groups of columns, which never cross rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import ceil_div, integer, product
from cukern.quantized.formats.format import Format, Spec
from cukern.quantized.formats.tiling import WHOLE_ROW
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, UINT8

MAX_COLUMNS = 2**31 - 1  # a SmallDivisor finds a column's group
SCALE_TYPES = (FLOAT32, FLOAT16, BFLOAT16, UINT8)
"""In the order of ScaleType in cuda_src/formats/grouped.cuh. A byte is an E8M0 exponent."""


class Grid(NamedTuple):
    rows: int
    columns: int
    groups: int
    """In each row. The last may be short."""


class Grouped(Format):
    may_tile = True

    def grid(self, spec: Spec) -> Grid:
        if not spec.shape or spec.shape[-1] > MAX_COLUMNS:
            raise wrong_value("shape", f"rows of up to {MAX_COLUMNS} for {self.name}", spec.shape)
        size = integer("block_size", spec.block_size, 1, MAX_COLUMNS)
        return Grid(product(*spec.shape[:-1]), spec.shape[-1], ceil_div(spec.shape[-1], size))

    def group_columns(self, spec: Spec) -> int:
        """The columns that share a scale, as a Tiling takes them."""
        return spec.block_size if self.grid(spec).groups > 1 else WHOLE_ROW

    def grouping(self, spec: Spec, parts: Mapping[str, Any]) -> dict[str, int]:
        """The members by which a struct finds an element's scale, and reads it."""
        _, columns, groups = self.grid(spec)
        sizes = {"columns": columns, "group_size": spec.block_size, "row_groups": groups}
        return sizes | {"scale_type": SCALE_TYPES.index(parts["scales"].dtype)}


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each code of a flat array. The first of two is in the low nibble."""
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=-1).ravel()
