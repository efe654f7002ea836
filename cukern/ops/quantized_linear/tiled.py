"""QuantizedLinear on Hopper, for a weight in tiles and 16-bit x."""

import functools

import numpy as np

from cukern.geometry import integer
from cukern.ops.linear import check_input
from cukern.ops.quantized_linear.schedule import BLOCKS, choose
from cukern.ops.quantized_linear.tiles import DECODERS, MAX_EXTENT, TILE_COLUMNS, Tiles
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import Rows
from cukern.runtime.op import Op, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.target import Target
from cukern.runtime.tensor_map import TensorMap, can_map
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, DType

_SCALE_EXPONENT = 14  # kScaleExponent


@functools.lru_cache(maxsize=64)
def _narrowed(table: bytes, dtype: DType) -> tuple[list[int], float]:
    """The bits of a float32 table in `dtype`, and the gain that the sums then need.

    Any multiple of a table will do, since the gain undoes it. So take one that rounds well. In
    float16 an entry times a stored scale stays finite. In bfloat16, where x may be as large as any
    float32, it stays under 2.
    """
    exact = np.frombuffer(table, FLOAT32).astype(np.float64)
    top = 1 if dtype == FLOAT16 else 2.0**-_SCALE_EXPONENT
    power = 2.0 ** np.ceil(np.log2(abs(exact).max() or 1))
    multiples = top / power * np.linspace(1, 0.5, 2048, endpoint=False)[:, None]
    rounded = (exact * multiples).astype(dtype)
    best = np.square(rounded.astype(np.float64) / multiples - exact).sum(axis=1).argmin()
    return rounded[best].view(np.uint16).tolist(), 2.0**-_SCALE_EXPONENT / multiples[best, 0]


def _plan(
    target: Target,
    weight: Rows,
    factors: Rows,
    bias: Rows | None,
    x: Rows,
    out: Rows,
    tiles: Tiles,
    table: bytes,
    gain: float,
) -> Launch:
    tokens = integer("rows of x", x.count, 1, MAX_EXTENT)
    schedule = choose(tiles, tokens, target)
    entries, table_gain = _narrowed(table, x.dtype) if table else ([], 1)
    config, words = schedule.config, tiles.tile_bytes // 4
    types = {"T": x.dtype, "Decoder": tiles.decoder.type_for(x.dtype)}
    return KERNEL.variant(**types, kTokens=config.tokens, kSteps=config.steps).launch(
        grid=(config.block_splits, schedule.workers),
        cluster=config.block_splits,
        block=config.threads,
        shared_bytes=schedule.shared_bytes,
        tiles=TensorMap(
            weight.slot,
            itemsize=4,
            shape=(words, tiles.per_strip, tiles.strips),
            strides=(tiles.tile_bytes, tiles.tile_bytes * tiles.per_strip),
            box=(words, schedule.tiles_deep, config.strips),
        ),
        x=TensorMap(
            x.slot,
            x.dtype.itemsize,
            shape=(x.columns, tokens),
            strides=(x.stride * x.dtype.itemsize,),
            box=(TILE_COLUMNS, config.tokens),
            swizzled=True,
        ),
        table={"entries": entries},
        factors=factors,
        gain=gain * table_gain,
        bias=bias,
        out=out,
        schedule=schedule,
    )


declare_struct("LookupTable", "u16 entries[16]")
KERNEL = built_in(
    "linear/quantized_linear.cu",
    "quantized_linear_tiled",
    """TensorMap tiles, x; LookupTable table; const float* factors; float gain; const float* bias;
    Rows<T> out; Schedule schedule""",
    [
        {"T": dtype, "Decoder": decoder.type_for(dtype), "kTokens": tokens, "kSteps": steps}
        for dtype in (BFLOAT16, FLOAT16)
        for decoder in DECODERS
        for tokens, blocks in BLOCKS.items()
        for steps in sorted({steps for *_, steps in blocks})
    ],
    optional=("bias",),
    specialized=True,
)
OP = Op(
    KERNEL,
    [
        Operand("weight", private=True),
        Operand("factors", private=True),
        Operand("bias", optional=True, private=True),
        Operand("x", row_axis=-1, suits=can_map),
    ],
    [Operand("out", row_axis=-1, suits=lambda rows: not rows.jump)],
    options=dict.fromkeys(("tiles", "table", "gain"), unchecked),
    check=lambda x, tiles: check_input(x, tiles.rows, tiles.columns),
    plan=_plan,
)
