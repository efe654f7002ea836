"""Reading one safetensors file."""

import os
import re
from collections.abc import Mapping

import numpy as np
import safetensors

from cukern.checkpoint.bitsandbytes import assemble
from cukern.errors import CheckpointError, CukernError, type_name, wrong_type, wrong_value
from cukern.quantized import QuantizedArray, upload
from cukern.values import Array


def load_checkpoint(
    path: str | os.PathLike[str], *, device: str = "cpu"
) -> Mapping[str, Array | QuantizedArray]:
    """The tensors of a safetensors file, on "cpu", "cuda" or "cuda:1".

    The tensors that bitsandbytes writes for a layer become one QuantizedArray, "<layer>.weight".
    """
    if not isinstance(path, str | os.PathLike):
        raise wrong_type("path", "a path", type_name(path))
    place = isinstance(device, str) and re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device)
    if not place:
        raise wrong_value("device", '"cpu", "cuda" or "cuda:<number>"', repr(device))
    try:
        tensors = assemble(_read(os.fspath(path)))
    except CukernError as error:
        raise CheckpointError(f"{os.fspath(path)}: {error}") from error
    if device == "cpu":
        return tensors
    number = int(place[1]) if place[1] else None
    return {
        name: each.to_device(number) if isinstance(each, QuantizedArray) else upload(each, number)
        for name, each in tensors.items()
    }


def _read(path: str) -> dict[str, np.ndarray]:
    if not os.path.isfile(path):
        found = "a folder" if os.path.isdir(path) else "no such file"
        raise CheckpointError(f"expected a safetensors file, found {found}")
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"not a whole, readable safetensors file ({error})") from error
    tensors = {}
    with file:
        for name in file.offset_keys():
            try:
                tensors[name] = file.get_tensor(name)
            except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
                stored = file.get_slice(name).get_dtype()
                raise CheckpointError(f"{name}: cannot read this {stored} ({error})") from error
    return tensors
