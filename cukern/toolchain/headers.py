"""Every header that a source may include, found without a compiler.

NVRTC cannot list them, and a machine that runs from a bundle has no compiler to ask. So this reads
the directives itself, and errs towards too many: it takes every branch of an `#if`, and every
folder that has a file of the name.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cukern.toolchain.directives import Directives, directives_of, normalize
from cukern.toolchain.files import files_under
from cukern.toolchain.macros import Macros
from cukern.toolchain.options import values_of

_FILE_NAME = re.compile(r'"[^"]+"|<[^>]+>')
_HEADER_SUFFIXES = {".cuh", ".def", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".ipp", ".tpp"}
_HOST_SEARCH_OPTION = re.compile(r"(^|[\s,])(-[Ii]|--include)")
_MOST_EXPANSIONS = 256


class Headers(NamedTuple):
    digest: str
    """Of the source and its headers. It does not depend on where they lie, or on line endings."""
    paths: tuple[str, ...]
    """Everywhere that was looked, whether or not there is a file."""
    unresolved: tuple[str, ...]
    """The includes and options by which a compiler may read a header that the digest lacks."""
    names: frozenset[str]
    """All that is included, whether or not it was found."""


class _File(NamedTuple):
    identity: object
    """The same by whichever route the file is reached."""
    digest: bytes
    directives: Directives


class Scanner:
    """Reads each file once, for all the sources that it scans."""

    def __init__(self) -> None:
        self._files: dict[str, _File | None] = {}

    def scan(self, text: bytes, options: Sequence[str], toolkit: Sequence[Path] = ()) -> Headers:
        """The headers of `text` in the -I folders of `options`, and in those of `toolkit`."""
        root = _parse(None, text)
        root.directives.includes.extend(f'"{name}"' for name in values_of("-include", options))
        return _Scan(self, options, toolkit).run(root)

    def read(self, path: str) -> _File | None:
        if path not in self._files:
            self._files[path] = None
            if os.path.isfile(path) and os.access(path, os.R_OK):
                identity = os.path.realpath(os.path.dirname(path)), os.path.basename(path)
                self._files[path] = _parse(identity, Path(path).read_bytes())
        return self._files[path]


def _parse(identity: object, text: bytes) -> _File:
    text = normalize(text)
    return _File(identity, hashlib.sha256(text).digest(), directives_of(text))


class _Scan:
    """Of one source. Bundles record the digest, so the order in which files enter it must stay."""

    def __init__(self, scanner: Scanner, options: Sequence[str], toolkit: Sequence[Path]) -> None:
        self._scanner, self._options, self._toolkit = scanner, options, toolkit
        self._own = values_of("-I", options)
        self._digest, self._paths, self._seen = hashlib.sha256(), dict[str, None](), set[object]()
        self._pending: list[tuple[_File, list[str]]] = []
        """Files whose directives are yet to be followed, each with its folder."""
        self._names: set[str] = set()
        self._macros, self._computed, self._includers = Macros(), dict[str, None](), list[str]()

    def run(self, root: _File) -> Headers:
        for option in values_of("-D", self._options):
            self._macros.define(option.replace("=", " ", 1) if "=" in option else f"{option} 1")
        self._digest.update(root.digest)
        self._pending.append((root, []))
        unresolved = []
        while self._pending:
            self._follow_directives(*self._pending.pop())
            if not self._pending:
                self._follow_computed()
            if not self._pending:
                unresolved = [each for each in self._computed if not self._follow_expansions(each)]
        for_host = values_of("-Xcompiler", self._options)
        unresolved += [
            f"-Xcompiler={each}" for each in for_host if _HOST_SEARCH_OPTION.search(each)
        ]
        digest, names = self._digest.hexdigest(), frozenset(self._names)
        return Headers(digest, tuple(self._paths), tuple(unresolved), names)

    def _follow_directives(self, file: _File, beside: list[str]) -> None:
        # The toolkit's macros name only its own headers.
        own = not any(Path(b).is_relative_to(folder) for b in beside for folder in self._toolkit)
        for text in file.directives.defines if own else ():
            self._macros.define(text)
        for include in file.directives.includes:
            if literal := _FILE_NAME.match(include):
                self._follow(literal[0][1:-1], beside if include[0] == '"' else ())
            elif own:
                self._computed[include] = None
                self._includers += beside

    def _follow_computed(self) -> None:
        """What `#include MACRO` may name: the macro's values if they are plain, or any header."""
        for include in self._computed:
            names = [v[1:-1] for v in self._macros.values_of(include) if _FILE_NAME.fullmatch(v)]
            if not self._is_plain(include):
                folders = map(Path, [*self._own, *self._includers])
                everything = itertools.chain.from_iterable(map(files_under, folders))
                names += [str(path) for path in everything if path.suffix in _HEADER_SUFFIXES]
            for name in names:
                self._follow(name, self._includers)

    def _follow_expansions(self, include: str) -> bool:
        """For a header outside those folders. False if a macro that only the compiler knows, such
        as __CUDA_ARCH__, may be part of its name.
        """
        texts = [*itertools.islice(self._macros.expansions(include), _MOST_EXPANSIONS)]
        names = [literal[0][1:-1] for literal in map(_FILE_NAME.match, texts) if literal]
        found = [self._follow(name, self._includers) for name in names]
        malformed = include.startswith(("<", '"'))  # as when a // in it looked like a comment
        sure = all(found) and len(texts) < _MOST_EXPANSIONS and not malformed
        return sure or self._is_plain(include)

    def _is_plain(self, include: str) -> bool:
        values = self._macros.values_of(include)
        return bool(values) and all(map(_FILE_NAME.fullmatch, values))

    def _follow(self, name: str, beside: Iterable[str]) -> bool:
        """Whether some folder has the file."""
        self._names.add(name)
        folders = [*beside, *self._own, *map(str, self._toolkit)]
        searched = [""] if os.path.isabs(name) else folders
        found = False
        for path in (os.path.join(folder, name) for folder in searched):
            self._paths[path] = None
            if file := self._scanner.read(path):
                found = True
                if file.identity not in self._seen:
                    self._seen.add(file.identity)
                    self._digest.update(os.fsencode(os.path.basename(path)) + file.digest)
                    self._pending.append((file, [os.path.dirname(path)]))
        return found
