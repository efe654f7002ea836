"""The launches that a product's fused forms need before it: the norm, and a LoRA's first half."""

from typing import NamedTuple

from cukern.fusion import RMSNorm
from cukern.geometry import ceil_div
from cukern.ops import rms_norm
from cukern.ops.linear.epilogue import Adapter, Epilogue
from cukern.ops.linear.fusion import Fusion
from cukern.ops.linear.product import plan_product
from cukern.runtime.declaration import built_in, combinations
from cukern.runtime.layout import Rows, per_vector
from cukern.runtime.op import Scratch, Step
from cukern.runtime.target import Target
from cukern.runtime.team import MAX_THREADS, WARP
from cukern.values import FLOATS

_MOST_SHRINK_BLOCKS = 2048  # with more, a linear kernel or cuBLAS is quicker
_MOST_SHRINK_COLUMNS = 2**30


class Prologue(NamedTuple):
    steps: list[Step]
    x: Rows
    """What the product takes."""
    norm: RMSNorm | None
    """If that is left for the product's own kernel."""
    epilogue: Epilogue


def plan_prologue(
    target: Target,
    fusion: Fusion,
    x: Rows,
    bias: Rows | None,
    out: Rows,
    scratch: Scratch,
    kernel_normalizes: bool = False,
) -> Prologue:
    norm, lora, activation, gated, residual = fusion
    steps, adapter = list[Step](), None
    few = lora and x.count * lora.a.count <= _MOST_SHRINK_BLOCKS
    by_shrink = few and x.columns <= _MOST_SHRINK_COLUMNS
    if norm and not (kernel_normalizes and (by_shrink or not lora)):
        normed = scratch(x.shape, x.dtype)
        steps.append(rms_norm.plan(target, x, None, norm.weight, normed, None, *norm[1:]))
        x, norm = normed, None
    if lora:
        shrunk = scratch((x.count, lora.a.count), x.dtype)
        if by_shrink:
            warps = max(ceil_div(x.columns, WARP * per_vector(x.dtype)), 1)
            block = min(warps * WARP, MAX_THREADS)
            arguments = {"x": x, "norm": norm, "a": lora.a, "shrunk": shrunk}
            steps += [_SHRINK.variant(T=x.dtype).launch(grid=shrunk.size, block=block, **arguments)]
        else:
            steps += plan_product(target, x, lora.a, Epilogue(shrunk), scratch)
        adapter = Adapter(shrunk, lora.b, lora.scale)
    return Prologue(
        steps, x, norm, Epilogue(out, bias, adapter, activation, gated, gated, residual)
    )


_SHRINK = built_in(
    "linear/shrink.cu",
    "shrink",
    "Rows<const T> x; RmsNorm<T> norm; Rows<const T> a; T* shrunk",
    combinations(T=FLOATS),
    optional=("norm",),
)
