"""A linear layer with a quantized weight."""

import copy
import functools
from typing import Any

from numpy.typing import DTypeLike

from cukern import emulator
from cukern.devices import place_of
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.fusion import LoRA, RMSNorm
from cukern.geometry import require
from cukern.ops.linear.fusion import Arguments, check_gated, parse_activation
from cukern.ops.patch_layout import patch_layout
from cukern.ops.quantized_linear import hopper, mma, prefetch
from cukern.ops.quantized_linear.router import Held, Router, TiledRouter
from cukern.ops.quantized_linear.tiling import tile
from cukern.quantized import QuantizedArray
from cukern.runtime import emulated
from cukern.runtime.layout import Layout
from cukern.runtime.loader import target_of
from cukern.runtime.op import Op
from cukern.runtime.operands import placed_layout
from cukern.runtime.placement import common_device, run_on, with_native
from cukern.runtime.target import Target
from cukern.values import FLOAT32, FLOATS, Array, Shape, require_dtype


class QuantizedLinear:
    """x @ W.T + bias, for a weight of shape (N, K) and x of shape (..., K), summed in float32.

    An `activation` follows the product. If `gated`, the weight's first N / 2 rows are gates for the
    others, and the result has N / 2 columns.

    The layer lives where its weight does. On a GPU it reorders the codes once, and keeps only
    those. Making one waits for the GPU; calling one does not.
    """

    def __init__(
        self,
        weight: QuantizedArray,
        bias: Array | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        device = _check(weight, bias)
        self._activation, self._gated = parse_activation(activation, gated)
        if self._gated:
            check_gated(weight.shape)
        self._own_fusion = Arguments.of(None, None, self._activation, self._gated, None)
        self._dtype, self._spelling = weight.dtype, weight._spelling
        self._router = Router(weight.spec)
        self._held: Held = weight.parts
        self._twins: dict[int, QuantizedLinear] | None = None
        """Of a layer on the host: the same as each emulated GPU would hold it."""
        if device is None:
            self._bias = None if bias is None else bias.astype(FLOAT32)
            self._twins = {}
        else:
            run_on(device, None, functools.partial(self._prepare, weight, bias, device))

    def __call__(
        self,
        x: Array,
        *,
        norm: RMSNorm | None = None,
        lora: LoRA | None = None,
        residual: Array | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """The result has x's dtype. `norm`, `lora` and `residual` are as for `linear`."""
        layer, fused = self, self._own_fusion
        if self._twins is not None and (emulation := emulator.CURRENT.get()):
            layer = self._twin(emulated.target_of(emulation))
        if norm is not None or lora is not None or residual is not None:
            fused = Arguments.of(norm, lora, self._activation, self._gated, residual)
        return layer._router.run(layer._held, layer._bias, x, out, stream, fused)

    def prefetch(self, *, stream: Any = None) -> None:
        """In a graph capture, loads some of the weight into L2 beside the calls that follow.

        Call it before short kernels that leave memory idle, such as a decoder's attention, for a
        large layer that runs soon after them. It changes no result. Outside a capture it does
        nothing.
        """
        codes, decoding = self._held["codes"], self._router.decoding
        if decoding and (device := common_device({"weight": codes})) is not None:
            tiles = codes[: decoding.tiles.nbytes]
            run_on(device, stream, functools.partial(prefetch.enqueue, tiles))

    def warm_up(self, max_tokens: int, dtype: DTypeLike) -> None:
        """Compiles now, side by side, the kernels for every x of `dtype` and up to so many rows."""
        if (device := common_device({"weight": self._held["codes"]})) is not None:
            held = {name: placed_layout(a) for name, a in self._held.items() if a is not None}
            bias = None if self._bias is None else placed_layout(self._bias)
            self._router.warm_up(held, bias, device, max_tokens, dtype, self._own_fusion)

    @property
    def shape(self) -> Shape:
        """The weight's: (N, K)."""
        return self._router.spec.shape

    @property
    def nbytes(self) -> int:
        """The bytes of all that the layer holds."""
        return sum(each.nbytes for each in (*self._held.values(), self._bias) if each is not None)

    @property
    def weight(self) -> QuantizedArray:
        """The weight that the layer was made from, byte for byte. Reordered codes are copied."""
        spec, parts = self._router.spec, self._router.restored(self._held)
        return QuantizedArray.assemble(spec, self._dtype, parts, _spelling=self._spelling)

    @property
    def bias(self) -> Array | None:
        """In float32."""
        return self._bias

    @property
    def activation(self) -> str | None:
        return self._activation

    @property
    def gated(self) -> bool:
        return self._gated

    def __reduce__(self) -> tuple[Any, ...]:
        """In the checkpoint's order, since another GPU may want another."""
        make = functools.partial(type(self), activation=self._activation, gated=self._gated)
        return make if self._activation else type(self), (self.weight, self._bias)

    def __repr__(self) -> str:
        fused = f"activation={self._activation!r}, gated={self._gated}, " * bool(self._activation)
        return (
            f"QuantizedLinear(format={self._router.spec.format.name!r}, shape={self.shape}, "
            f"bias={self._bias is not None}, {fused}tiled={self._router.decoding is not None}, "
            f"nbytes={self.nbytes:_}, device={place_of(self._held['codes'])!r})"
        )

    def _prepare(
        self, weight: QuantizedArray, bias: Array | None, device: int, stream: Any
    ) -> None:
        if stream.is_capturing():
            raise wrong_value("QuantizedLinear", "to be made before a capture", "a capture")
        self._bias = None if bias is None else with_native("bias", bias, None, as_float32)
        op = tiled_op(device)
        self._tile(weight, op, target_of(op.kernel, device))
        stream.synchronize()  # any stream may call the layer, and reads its tiles early

    def _twin(self, target: Target) -> "QuantizedLinear":
        assert self._twins is not None
        if target.arch not in self._twins:
            twin = copy.copy(self)
            twin._twins = None
            twin._tile(self.weight, mma.OP, target)
            self._twins[target.arch] = twin
        return self._twins[target.arch]

    def _tile(self, weight: QuantizedArray, op: Op, target: Target) -> None:
        if tiled := tile(weight, weight.shape[0] // 2 * self._gated):
            self._router = TiledRouter(weight.spec, tiled.decoding, op, target)
            self._held = tiled.held


def tiled_op(device: int) -> Op:
    """That of the tiled kernel that suits the code on this GPU."""
    return hopper.OP if target_of(hopper.OP.kernel, device).has_wgmma else mma.OP


def _check(weight: QuantizedArray, bias: Array | None) -> int | None:
    """Gives the number of their GPU, or None for the host."""
    if not isinstance(weight, QuantizedArray):
        raise wrong_type("weight", "a QuantizedArray", type_name(weight))
    if len(weight.shape) != 2:
        raise wrong_value("weight", "two axes, (N, K)", f"shape {weight.shape}")
    if bias is None:
        return common_device({"weight": weight.codes})
    device = common_device({"weight": weight.codes, "bias": bias})
    layout = with_native("bias", bias, None, Layout.of)
    require_dtype("bias", layout.dtype, *FLOATS)
    require("bias", weight.shape[:1], layout.shape)
    return device


def as_float32(vector: Array) -> Array:
    """A dense copy. CuPy's own cast would need a compiler, which a machine with a bundle lacks."""
    return patch_layout(vector[None, None, None], dtype=FLOAT32).reshape(-1)
