"""QuantizedLinear on any GPU, for any shape and dtype; and on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern import reference
from cukern.geometry import ceil_div
from cukern.ops import blockwise, dequantize
from cukern.ops.linear import check_input, plan_by_cublas
from cukern.ops.tiles import STRIP_ROWS, Tiles, code_dtype, plan_untile
from cukern.quantized import PARTS, QuantizedArray
from cukern.runtime import cublas
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Rows
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.signature import Operand, Scratch, Signature, Step
from cukern.tables import BITS
from cukern.values import FLOAT32, FLOATS, UINT8, Array, DType, Shape

MOST_TOKENS = 64
"""Above this many, it is quicker to dequantize the weight and call cuBLAS."""


class Form(NamedTuple):
    """What a layer's weight has besides its parts."""

    format: str
    shape: Shape
    block_size: int
    nested_block_size: int
    tiles: Tiles | None = None
    """If its codes are in tiles."""

    def array(self, parts: Sequence[Array], dtype: DType) -> QuantizedArray:
        return QuantizedArray(
            format=self.format,
            shape=self.shape,
            dtype=dtype,
            block_size=self.block_size,
            nested_block_size=self.nested_block_size,
            **dict(zip(PARTS, parts, strict=True)),
        )


def _check(*arguments: Any) -> list[tuple[Shape, DType]]:
    *_weight, x, _out, form = arguments
    return check_input(x, *form.shape)


def _reference(*arguments: Any) -> list[Array]:
    *parts, bias, x, _out, form = arguments
    return [reference.QuantizedLinear(form.array(parts, FLOAT32), bias)(x)]


def _plan(target: Target, *arguments: Any) -> list[Step]:
    *parts, bias, x, out, form, scratch = arguments
    if x.number > MOST_TOKENS and cublas.takes(x.number, *form.shape):
        return _by_cublas(target, parts, bias, x, out, form, scratch)
    return [_by_kernel(target, dict(zip(PARTS, parts, strict=True)), bias, x, out, form)]


def _by_kernel(
    target: Target, parts: dict[str, Any], bias: Rows | None, x: Rows, out: Rows, form: Form
) -> Launch:
    bits = BITS[form.format]
    tokens = 32 if target.has_mma and x.dtype != FLOAT32 else 8  # Summing<T>::kTokens
    whole = x.columns > 0 and x.columns % _RUN == 0 and form.block_size % _RUN == 0
    common: dict[str, Any] = {
        "grid": ceil_div(out.columns, STRIP_ROWS) * ceil_div(out.number, tokens),
        "block": _THREADS,
        "tiles": form.tiles or Tiles(0, 0, 0),
        "in_runs": whole and parts["codes"].phase % (_RUN * bits // 8) == 0,
        "x": x,
        "bias": bias,
        "out": out,
    }
    if form.format == "int8":
        variant = _ROWWISE.variant(T=x.dtype)
        return variant.launch(codes=parts["codes"], scales=parts["scales"], **common)
    return _BLOCKWISE.variant(T=x.dtype, kBits=bits, Scale=parts["scales"].dtype).launch(
        **blockwise.sizes(form.block_size, form.nested_block_size),
        **parts,
        **common,
    )


def _by_cublas(
    target: Target,
    parts: list[Any],
    bias: Rows | None,
    x: Rows,
    out: Rows,
    form: Form,
    scratch: Scratch,
) -> list[Step]:
    steps: list[Step] = []
    codes, *others = parts
    if form.tiles:
        tiled, codes = codes, scratch((form.tiles.code_bytes,), code_dtype(form.tiles))
        steps.append(plan_untile(target, tiled, codes, form.tiles))
    weight = scratch(form.shape, x.dtype)
    options = dequantize.Options(*form[:4], dtype=x.dtype, requested=None)
    operands: list[Any] = [codes, *others, weight, options]
    steps.append(dequantize.plan(target, *operands))
    return steps + plan_by_cublas(x, weight, bias, out, scratch)


_THREADS, _RUN = 256, 8  # kThreads, kRun
_FILE = "quantized_linear_general.cu"
_COMMON = {
    "tiles": "Tiles",
    "in_runs": "bool",
    "x": "Rows<const T>",
    "bias": "const float*",
    "out": "Rows<T>",
}
_BLOCKWISE = built_in(
    _FILE,
    "linear_blockwise",
    {
        "codes": "const u8*",
        "scales": "const Scale*",
        **dict.fromkeys(("table", *blockwise.NESTED), "const float*"),
        **blockwise.SIZES,
        **_COMMON,
    },
    variants=combinations(T=FLOATS, kBits=(4, 8), Scale=(FLOAT32, UINT8)),
    optional=(*blockwise.NESTED, "bias"),
    overlaps=True,
)
_ROWWISE = built_in(
    _FILE,
    "linear_rowwise",
    {"codes": "const void*", "scales": "const float*", **_COMMON},
    variants=combinations(T=FLOATS),
    optional=("bias",),
    overlaps=True,
)
OP = Op(
    Signature(
        kernel=_BLOCKWISE,
        inputs=[
            Operand("weight"),
            *(Operand(f"weight.{part}", optional=True) for part in PARTS[1:]),
            Operand("bias", optional=True),
            Operand("x", row_axis=-1),
        ],
        outputs=[Operand("out", row_axis=-1)],
        settle=lambda form: form,
        check=_check,
        plan=_plan,
        reference=_reference,
        needs_scratch=True,
    )
)
