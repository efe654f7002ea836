"""The tiled kernel for every GPU but Hopper, on mma.sync."""

from cukern.ops.quantized_linear import tiled
from cukern.ops.quantized_linear.decoding import TOP, Decoding
from cukern.ops.quantized_linear.mma_schedule import (
    GROUPED_WIDTHS,
    Schedule,
    choose,
    grouped_strips,
    warp_tiles_for,
)
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Rows, per_vector
from cukern.runtime.op import Scratch, Step
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.values import FLOAT16, FLOAT32, DType


def _plan(call: tiled.DenseCall) -> list[Step]:
    target, tokens = call.target, call.tokens
    token_factors = plan_token_factors(target, call.x.dtype, tokens, call.scratch)
    schedule = choose(call.decoding.tiles, tokens, target, call.fused_work)
    steps, x, product = call.plan_operands(schedule.token_columns, can_read, token_factors)
    return [*steps, launch(call.weight, call.decoding, x, product, schedule, token_factors)]


def can_read(x: Rows) -> bool:
    """Whether the rows of x are whole, aligned vectors, as cp.async needs them."""
    return tiled.starts_aligned(x) and x.columns % per_vector(x.dtype) == 0


def plan_token_factors(target: Target, dtype: DType, tokens: int, scratch: Scratch) -> Rows | None:
    """Room for them, if x must be copied into float16: see pad_row.cuh."""
    return None if target.has_mma or dtype == FLOAT16 else scratch((tokens,), FLOAT32)


def launch(
    weight: Rows,
    decoding: Decoding,
    x: Rows,
    product: tiled.Product,
    schedule: Schedule,
    token_factors: Rows | None,
) -> Launch:
    params, gain = decoding.in_type(FLOAT16 if token_factors else x.dtype)  # Operand<T>
    config, decoder = schedule.config, decoding.tiles.decoder
    variant = KERNEL.variant(
        decoder, x.dtype, product.grouped, kTokens=config.tokens, kStrips=config.strips
    )
    return variant.launch(
        grid=schedule.jobs.total,
        block=(WARP, config.team_warps, config.teams),
        shared_bytes=schedule.shared_bytes,
        tiles=weight,
        x=x,
        token_factors=token_factors,
        params=params,
        product=product.struct(gain / TOP if token_factors else gain),  # kTokenTop
        jobs=schedule.jobs,
    )


KERNEL = tiled.TiledKernel(
    "quantized_linear_mma",
    """const void* tiles; Rows<const T> x; const float* token_factors; DecoderParams params;
    Product product; Jobs jobs""",
    lambda decoder: [{"kTokens": n, "kStrips": strips} for n, strips in warp_tiles_for(decoder)],
    lambda decoder: [{"kTokens": n, "kStrips": grouped_strips(decoder, n)} for n in GROUPED_WIDTHS],
    superseded=True,
    optional=("token_factors",),
)
OP = KERNEL.op(_plan)
