"""Results of compilation, kept under the digest of what they were made from."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cukern.errors import BuildError
from cukern.toolchain.files import sha256, write_if_changed

_OWN_FILE = re.compile(r"[0-9a-f]{64}|\.[0-9a-f]{16}\.partial")


class Store:
    """A folder with a file for each key: a line with its hash, a line of JSON, and the data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, key: str, data: bytes, about: object = None) -> None:
        body = json.dumps(about).encode() + b"\n" + data
        write_if_changed(self.folder / key, sha256(body).encode() + b"\n" + body)

    def get(self, key: str) -> tuple[bytes, Any] | None:
        """What was put, or None if it is absent or damaged."""
        if not (path := self.folder / key).is_file():
            return None
        digest, _, body = path.read_bytes().partition(b"\n")
        if digest != sha256(body).encode():
            return None
        about, _, data = body.partition(b"\n")
        return data, json.loads(about)

    def require(self, key: str) -> tuple[bytes, Any]:
        if not (found := self.get(key)):
            raise BuildError(f"something else changed {self.folder} during the build. Build again")
        return found

    def keep_only(self, keys: Collection[str]) -> None:
        if not self.folder.is_dir():
            return
        for path in self.folder.iterdir():
            if _OWN_FILE.fullmatch(path.name) and path.name not in keys:
                path.unlink()
        if not any(self.folder.iterdir()):
            self.folder.rmdir()
