"""What the two tiled kernels share: their operands, their decoder's table, and the copy of x."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cukern.geometry import ceil_div
from cukern.ops.linear import check_input
from cukern.ops.quantized_linear.tiles import Tiles
from cukern.runtime.declaration import Declaration, Launch, built_in, combinations
from cukern.runtime.layout import Rows, per_vector, whole_vectors
from cukern.runtime.op import Op, Scratch, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP
from cukern.runtime.tensor_map import MAX_STRIDE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, DType

STORED_EXPONENT = 14  # RowFactor::kStoredExponent
TYPES = (BFLOAT16, FLOAT16)

declare_struct("DecoderParams", "u16 table[16]; u32 columns, block_size")
declare_struct("Epilogue<T>", "const float* factors; const float* bias; float gain; Rows<T> out")


class Decoding(NamedTuple):
    """All that decides the values of a layer's tiles, but for the rows' factors."""

    tiles: Tiles
    block_size: int
    table: bytes
    """In float32. It is empty for a decoder that has none."""
    gain: float

    def in_type(self, dtype: DType) -> tuple[dict[str, Any], float]:
        """The DecoderParams that give Fragments of `dtype`, and the gain for the epilogue."""
        entries, gain = _narrowed(self.table, dtype) if self.table else ([], 1)
        sizes = {"columns": self.tiles.columns, "block_size": self.block_size}
        return {"table": entries, **sizes}, self.gain * gain


@functools.lru_cache(maxsize=64)
def _narrowed(table: bytes, dtype: DType) -> tuple[list[int], float]:
    """The bits of a float32 table in `dtype`, and the gain that the sums then need.

    Any multiple of a table will do, since the gain undoes it. So take one that rounds well. In
    float16 an entry times a stored scale stays finite. In bfloat16, where x may be as large as any
    float32, it stays under 2.
    """
    exact = np.frombuffer(table, FLOAT32).astype(np.float64)
    top = 1 if dtype == FLOAT16 else 2.0**-STORED_EXPONENT
    power = 2.0 ** np.ceil(np.log2(abs(exact).max() or 1))
    multiples = top / power * np.linspace(1, 0.5, 2048, endpoint=False)[:, None]
    rounded = (exact * multiples).astype(dtype)
    best = np.square(rounded.astype(np.float64) / multiples - exact).sum(axis=1).argmin()
    return rounded[best].view(np.uint16).tolist(), 2.0**-STORED_EXPONENT / multiples[best, 0]


def op(kernel: Declaration, plan: Callable[..., list[Launch]]) -> Op:
    """For a weight in tiles, and 16-bit x."""
    return Op(
        kernel,
        [
            Operand("weight", private=True),
            Operand("factors", private=True),
            Operand("bias", optional=True, private=True),
            Operand("x", row_axis=-1),
        ],
        [Operand("out", row_axis=-1, suits=lambda rows: not rows.jump)],
        options={"decoding": unchecked},
        check=lambda x, decoding: check_input(x, decoding.tiles.rows, decoding.tiles.columns),
        plan=plan,
    )


def starts_aligned(x: Rows) -> bool:
    """Whether its rows start on 16-byte boundaries, one forward stride apart."""
    aligned = not x.phase and (x.count == 1 or x.stride % per_vector(x.dtype) == 0)
    return aligned and not x.jump and x.columns <= x.stride < MAX_STRIDE // x.dtype.itemsize


def plan_padding(
    x: Rows, scratch: Scratch, token_factors: Rows | None = None
) -> tuple[list[Launch], Rows]:
    """The launch that copies x into rows of whole vectors, and that copy. See pad_rows.cu."""
    padded = scratch((x.count, whole_vectors(x.columns, x.dtype)), x.dtype)
    threads = min(WARP * ceil_div(padded.columns, WARP * per_vector(x.dtype)), _MOST_THREADS)
    copy = _PAD_ROWS.variant(T=x.dtype).launch(
        grid=x.count, block=threads, x=x, padded=padded, token_factors=token_factors
    )
    return [copy], padded


_MOST_THREADS = 512  # team::kMaxThreads
_PAD_ROWS = built_in(
    "linear/pad_rows.cu",
    "pad_rows",
    "Rows<const T> x; Rows<T> padded; float* token_factors",
    combinations(T=TYPES),
    optional=("token_factors",),
)
