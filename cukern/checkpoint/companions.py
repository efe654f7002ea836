"""The files beside a model's weights: its config, its tokenizer and its licence."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cukern.checkpoint.files import File
from cukern.checkpoint.folder import CONFIG, Contents, is_index, stem_of
from cukern.checkpoint.settings import OWN_FILES
from cukern.errors import CheckpointError
from cukern.toolchain.files import files_under

MAX_BYTES = 2**28
"""Of all of them together. A large tokenizer takes an eighth of it."""

_CARRIED = re.compile(
    r".*\.(json|txt|model|model\.v\d+|tiktoken|spm|codes|vocab|jinja|py|md)"
    r"|(LICEN[CS]E|NOTICE)\w*|adapter_model\.(safetensors|bin)"
)
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|gguf|tflite)")
_SAME_MODEL = re.compile(r"((tf|flax|rust|\w*pytorch)_)?model[.-].*|consolidated.*|training_args.*")
_MOST_NAMED = 8


def read_companions(contents: Contents) -> tuple[dict[str, bytes | None], list[str]]:
    """Their contents by their paths, with None for an empty folder; and warnings of the rest."""
    folder = contents.entry.parent
    if contents.is_gguf:
        return {}, []
    if not contents.of_a_model:
        lost = f"{CONFIG} and the tokenizer are left out. To copy them, name the folder as SRC"
        return {}, [lost] * os.path.lexists(folder / CONFIG)
    entries = {*folder.glob("[!.]*")} - {folder / "__pycache__"}
    replaced = {path for path in entries if _is_the_same_model(path.name, contents.entry)}
    replaced |= {contents.entry, *contents.files}
    replaced |= {folder / name for name in (*OWN_FILES, "quantization_config.json")}
    left = entries - replaced
    pending = [path for path in sorted(left) if _is_carried(path)]
    found, warnings, room = dict[str, bytes | None](), [], MAX_BYTES
    for path in pending:  # it grows meanwhile
        if (name := path.relative_to(folder).as_posix()) in found or path in replaced:
            continue
        left.discard(folder / name.partition("/")[0])
        if _leads_out(path, contents):
            warnings.append(f"{path} is left out: it is a link out of the model")
        elif path.is_dir():
            pending += (inside := [*files_under(path)])
            found |= {} if inside else {name: None}
        elif (room := room - (file := File(path)).size) < 0:
            cure = "Name a .safetensors file as the destination, to convert the weights alone"
            raise CheckpointError(f"{path}: the other files pass {MAX_BYTES} bytes. {cure}")
        else:
            found[name] = content = file.read(file.size)
            pending += _named_in(path, content)
    if names := sorted(path.name for path in left):
        listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
        warnings.append(f"left out of {folder}: {listed}. Copy those that the model needs")
    return found, list(dict.fromkeys(warnings))


def _leads_out(path: Path, contents: Contents) -> bool:
    """A link could lead to any file of the user's, who may then publish the copy. So it must stay
    in the folder, or lead to where the weights are, or to the blobs of the Hub's cache.
    """
    home = path.resolve().parent
    if home.is_relative_to(contents.entry.parent.resolve()) or "blobs" in home.parts:
        return False
    return all(home != file.resolve().parent for file in contents.files)


def _is_carried(path: Path) -> bool:
    """A folder is, if it has only such files, as a second tokenizer's has."""
    if not path.is_dir():
        return bool(_CARRIED.fullmatch(path.name))
    names = (each.name for each in files_under(path))
    return all(_CARRIED.fullmatch(name) and not _WEIGHTS.fullmatch(name) for name in names)


def _is_the_same_model(name: str, entry: Path) -> bool:
    """Whether it holds or lists the weights of `entry`, in another format or precision."""
    alike = _SAME_MODEL.fullmatch(name) or name.partition(".")[0] == stem_of(entry)
    return is_index(name) or bool(alike and _WEIGHTS.fullmatch(name))


def _named_in(file: Path, content: bytes) -> Iterator[Path]:
    """The files that a JSON file names, and the folders that it gives as a "path"."""
    values: list[tuple[str, Any]] = []
    with contextlib.suppress(ValueError, RecursionError):  # then it is copied, and names nothing
        if file.suffix == ".json":
            json.loads(content, object_pairs_hook=values.extend)
    for key, value in values:
        if isinstance(value, str) and re.fullmatch(r"\w[\w.+ -]*(/\w[\w.+ -]*)*/?", value):
            exists = os.path.isdir if key == "path" else os.path.isfile
            if exists(file.parent / value):
                yield file.parent / value


def config_for_floats(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key != "_pre_quantization_dtype"}
    return config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}
