"""What the two tiled kernels share: their declarations, their operands, and the copy of x."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.linear import check_input
from cukern.ops.quantized_linear.decoders import DECODERS, PLAIN, Decoder
from cukern.runtime import cpp
from cukern.runtime.declaration import Declaration, Launch, Variant, built_in, combinations
from cukern.runtime.grouping import Grouping
from cukern.runtime.layout import Rows, per_vector, whole_vectors
from cukern.runtime.op import Op, Scratch, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP
from cukern.runtime.tensor_map import MAX_STRIDE
from cukern.values import BFLOAT16, FLOAT16, FLOATS, DType

TYPES = (BFLOAT16, FLOAT16)

Sizes = Callable[[Decoder], Iterable[Mapping[str, int]]]

declare_struct("Epilogue<T>", "const float* factors; const float* bias; float gain; Rows<T> out")
declare_struct("DenseProduct<T>", "Epilogue<T> epilogue")
declare_struct(
    "GroupedProduct<T>",
    "Epilogue<T> epilogue; Grouping grouping; bool one_block_each",
)


class Product(NamedTuple):
    """All but the weight, x and the gain: see cuda_src/linear/products.cuh."""

    factors: Rows
    bias: Rows | None
    out: Rows
    grouping: Grouping | None = None
    one_block_each: bool = False

    @property
    def grouped(self) -> bool:
        return self.grouping is not None

    def struct(self, gain: float) -> dict[str, Any]:
        epilogue = {"factors": self.factors, "bias": self.bias, "gain": gain, "out": self.out}
        more = {"grouping": self.grouping, "one_block_each": self.one_block_each}
        return {"epilogue": epilogue, **(more if self.grouped else {})}


class TiledKernel:
    """A kernel whose template takes T, a Decoder, a Product, and then sizes.

    `sizes` gives those of a decoder's dense products, and `grouped_sizes` those of its grouped
    ones. Each of the two is a part of its own in a bundle. So a build compiles the parts side by
    side, and a process loads only those that it needs.
    """

    def __init__(
        self, name: str, parameters: str, sizes: Sizes, grouped_sizes: Sizes, **more: Any
    ) -> None:
        def declare(decoder: Decoder, grouped: bool) -> Declaration:
            every = [*(grouped_sizes if grouped else sizes)(decoder)]
            variants = [{**_types(decoder, t, grouped), **each} for t in TYPES for each in every]
            part = decoder.name.lower() + "_grouped" * grouped
            return built_in(f"linear/{name}.cu", name, parameters, variants, part=part, **more)

        kinds = [(decoder, False) for decoder in DECODERS.values()]
        kinds += [(each, True) for each in (*DECODERS.values(), PLAIN) if not each.straddles]
        self._declarations = {kind: declare(*kind) for kind in kinds}

    def variant(
        self, decoder: Decoder, dtype: DType, grouped: bool = False, **sizes: int
    ) -> Variant:
        types = _types(decoder, dtype, grouped)
        return self._declarations[decoder, grouped].variant(**types, **sizes)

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


def _types(decoder: Decoder, dtype: DType, grouped: bool) -> dict[str, Any]:
    product = f"{'Grouped' if grouped else 'Dense'}Product<{cpp.spell(dtype)}>"
    return {"T": dtype, "Decoder": decoder.type_for(dtype), "Product": product}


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
