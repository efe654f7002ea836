"""Checkpoints by their names on the Hugging Face Hub, for the commands."""

import glob
import os
import re
from pathlib import Path

from cukern.checkpoint import gguf
from cukern.checkpoint.folder import SUFFIX, existing_entry
from cukern.errors import CheckpointError, MissingDependencyError, import_extra
from cukern.values import as_path

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.+ -]*)*)", re.ASCII)
_COMPANIONS = [
    "*.json",
    "*.txt",
    "*.model*",
    "*.tiktoken",
    "*.jinja",
    "*.py",
    "*.md",
    "LICEN*",
    "NOTICE*",
]


def local_path(name: str) -> str:
    """`name`, if it is a path that exists or cannot be a Hub name. Otherwise it is downloaded.

    A Hub name is OWNER/MODEL, and may go on to a folder or a file in that repository.
    """
    if not (match := _NAME.fullmatch(name)) or os.path.lexists(
        existing_entry(as_path("path", name))
    ):
        return name
    repository, inside = match[1], match[2].removeprefix("/")
    try:
        hub = import_extra("huggingface_hub")
    except MissingDependencyError as error:
        raise CheckpointError(f"{name}: no such file or folder. For a Hub name, {error}") from error

    def download(patterns: list[str], ignored: list[str] | None = None) -> Path:
        return Path(
            hub.snapshot_download(repository, allow_patterns=patterns, ignore_patterns=ignored)
        )

    try:
        if inside.endswith(gguf.SUFFIX):
            return str(download([_with_its_splits(inside)]) / inside)
        if inside.endswith(SUFFIX):
            return str(download([inside, "*config.json"]) / inside)
        start = f"{inside}/" * bool(inside)
        unwanted = [
            f"{start}*/*{SUFFIX}",
            f"{start}consolidated*",
        ]  # other models, or this one again
        folder = (
            download([start + each for each in (*_COMPANIONS, f"*{SUFFIX}")], unwanted) / inside
        )
        if any(folder.glob(f"*{SUFFIX}")):
            return str(folder)
        files = [file for file in hub.list_repo_files(repository) if file.startswith(start)]
    except Exception as error:  # those of its HTTP client have no base in common with its own
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"{name}: no such file or folder, nor on the Hub ({cause:.300})"
        ) from error
    return _only_choice(repository, files)


def _only_choice(repository: str, files: list[str]) -> str:
    """A repository may have dozens of GGUF files of one model, so none is taken on a guess."""
    choices = sorted(file for file in files if gguf.is_first_file(file))
    if len(choices) == 1:
        return local_path(f"{repository}/{choices[0]}")
    choices += sorted({os.path.dirname(file) for file in files if file.endswith(SUFFIX)})
    if not choices:
        raise CheckpointError(f"{repository}: it has no safetensors or GGUF file there")
    raise CheckpointError(f"{repository}: name one as {repository}/<name>: {choices}")


def _with_its_splits(file: str) -> str:
    match = gguf.SPLIT.fullmatch(file)
    return f"{glob.escape(match[1])}-?????-of-{match[3]}{gguf.SUFFIX}" if match else file
