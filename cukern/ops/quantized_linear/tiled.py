"""What the two tiled kernels share: their declarations, their operands, and the copy of x."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cukern.geometry import ceil_div
from cukern.ops.linear import check_input
from cukern.ops.quantized_linear.decoders import DECODERS, Decoder
from cukern.runtime.declaration import Declaration, Launch, Variant, built_in, combinations
from cukern.runtime.layout import Rows, per_vector, whole_vectors
from cukern.runtime.op import Op, Scratch, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP
from cukern.runtime.tensor_map import MAX_STRIDE
from cukern.values import BFLOAT16, FLOAT16, FLOATS, DType

TYPES = (BFLOAT16, FLOAT16)

declare_struct("Epilogue<T>", "const float* factors; const float* bias; float gain; Rows<T> out")


class TiledKernel:
    """A kernel whose template takes T, a Decoder, and then one of its `sizes` for that decoder.

    Each decoder's variants are a part of their own in a bundle. So a build compiles the parts side
    by side, and a process loads only those that it needs.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        sizes: Callable[[Decoder], Iterable[Mapping[str, int]]],
        **more: Any,
    ) -> None:
        def declare(decoder: Decoder) -> Declaration:
            types: list[dict[str, Any]]
            types = [{"T": dtype, "Decoder": decoder.type_for(dtype)} for dtype in TYPES]
            variants = [{**each, **size} for each in types for size in sizes(decoder)]
            part = decoder.name.lower()
            return built_in(f"linear/{name}.cu", name, parameters, variants, part=part, **more)

        self._declarations = {decoder: declare(decoder) for decoder in DECODERS.values()}

    def variant(self, decoder: Decoder, dtype: DType, **sizes: int) -> Variant:
        types = {"T": dtype, "Decoder": decoder.type_for(dtype)}
        return self._declarations[decoder].variant(**types, **sizes)

    def op(self, plan: Callable[..., list[Launch]]) -> Op:
        """For a weight in tiles, and 16-bit x."""
        return Op(
            next(iter(self._declarations.values())),
            [
                Operand("weight", private=True),
                Operand("factors", private=True),
                Operand("order", optional=True, private=True),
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
    x: Rows, order: Rows | None, scratch: Scratch, token_factors: Rows | None = None
) -> tuple[list[Launch], Rows]:
    """The launch that copies x into rows of whole vectors, and that copy. See pad_rows.cu."""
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
