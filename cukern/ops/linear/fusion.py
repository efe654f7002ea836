"""The fused forms that `linear` and QuantizedLinear share: their arguments, and their checks."""

from typing import Any, NamedTuple

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.fusion import LoRA, RMSNorm
from cukern.geometry import require
from cukern.ops import fused_norm
from cukern.ops.gated_activation import ACTIVATIONS, GATED_ACTIVATIONS
from cukern.runtime.layout import Layout
from cukern.runtime.op import Outputs
from cukern.runtime.operands import Operand
from cukern.values import FLOATS, Array, finite, flag, one_of, require_dtype

_MOST_GATED_ROWS = 2**30
_MOST_RANK = 2**16


def _operand(name: str, **more: Any) -> Operand:
    return Operand(name, row_axis=-1, optional=True, field=("fusion", *name.split(".")), **more)


OPERANDS = [
    fused_norm.operand("fusion", "norm"),
    _operand("lora.a"),
    _operand("lora.b"),
    _operand("residual", in_place=True, suits=lambda rows: not rows.jump),
]


class Arguments(NamedTuple):
    """The fused forms of a call as `Op.run` takes them: the OPERANDS, and one option."""

    arrays: tuple[Array | None, ...] = (None,) * len(OPERANDS)
    option: Any = None

    @staticmethod
    def of(
        norm: RMSNorm | None,
        lora: LoRA | None,
        activation: str | None,
        gated: bool,
        residual: Array | None,
    ) -> "Arguments":
        weight, of_norm = fused_norm.split("norm", norm)
        a = b = of_lora = None
        if lora is not None:
            if not isinstance(lora, LoRA):
                raise wrong_type("lora", "a LoRA", type_name(lora))
            a, b, of_lora = lora.a, lora.b, (lora.scale, type(lora.scale))
        option = of_norm, of_lora, activation, gated, type(gated)
        return Arguments((weight, a, b, residual), option)


UNFUSED = Arguments()


class Fusion(NamedTuple):
    """The same, checked and put together. Its arrays are Layouts, Rows or NumPy's."""

    norm: RMSNorm | None = None
    lora: LoRA | None = None
    activation: str | None = None
    gated: bool = False
    residual: Any = None

    @staticmethod
    def parse(name: str, option: Any) -> "Fusion":
        """Op puts the arrays in."""
        if option is None:
            return Fusion()
        of_norm, of_lora, activation, gated, _ = option
        lora = of_lora and LoRA(None, None, finite("lora.scale", of_lora[0]))
        return Fusion(fused_norm.parse("norm", of_norm), lora, *parse_activation(activation, gated))

    def check(self, x: Layout, rows: int, columns: int) -> Outputs:
        """For a weight of this shape."""
        check_input(x, columns)
        fused_norm.check("norm", self.norm, x)
        if self.lora:
            _check_lora(self.lora, x, rows)
        if self.gated:
            check_gated((rows, columns))
        result = (*x.shape[:-1], rows // 2 if self.gated else rows), x.dtype
        check_residual(self.residual, *result)
        return [result]


def parse_activation(activation: str | None, gated: bool) -> tuple[str | None, bool]:
    if flag("gated", gated):
        return one_of("activation", activation, GATED_ACTIVATIONS), True
    return None if activation is None else one_of("activation", activation, ACTIVATIONS), False


def check_input(x: Layout, columns: int) -> None:
    require_dtype("x", x.dtype, *FLOATS)
    if x.shape[-1:] != (columns,):
        raise wrong_value("x", f"shape (..., {columns})", x.shape)


def check_gated(shape: tuple[int, ...]) -> None:
    if shape[0] % 2 or shape[0] > _MOST_GATED_ROWS:
        expected = f"as many up rows as gate rows, and at most {_MOST_GATED_ROWS} in all"
        raise wrong_value("weight", expected, f"shape {shape}")


def check_residual(residual: Layout | None, shape: tuple[int, ...], dtype: Any) -> None:
    if residual:
        require("residual", shape, residual.shape)
        require_dtype("residual", residual.dtype, dtype)


def _check_lora(lora: LoRA, x: Layout, rows: int) -> None:
    for name, each in (("lora.a", lora.a), ("lora.b", lora.b)):
        if each is None:
            raise wrong_type(name, "an array", None)
        require_dtype(name, each.dtype, x.dtype)
    shape, columns = lora.a.shape, x.shape[-1]
    if len(shape) != 2 or shape[1] != columns or not 1 <= shape[0] <= _MOST_RANK:
        raise wrong_value("lora.a", f"shape (1 to {_MOST_RANK}, {columns})", shape)
    require("lora.b", (rows, shape[0]), lora.b.shape)
