"""The tiled kernel for every GPU but Hopper, on mma.sync."""

from cukern.geometry import integer
from cukern.ops.quantized_linear import tiled
from cukern.ops.quantized_linear.decoding import TOP, Decoding
from cukern.ops.quantized_linear.mma_schedule import choose, warp_tiles_for
from cukern.ops.quantized_linear.tiles import MAX_EXTENT
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Rows, per_vector
from cukern.runtime.op import Scratch
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.values import FLOAT16, FLOAT32


def _plan(
    target: Target,
    weight: Rows,
    factors: Rows,
    order: Rows | None,
    bias: Rows | None,
    x: Rows,
    out: Rows,
    decoding: Decoding,
    scratch: Scratch,
) -> list[Launch]:
    tiles, tokens = decoding.tiles, integer("rows of x", x.count, 1, MAX_EXTENT)
    operand = x.dtype if target.has_mma else FLOAT16  # Operand<T>
    params, gain = decoding.in_type(operand)
    copies, token_factors = list[Launch](), None
    if operand != x.dtype:
        token_factors, gain = scratch((tokens,), FLOAT32), gain / TOP  # kTokenTop
    if order or token_factors or not tiled.starts_aligned(x) or x.columns % per_vector(x.dtype):
        copies, x = tiled.plan_padding(x, order, scratch, token_factors)

    schedule = choose(tiles, tokens, target)
    config = schedule.config
    variant = KERNEL.variant(tiles.decoder, x.dtype, kTokens=config.tokens, kStrips=config.strips)
    product = variant.launch(
        grid=schedule.jobs.total,
        block=(WARP, config.team_warps, config.teams),
        shared_bytes=schedule.shared_bytes,
        tiles=weight,
        x=x,
        token_factors=token_factors,
        params=params,
        epilogue={"factors": factors, "bias": bias, "gain": gain, "out": out},
        jobs=schedule.jobs,
    )
    return [*copies, product]


KERNEL = tiled.TiledKernel(
    "quantized_linear_mma",
    """const void* tiles; Rows<const T> x; const float* token_factors; DecoderParams params;
    Epilogue<T> epilogue; Jobs jobs""",
    lambda decoder: [{"kTokens": n, "kStrips": strips} for n, strips in warp_tiles_for(decoder)],
    optional=("token_factors",),
)
OP = KERNEL.op(_plan)
