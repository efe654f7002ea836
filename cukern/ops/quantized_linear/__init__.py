"""A linear layer with a quantized weight."""

import functools
import math
from typing import Any

from cukern import emulator
from cukern.devices import place_of
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import require
from cukern.ops.patch_layout import patch_layout
from cukern.ops.quantized_linear import crossover, general, hopper, mma
from cukern.ops.quantized_linear.tiling import TiledWeight, tile
from cukern.ops.weight import Parts
from cukern.quantized import QuantizedArray
from cukern.runtime import cublas, emulated
from cukern.runtime.layout import Layout
from cukern.runtime.loader import target_of
from cukern.runtime.op import Op
from cukern.runtime.placement import common_device, run_on, with_native
from cukern.runtime.target import Target
from cukern.values import FLOAT32, FLOATS, Array, Shape, require_dtype


class QuantizedLinear:
    """x @ W.T + bias, for a weight of shape (N, K) and x of shape (..., K), summed in float32.

    The layer lives where its weight does. On a GPU it reorders the codes once, and keeps only
    those. Making one waits for the GPU; calling one does not.
    """

    def __init__(self, weight: QuantizedArray, bias: Array | None = None) -> None:
        device = _check(weight, bias)
        self._spec, self._dtype, self._spelling = weight.spec, weight.dtype, weight._spelling
        self._parts: Parts = weight.parts
        self._tiled: TiledWeight | None = None
        self._twins: dict[int, QuantizedLinear] | None = None
        """Of a layer on the host: the same as each emulated GPU would hold it."""
        if device is None:
            self._bias = None if bias is None else bias.astype(FLOAT32)
            self._twins = {}
        else:
            run_on(device, None, functools.partial(self._prepare, weight, bias, device))

    def __call__(self, x: Array, *, out: Array | None = None, stream: Any = None) -> Array:
        """The result has shape (..., N), and x's dtype."""
        if tiled := self._tiled:
            try:
                narrow, size = x.dtype.itemsize == 2, math.prod(x.shape)
            except AttributeError:
                return with_native("x", x, stream, functools.partial(self, out=out, stream=stream))
            if narrow and (size <= self._most_elements or not cublas.serves(self._target)):
                arrays = [self._parts["codes"], tiled.factors, tiled.order, self._bias, x, out]
                return self._tiled_op.run(arrays, (tiled.decoding,), stream)[0]
        elif self._twins is not None and (emulation := emulator.CURRENT.get()):
            return self._twin(emulated.target_of(emulation))(x, out=out, stream=stream)
        order, decoding = (tiled.order, tiled.decoding) if tiled else (None, None)
        arrays = [*self._parts.values(), order, self._bias, x, out]
        return general.op(self._spec.format).run(arrays, (self._spec, decoding), stream)[0]

    @property
    def shape(self) -> Shape:
        """The weight's: (N, K)."""
        return self._spec.shape

    @property
    def nbytes(self) -> int:
        """The bytes of all that the layer holds."""
        held = self._tiled.arrays if self._tiled else self._parts.values()
        return sum(each.nbytes for each in (*held, self._bias) if each is not None)

    @property
    def weight(self) -> QuantizedArray:
        """The weight that the layer was made from, byte for byte. Reordered codes are copied."""
        parts = self._tiled.restored() if self._tiled else self._parts
        return QuantizedArray.assemble(self._spec, self._dtype, parts, _spelling=self._spelling)

    @property
    def bias(self) -> Array | None:
        """In float32."""
        return self._bias

    def __reduce__(self) -> tuple[Any, ...]:
        """In the checkpoint's order, since another GPU may want another."""
        return type(self), (self.weight, self._bias)

    def __repr__(self) -> str:
        return (
            f"QuantizedLinear(format={self._spec.format.name!r}, shape={self.shape}, "
            f"bias={self._bias is not None}, tiled={self._tiled is not None}, "
            f"nbytes={self.nbytes:_}, device={place_of(self._parts['codes'])!r})"
        )

    def _prepare(
        self, weight: QuantizedArray, bias: Array | None, device: int, stream: Any
    ) -> None:
        if stream.is_capturing():
            raise wrong_value("QuantizedLinear", "to be made before a capture", "a capture")
        self._bias = None if bias is None else with_native("bias", bias, None, _as_float32)
        op = tiled_op(device)
        self._tile(weight, op, target_of(op.kernel, device))
        stream.synchronize()  # any stream may call the layer, and reads its tiles early

    def _twin(self, target: Target) -> "QuantizedLinear":
        assert self._twins is not None
        if target.arch not in self._twins:
            twin = QuantizedLinear(self.weight, self._bias)
            twin._twins = None
            twin._tile(self.weight, mma.OP, target)
            self._twins[target.arch] = twin
        return self._twins[target.arch]

    def _tile(self, weight: QuantizedArray, op: Op, target: Target) -> None:
        if tiled := tile(weight):
            self._tiled, self._parts, self._tiled_op, self._target = tiled, tiled.parts, op, target
            tokens = max(crossover.most_tokens(tiled.decoding.tiles, target), general.MOST_TOKENS)
            self._most_elements = tokens * weight.shape[1]  # of x, for the tiled kernel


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


def _as_float32(vector: Array) -> Array:
    """A dense copy. CuPy's own cast would need a compiler, which a machine with a bundle lacks."""
    return patch_layout(vector[None, None, None], dtype=FLOAT32).reshape(-1)
