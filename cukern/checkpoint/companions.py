"""The files beside a model's weights: its config, its tokenizer and its licence."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cukern.checkpoint.files import File
from cukern.checkpoint.folder import Contents, is_index
from cukern.errors import CheckpointError

MAX_BYTES = 2**28
"""Of all of them together. A large tokenizer takes an eighth of it."""

_CARRIED = re.compile(
    r"[^.].*\.(json|txt|model|model\.v\d+|tiktoken|spm|codes|vocab|jinja|py|md)"
    r"|(LICEN[CS]E|NOTICE)\w*"
)
_FOLDERS = ("additional_chat_templates",)


def read_companions(contents: Contents) -> tuple[dict[str, bytes], list[Path]]:
    """Their contents, by their paths within the folder; and the links that were not followed.

    A link could lead to any file of the user's, who may then publish the copy. So it must stay in
    the folder, or lead to where the weights are, or to the blobs of the Hub's cache.
    """
    folder = contents.entry.parent
    beside_weights = {file.resolve().parent for file in contents.files}
    found, strays, room = {}, [], MAX_BYTES
    for path in _listed(folder):
        if not _CARRIED.fullmatch(path.name) or is_index(path.name):
            continue
        file, home = File(path), path.resolve().parent
        if not (
            home.is_relative_to(folder.resolve()) or home in beside_weights or "blobs" in home.parts
        ):
            strays.append(path)
        elif (room := room - file.size) < 0:
            cure = "Name a .safetensors file as the destination, to convert the weights alone"
            raise CheckpointError(f"{path}: the other files pass {MAX_BYTES} bytes. {cure}")
        else:
            found[path.relative_to(folder).as_posix()] = file.read(file.size)
    return found, strays


def _listed(folder: Path) -> Iterator[Path]:
    for each in (folder, *(folder / name for name in _FOLDERS)):
        yield from (path for path in sorted(each.glob("*")) if not path.is_dir())


def config_for_floats(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    dropped = ("quantization_config", "_pre_quantization_dtype")
    config = {key: value for key, value in config.items() if key not in dropped}
    return config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}
