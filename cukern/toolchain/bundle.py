"""Compiled kernels, read from a folder or from package data. Only loading needs a GPU."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cukern import display
from cukern.devices import count_gpus, with_room
from cukern.errors import BundleError, import_extra, type_name, wrong_type
from cukern.toolchain import architectures, manifest
from cukern.toolchain.architectures import ArchLike, by_preference, capability
from cukern.toolchain.compiler import Symbol
from cukern.toolchain.files import as_file, sha256
from cukern.toolchain.manifest import Listing, Manifest, Record
from cukern.toolchain.source import Snapshot

BundlePath = str | os.PathLike[str] | Traversable

_T = TypeVar("_T")


@dataclass(frozen=True)
class Artifact:
    """One kernel file's code for one architecture, checked against its hash."""

    kind: str
    """"cubin" or "ptx"."""
    arch: str
    """Such as "sm_90" or "compute_75"."""
    path: Path
    symbols: Mapping[str, Symbol] = field(repr=False)


class Loaded(NamedTuple):
    artifact: Artifact
    module: Any
    refusals: list[str]
    """Why the driver would not take each artifact that is preferred to this one."""


class Bundle:
    """What `cukern.build` wrote: `path` is its folder, or a place that importlib.resources gave.

    It follows the folder, so after another build it gives the new code.
    """

    def __init__(self, path: BundlePath) -> None:
        if isinstance(path, str | os.PathLike):
            path = Path(path).expanduser().absolute()
        elif not isinstance(path, Traversable):
            raise wrong_type("path", "a folder, or package data", type_name(path))
        self.path: Traversable = path
        self._parsed: tuple[bytes, Manifest] | None = None
        self._loaded: dict[object, Loaded] = {}
        self.manifest()

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    def _repr_html_(self) -> str:
        name = display.code(self.path.name)
        try:
            found = self.manifest()
        except BundleError as error:
            return display.card("Bundle", [name], display.listing(str(error)))
        rows = [
            (
                display.code(file),
                ", ".join(str(each.arch) for each in listing.artifacts),
                max((len(each.symbols) for each in listing.artifacts), default=0),
                display.size_text(sum(each.size for each in listing.artifacts)),
            )
            for file, listing in found.kernels.items()
        ]
        files = display.table([("file", "built for", "kernels", "size"), *rows], left=2)
        return display.card("Bundle", [name, display.code(found.compiler)], files)

    def __reduce__(self) -> tuple[Any, ...]:
        """As its path, without what it has loaded."""
        return type(self), (self.path,)

    def __iter__(self) -> Iterator[str]:
        return iter(self.manifest().kernels)

    def __len__(self) -> int:
        return len(self.manifest().kernels)

    def __getitem__(self, name: str) -> "KernelFile":
        self._listing(name)
        return KernelFile(self, name)

    def select(self, name: str, arch: ArchLike) -> Artifact:
        """The best artifact of a kernel file for a GPU, such as "sm_86", 86 or "8.6"."""
        gpu = architectures.parse("arch", arch).number

        def choose(listing: Listing) -> Artifact:
            fitting, misfits = _candidates(listing, gpu)
            if not fitting:
                raise self._nothing_fits(name, gpu, misfits)
            return self._artifact(fitting[0])

        return self._with_listing(name, choose)

    def module(self, name: str) -> Any:
        """The `cupy.RawModule` of the best artifact that the current GPU's driver accepts."""
        return self.load(name).module

    def load(self, name: str) -> Loaded:
        count_gpus()
        device = import_extra("cupy").cuda.Device()

        def load(listing: Listing) -> Loaded:
            key = (device.id, *(each.sha256 for each in listing.artifacts))
            if key not in self._loaded:
                self._loaded[key] = self._load(name, listing, int(device.compute_capability))
            return self._loaded[key]

        return self._with_listing(name, load)

    def name_of(self, snapshot: Snapshot, any_types: bool = False) -> str:
        """The kernel file that was built from exactly this source, with these declarations."""
        source, kernels = snapshot.source, self.manifest().kernels
        same = {name: each for name, each in kernels.items() if each.digest == snapshot.digest}
        for name, listing in same.items():
            proved = ((listing.declared.get(e.expression), e.parameters) for e in source.instances)
            if all(got == wanted or (any_types and got is not None) for got, wanted in proved):
                return name
        if same:
            wanted = source.instances[0].expression.partition("<")[0]
            problem = f"has {source.file_name}, but not from this declaration of {wanted}"
        elif any(each.source == source.file_name for each in kernels.values()):
            problem = f"was built from another {source.file_name}, or other headers or options"
        else:
            problem = f"does not have {source.file_name}"
        raise BundleError(f"{self.path}: the bundle {problem}")

    def manifest(self) -> Manifest:
        data, parsed = self._read(manifest.FILE_NAME, manifest.MOST_BYTES), self._parsed
        if parsed is None or parsed[0] != data:
            parsed = self._parsed = data, Manifest.from_bytes(data, self.path)
        return parsed[1]

    def verified(self, record: Record) -> bytes:
        data = self._read(record.file, record.size)
        if sha256(data) != record.sha256:
            problem = f"{record.file} is damaged: it does not match its hash"
            raise BundleError(f"{self.path}: {problem}. Build the bundle again")
        return data

    def _listing(self, name: str) -> Listing:
        if not isinstance(name, str):
            raise wrong_type("name", "a string", repr(name))
        kernels = self.manifest().kernels
        if listing := kernels.get(name) or kernels.get(name.removesuffix(".cu")):
            return listing
        raise BundleError(f"{self.path}: no kernel file is named {name!r}; it has {list(kernels)}")

    def _with_listing(self, name: str, use: Callable[[Listing], _T]) -> _T:
        """A build that ends meanwhile removes the old artifacts. Then the new ones are used."""
        while True:
            listing = self._listing(name)
            try:
                return use(listing)
            except BundleError:
                if self._listing(name) == listing:
                    raise

    def _load(self, name: str, listing: Listing, gpu: int) -> Loaded:
        cupy = import_extra("cupy")
        fitting, misfits = _candidates(listing, gpu)
        refusals: list[str] = []
        for record in fitting:
            artifact = self._artifact(record)
            module = cupy.RawModule(path=str(artifact.path))
            try:
                with_room(module.compile)  # for a path, this only loads
            except cupy.cuda.driver.CUDADriverError as error:
                refusals.append(f"{record.arch}: the driver refused it ({error})")
            else:
                return Loaded(artifact, module, refusals)
        raise self._nothing_fits(name, gpu, refusals + misfits)

    def _nothing_fits(self, name: str, gpu: int, reasons: list[str]) -> BundleError:
        lines = [f"{self.path}: nothing of {name!r} runs on compute capability {capability(gpu)}:"]
        lines += [f"  {reason}" for reason in reasons]
        lines.append(
            f"Build it for sm_{gpu}. If the driver refused code, update the driver, or build with "
            f"a CUDA that is no newer than it (this is from {self.manifest().compiler})."
        )
        return BundleError("\n".join(lines))

    def _artifact(self, record: Record) -> Artifact:
        data, file, kind = self.verified(record), self.path / record.file, record.arch.kind
        path = file if isinstance(file, Path) else as_file(data, kind)
        return Artifact(kind, str(record.arch), path, record.symbols)

    def _read(self, name: str, most: int) -> bytes:
        """The file; or if it has more than `most` bytes, only a start that is longer too."""
        file = self.path / name
        try:
            if not file.is_file():  # a pipe would never end
                raise BundleError(f"{self.path}: there is no {name}. Run cukern build to make it")
            if isinstance(file, Path) and file.resolve().parent != file.parent.resolve():
                raise BundleError(f"{self.path}: {name} is a link that leads out of the bundle")
            with file.open("rb") as stream:
                data = b""
                while len(data) <= most and (more := stream.read(max(len(data), 2**20))):
                    data += more
                return data
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise BundleError(f"{self.path}: {name} cannot be read ({error})") from error


@dataclass(frozen=True)
class KernelFile:
    """One name of a bundle."""

    bundle: Bundle
    name: str

    def select(self, arch: ArchLike) -> Artifact:
        return self.bundle.select(self.name, arch)

    def module(self) -> Any:
        return self.bundle.module(self.name)

    def function(self, symbol: str) -> Any:
        """A `cupy.RawKernel`, by its name in the source. Unlike `Kernel`, it checks nothing."""
        artifact, module, _ = self.bundle.load(self.name)
        if symbol not in artifact.symbols:
            known = list(artifact.symbols)
            raise BundleError(f"{self.name} has no kernel named {symbol!r}; it has {known}")
        return module.get_function(artifact.symbols[symbol].lowered)


def _candidates(listing: Listing, gpu: int) -> tuple[list[Record], list[str]]:
    """The artifacts that can run on the GPU, the best first, and why the others cannot."""
    records = {record.arch: record for record in listing.artifacts}
    obstacles = {arch: arch.obstacle(gpu) for arch in by_preference(records)}
    fitting = [records[arch] for arch, obstacle in obstacles.items() if not obstacle]
    return fitting, [f"{arch}: {obstacle}" for arch, obstacle in obstacles.items() if obstacle]
