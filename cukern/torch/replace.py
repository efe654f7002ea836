"""`replace_linears`: swapping a model's linear layers for cukern's."""

import collections
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

import cukern
from cukern.checkpoint.layers import for_any_block
from cukern.display import printable
from cukern.errors import ArgumentTypeError, CheckpointError, type_name, wrong_type
from cukern.quantized.formats import absmax_format
from cukern.torch import nested, state
from cukern.torch.layer import Linear

Module = Any
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Report(NamedTuple):
    swapped: list[str]
    """The names of the layers that are now cukern's."""
    left: dict[str, str]
    """For each linear layer that is as it was, the reason."""

    def __repr__(self) -> str:
        groups = collections.Counter((for_any_block(n), why) for n, why in self.left.items())
        lines = [f"Swapped {len(self.swapped)} linear layers, and left {len(self.left)}."]
        lines += [printable(f"  {name} ({n}): {why}") for (name, why), n in groups.items()]
        return "\n".join(lines)


def replace_linears(model: Module, *, quantize: str | None = None) -> Report:
    """Swaps bitsandbytes' 4-bit and 8-bit layers for `Linear`s, in place and one at a time.

    With `quantize`, a format that `cukern.quantize` makes, it quantizes plain `nn.Linear`s too.
    """
    if not isinstance(model, torch.nn.Module):
        raise wrong_type("model", "a torch.nn.Module", type_name(model))
    if quantize is not None:
        absmax_format("quantize", quantize)
    floats = (each.dtype for each in model.parameters() if each.is_floating_point())
    dtype, tied = next(floats, torch.float32), _tied_weights(model)

    report = Report([], {})
    for names in _names_of_layers(model):  # and not the layers, so that each old one is freed
        layer = model.get_submodule(names[0])
        try:
            if not (reason := _obstacle(model, names[0], layer, quantize, tied)):
                new = (
                    _quantized(layer, quantize)
                    if _is_plain(layer)
                    else _from_bitsandbytes(layer, dtype)
                )
        except (ArgumentTypeError, CheckpointError) as error:
            reason = str(error)
        if reason:
            report.left.update(dict.fromkeys(names, reason))
            continue
        _hand_over(layer, new)
        for name in names:
            model.set_submodule(name, new)
        report.swapped.extend(names)
    return report


def _hand_over(old: Module, new: Linear) -> None:
    """Moves the mode and any hook to `new`, and breaks the cycles that would keep `old` alive."""
    new.train(old.training)
    if hook := getattr(old, "_hf_hook", None):  # Accelerate's, which moves x to its GPU
        sys.modules["accelerate.hooks"].remove_hook_from_module(old)
        sys.modules["accelerate.hooks"].add_hook_to_module(new, hook)
        del old.forward
    if hasattr(old.weight, "module"):  # bitsandbytes' link from a weight to its layer
        old.weight.module = None


def _names_of_layers(model: Module) -> list[list[str]]:
    """A layer has several if the model uses it in several places."""
    names = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear) and not isinstance(module, Linear):
            names[id(module)].append(name)
    return list(names.values())


def _tied_weights(model: Module) -> set[int]:
    """The addresses of the parameters that several modules have."""
    own = (each for module in model.modules() for each in module.parameters(recurse=False))
    counts = collections.Counter(each.data_ptr() for each in own if _has_memory(each))
    return {address for address, count in counts.items() if count > 1}


def _has_memory(tensor: Any) -> bool:
    return not tensor.is_meta and type(tensor.data) is torch.Tensor


def _is_plain(layer: Module) -> bool:
    return type(layer) is torch.nn.Linear


def _is_bitsandbytes(layer: Module) -> bool:
    """A subclass from elsewhere may compute something else."""
    return type(layer).__module__.startswith("bitsandbytes.nn.")


def _in_an_adapter(model: Module, name: str) -> bool:
    """PEFT's wrappers list the members that are trained, in `adapter_layer_names`."""
    for part in name.split("."):
        if part in getattr(type(model), "adapter_layer_names", ()):
            return True
        model = model.get_submodule(part)
    return False


def _obstacle(
    model: Module, name: str, layer: Module, quantize: str | None, tied: Collection[int]
) -> str | None:
    if not name:
        return "it is the model itself: put it in an nn.Sequential"
    if _in_an_adapter(model, name):
        return "it is part of an adapter"
    if not (_is_plain(layer) or _is_bitsandbytes(layer)):
        return f"it is a {type_name(layer)}, which may do more than a linear layer"
    if _is_plain(layer) and quantize is None:
        return "it is not quantized"
    if not _has_memory(layer.weight) or getattr(getattr(layer, "_hf_hook", None), "offload", False):
        return "its weight is offloaded, sharded or on the meta device"
    if layer.weight.data_ptr() in tied:
        return "its weight is tied to another module's"
    patched = "forward" in vars(layer) and not hasattr(layer, "_hf_hook")
    if patched or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks, which a new layer would lack"
    return None


def _quantized(layer: Module, format: str | None) -> Linear:
    weight = nested.run(cukern.quantize, {"x": layer.weight.detach(), "format": format})
    return Linear(weight, layer.bias)


def _from_bitsandbytes(layer: Module, model_dtype: Any) -> Linear:
    """By the layer's state_dict, which undoes any repacking for bitsandbytes' own kernels."""
    entries = {name: each for name, each in layer.state_dict().items() if state.is_entry(name)}
    weight = state.from_entries(entries, "bitsandbytes' layer")
    narrow = getattr(layer, "compute_dtype", None)
    new = Linear(weight, layer.bias, compute_dtype=narrow)
    if "SCB" in entries:  # int8 does not say what it was quantized from
        new.weight_dtype = model_dtype
    return new
