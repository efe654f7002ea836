"""Which files make up a checkpoint, as transformers and diffusers name them."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from cukern.checkpoint import foreign, gguf
from cukern.checkpoint.entry import Entries
from cukern.checkpoint.files import read_object
from cukern.checkpoint.schemes import gather, need_settings
from cukern.checkpoint.settings import METADATA_PREFIX, Settings, read_settings
from cukern.checkpoint.shard import Stored, open_shard
from cukern.errors import CheckpointError

SUFFIX, INDEX = ".safetensors", ".index.json"
USUAL_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")
CONFIG, ADAPTER = "config.json", "adapter_model"
SHARD = re.compile(r".*-\d{5,}-of-\d{5,}\b.*\.safetensors")


class Contents(NamedTuple):
    entry: Path
    """The one file, or the index."""
    files: list[Path]
    entries: Entries
    metadata: dict[str, Any]
    """A GGUF file's key-values, or the text of safetensors files."""
    of_a_model: bool = False
    """Whether the files beside it belong to it: it is a folder, an index or has a usual name."""
    config: dict[str, Any] | None = None
    settings: Settings = Settings()
    is_gguf: bool = False

    @property
    def metadata_to_save(self) -> dict[str, str]:
        return {} if self.is_gguf else self.metadata


def is_index(name: str) -> bool:
    """Of any format. A variant's name goes inside it, as in model.safetensors.index.fp16.json."""
    return bool(re.fullmatch(r".+\.index(\.\w+)?\.json", name))


def stem_of(entry: Path) -> str | None:
    """As "model" for model.fp16.safetensors or its index. None if no library gives that name."""
    stem = entry.name.partition(".")[0]
    return stem if stem == ADAPTER or stem + SUFFIX in USUAL_NAMES else None


def index_of(file: Path) -> Path:
    return file.with_name(file.name + INDEX)


def usual_file(folder: Path) -> Path | None:
    """The folder's checkpoint, if it has a usual name. A sharded one has only this file's index."""
    files = (folder / name for name in USUAL_NAMES)
    return next((f for f in files if os.path.lexists(f) or os.path.lexists(index_of(f))), None)


def existing_entry(path: Path) -> Path:
    """Saving to a file's name or its index's gives either, by its size. So either name finds it."""
    other = Path(str(path).removesuffix(INDEX)) if is_index(path.name) else Path(f"{path}{INDEX}")
    return other if not os.path.lexists(path) and os.path.lexists(other) else path


def open_contents(path: Path) -> Contents:
    """Reads headers only. Links are followed as files are opened, but never to find others."""
    entry = existing_entry(_entry_in(path) if os.path.isdir(path) else path)
    if gguf.is_gguf(entry):
        return Contents(entry, *gguf.open_model(entry), is_gguf=True)
    sharded = entry.suffix == ".json"
    homes = read_index(entry) if sharded else {}

    of_a_model = sharded or os.path.isdir(path) or entry.name in USUAL_NAMES
    config = read_config(entry.parent) if of_a_model else None

    files = sorted(set(homes.values())) if sharded else [entry]
    for file, name in {file: name for name, file in reversed(homes.items())}.items():
        if not os.path.exists(file):
            raise CheckpointError(f"{entry}: {name}: its shard {file.name} is missing")
    tensors, metadata = open_shards(files)
    for name, file in homes.items():
        if name not in tensors or tensors[name].file.path != file:
            raise CheckpointError(f"{file}: {name}: {entry.name} puts it here, but it is missing")
    settings = settings_for(tensors, entry.parent, config)
    entries = gather(tensors, metadata, settings)
    metadata = {key: text for key, text in metadata.items() if not key.startswith(METADATA_PREFIX)}
    return Contents(entry, files, entries, metadata, of_a_model, config, settings)


def settings_for(
    tensors: dict[str, Stored], folder: Path, config: dict[str, Any] | None
) -> Settings:
    """Tensors that mean nothing without settings take their folder's, in a file of any name."""
    if not need_settings(tensors):
        return read_settings(config)
    return read_settings(config or read_config(folder), folder)


def read_config(folder: Path) -> dict[str, Any] | None:
    return read_object(folder / CONFIG) if os.path.lexists(folder / CONFIG) else None


def open_shards(files: list[Path]) -> tuple[dict[str, Stored], dict[str, str]]:
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for file in files:
        shard = open_shard(file)
        for name in sorted(shard.tensors.keys() & tensors.keys()):
            raise CheckpointError(f"{file}: {name}: {tensors[name].file.path.name} has it too")
        tensors |= shard.tensors
        metadata |= shard.metadata
    return tensors, metadata


def read_index(index: Path) -> dict[str, Path]:
    """Each tensor's shard."""
    homes = read_object(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise CheckpointError(f"{index}: expected an index, with a weight_map, got {homes!r:.200}")
    files: dict[str, Path] = {}
    for name, shard in homes.items():
        if not isinstance(shard, str) or not _is_bare_name(shard):
            expected = "the name of a shard in the index's own folder"
            raise CheckpointError(f"{index}: {name}: expected {expected}, got {shard!r:.200}")
        if shard not in files:
            files[shard] = index.parent / shard
    return {name: files[shard] for name, shard in homes.items()}


def _is_bare_name(name: str) -> bool:
    return name.isprintable() and bool(name.strip(". ")) and not re.search(r"[/\\:]", name)


def _entry_in(folder: Path) -> Path:
    if usual := usual_file(folder):
        return usual
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise CheckpointError(f"{folder}: cannot list it ({error.strerror})") from error
    singles = [name for name in names if name.endswith(SUFFIX) and not SHARD.fullmatch(name)]
    found = [name for name in names if is_index(name) and SUFFIX in name] + singles
    found = found or [name for name in names if gguf.is_first_file(name)]
    if len(found) == 1:
        return folder / found[0]
    if "model_index.json" in names:
        found = [name for name in names if os.path.exists(folder / name / CONFIG)] + found
    if found:
        raise CheckpointError(f"{folder}: a folder of several checkpoints. Name one: {found}")
    for name in filter(SHARD.fullmatch, names):
        raise CheckpointError(f"{folder}: it has the shard {name}, but their index is missing")
    for name in filter(gguf.SPLIT.fullmatch, names):
        raise CheckpointError(f"{folder}: it has {name}, but that model's first file is missing")
    for name in names:
        if name != "training_args.bin" and (kind := foreign.by_suffix(folder / name)):
            raise CheckpointError(f"{folder / name}: this is {kind}")
    raise CheckpointError(f"{folder}: expected safetensors or GGUF, found a folder with neither")
