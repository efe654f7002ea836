"""What the schemes share that find a layer by the last parts of its tensors' names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern.checkpoint.settings import Settings
from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError, wrong_value
from cukern.geometry import require
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Spec
from cukern.values import DType, Shape, require_dtype


class Layer(NamedTuple):
    tensors: dict[str, Stored]
    """By the last parts of their names, as "qweight" for "<layer>.qweight"."""
    settings: Settings

    def has(self, suffix: str, *dtypes: DType) -> bool:
        return suffix in self.tensors and (not dtypes or self.tensors[suffix].dtype in dtypes)

    def take(self, suffix: str, dtypes: Sequence[DType], shape: Shape | None = None) -> Stored:
        """Removes a tensor from the layer, and checks it."""
        if (tensor := self.tensors.pop(suffix, None)) is None:
            raise CheckpointError(f"the layer's tensor {suffix} is missing")
        require_dtype(suffix, tensor.dtype, *dtypes)
        require(suffix, tensor.shape if shape is None else shape, tensor.shape)
        return tensor

    def take_matrix(self, suffix: str, dtypes: Sequence[DType]) -> Stored:
        """It must not be empty, or it could claim any number of rows at no cost to its file."""
        tensor = self.take(suffix, dtypes)
        if len(tensor.shape) != 2 or not tensor.nbytes:
            raise wrong_value(suffix, "a matrix that is not empty", f"shape {tensor.shape}")
        return tensor


class Written(NamedTuple):
    """A weight as a file is to have it."""

    tensors: dict[str, np.ndarray]
    """By what their names add to the layer's, as ".qweight"."""
    settings: dict[str, Any]
    """A `quantization_config` that has all that it takes to read them."""


def outline_of(
    spec: Spec, dtype: DType, parts: Mapping[str, DType], scheme: str, **choices: Any
) -> QuantizedArray:
    """With parts of these dtypes that take no memory. `spelling_of` gives the `choices` back."""
    sizes = {name: 1 if part.broadcasts else part.size for name, part in spec.parts.items()}
    phantoms = {n: np.broadcast_to(np.zeros((), each), sizes[n]) for n, each in parts.items()}
    spelling = {"of": (scheme, spec.format.name, spec.shape, spec.block_size), **choices}
    return QuantizedArray.assemble(spec, dtype, phantoms, _spelling=spelling)


def spelling_of(q: QuantizedArray, scheme: str) -> dict[str, Any]:
    """The choices that its file made, if it came from `scheme` and has kept its sizes."""
    spelling = q._spelling or {}
    return spelling if spelling.get("of") == (scheme, q.format, q.shape, q.block_size) else {}
