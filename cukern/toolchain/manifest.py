"""A bundle's manifest.json. docs/bundles.md describes the format."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cukern.errors import BundleError
from cukern.toolchain import architectures
from cukern.toolchain.architectures import Arch
from cukern.toolchain.compiler import Resources, Symbol
from cukern.toolchain.files import plain_name, sha256

FILE_NAME = "manifest.json"
FORMAT, VERSION = "cukern-bundle", 1
MOST_BYTES = 2**28
"""For the manifest, and for each artifact."""
ARTIFACT_NAME = re.compile(r"\w+\.(sm|compute)_\d+[af]?\.[0-9a-f]{16}\.(cubin|ptx)", re.ASCII)

_T = TypeVar("_T")


@dataclass(frozen=True)
class Record:
    """One artifact."""

    arch: Arch
    file: str
    size: int
    sha256: str
    key: str
    """A digest of all that it was built from."""
    symbols: Mapping[str, Symbol]

    @classmethod
    def of(
        cls, data: bytes, name: str, arch: Arch, key: str, symbols: Mapping[str, Symbol]
    ) -> "Record":
        # The content names the file, so a build never overwrites one that the last manifest lists.
        digest = sha256(data)
        file = f"{plain_name(name)}.{arch}.{digest[:16]}.{arch.kind}"
        return cls(arch, file, len(data), digest, key, symbols)

    def to_json(self) -> dict[str, Any]:
        symbols = {
            name: {"lowered": symbol.lowered, **symbol.resources._asdict()}
            for name, symbol in self.symbols.items()
        }
        return vars(self) | {"arch": str(self.arch), "symbols": symbols}

    @classmethod
    def from_json(cls, item: object) -> "Record":
        file, size = _get(item, "file", str), _get(item, "size", int)
        if not ARTIFACT_NAME.fullmatch(file):
            raise ValueError(f"{file!r} is not the name of an artifact inside the folder")
        if not 0 < size <= MOST_BYTES:
            raise ValueError(f"{file} cannot have {size} bytes")
        symbols = {
            name: Symbol(
                _get(symbol, "lowered", str),
                Resources(*(_get(symbol, field, int) for field in Resources._fields)),
            )
            for name, symbol in _get(item, "symbols", dict).items()
        }
        arch = architectures.parse("arch", _get(item, "arch", str))
        if not file.endswith(f".{arch}.{_get(item, 'sha256', str)[:16]}.{arch.kind}"):
            raise ValueError(f"{file} does not have the architecture or the hash listed for it")
        return cls(arch, file, size, _get(item, "sha256", str), _get(item, "key", str), symbols)


@dataclass(frozen=True)
class Listing:
    """One kernel file."""

    source: str
    digest: str
    """Of the source, its headers and its own options."""
    options: Sequence[str]
    declared: Mapping[str, str]
    """The parameter types that the compiler proved for each declared kernel."""
    artifacts: Sequence[Record]


@dataclass(frozen=True)
class Manifest:
    compiler: str
    kernels: Mapping[str, Listing]

    def to_bytes(self) -> bytes:
        kernels = {
            name: vars(listing) | {"artifacts": [each.to_json() for each in listing.artifacts]}
            for name, listing in sorted(self.kernels.items())
        }
        whole = {
            "format": FORMAT,
            "version": VERSION,
            "compiler": self.compiler,
            "kernels": kernels,
        }
        return json.dumps(whole, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, where: object) -> "Manifest":
        try:
            whole = json.loads(data)
            if _get(whole, "format", str) != FORMAT:
                raise ValueError(f'"format" is not "{FORMAT}"')
            if (version := _get(whole, "version", int)) == VERSION:
                kernels = {n: _listing(item) for n, item in _get(whole, "kernels", dict).items()}
                return cls(_get(whole, "compiler", str), kernels)
        except (RecursionError, ValueError) as error:
            problem = f"{FILE_NAME} is damaged, or not a bundle's ({error})"
            raise BundleError(f"{where}: {problem}. Build the bundle again") from error
        raise BundleError(
            f"{where}: the bundle has format version {version}, and this cukern reads version "
            f"{VERSION}. Upgrade cukern, or build the bundle again"
        )


def _listing(item: object) -> Listing:
    return Listing(
        _get(item, "source", str),
        _get(item, "digest", str),
        _get(item, "options", list),
        _get(item, "declared", dict),
        [Record.from_json(each) for each in _get(item, "artifacts", list)],
    )


def _get(item: object, field: str, kind: type[_T]) -> _T:
    value = item.get(field) if isinstance(item, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ValueError(f'"{field}" is missing, or is not of type {kind.__name__}')
    return value
