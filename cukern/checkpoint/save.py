"""Writing a checkpoint, one value at a time."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from cukern.checkpoint import folder, foreign, gguf
from cukern.checkpoint.load import Checkpoint
from cukern.checkpoint.schemes import scatter
from cukern.checkpoint.shard import DTYPES, ShardWriter
from cukern.checkpoint.staging import Stage
from cukern.devices import download
from cukern.errors import CukernError, type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, integer
from cukern.quantized import QuantizedArray, parts_of
from cukern.runtime.placement import with_native
from cukern.values import Array, as_path

MAX_SHARD_SIZE = 5 * 10**9


def save_checkpoint(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Array | QuantizedArray],
    *,
    max_shard_size: int = MAX_SHARD_SIZE,
) -> None:
    """Write arrays, from the host or a GPU, to a .safetensors file or into a folder.

    Above `max_shard_size` bytes they go into shards with an index. A checkpoint that is there
    already is replaced in one step, and only when the new one is whole.
    """
    file = file_for(as_path("path", path))
    if not isinstance(tensors, Mapping):
        raise wrong_type("tensors", "a mapping from names to arrays", type_name(tensors))
    metadata = tensors.contents.metadata_to_save if isinstance(tensors, Checkpoint) else {}
    write(file, tensors.items(), max_shard_size, metadata, others={})


def file_for(path: Path, name: str = folder.USUAL_NAMES[0]) -> Path:
    """What a checkpoint saved to `path` is called, if it is not sharded."""
    if os.path.isdir(path):
        return folder.usual_file(path) or path / name
    if path.name.endswith(folder.SUFFIX + folder.INDEX):
        return path.with_name(path.name.removesuffix(folder.INDEX))
    if foreign.by_suffix(path) or path.suffix.lower() in (".json", gguf.SUFFIX):
        raise wrong_value("path", "a folder, or a name that ends in .safetensors", path)
    return path if path.suffix == folder.SUFFIX or os.path.isfile(path) else path / name


def write(
    file: Path,
    values: Iterable[tuple[str, Array | QuantizedArray]],
    max_shard_size: int,
    metadata: Mapping[str, str],
    others: Mapping[str, bytes | None],
) -> None:
    """`others` are files to go beside the checkpoint, or with None, empty folders."""
    limit = integer("max_shard_size", max_shard_size, 1, INT64_MAX)
    metadata = {"format": "pt", **metadata}  # transformers asks for a format
    Stage(file, others).publish(lambda stage: _write_shards(stage, values, limit, metadata))


def _write_shards(
    stage: Path,
    values: Iterable[tuple[str, Array | QuantizedArray]],
    limit: int,
    metadata: Mapping[str, str],
) -> list[Path]:
    """A layer's tensors stay in one shard, which it has to itself if it is above the limit."""
    shards, names = list[Path](), {"__metadata__"}
    with tempfile.TemporaryFile(dir=stage) as spool:
        writer = ShardWriter(spool)

        def finish() -> None:
            shards.append(stage / f"{len(shards)}.shard")
            writer.finish(shards[-1], metadata)

        for name, value in values:
            tensors, settings = _tensors_for(name, value)
            for taken in sorted(names & tensors.keys()):
                raise wrong_value(f"tensors[{name!r}]", "a name of its own", f"a second {taken}")
            names.update(tensors)
            if len(writer) and not writer.has_room(tensors, limit):
                finish()
            writer.describe(settings)
            while tensors:
                writer.add(*tensors.popitem())
            del value  # before the next one is read
        finish()
    return shards


def _tensors_for(
    name: object, value: Array | QuantizedArray
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """And the metadata that it takes to read them."""
    if not isinstance(name, str):
        raise wrong_type("tensors", "names that are strings", repr(name))
    label = f"tensors[{name!r}]"
    if not isinstance(value, QuantizedArray):
        return {name: _dense(label, value)}, {}
    parts = {part: _dense(label, array) for part, array in parts_of(value).items()}
    try:
        return scatter(name, value.with_parts(parts))
    except CukernError as error:
        raise type(error)(f"{label}: {error}") from error


def _dense(label: str, array: Array) -> np.ndarray:
    def read(native: Array) -> np.ndarray:
        dtype = native.dtype if native.dtype.isnative else native.dtype.newbyteorder()
        if dtype not in DTYPES.values():
            raise wrong_type(label, "a dtype that safetensors and NumPy share", native.dtype)
        return np.asarray(download(native), dtype, order="C")

    return with_native(label, array, None, read)
