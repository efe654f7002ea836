"""Brings a bundle's folder up to date, so that it is a whole bundle at every moment."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from cukern.errors import BuildError, BundleError
from cukern.toolchain import manifest
from cukern.toolchain.architectures import Arch
from cukern.toolchain.bundle import Bundle
from cukern.toolchain.compiler import Compiler
from cukern.toolchain.files import fingerprint, write_if_changed
from cukern.toolchain.jobs import Job, Unit
from cukern.toolchain.manifest import Listing, Manifest, Record
from cukern.toolchain.options import without_paths
from cukern.toolchain.store import Store


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Builds into one folder take turns. The system frees the lock of one that is killed."""
    from filelock import FileLock

    existing = folder / manifest.FILE_NAME
    if existing.exists() and not (existing.is_file() and _is_ours(existing.read_bytes())):
        raise BuildError(f"{existing} is not a bundle's manifest. Remove it, or build elsewhere")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        yield


class BundleWriter:
    """New artifacts wait in a store until all are there. A failed build's serve the next one."""

    def __init__(self, folder: Path, compiler: Compiler, units: Sequence[Unit]) -> None:
        self._folder = folder
        self._compiler = compiler
        self._units = units
        self._store = Store(folder / ".unfinished")
        self._in_place = _sound_records(folder, {_key(u, arch) for u in units for arch in u.archs})

    def jobs(self) -> list[Job]:
        """One compilation gives both the cubin and the PTX of an architecture."""
        jobs = []
        for unit in self._units:
            missing: dict[Arch, list[Arch]] = {}
            for arch in unit.archs:
                if (key := _key(unit, arch)) not in self._in_place and not self._store.get(key):
                    missing.setdefault(arch.as_cubin(), []).append(arch)
            for archs in missing.values():
                run = functools.partial(self._compile, unit, archs)
                jobs.append(Job(unit, ", ".join(map(str, archs)), run))
        return jobs

    def commit(self) -> None:
        """Add the new files, switch to them by replacing the manifest, then remove the old."""
        self._store.folder.mkdir(exist_ok=True)
        kernels = {unit.name: self._listing(unit) for unit in self._units}
        data = Manifest(self._compiler.version, kernels).to_bytes()
        write_if_changed(self._folder / manifest.FILE_NAME, data, self._store.folder)
        listed = {record.file for listing in kernels.values() for record in listing.artifacts}
        for path in self._folder.iterdir():
            if manifest.ARTIFACT_NAME.fullmatch(path.name) and path.name not in listed:
                path.unlink()
        self._store.keep_only(())

    def _compile(self, unit: Unit, archs: Sequence[Arch]) -> str:
        compiled = self._compiler.compile(unit.snapshot, archs[0])
        unit.require_unedited()
        for arch in archs:
            data = compiled.code_for(arch)
            record = Record.of(data, unit.name, arch, _key(unit, arch), compiled.symbols)
            self._store.put(record.key, data, record.to_json())
        if not compiled.symbols:
            empty = f"{unit.snapshot.source} has no kernel. A template needs an instance."
            return f"{compiled.warnings}\n{empty}".strip()
        return compiled.warnings

    def _listing(self, unit: Unit) -> Listing:
        source = unit.snapshot.source
        options = self._compiler.spell(without_paths(source.options))
        records = [self._place(_key(unit, arch)) for arch in unit.archs]
        declared = {each.expression: each.parameters for each in source.instances}
        return Listing(source.file_name, unit.digest, options, declared, records)

    def _place(self, key: str) -> Record:
        if key in self._in_place:
            return self._in_place[key]
        data, about = self._store.require(key)
        record = Record.from_json(about)
        write_if_changed(self._folder / record.file, data, self._store.folder)
        return record


def _key(unit: Unit, arch: Arch) -> str:
    return fingerprint(unit.name, unit.key, arch)


def _sound_records(folder: Path, keys: set[str]) -> dict[str, Record]:
    """Those of the bundle's present artifacts that are wanted, and match their hashes."""
    sound = {}
    with contextlib.suppress(BundleError):
        bundle = Bundle(folder)
        for listing in bundle.manifest().kernels.values():
            for record in (each for each in listing.artifacts if each.key in keys):
                with contextlib.suppress(BundleError):
                    bundle.verified(record)
                    sound[record.key] = record
    return sound


def _is_ours(data: bytes) -> bool:
    """Whether a manifest.json is a bundle's, even a cut-off one, rather than another program's."""
    start = Manifest("", {}).to_bytes()
    return manifest.FORMAT.encode() in data or start.startswith(data)
