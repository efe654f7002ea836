"""Reading files that nobody vouches for."""

import json
import os
import stat
import threading
import weakref
from pathlib import Path
from typing import Any, BinaryIO

from cukern.errors import CheckpointError

MAX_JSON_BYTES = 512 * 2**20
"""An index of four million tensors. A trillion weights in quantized experts are half a million."""


class File:
    """A regular file, held open so that it stays the same one if it is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                found = "a folder" if path.is_dir() else "a pipe or a device"
                raise CheckpointError(f"{path}: expected a file, found {found}")
            self._file = path.open("rb", buffering=0)
        except FileNotFoundError:
            found = "a link to nothing" if path.is_symlink() else "no such file"
            raise CheckpointError(f"{path}: expected a file, found {found}") from None
        except OSError as error:
            raise CheckpointError(f"{path}: cannot open it ({error.strerror})") from error
        weakref.finalize(self, self._file.close)
        self.status = os.fstat(self._file.fileno())
        self.size = self.status.st_size
        self._seeking = threading.Lock()

    def read(self, count: int) -> bytes:
        """The first bytes: fewer, if the file is shorter."""
        buffer = bytearray(min(count, self.size))
        self.read_into(memoryview(buffer), 0)
        return bytes(buffer)

    def buffered(self) -> BinaryIO:
        """For one thread to read from the start, in small steps. Closing it leaves this open."""
        self._file.seek(0)
        return open(self._file.fileno(), "rb", closefd=False)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer`. Threads may do so side by side."""
        try:
            while buffer and (count := self._read_some(buffer, offset)):
                buffer, offset = buffer[count:], offset + count
            now = os.fstat(self._file.fileno())
        except OSError as error:
            raise CheckpointError(f"{self.path}: cannot read it ({error.strerror})") from error
        if buffer or (now.st_size, now.st_mtime_ns) != (self.size, self.status.st_mtime_ns):
            raise CheckpointError(f"{self.path}: it has changed since it was opened. Load it again")

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer)


def parse_object(text: bytes | str, what: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what}: not JSON ({error})") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{what}: expected a JSON object, got {value!r:.200}")
    return value


def read_object(path: Path) -> dict[str, Any]:
    file = File(path)
    if file.size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path}: expected at most {MAX_JSON_BYTES} bytes, got {file.size}")
    return parse_object(file.read(file.size), path)
