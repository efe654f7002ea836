"""The ways in which files store a quantized layer.

Each is a module with the `FORMATS` that it stores, `take` to read them and `scatter` to write them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cukern.checkpoint.schemes import bitsandbytes
from cukern.checkpoint.shard import Stored
from cukern.errors import wrong_value
from cukern.quantized import QuantizedArray
from cukern.values import Array

SCHEMES = (bitsandbytes,)


class Entry(NamedTuple):
    """A value of a checkpoint, checked but not yet read."""

    outline: np.ndarray | QuantizedArray
    """Its sizes are real, but its elements take no memory."""
    sources: Mapping[str, Stored | np.ndarray]
    """Each part of a QuantizedArray, or the one "array"."""

    def filled(self, parts: dict[str, Array]) -> Any:
        """The value, from an array for each source."""
        if isinstance(self.outline, QuantizedArray):
            return self.outline.with_parts(parts)
        return parts["array"]


def gather(stored: Mapping[str, Stored]) -> dict[str, Entry]:
    """`stored`, with the tensors of each quantized weight joined under the weight's name."""
    rest = dict(stored)
    layers = {name: Entry(*each) for scheme in SCHEMES for name, each in scheme.take(rest).items()}
    plain = {name: Entry(tensor.outline(), {"array": tensor}) for name, tensor in rest.items()}
    return dict(sorted((layers | plain).items()))


def scatter(name: str, q: QuantizedArray) -> dict[str, np.ndarray]:
    """The tensors for a host array, whose parts must be dense."""
    for scheme in SCHEMES:
        if q.spec.format in scheme.FORMATS:
            return dict(scheme.scatter(name, q))
    raise wrong_value("format", "one that a checkpoint can store", q.format)
