"""Every header that a source may include, found without a compiler.

NVRTC cannot list them, and a machine that runs from a bundle has no compiler to ask. So this reads
the directives itself, and errs towards too many: it takes every branch of an `#if`, and every
folder that has a file of the name.
"""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cukern.toolchain.files import files_under
from cukern.toolchain.options import values_of

_LITERAL_OR_COMMENT = re.compile(
    rb"""( R"([^\s(]*)\( .*? \)\2"        # a raw string
         | " (?: \\. | [^"\\\n] )* "
         | ' (?: \\. | [^'\\\n] ) '
         )
         | //[^\n]* | /\* .*? \*/""",
    re.DOTALL | re.VERBOSE,
)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include(?:_next)?\b[ \t]*(.*?)[ \t]*$", re.MULTILINE)
_HAS_INCLUDE = re.compile(r"__has_include\s*\(\s*([\"<][^\">\n]+[\">])")
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(.*?)[ \t]*$", re.MULTILINE)
_FILE_NAME = re.compile(r"[\"<]([^\">]+)[\">]")
_HEADER_SUFFIXES = {".cuh", ".def", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".ipp", ".tpp"}


class Headers(NamedTuple):
    digest: str
    """Of the source and its headers. It does not depend on where they lie, or on line endings."""
    paths: tuple[str, ...]
    """Everywhere that was looked, whether or not there is a file."""


class _File(NamedTuple):
    digest: bytes
    includes: list[str]
    """What follows each #include: a name in quotes or angle brackets, or else a macro."""
    macros: list[tuple[str, str]]


def normalize(text: bytes) -> bytes:
    """Source text as a compiler sees it: with no byte order mark, and plain line endings."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class Scanner:
    """Reads each file once, for all the sources that it scans."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[object, _File] | None] = {}

    def scan(self, text: bytes, options: Sequence[str], toolkit: Sequence[Path] = ()) -> Headers:
        """The headers of `text` in the -I folders of `options`, and in those of `toolkit`."""
        own = values_of("-I", options)
        folders = [*own, *map(str, toolkit)]
        root = _parse(text)
        root.includes.extend(f'"{name}"' for name in values_of("-include", options))
        macros = [(n, v) for n, _, v in (each.partition("=") for each in values_of("-D", options))]
        digest, paths, seen = hashlib.sha256(root.digest), dict[str, None](), set[object]()
        computed: dict[str, None] = {}
        pending: list[tuple[_File, list[str]]] = [(root, [])]

        def follow(name: str, beside: Iterable[str]) -> None:
            searched = [""] if os.path.isabs(name) else [*beside, *folders]
            for path in (os.path.join(folder, name) for folder in searched):
                if path in paths:
                    continue
                paths[path] = None
                if (found := self._read(path)) and found[0] not in seen:
                    seen.add(found[0])
                    digest.update(os.fsencode(os.path.basename(path)) + found[1].digest)
                    pending.append((found[1], [os.path.dirname(path)]))

        includers: list[str] = []
        while pending:
            file, beside = pending.pop()
            in_toolkit = any(b.startswith(str(folder)) for b in beside for folder in toolkit)
            macros += [] if in_toolkit else file.macros
            for include in file.includes:
                if literal := _FILE_NAME.match(include):
                    follow(literal[1], beside if include[0] == '"' else ())
                elif not in_toolkit:  # the toolkit's macros name only its own headers
                    computed[include] = None
                    includers += beside
            if not pending:
                for name in _computed_names(computed, macros, [*own, *includers]):
                    follow(name, includers)
        return Headers(digest.hexdigest(), tuple(paths))

    def _read(self, path: str) -> tuple[object, _File] | None:
        """The file and its identity, which is the same by whichever route it is reached."""
        if path not in self._files:
            self._files[path] = None
            if os.path.isfile(path) and os.access(path, os.R_OK):
                identity = os.path.realpath(os.path.dirname(path)), os.path.basename(path)
                self._files[path] = identity, _parse(Path(path).read_bytes())
        return self._files[path]


def _parse(text: bytes) -> _File:
    text = normalize(text)
    code = os.fsdecode(_LITERAL_OR_COMMENT.sub(lambda m: m[1] or b" ", text.replace(b"\\\n", b"")))
    includes = _INCLUDE.findall(code) + _HAS_INCLUDE.findall(code)
    return _File(hashlib.sha256(text).digest(), includes, _DEFINE.findall(code))


def _computed_names(
    includes: Iterable[str], macros: Sequence[tuple[str, str]], folders: Sequence[str]
) -> list[str]:
    """What `#include MACRO` may name: the macro's values if they are plain, or else any header."""
    names = []
    for include in includes:
        values = [_FILE_NAME.fullmatch(value) for name, value in macros if name == include]
        names += [value[1] for value in values if value]
        if not values or not all(values):
            everything = (path for folder in folders for path in files_under(Path(folder)))
            names += [str(path) for path in everything if path.suffix in _HEADER_SUFFIXES]
    return names
