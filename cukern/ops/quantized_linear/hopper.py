"""The tiled kernel for Hopper, on TMA, and on wgmma for all but the fewest tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from cukern.ops.quantized_linear import tiled
from cukern.ops.quantized_linear.decoders import Decoder
from cukern.ops.quantized_linear.decoding import Decoding
from cukern.ops.quantized_linear.hopper_schedule import (
    GROUPED_WIDTHS,
    WIDTHS,
    Schedule,
    blocks_for,
    choose,
    grouped_blocks_for,
)
from cukern.ops.quantized_linear.tiles import LINE_BYTES, TILE_COLUMNS
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Rows, whole_vectors
from cukern.runtime.op import Step
from cukern.runtime.tensor_map import TensorMap

_WORD_BYTES = 8  # an axis of TMA's box has at most 256 elements, and a tile may exceed 1024 bytes


def _plan(call: tiled.DenseCall) -> list[Step]:
    schedule = choose(call.decoding.tiles, call.tokens, call.target, call.fused_work)
    steps, x, product = call.plan_operands(schedule.token_columns, tiled.starts_aligned)
    return [*steps, launch(call.weight, call.decoding, x, product, schedule)]


def launch(
    weight: Rows, decoding: Decoding, x: Rows, product: tiled.Product, schedule: Schedule
) -> Launch:
    """x must be as `tiled.starts_aligned` says."""
    tiles = decoding.tiles
    params, gain = decoding.in_type(x.dtype)
    config, words = schedule.config, tiles.tile_bytes // _WORD_BYTES
    x_tiled, x_rows = (None, None) if product.single_token else _maps_of(x, schedule)
    variant = KERNEL.variant(
        tiles.decoder, x.dtype, product.grouped, kTokens=config.tokens, kSteps=config.steps
    )
    return variant.launch(
        grid=(config.block_splits, schedule.workers),
        cluster=config.block_splits,
        block=config.threads,
        shared_bytes=schedule.shared_bytes,
        tiles=TensorMap(
            weight.slot,
            itemsize=_WORD_BYTES,
            shape=(words, tiles.per_strip, tiles.strips),
            strides=(tiles.tile_bytes, tiles.tile_bytes * tiles.per_strip),
            box=(words, schedule.tiles_deep, config.strips),
        ),
        x_tiled=x_tiled,
        x_rows=x_rows,
        params=params,
        product=product.struct(gain),
        schedule=schedule,
    )


def _maps_of(x: Rows, schedule: Schedule) -> tuple[TensorMap | None, TensorMap | None]:
    """MapsOfX in the kernel."""
    itemsize, width = x.dtype.itemsize, schedule.config.tokens
    strides = (whole_vectors(x.stride, x.dtype) * itemsize, LINE_BYTES)  # a single row may have any

    def mapped(columns: int, tiles: int, tiles_deep: int) -> TensorMap:
        shape, box = (columns, x.count, tiles), (TILE_COLUMNS, width, tiles_deep)
        return TensorMap(x.slot, itemsize, shape, strides, box, swizzled=width > 1)

    whole_tiles = x.columns // TILE_COLUMNS
    return (
        mapped(TILE_COLUMNS, whole_tiles, schedule.tiles_deep) if schedule.whole_k_blocks else None,
        mapped(x.columns, 1, 1) if schedule.ragged else None,
    )


def _sizes(widths: Sequence[int], blocks: Callable[[Decoder, int], Any]) -> tiled.Sizes:
    return lambda decoder: [
        {"kTokens": tokens, "kSteps": steps}
        for tokens in widths
        for steps in sorted({steps for *_, steps in blocks(decoder, tokens)})
    ]


KERNEL = tiled.TiledKernel(
    "quantized_linear_hopper",
    """TensorMap tiles, x_tiled, x_rows; DecoderParams params; Product product;
    HopperSchedule schedule""",
    _sizes(WIDTHS, blocks_for),
    _sizes(GROUPED_WIDTHS, grouped_blocks_for),
    specialized=True,
    optional=("x_tiled", "x_rows"),
)
OP = KERNEL.op(_plan)
