"""Putting a checkpoint's files in place, so that a reader finds the old one or the new one."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from cukern.checkpoint import folder
from cukern.checkpoint.entry import Undecodable
from cukern.checkpoint.folder import CONFIG, SHARD, SUFFIX, USUAL_NAMES, index_of, read_index
from cukern.checkpoint.schemes import gather
from cukern.errors import CheckpointError
from cukern.interrupts import with_cleanup
from cukern.toolchain.files import write_if_changed

_T = TypeVar("_T")


class Stage:
    """A hidden folder to write in, on the file system that the result is for."""

    def __init__(self, file: Path, others: Mapping[str, bytes | None]) -> None:
        """`file` is what the checkpoint is called if it is not sharded. `others` go beside it."""
        self._file, self._others = file, others
        # A model's new folder appears whole. Any other may be one that other files are bound for.
        self._fresh = bool(file.name in USUAL_NAMES or others) and not os.path.lexists(file.parent)
        home = file.parent.parent if self._fresh else file.parent
        self._path = home / f".cukern-{secrets.token_hex(8)}.partial"
        self._ready = self._path / "ready"
        """Has the other files. If the folder is fresh, this is the one that becomes it."""
        self._claimed: list[Path] = []
        self._stale: list[Path] = []
        self._switching: Path | None = None
        """What leaves the stage in the one rename that switches readers to the new checkpoint."""

    def publish(self, write_shards: Callable[[Path], list[Path]]) -> None:
        """`write_shards` gets a folder to write in. Its shards must pass the reader's checks."""
        try:
            with_cleanup(lambda: self._switch(write_shards), self._conclude)
        except OSError as error:
            cause = error.strerror or error
            raise CheckpointError(f"{self._file}: cannot write it ({cause})") from error

    def _switch(self, write_shards: Callable[[Path], list[Path]]) -> None:
        self._ready.mkdir(parents=True)
        shards = write_shards(self._path)
        for name, content in self._others.items():
            if content is None:
                (self._ready / name).mkdir(parents=True, exist_ok=True)
            else:
                write_if_changed(self._ready / name, content)
        beside = self._ready if CONFIG in self._others else self._file.parent
        of_a_model = len(shards) > 1 or self._file.name in USUAL_NAMES
        homes, nbytes = self._as_a_reader(lambda: _read_back(shards, beside, of_a_model))

        file = self._ready / self._file.name if self._fresh else self._file
        new, entry, rival = shards[0], file, index_of(file)  # a reader takes a file over its index
        if len(shards) > 1:
            new, entry, rival = self._path / "index", rival, entry
            write_if_changed(new, _index(self._place(shards, file), homes, nbytes))
            self._as_a_reader(lambda: read_index(new))
        self._stale = [rival, *{*shards_of(file)} - {*self._claimed}]
        if self._fresh:
            new.replace(entry)
            _flush(self._ready)
            new, entry = self._ready, self._file.parent
        self._switching = new
        new.replace(entry)

    def _conclude(self) -> None:
        """Completes the save if the switch was made, and otherwise undoes it."""
        if self._switching and self._path.exists() and not self._switching.exists():
            self._claimed = []
            try:
                self._complete()
            except OSError:
                self._switching = None  # the next try only tidies up
                raise
        self._switching = None
        for path in filter(os.path.lexists, self._claimed):
            path.unlink()
        shutil.rmtree(self._path, ignore_errors=True)

    def _complete(self) -> None:
        """Moves the other files into place, and removes the old checkpoint's."""
        for name in self._others:
            source, target = self._ready / name, self._file.parent / name
            if source.exists() and not (source.is_dir() and target.is_dir()):
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
        _flush(self._file.parent)  # or a power cut could keep the deletions, and lose the renames
        for path in self._stale:
            path.unlink(missing_ok=True)

    def _place(self, shards: list[Path], file: Path) -> dict[Path, str]:
        """Moves the shards beside `file`, and gives their names. Old shards must stay meanwhile."""
        for number, shard in enumerate(shards, 1):
            stem = f"{file.name.removesuffix(SUFFIX)}-{number:05}-of-{len(shards):05}"
            path = file.with_name(stem + SUFFIX)
            while not self._claim(path):
                path = file.with_name(f"{stem}.{secrets.token_hex(4)}{SUFFIX}")
            shard.replace(path)
        return {shard: path.name for shard, path in zip(shards, self._claimed, strict=True)}

    def _claim(self, path: Path) -> bool:
        """Creates the file, unless it is there or another save is quicker."""
        if os.path.lexists(path):
            return False
        self._claimed.append(path)  # first, or an interrupt would leave the file behind
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            self._claimed.pop()
            return False
        return True

    def _as_a_reader(self, check: Callable[[], _T]) -> _T:
        try:
            return check()
        except CheckpointError as error:
            cause = str(error)
            if cause.startswith(str(self._path)):
                cause = cause.removeprefix(str(self._path)).partition(": ")[2]
            message = f"{self._file}: not written, as it would not load: {cause}"
            raise CheckpointError(message) from error


def shards_of(file: Path) -> list[Path]:
    """Those of the checkpoint that is there now. An index cannot have other files deleted."""
    try:
        listed = set(read_index(index_of(file)).values())
    except CheckpointError:
        return []
    stem = file.name.removesuffix(SUFFIX)
    return [path for path in listed if SHARD.fullmatch(path.name) and path.name.startswith(stem)]


def _read_back(shards: list[Path], beside: Path, of_a_model: bool) -> tuple[dict[str, Path], int]:
    """Each tensor's shard, and the bytes of them all. The files are closed again on return.

    `beside` is the folder whose config a reader will find.
    """
    stored, metadata = folder.open_shards(shards)
    config = folder.read_config(beside) if of_a_model else None
    settings = folder.settings_for(stored, beside, config)
    for name, entry in gather(stored, metadata, settings).items():
        if isinstance(entry, Undecodable):
            raise entry.error(name)
    homes = {name: each.file.path for name, each in stored.items()}
    return homes, sum(each.nbytes for each in stored.values())


def _index(names: Mapping[Path, str], homes: Mapping[str, Path], nbytes: int) -> bytes:
    weight_map = {tensor: names[homes[tensor]] for tensor in sorted(homes)}
    index = {"metadata": {"total_size": nbytes}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode() + b"\n"


def _flush(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
