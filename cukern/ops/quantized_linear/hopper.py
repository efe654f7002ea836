"""The tiled kernel for Hopper, on wgmma and TMA."""

from cukern.geometry import integer
from cukern.ops.quantized_linear import tiled
from cukern.ops.quantized_linear.hopper_schedule import BLOCKS, choose
from cukern.ops.quantized_linear.tiles import DECODERS, MAX_EXTENT, TILE_COLUMNS
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import Rows, whole_vectors
from cukern.runtime.op import Scratch
from cukern.runtime.target import Target
from cukern.runtime.tensor_map import TensorMap


def _plan(
    target: Target,
    weight: Rows,
    factors: Rows,
    bias: Rows | None,
    x: Rows,
    out: Rows,
    decoding: tiled.Decoding,
    scratch: Scratch,
) -> list[Launch]:
    tiles, tokens = decoding.tiles, integer("rows of x", x.count, 1, MAX_EXTENT)
    copies, x = ([], x) if tiled.starts_aligned(x) else tiled.plan_padding(x, scratch)
    params, gain = decoding.in_type(x.dtype)
    schedule = choose(tiles, tokens, target)
    config, words = schedule.config, tiles.tile_bytes // 4
    stride = whole_vectors(x.stride, x.dtype)  # a single row may have any
    types = {"T": x.dtype, "Decoder": tiles.decoder.type_for(x.dtype)}
    product = _KERNEL.variant(**types, kTokens=config.tokens, kSteps=config.steps).launch(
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
            strides=(stride * x.dtype.itemsize,),
            box=(TILE_COLUMNS, config.tokens),
            swizzled=True,
        ),
        params=params,
        epilogue={"factors": factors, "bias": bias, "gain": gain, "out": out},
        schedule=schedule,
    )
    return [*copies, product]


_KERNEL = built_in(
    "linear/quantized_linear_hopper.cu",
    "quantized_linear_hopper",
    "TensorMap tiles, x; DecoderParams params; Epilogue<T> epilogue; HopperSchedule schedule",
    [
        {"T": dtype, "Decoder": decoder.type_for(dtype), "kTokens": tokens, "kSteps": steps}
        for dtype in tiled.TYPES
        for decoder in DECODERS
        for tokens, blocks in BLOCKS.items()
        for steps in sorted({steps for *_, steps in blocks})
    ],
    specialized=True,
)
OP = tiled.op(_KERNEL, _plan)
