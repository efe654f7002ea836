"""A static library of a build's kernels and host code, for C and C++ programs."""

import functools
from collections.abc import Sequence
from pathlib import Path

from cukern.errors import BuildError
from cukern.toolchain.files import fingerprint, write_if_changed
from cukern.toolchain.jobs import Job, Unit
from cukern.toolchain.nvcc import Nvcc
from cukern.toolchain.store import Store

_MAGIC = b"!<arch>\n"


class StaticLibrary:
    """Its objects stay in a hidden folder beside it, so that an edit compiles only one again."""

    def __init__(self, path: Path, nvcc: Nvcc, units: Sequence[Unit]) -> None:
        if path.exists() and not (path.is_file() and _MAGIC.startswith(path.read_bytes()[:8])):
            raise BuildError(f"{path} exists, and is not a static library. Name another file")
        self._path = path
        self._nvcc = nvcc
        self._units = {fingerprint(unit.name, unit.key, unit.archs): unit for unit in units}
        self._key = fingerprint(*self._units)
        self._store = Store(path.with_name(f".{path.name}.objects"))

    def jobs(self) -> list[Job]:
        return [
            Job(unit, "object", functools.partial(self._compile, key))
            for key, unit in self._units.items()
            if not self._store.get(key)
        ]

    def archive(self) -> None:
        if not self._store.get(self._key):
            objects = {unit.name: self._store.require(key)[0] for key, unit in self._units.items()}
            self._store.put(self._key, self._nvcc.archive(objects))

    def commit(self) -> list[str]:
        """Put the library in place, and give the flags that link against it."""
        write_if_changed(self._path, self._store.require(self._key)[0], self._store.folder)
        self._store.keep_only([self._key, *self._units])
        return self._nvcc.link_flags(self._path)

    def _compile(self, key: str) -> str:
        unit = self._units[key]
        data, warnings = self._nvcc.compile_object(unit.snapshot, unit.archs)
        unit.require_unedited()
        self._store.put(key, data)
        return warnings
