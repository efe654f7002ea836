"""A copy of a matrix in whole, aligned vectors, which the tensor cores' kernels need."""

from cukern.geometry import ceil_div
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Rows, per_vector, whole_vectors
from cukern.runtime.op import Scratch
from cukern.runtime.team import WARP
from cukern.values import FLOATS


def plan_padding(
    x: Rows, order: Rows | None, scratch: Scratch, token_factors: Rows | None = None
) -> tuple[list[Launch], Rows]:
    """The launch that copies x into zero-padded rows, and that copy. See pad_rows.cu."""
    padded = scratch((x.count, whole_vectors(x.columns, x.dtype)), x.dtype)
    warps = ceil_div(padded.columns, WARP * per_vector(x.dtype))
    blocks = 1 if token_factors else min(ceil_div(_ENOUGH_BLOCKS, x.count), ceil_div(warps, 4))
    copy = _PAD_ROWS.variant(T=x.dtype).launch(
        grid=(x.count, blocks),
        block=WARP * min(ceil_div(warps, blocks), _MOST_WARPS),
        x=x,
        order=order,
        padded=padded,
        token_factors=token_factors,
    )
    return [copy], padded


_MOST_WARPS = 16  # team::kMaxThreads
_ENOUGH_BLOCKS = 128  # to fill a GPU; with fewer tokens, several blocks share each
_PAD_ROWS = built_in(
    "linear/pad_rows.cu",
    "pad_rows",
    "Rows<const T> x; const u32* order; Rows<T> padded; float* token_factors",
    combinations(T=FLOATS),
    optional=("order", "token_factors"),
)
