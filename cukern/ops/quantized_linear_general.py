"""QuantizedLinear on any GPU, for any shape and dtype; and on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div
from cukern.ops import blockwise, dequantize
from cukern.ops.tiles import STRIP_ROWS, Tiles, code_dtype, plan_untile
from cukern.quantized import PARTS, QuantizedArray
from cukern.runtime import cublas
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.restride import plan_copy
from cukern.runtime.signature import Operand, Scratch, Signature, Step
from cukern.tables import BITS
from cukern.values import FLOAT32, FLOATS, UINT8, Array, DType, Shape, require_dtype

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


def check_input(x: Layout, rows: int, columns: int) -> list[tuple[Shape, DType]]:
    require_dtype("x", x.dtype, *FLOATS)
    if x.shape[-1:] != (columns,):
        raise wrong_value("x", f"shape (..., {columns})", x.shape)
    return [((*x.shape[:-1], rows), x.dtype)]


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
    tokens = 32 if target.arch >= _AMPERE and x.dtype != FLOAT32 else 8  # Summing<T>::kTokens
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

    # cuBLAS chooses its kernel, and so its bits, by its arrays' strides and alignment.
    if not x.dense or x.phase:
        given, x = x, scratch(x.shape, x.dtype)
        steps.append(_copy(given, x))
    direct = out.dense and not out.phase and not bias
    sums = out if direct else scratch(out.shape, FLOAT32 if bias else out.dtype)
    steps.append(cublas.Product(x, weight, sums, scratch((cublas.WORKSPACE_BYTES,), UINT8)))
    if bias:
        variant = _ADD_BIAS.variant(T=out.dtype)
        steps.append(variant.launch(grid=out.number, block=_THREADS, sums=sums, bias=bias, out=out))
    elif not direct:
        steps.append(_copy(sums, out))
    return steps


def _copy(source: Rows, target: Rows) -> Launch:
    """One of the two is dense, and so can take the other's groups of rows."""
    group = max(source.group * (not source.dense), target.group * (not target.dense), 1)
    source, target = (each._replace(group=group) for each in (source, target))
    return plan_copy(source.layout, source.slot, target.layout, target.slot)


_THREADS, _RUN = 256, 8  # kThreads, kRun
_AMPERE = 80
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
_ADD_BIAS = built_in(
    _FILE,
    "add_bias",
    {"sums": "const float*", "bias": "const float*", "out": "Rows<T>"},
    variants=combinations(T=FLOATS),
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
