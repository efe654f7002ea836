"""What the two tiled kernels share: their declarations, their operands, and the steps before."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cukern.fusion import RMSNorm
from cukern.geometry import integer
from cukern.ops.linear.epilogue import Epilogue
from cukern.ops.linear.fusion import OPERANDS, Fusion
from cukern.ops.linear.padding import plan_padding
from cukern.ops.linear.prologue import plan_prologue
from cukern.ops.quantized_linear.decoders import DECODERS, PLAIN, Decoder
from cukern.ops.quantized_linear.decoding import Decoding
from cukern.ops.quantized_linear.jobs import FusedWork
from cukern.ops.quantized_linear.tiles import MAX_EXTENT
from cukern.runtime import cpp
from cukern.runtime.declaration import Declaration, Variant, built_in
from cukern.runtime.grouping import Grouping
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs, Scratch, Step, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import Pointer, declare_struct
from cukern.runtime.target import Target
from cukern.runtime.tensor_map import MAX_STRIDE
from cukern.values import BFLOAT16, FLOAT16, DType

TYPES = (BFLOAT16, FLOAT16)
_VECTOR_COLUMNS = per_vector(FLOAT16)
_ADAPTER_RUN = 4  # the elements that TileEpilogue loads at once from an adapter's row

Sizes = Callable[[Decoder], Iterable[Mapping[str, int]]]

declare_struct("TileEpilogue<T>", "const float* factors; float gain; Epilogue<T> epilogue")
declare_struct("SingleToken<T>", "const T* x; u32 columns, padded_columns; RmsNorm<T> norm")
declare_struct("DenseProduct<T>", "TileEpilogue<T> tile_epilogue; SingleToken<T> single_token")
declare_struct(
    "GroupedProduct<T>", "TileEpilogue<T> tile_epilogue; Grouping grouping; bool one_block_each"
)


class SingleToken(NamedTuple):
    x: Pointer
    columns: int
    padded_columns: int
    norm: RMSNorm | None


class Product(NamedTuple):
    """All but the weight, x and the gain: see cuda_src/linear/products.cuh."""

    factors: Rows
    epilogue: Epilogue
    single_token: SingleToken | None = None
    grouping: Grouping | None = None
    one_block_each: bool = False

    @property
    def grouped(self) -> bool:
        return self.grouping is not None

    def struct(self, gain: float) -> dict[str, Any]:
        shared = {"epilogue": self.epilogue, "factors": self.factors, "gain": gain}
        names = ("grouping", "one_block_each") if self.grouped else ("single_token",)
        return {"tile_epilogue": shared} | {name: getattr(self, name) for name in names}


class DenseCall(NamedTuple):
    """A layer's call, as a tiled kernel's plan gets it."""

    target: Target
    weight: Rows
    held: Mapping[str, Rows | None]
    x: Rows
    out: Rows
    decoding: Decoding
    fusion: Fusion
    scratch: Scratch

    @property
    def tokens(self) -> int:
        return integer("rows of x", self.x.count, 1, MAX_EXTENT)

    @property
    def fused_work(self) -> FusedWork:
        """The fused forms that bear on the schedule.

        A weight with shuffled groups has an `order`. x is then gathered first, so the kernel cannot
        normalise it.
        """
        norm, lora, activation, _, residual = self.fusion
        rows, columns = self.decoding.tiles.rows, self.decoding.tiles.columns
        work = FusedWork(bool(norm or lora or activation or residual), bool(residual))
        if residual and self.tokens == 1 and columns <= 2 * rows:  # down_proj has a larger K
            work = work._replace(follows_attention=True)
        if not norm or columns % _VECTOR_COLUMNS or self.held["order"]:
            return work
        weight_bytes = columns * norm.weight.dtype.itemsize if norm.weight else 0
        return work._replace(normalizes=True, norm_weight_bytes=weight_bytes)

    def plan_operands(
        self,
        token_columns: int,
        is_readable: Callable[[Rows], bool],
        token_factors: Rows | None = None,
    ) -> tuple[list[Step], Rows, Product]:
        """The steps before the product, the x that it then takes, and the product.

        `token_columns` is the padded length of a single token that the kernel keeps in shared
        memory, or 0 if x comes through the pipeline stages.
        """
        factors, order, bias = (self.held[name] for name in ("factors", "order", "bias"))
        assert factors
        normalizes = token_columns > 0 and self.fused_work.normalizes
        steps, x, norm, epilogue = plan_prologue(
            self.target, self.fusion, self.x, bias, self.out, self.scratch, normalizes
        )

        def padded(
            rows: Rows, order: Rows | None = None, token_factors: Rows | None = None
        ) -> Rows:
            copies, copy = plan_padding(rows, order, self.scratch, token_factors)
            steps.extend(copies)
            return copy

        if order or token_factors or not is_readable(x):
            x = padded(x, order, token_factors)
        if (adapter := epilogue.adapter) and not adapter.b.has_aligned_runs(_ADAPTER_RUN):
            adapter = adapter._replace(shrunk=padded(adapter.shrunk), b=padded(adapter.b))
        token = SingleToken(x.data, x.columns, token_columns, norm) if token_columns else None
        return steps, x, Product(factors, epilogue._replace(adapter=adapter), token)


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

    def op(self, plan: Callable[[DenseCall], list[Step]]) -> Op:
        """For a weight in tiles, and 16-bit x."""
        return Op(
            next(iter(self._declarations.values())),
            [
                Operand("weight", private=True),
                Operand("factors", private=True, part_of=("held", "factors")),
                Operand("order", optional=True, private=True, part_of=("held", "order")),
                Operand("bias", optional=True, private=True, part_of=("held", "bias")),
                Operand("x", row_axis=-1),
                *OPERANDS,
            ],
            [Operand("out", row_axis=-1, suits=lambda rows: not rows.jump)],
            options={"decoding": unchecked, "fusion": Fusion.parse},
            check=_check,
            plan=lambda **values: plan(DenseCall._make(values[name] for name in DenseCall._fields)),
        )


def _check(x: Layout, decoding: Decoding, fusion: Fusion) -> Outputs:
    return fusion.check(x, decoding.tiles.rows, decoding.tiles.columns)


def _types(decoder: Decoder, dtype: DType, grouped: bool) -> dict[str, Any]:
    product = f"{'Grouped' if grouped else 'Dense'}Product<{cpp.spell(dtype)}>"
    return {"T": dtype, "Decoder": decoder.type_for(dtype), "Product": product}


def starts_aligned(x: Rows) -> bool:
    """Whether its rows start on 16-byte boundaries, one forward stride apart."""
    aligned = not x.phase and (x.count == 1 or x.stride % per_vector(x.dtype) == 0)
    return aligned and not x.jump and x.columns <= x.stride < MAX_STRIDE // x.dtype.itemsize
