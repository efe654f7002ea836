"""A quantized weight as entries of a `state_dict`. docs/torch.md lists them.

bitsandbytes' formats have the entries that bitsandbytes gives them, so each library loads the
other's. Any other format has its parts as they are, and a record of its settings.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from cukern.checkpoint.entry import Undecodable
from cukern.checkpoint.files import parse_object
from cukern.checkpoint.schemes import bitsandbytes
from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError
from cukern.geometry import array_shape
from cukern.quantized.formats import known_format
from cukern.runtime import tensors
from cukern.runtime.tensors import Tensor
from cukern.torch.quantized import QuantizedTensor
from cukern.torch.views import as_tensor, torch_dtype, with_arrays
from cukern.values import UINT8, Array, float_dtype

_SETTINGS = "weight.quant_state.cukern__parts"
_FIELDS = ("format", "shape", "dtype", "block_size")


def to_entries(q: QuantizedTensor) -> dict[str, Tensor]:
    """By their names within a layer."""
    if known_format("format", q.format) in bitsandbytes.FORMATS:

        def scatter(parts: dict[str, Array]) -> dict[str, Tensor]:
            entries = bitsandbytes.scatter("weight", q.assemble(parts))
            return {name: as_tensor(array) for name, array in entries.items()}

        return with_arrays(q.parts, scatter)
    dtype = tensors.numpy_dtype("dtype", q.dtype).name
    settings = dict(zip(_FIELDS, (q.format, q.shape, dtype, q.block_size), strict=True))
    parts = {f"weight.{name}".removesuffix(".codes"): part for name, part in q.parts.items()}
    return parts | {_SETTINGS: as_tensor(np.frombuffer(json.dumps(settings).encode(), UINT8))}


def is_entry(name: str) -> bool:
    """Whether a name within a layer belongs to its weight."""
    return name.partition(".")[0] in ("weight", "weight_format", "SCB")


def from_entries(entries: Mapping[str, Tensor], layer: str) -> QuantizedTensor:
    """The weight, where its codes are. Errors call its layer `layer`."""
    q = (_from_parts if _SETTINGS in entries else _from_bitsandbytes)(entries, layer)
    return q.to(entries["weight"].device)


def _from_parts(entries: Mapping[str, Tensor], layer: str) -> QuantizedTensor:
    settings = parse_object(entries[_SETTINGS].cpu().numpy().tobytes(), f"{layer}: {_SETTINGS}")
    format, shape, dtype, block_size = (settings.get(name, "") for name in _FIELDS)
    shape = array_shape("shape", shape)
    parts = {n.partition(".")[2] or "codes": t for n, t in entries.items() if n != _SETTINGS}
    return QuantizedTensor(
        format, shape, torch_dtype(float_dtype("dtype", dtype)), block_size, parts
    )


class _InMemory(NamedTuple):
    """Stands in for the file of a `Stored`, so that the scheme's own checks read a tensor."""

    path: str
    data: Tensor
    """Its bytes."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.data.cpu().numpy().data


def _from_bitsandbytes(entries: Mapping[str, Tensor], layer: str) -> QuantizedTensor:
    def stored(name: str, tensor: Tensor) -> Stored:
        file: Any = _InMemory(layer, tensor.detach().reshape(-1).contiguous().view(torch.uint8))
        return Stored(file, 0, tuple(tensor.shape), tensors.numpy_dtype(name, tensor.dtype))

    def part(source: Any) -> Tensor:
        if isinstance(source, Stored):
            return source.file.data.view(torch_dtype(source.dtype))  # type: ignore[attr-defined]
        return as_tensor(source)

    entry: Any = bitsandbytes.take({name: stored(name, t) for name, t in entries.items()}).get(
        "weight"
    )
    if entry is None:
        raise CheckpointError(f"{layer}: its weight is not quantized")
    if isinstance(entry, Undecodable):
        raise entry.error("weight")
    return QuantizedTensor.like(entry.outline, {n: part(each) for n, each in entry.sources.items()})
