"""The values of a checkpoint, checked but not yet read."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError, CukernError
from cukern.quantized import QuantizedArray
from cukern.values import Array, Shape

Arrays = dict[str, Array]


class Entry(NamedTuple):
    outline: np.ndarray | QuantizedArray
    """Its sizes are real, but its elements take no memory."""
    sources: Mapping[str, Stored | np.ndarray]
    """What to read: the one "array", or each part of a QuantizedArray, or the input of `repack`."""
    repack: Callable[[Arrays], Arrays] | None = None
    """For a layer that its file lays out otherwise than its format does. It gives dense parts of
    any shape, where its arrays are: on a GPU, by the current stream.
    """

    @classmethod
    def plain(cls, tensor: Stored) -> "Entry":
        return cls(tensor.outline(), {"array": tensor})

    @property
    def nbytes(self) -> int:
        """In the file."""
        return sum(each.nbytes for each in self.sources.values())

    def filled(self, arrays: Arrays) -> Any:
        """The value, from an array for each source."""
        if not isinstance(self.outline, QuantizedArray):
            return arrays["array"]
        if self.repack:
            arrays = {name: part.reshape(-1) for name, part in self.repack(arrays).items()}
        return self.outline.with_parts(arrays)


class Undecodable(NamedTuple):
    """A value that a checkpoint lists, and refuses when it is looked up."""

    path: Path
    cause: str
    shape: Shape
    """Of its tensor, or its largest one, as stored."""
    nbytes: int

    @classmethod
    def of(cls, tensors: list[Stored], cause: object) -> "Undecodable":
        largest = max(tensors, key=lambda each: each.nbytes)
        return cls(largest.file.path, str(cause), largest.shape, sum(t.nbytes for t in tensors))

    def error(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {name}: {self.cause}")


class Unsupported(CukernError):
    """From a scheme: the layer may be sound, but cukern cannot decode it."""


Entries = dict[str, Entry | Undecodable]
