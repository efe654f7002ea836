"""A mixture of experts: gated MLPs, of which each token takes a few."""

import dataclasses
import functools
from typing import Any

from cukern import emulator, reference
from cukern.devices import place_of
from cukern.errors import wrong_value
from cukern.ops import quantized_linear
from cukern.ops.experts import plan
from cukern.ops.experts.matrices import LayerSpec, check_layer, first_array, native, native_bias
from cukern.ops.experts.stack import Stack
from cukern.ops.gated_activation import GATED_ACTIVATIONS
from cukern.ops.quantized_linear import mma
from cukern.reference.experts import Matrices, has_interleaved_rows
from cukern.runtime import emulated
from cukern.runtime.loader import target_of
from cukern.runtime.op import Op
from cukern.runtime.placement import run_on
from cukern.runtime.target import Target
from cukern.values import Array, Shape, flag, one_of


class Experts:
    """For each token, the sum over its experts of weight * down(activation(gate) * up).

    `gate_up` is (experts, 2 * inner, hidden), and `down` is (experts, hidden, inner). Each is plain
    or quantized, in one array or in a list with one for each expert. An expert's gate rows come
    first, or if `interleaved` they are its even rows. By default they are so for "clamped_swiglu",
    as in gpt-oss.

    The layer lives where its weights do. Making one waits for the GPU; calling one does not.
    """

    def __init__(
        self,
        gate_up: Matrices,
        down: Matrices,
        *,
        activation: str = "silu",
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        interleaved: bool | None = None,
    ) -> None:
        self._activation = one_of("activation", activation, GATED_ACTIVATIONS)
        interleaved = None if interleaved is None else flag("interleaved", interleaved)
        self._interleaved = has_interleaved_rows(activation, interleaved)
        given = reference.Experts(
            native("gate_up", gate_up),
            native("down", down),
            activation=activation,
            gate_up_bias=native_bias("gate_up_bias", gate_up_bias),
            down_bias=native_bias("down_bias", down_bias),
            interleaved=self._interleaved,
        )
        self._spec, device = check_layer(given)
        self._reference = given if device is None else None
        self._twins: dict[int, _Stacks] = {}
        """Of a layer on the host: the same as each emulated GPU would hold it."""
        if device is not None:
            run_on(device, None, functools.partial(self._prepare, given, device))

    def __call__(
        self,
        x: Array,
        weights: Array,
        experts: Array,
        *,
        residual: Array | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """`x` is (..., hidden), and so is the result. `weights` and `experts` are (..., k).

        A token with an index that is no expert's gives NaN. A `residual` is added to the rounded
        sum, and `out` may be it.
        """
        if not self._reference:
            stacks = self._stacks
        elif emulation := emulator.CURRENT.get():
            stacks = self._twin(emulated.target_of(emulation), mma.OP)
        else:
            arrays = [first_array(self._reference.gate_up), x, weights, experts, residual, out]
            return plan.ON_HOST.run(arrays, (self._spec, self._reference), stream)[0]
        return stacks.run(x, weights, experts, residual, out, stream)

    @property
    def shape(self) -> Shape:
        """(experts, hidden, inner), as of `down`."""
        return self._spec.experts, self._spec.hidden, self._spec.inner

    @property
    def nbytes(self) -> int:
        """The bytes of all that the layer holds."""
        if not (given := self._reference):
            return sum(each.nbytes for each in self._stacks.arrays if each is not None)
        held: list[Any] = [given.gate_up, given.down, given.gate_up_bias, given.down_bias]
        lists = [each if isinstance(each, list) else [each] for each in held if each is not None]
        return sum(array.nbytes for each in lists for array in each)

    def __reduce__(self) -> tuple[Any, ...]:
        """In the checkpoint's order, since another GPU may want another."""
        if not (given := self._reference):
            gate_up, down = self._stacks.gate_up, self._stacks.down
            given = reference.Experts(
                gate_up.matrices(),
                down.matrices(),
                activation=self._activation,
                gate_up_bias=gate_up.bias(),
                down_bias=down.bias(),
                interleaved=self._interleaved,
            )
        arguments = {each.name: getattr(given, each.name) for each in dataclasses.fields(given)}
        return functools.partial(type(self), **arguments), ()

    def __repr__(self) -> str:
        stacks = None if self._reference else self._stacks
        tiled = bool(stacks and stacks.gate_up.layout.decoding and stacks.down.layout.decoding)
        return (
            f"Experts(shape={self.shape}, formats={self._spec.formats}, "
            f"activation={self._activation!r}, interleaved={self._interleaved}, tiled={tiled}, "
            f"nbytes={self.nbytes:_}, device={place_of(stacks.arrays[0]) if stacks else 'cpu'!r})"
        )

    def _prepare(self, given: reference.Experts, device: int, stream: Any) -> None:
        if stream.is_capturing():
            raise wrong_value("Experts", "to be made before a capture", "a capture")
        tiled_op = quantized_linear.tiled_op(device)
        target = target_of(tiled_op.kernel, device)
        self._stacks = _Stacks(given, self._spec, target, tiled_op)
        stream.synchronize()  # any stream may call the layer, and reads its tiles early

    def _twin(self, target: Target, tiled_op: Op) -> "_Stacks":
        assert self._reference
        if target.arch not in self._twins:
            self._twins[target.arch] = _Stacks(self._reference, self._spec, target, tiled_op)
        return self._twins[target.arch]


class _Stacks:
    """A layer's weights as a GPU holds them, and the arguments that each call starts with."""

    def __init__(
        self, given: reference.Experts, layer_spec: LayerSpec, target: Target, tiled_op: Op
    ) -> None:
        gate_first = not given.interleaved
        self.gate_up = Stack.of("gate_up", given.gate_up, given.gate_up_bias, target, gate_first)
        self.down = Stack.of("down", given.down, given.down_bias, target, gate_first=False)
        layouts = self.gate_up.layout, self.down.layout
        self._op = plan.op(tiled_op.kernel, *(each.format for each in layouts))
        self.arrays = [*self.gate_up.held.values(), *self.down.held.values()]
        self._options = (layer_spec, *layouts, given.activation)

    def run(
        self,
        x: Array,
        weights: Array,
        experts: Array,
        residual: Array | None,
        out: Array,
        stream: Any,
    ) -> Array:
        arrays = [*self.arrays, x, weights, experts, residual, out]
        return self._op.run(arrays, self._options, stream)[0]
