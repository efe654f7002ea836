"""What a format tells QuantizedLinear, for it to keep a weight in tiles."""

from typing import Literal, NamedTuple

import numpy as np

from cukern.values import FLOAT32

WHOLE_ROW = 0
"""For a term that all of a row's columns share. Like their number, it is a multiple of any set."""

Levels = Literal["table", "integers", "e4m3", "plain"]


class Tiling(NamedTuple):
    """An element is (scale * sub_scale * level - minimum * zero) * gain.

    A level is a table's entry, an unsigned integer, or an E4M3 float, by the code; or a plain
    16-bit weight. Each of the four terms is given as the number of columns that share one, or None.
    A missing sub-scale is 1, and a missing minimum is the scale. An integer's missing zero is the
    middle of its range, or 1 if there is a minimum. The device struct gives the terms: see
    cuda_src/formats/tiling.cuh.
    """

    levels: Levels
    scale: int
    minimum: int | None = None
    zero: int | None = None
    sub_scale: int | None = None
    """An E4M3 float with a table, a signed byte with 6-bit integers, and otherwise six bits."""
    table: bytes = b""
    """In float32."""
    gain: float = 1
    run_on: int | None = None
    """The block size, if blocks run on from one row into the next."""
    in_float16: bool = False
    """Whether scales and minimums are float16, and the tiles keep them as they are."""
    header_bytes: int = 0
    """At the start of each block of codes, for the tiles to keep apart, as they are."""
    replaced: tuple[str, ...] = ("codes",)
    """The parts that the struct's restore() writes, so that a layer need not keep them."""


def with_table(table: np.ndarray, scale: int) -> Tiling:
    return Tiling("table", scale, table=table.astype(FLOAT32).tobytes())
