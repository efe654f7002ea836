"""Listing files, and writing them so that no reader ever sees half of one."""

import functools
import hashlib
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def fingerprint(*parts: object) -> str:
    """A digest of plain values."""
    return sha256(json.dumps(parts, default=str).encode())


def plain_name(name: str) -> str:
    """`name` in characters that every file system and shell takes."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[-64:]


def files_under(folder: Path) -> Iterator[Path]:
    """In a fixed order, through symbolic links, and less hidden files and Python's caches."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(each for each in folders if each[0] != "." and each != "__pycache__")
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def write_if_changed(path: Path, data: bytes, scratch: Path | None = None) -> None:
    """Replace the file in one step. It is first written in `scratch`, or else beside `path`."""
    if path.is_file() and not path.is_symlink() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (scratch or path.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    """CuPy's, found without importing it. It may not exist yet."""
    return Path(os.environ.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache").expanduser().absolute()


def as_file(data: bytes, suffix: str) -> Path:
    """A file with this content that lasts as long as the process: CuPy loads only from a path."""
    path = Path(_private_folder(os.getpid()).name, f"{sha256(data)}.{suffix}")
    write_if_changed(path, data)
    return path


@functools.cache
def _private_folder(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cukern-", ignore_cleanup_errors=True)
