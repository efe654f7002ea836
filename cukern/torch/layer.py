"""`Linear`: QuantizedLinear as a module."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from cukern.errors import CukernError, type_name, wrong_type, wrong_value
from cukern.geometry import require
from cukern.ops.quantized_linear import QuantizedLinear
from cukern.quantized import QuantizedArray
from cukern.runtime import tensors
from cukern.runtime.layout import Layout
from cukern.runtime.tensors import Tensor
from cukern.torch import state
from cukern.torch.direct import DIRECT, PLAIN, Unsuited, is_intercepted
from cukern.torch.packing import (
    DEQUANTIZE,
    MULTIPLY,
    Multiply,
    Packing,
    pack,
    router_of,
    synchronize,
    unpack,
)
from cukern.torch.quantized import QuantizedTensor, tensor_of
from cukern.torch.read_only import ReadOnlyTensor
from cukern.torch.views import common_device, native_option, require_tensor, torch_dtype
from cukern.values import FLOAT32, float_dtype


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """x @ W.T + bias, for a frozen weight in any format. It gives the gradients of x and the bias.

    The layer lives where `weight` does, and keeps it in buffers. `bias` is frozen too, unless it is
    a Parameter. With a `compute_dtype`, float32 x is multiplied in that dtype.
    """

    def __init__(
        self,
        weight: QuantizedTensor | QuantizedArray | QuantizedLinear,
        bias: Tensor | None = None,
        *,
        compute_dtype: Any = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # nn.Linear's own would allocate a dense weight
        if isinstance(weight, QuantizedLinear):
            if weight.activation:
                raise wrong_value("weight", "a layer with no activation", repr(weight.activation))
            if bias is None and weight.bias is not None:
                bias = tensor_of(weight.bias).clone()
            weight = weight.weight
        if isinstance(weight, QuantizedArray):
            weight = QuantizedTensor.from_array(weight)
        if not isinstance(weight, QuantizedTensor):
            kinds = "a QuantizedTensor, a QuantizedArray or a QuantizedLinear"
            raise wrong_type("weight", kinds, type_name(weight))
        self._hold(*pack(weight))
        self.out_features, self.in_features = weight.shape
        self.weight_dtype = weight.dtype
        """That of `weight`, which follows the module's casts."""
        self.compute_dtype = compute_dtype and _float_dtype("compute_dtype", compute_dtype)
        if bias is not None:
            require_tensor("bias", bias)
            common_device({"weight": self.codes, "bias": bias})
            float_dtype("bias", tensors.numpy_dtype("bias", bias.dtype))
            require("bias", (self.out_features,), tuple(bias.shape))
            if not isinstance(bias, torch.nn.Parameter):
                tensors.refuse_gradient("bias", bias)
                bias = torch.nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, torch.Tensor):
            require_tensor("x", input)
        if torch.is_autocast_enabled(device_type := "cuda" if input.is_cuda else "cpu"):
            return self._multiply(input.to(torch.get_autocast_dtype(device_type)))
        if self.compute_dtype and input.dtype is torch.float32:
            return self._multiply(input.to(self.compute_dtype)).float()
        return self._multiply(input)

    def warm_up(self, max_tokens: int, dtype: Any = None) -> None:
        """Compiles now the kernels for every x of `dtype` and up to so many rows."""
        if self.codes.is_cuda:
            held = {name: tensors.layout_of(each) for name, each in self._held().items()}
            bias = None if self.bias is None else Layout.dense((self.out_features,), FLOAT32)
            dtype = native_option(dtype or self.weight_dtype)
            device = self.codes.get_device()
            router_of(self._packing, device).warm_up(held, bias, device, max_tokens, dtype)

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """The weight that the layer was made from, byte for byte. Reordered codes are copied."""
        return unpack(self._held(), self._packing)

    @property
    def weight(self) -> Tensor:
        """The weight's values. They are dequantized when they are read, and cannot be changed."""
        arguments = list(self._held().values()), self._packing, self.weight_dtype
        if torch.compiler.is_compiling():
            return DEQUANTIZE(*arguments)
        shape, device = (self.out_features, self.in_features), self.codes.device
        return ReadOnlyTensor(shape, self.weight_dtype, device, lambda: DEQUANTIZE(*arguments))

    def extra_repr(self) -> str:
        format = Packing.from_text(self._packing).spec.format.name
        return f"{super().extra_repr()}, format={format!r}"

    def _multiply(self, x: Tensor) -> Tensor:
        if (bias := self._parameters["bias"]) is not None:
            bias = bias.float()
        if is_intercepted((x,)):
            if not torch.compiler.is_compiling():
                tensors.refuse_tangent("x", x)
            return MULTIPLY(x, bias, list(self._held().values()), self._packing)
        if x.is_cuda:
            router = router_of(self._packing, self._buffers["codes"].get_device())
            try:
                return router.run(self._buffers, bias, x, None, DIRECT)
            except Unsuited:
                pass
        multiply = Multiply.apply if type(x) in PLAIN and not x.is_meta else MULTIPLY
        return multiply(x, bias, list(self._held().values()), self._packing)

    def _held(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._names}

    def _hold(self, held: Mapping[str, Tensor], packing: str) -> None:
        """The buffers are not persistent, since a state has the weight as a checkpoint would."""
        for name in vars(self).get("_names", ()):
            delattr(self, name)
        for name, tensor in held.items():
            self.register_buffer(name, tensor, persistent=False)
        # The packing has the names too, but torch.compile cannot trace its parsing.
        self._packing, self._names = packing, tuple(held)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `cuda`, `half` and their like. The buffers move, and are never cast."""
        probe = convert(torch.empty(0, dtype=self.weight_dtype, device=self.codes.device))
        dtype = _float_dtype("dtype", probe.dtype)
        if {self.codes.device.type, probe.device.type} == {"cpu", "cuda"}:  # only a GPU has tiles
            self._hold(*pack(self.quantized_weight.to(probe.device)))
        held, self.weight_dtype = {*map(id, self._held().values())}, dtype

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) not in held:
                return convert(tensor)
            return (torch.empty_like if tensor.is_meta else torch.Tensor.to)(
                tensor, device=probe.device
            )

        return super()._apply(move, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        entries = state.to_entries(self.quantized_weight)
        destination.update({prefix + name: tensor for name, tensor in entries.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Mapping[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = {key.removeprefix(prefix): key for key in state_dict if key.startswith(prefix)}
        entries = {name: state_dict[key] for name, key in own.items() if state.is_entry(name)}
        others = {key: state_dict[key] for name, key in own.items() if name not in entries}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        if "weight" not in entries:
            missing.append(f"{prefix}weight")
            return
        try:
            weight = state.from_entries(entries, prefix.removesuffix(".") or "the layer")
            self._load(weight, metadata.get("assign_to_params_buffers", False))
        except CukernError as error:
            errors.append(f"{prefix}weight: {error}")

    def _load(self, weight: QuantizedTensor, assign: bool) -> None:
        if tuple(weight.shape) != (shape := (self.out_features, self.in_features)):
            raise wrong_value("shape", shape, weight.shape)
        held, packing = pack(weight if assign else weight.to(self.codes.device))
        if assign or _buffer_layouts(held, packing) != _buffer_layouts(self._held(), self._packing):
            self._hold(held, packing)
        else:  # in place, so that a CUDA graph sees the new weight
            for name, tensor in held.items():
                getattr(self, name).copy_(tensor)
            synchronize(self.codes.device)

    def __getstate__(self) -> dict[str, Any]:
        """For pickles and copies. It has the weight as a checkpoint would, and never its tiles."""
        members = super().__getstate__()
        buffers = {n: each for n, each in self._buffers.items() if n not in self._names}
        own = {"_buffers": buffers, "_names": (), "_packing": None}
        return {**members, **own, "weight": state.to_entries(self.quantized_weight)}

    def __setstate__(self, members: dict[str, Any]) -> None:
        super().__setstate__({name: each for name, each in members.items() if name != "weight"})
        self._hold(*pack(state.from_entries(members["weight"], "the layer")))


def _float_dtype(name: str, value: Any) -> Any:
    return torch_dtype(float_dtype(name, native_option(value)))


def _buffer_layouts(held: Mapping[str, Tensor], packing: str) -> object:
    return packing, [(each.shape, each.dtype) for each in held.values()]
