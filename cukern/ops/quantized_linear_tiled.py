"""QuantizedLinear on Hopper, for a weight in tiles and 16-bit x."""

import functools
from typing import Any, NamedTuple

import numpy as np

from cukern.geometry import integer
from cukern.ops.linear import check_input
from cukern.ops.schedule import BLOCKS, choose
from cukern.ops.tiles import MAX_EXTENT, SCALE_EXPONENT, TILE_COLUMNS, Tiles
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import Rows
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Signature
from cukern.runtime.tensor_map import TensorMap, can_map
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, DType, Shape


class Options(NamedTuple):
    tiles: Tiles
    table: bytes
    """Of its float32 entries; none for int8."""


class Table(NamedTuple):
    """A table in 16 bits, and what to multiply the sums by. Its bytes are the kernel's `Table`."""

    entries: bytes
    gain: float

    def __bytes__(self) -> bytes:
        return self.entries.ljust(32, b"\0")


@functools.lru_cache(maxsize=64)
def narrowed(table: bytes, dtype: DType) -> Table:
    """Any multiple of a table will do, since the gain undoes it. So take one that rounds well.

    In float16 an entry times a stored scale stays finite. In bfloat16, where x may be as large as
    any float32, it stays under 2.
    """
    if not table:
        return Table(b"", 1 / 127)
    exact = np.frombuffer(table, FLOAT32).astype(np.float64)
    top = 1 if dtype == FLOAT16 else 2.0**-SCALE_EXPONENT
    power = 2.0 ** np.ceil(np.log2(abs(exact).max() or 1))
    multiples = top / power * np.linspace(1, 0.5, 2048, endpoint=False)[:, None]
    rounded = (exact * multiples).astype(dtype)
    best = np.square(rounded.astype(np.float64) / multiples - exact).sum(axis=1).argmin()
    return Table(rounded[best].tobytes(), 2.0**-SCALE_EXPONENT / multiples[best, 0])


def _check(*arguments: Any) -> list[tuple[Shape, DType]]:
    *_weight, x, _out, (tiles, _table) = arguments
    return check_input(x, tiles.rows, tiles.columns)


def _plan(
    target: Target,
    tiled: Rows,
    factors: Rows,
    bias: Rows | None,
    x: Rows,
    out: Rows,
    options: Options,
) -> Launch:
    tiles, tokens = options.tiles, integer("rows of x", x.number, 1, MAX_EXTENT)
    schedule = choose(tiles, tokens, target.processors)
    cut, table = schedule.cut, narrowed(options.table, x.dtype)
    words = tiles.tile_bytes // 4
    return KERNEL.variant(
        T=x.dtype, kScales=tiles.scales, kTokens=cut.tokens, kSteps=cut.steps
    ).launch(
        grid=(cut.split, schedule.workers),
        cluster=cut.split,
        block=cut.threads,
        shared_bytes=schedule.shared_bytes,
        tiles=TensorMap(
            tiled.slot,
            itemsize=4,
            shape=(words, tiles.per_strip, tiles.strips),
            strides=(tiles.tile_bytes, tiles.tile_bytes * tiles.per_strip),
            box=(words, schedule.tiles_deep, cut.strips),
        ),
        x=TensorMap(
            x.slot,
            x.dtype.itemsize,
            shape=(x.columns, tokens),
            strides=(x.stride * x.dtype.itemsize,),
            box=(TILE_COLUMNS, cut.tokens),
            swizzled=True,
        ),
        table=table,
        factors=factors,
        gain=table.gain,
        bias=bias,
        out=out,
        schedule=schedule,
    )


KERNEL = built_in(
    "quantized_linear.cu",
    "quantized_linear_tiled",
    {
        "tiles": "TensorMap",
        "x": "TensorMap",
        "table": "Table",
        "factors": "const float*",
        "gain": "float",
        "bias": "const float*",
        "out": "Rows<T>",
        "schedule": "Schedule",
    },
    variants=[
        {"T": dtype, "kScales": scales, "kTokens": tokens, "kSteps": steps}
        for dtype in (BFLOAT16, FLOAT16)
        for scales in (1, 2, 0)
        for tokens, blocks in BLOCKS.items()
        for steps in sorted({steps for *_, steps in blocks})
    ],
    optional=("bias",),
    overlaps=True,
    specialized=True,
)
OP = Op(
    Signature(
        kernel=KERNEL,
        inputs=[
            Operand("weight"),
            Operand("weight.scales"),
            Operand("bias", optional=True),
            Operand("x", row_axis=-1, suits=can_map),
        ],
        outputs=[Operand("out", row_axis=-1, suits=lambda rows: not rows.jump)],
        settle=Options,
        check=_check,
        plan=_plan,
        reference=None,
    )
)
