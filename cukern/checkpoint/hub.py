"""Checkpoints by their names on the Hugging Face Hub, for the commands."""

import os
import posixpath
import re
from pathlib import Path

from cukern.checkpoint import gguf
from cukern.checkpoint.folder import SUFFIX, existing_entry
from cukern.errors import CheckpointError, MissingDependencyError, import_extra
from cukern.values import as_path

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.+ -]*)*)", re.ASCII)
_WANTED = "*.safetensors *.json *.txt *.model* *.tiktoken *.jinja *.py *.md LICEN* NOTICE*"
_UNWANTED = "*/*.safetensors consolidated*"  # other models, and this one again


def local_path(name: str) -> str:
    """`name`, if it is a path that exists or cannot be a Hub name. Otherwise it is downloaded.

    A Hub name is OWNER/MODEL, and may go on to a folder or a file in that repository.
    """
    match = _NAME.fullmatch(name)
    if not match or os.path.lexists(existing_entry(as_path("path", name))):
        return name
    try:
        hub = import_extra("huggingface_hub")
    except MissingDependencyError as error:
        raise CheckpointError(f"{name}: no such file or folder. For a Hub name, {error}") from error

    repository, inside = match[1], match[2].removeprefix("/")
    is_file = inside.endswith((SUFFIX, gguf.SUFFIX))
    try:
        patterns = _for_a_file(inside) if is_file else _for_a_folder(inside)
        path = Path(hub.snapshot_download(repository, **patterns), inside)
        if path.is_file() or any(path.glob(f"*{SUFFIX}")):
            return str(path)
        files = hub.list_repo_files(repository)
    except Exception as error:  # those of its HTTP client have no base in common with its own
        cause = f"nor on the Hub ({' '.join(str(error).split()):.300})"
        raise CheckpointError(f"{name}: no such file or folder, {cause}") from error
    return _only_choice(name, repository, [f for f in files if Path(f).is_relative_to(inside)])


def _for_a_file(file: str) -> dict[str, list[str]]:
    if split := gguf.SPLIT.fullmatch(file):
        return {"allow_patterns": [f"{split[1]}-?????-of-{split[3]}{gguf.SUFFIX}"]}
    return {"allow_patterns": [file, "*config.json"] if file.endswith(SUFFIX) else [file]}


def _for_a_folder(folder: str) -> dict[str, list[str]]:
    """A `*` matches across folders too."""
    lists = {"allow_patterns": _WANTED, "ignore_patterns": _UNWANTED}
    return {key: [posixpath.join(folder, p) for p in each.split()] for key, each in lists.items()}


def _only_choice(name: str, repository: str, files: list[str]) -> str:
    """A repository may have dozens of GGUF files of one model, so none is taken on a guess."""
    choices = sorted(filter(gguf.is_first_file, files))
    if len(choices) == 1 and (only := f"{repository}/{choices[0]}") != name:
        return local_path(only)
    choices += sorted({posixpath.dirname(file) for file in files if file.endswith(SUFFIX)})
    if not choices:
        raise CheckpointError(f"{name}: the Hub has no safetensors or GGUF file there")
    raise CheckpointError(f"{name}: name one as {repository}/<name>: {choices}")
