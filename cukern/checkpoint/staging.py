"""Putting a checkpoint's files in place, so that a reader finds the old one or the new one."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from cukern.checkpoint.folder import SHARD, SUFFIX, USUAL_NAMES, index_of, read_index
from cukern.errors import CheckpointError
from cukern.toolchain.files import write_if_changed

_OTHERS = ".others"


class Stage:
    """A hidden folder to write in, on the file system that the result is for."""

    def __init__(self, file: Path) -> None:
        """`file` is what the checkpoint is called if it is not sharded."""
        self._file = file
        # A model's new folder appears whole. Any other may be one that other files are bound for.
        self._fresh = file.name in USUAL_NAMES and not os.path.lexists(file.parent)
        home = file.parent.parent if self._fresh else file.parent
        self.path = home / f".cukern-{secrets.token_hex(8)}.partial"

    def publish(
        self,
        shards: list[Path],
        homes: Mapping[str, Path],
        nbytes: int,
        others: Mapping[str, bytes],
    ) -> None:
        """Move the shards into place, with `others` beside them. `homes` has each tensor's."""
        file = self.path / self._file.name if self._fresh else self._file
        stale = shards_of(file)
        for name, content in others.items():
            write_if_changed(self.path / _OTHERS / name, content)
        # One rename makes the switch. Where both are there, readers take the file over the index.
        if len(shards) == 1:
            shards[0].replace(file)
            stale.append(index_of(file))
        else:
            _publish_sharded(shards, homes, nbytes, file, self.path)
            stale.append(file)
        for name in others:
            (file.parent / name).parent.mkdir(exist_ok=True)
            (self.path / _OTHERS / name).replace(file.parent / name)
        _flush(file.parent)  # or a power cut could keep the deletions, and lose the renames
        for path in reversed(stale):
            path.unlink(missing_ok=True)
        if self._fresh:
            shutil.rmtree(self.path / _OTHERS, ignore_errors=True)
            self.path.rename(self._file.parent)


@contextlib.contextmanager
def staged(file: Path) -> Iterator[Stage]:
    stage = Stage(file)
    try:
        stage.path.mkdir(parents=True)
        yield stage
    except OSError as error:
        raise CheckpointError(f"{file}: cannot write it ({error.strerror or error})") from error
    finally:
        shutil.rmtree(stage.path, ignore_errors=True)


def _flush(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def shards_of(file: Path) -> list[Path]:
    """Those of the checkpoint that is there now. An index cannot have other files deleted."""
    try:
        listed = set(read_index(index_of(file)).values())
    except CheckpointError:
        return []
    stem = file.name.removesuffix(SUFFIX)
    return [path for path in listed if SHARD.fullmatch(path.name) and path.name.startswith(stem)]


def _publish_sharded(
    shards: list[Path], homes: Mapping[str, Path], nbytes: int, file: Path, scratch: Path
) -> None:
    moved: dict[Path, Path] = {}
    try:
        for number, shard in enumerate(shards, 1):
            stem = f"{file.name.removesuffix(SUFFIX)}-{number:05}-of-{len(shards):05}"
            moved[shard] = _claim(file.parent, stem)
            shard.replace(moved[shard])
        index = {
            "metadata": {"total_size": nbytes},
            "weight_map": {name: moved[homes[name]].name for name in sorted(homes)},
        }
        write_if_changed(index_of(file), json.dumps(index, indent=2).encode() + b"\n", scratch)
    except BaseException:
        for home in set(moved.values()) - set(shards_of(file)):  # unless the switch was made
            home.unlink(missing_ok=True)
        raise


def _claim(folder: Path, stem: str) -> Path:
    """A name that no file has: the old shards must stay until the index has been replaced."""
    path = folder / f"{stem}{SUFFIX}"
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        path = folder / f"{stem}.{secrets.token_hex(4)}{SUFFIX}"
        path.touch(exist_ok=False)
    return path
