"""What is compiled: a file or a string, its options, and the kernels declared in it."""

import os
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from cukern.errors import wrong_value
from cukern.toolchain import provided
from cukern.toolchain.architectures import Arch
from cukern.toolchain.directives import normalize
from cukern.toolchain.files import fingerprint
from cukern.toolchain.headers import Headers, Scanner
from cukern.toolchain.options import NVCC_OPTIONS, for_nvrtc, without_paths

_TYPE_HEADERS = {
    "__nv_bfloat16": "cuda_bf16.h",
    "__half": "cuda_fp16.h",
    "__nv_fp8": "cuda_fp8.h",
    r"\W::complex<": "cupy/complex.cuh",
}
# int64_t is a long long for NVRTC, and a long for the host's compiler. cukern_plain rewrites a
# kernel's parameters with long long for long, so that inferred types match under both.
_PLAIN = """template <class T> struct cukern_plain { using type = T; };
template <class T> using cukern_plain_t = typename cukern_plain<T>::type;
#ifdef __LP64__
template <> struct cukern_plain<long> { using type = long long; };
template <> struct cukern_plain<unsigned long> { using type = unsigned long long; };
#endif
template <class T> struct cukern_plain<T*> { using type = cukern_plain_t<T>*; };
template <class T> struct cukern_plain<const T> { using type = const cukern_plain_t<T>; };
template <class T> struct cukern_plain<volatile T> { using type = volatile cukern_plain_t<T>; };
template <class T> struct cukern_plain<const volatile T> : cukern_plain<const T> {};
template <class... A> struct cukern_plain<void(A...)> { using type = void(cukern_plain_t<A>...); };
"""
_COARSEST_CLOCK_NS = 2 * 10**9  # of a file system


class Instance(NamedTuple):
    """A kernel that Python declares, in C++: "fill<float>", and "float*, unsigned"."""

    expression: str
    parameters: str
    structs: tuple[str, ...] = ()
    """Code that compiles only if the structs among the parameters are as Python packs them."""
    inferred: bool = False
    """Whether NVRTC told the parameters. Another compiler may name their integers otherwise."""

    @property
    def address(self) -> str:
        """In C++. With declared parameters, it compiles only if they are the kernel's."""
        plain = f"&{self.expression}"
        return plain if self.inferred else f"static_cast<void (*)({self.parameters})>({plain})"


class Inline(NamedTuple):
    """Source code in a string, and the file and line at which a message should place its start."""

    text: str
    stem: str
    file: str
    line: int


@dataclass(frozen=True)
class Source:
    code: Path | Inline
    options: tuple[str, ...] = NVCC_OPTIONS
    """All of them, in nvcc's spelling."""
    instances: tuple[Instance, ...] = ()
    archs: tuple[Arch, ...] = ()
    """The only architectures that it suits, if it does not suit all."""
    specialized: bool = False
    """Whether it has code for sm_90a, and so is compiled for that in place of sm_90."""
    part: str = ""
    """Kernels of one file are compiled apart, and named apart in a bundle, if this differs."""
    superseded: bool = False
    """Whether sm_90 runs a specialized file in its place. Its kernels are then empty for sm_90a,
    which a build takes in place of sm_90 to save the time."""

    def __str__(self) -> str:
        code = self.code
        return str(code) if isinstance(code, Path) else f"{code.stem} ({code.file}:{code.line})"

    @property
    def file_name(self) -> str:
        return self.code.name if isinstance(self.code, Path) else f"{self.code.stem}.cu"

    def best_for(self, arch: Arch) -> Arch:
        """Cubins for sm_90 and sm_90a run on the same GPUs, since 9.0 is the only 9.x."""
        return Arch(90, "a") if self.specialized and arch == Arch(90) else arch

    def built_for(self, arch: Arch) -> Arch:
        """`best_for`, in a bundle."""
        return Arch(90, "a") if self.superseded and arch == Arch(90) else self.best_for(arch)

    @property
    def search_options(self) -> tuple[str, ...]:
        """The options for a compiler that is given the text, and so does not know its folder."""
        beside = [f"-I{self.code.parent}"] if isinstance(self.code, Path) else []
        return (*beside, *self.options)

    def read(self, scanner: Scanner | None = None, toolkit: Sequence[Path] = ()) -> "Snapshot":
        """The source as it is now. Its digest covers the headers in `toolkit` too."""
        started, paths = time.time_ns(), []
        if isinstance(self.code, Inline):
            text = self.code.text.encode(errors="replace")
        else:
            paths.append(str(self.code))
            try:
                text = self.code.read_bytes()
            except OSError as error:
                problem = f"{self.code} ({error.strerror})"
                raise wrong_value("source", "a file that can be read", problem) from error
        text = normalize(text)
        if b"\0" in text:  # NVRTC would stop at it, and compile what came before
            raise wrong_value("source", "text in UTF-8", f"null bytes in {self} (is it UTF-16?)")
        headers = (scanner or Scanner()).scan(text, self.search_options, toolkit)
        stamps = {path: _stamp(path) for path in (*paths, *headers.paths)}
        # An edit in the same tick as the one before it would leave a stamp as it is.
        settled = all(started - stamp[0] > _COARSEST_CLOCK_NS for stamp in stamps.values() if stamp)
        digest = fingerprint(headers.digest, without_paths(self.options))
        code = text.decode(errors="replace")
        return Snapshot(self, code, digest, stamps if settled else None, headers)


@runtime_checkable
class Declared(Protocol):
    """A kernel's declaration, as the builder sees it."""

    @property
    def source(self) -> Source: ...


BUILT_IN: list[Declared] = []
"""cukern's own kernels. Each adds itself as it is declared."""


@dataclass(frozen=True)
class Program:
    """Code as NVRTC or `cupy.RawModule` takes it."""

    title: str
    code: str
    name_expressions: tuple[str, ...]
    options: tuple[str, ...]


@dataclass(frozen=True)
class Snapshot:
    """A source at one moment."""

    source: Source
    text: str
    digest: str
    """Of the text, the headers and the options: the same wherever the files lie."""
    stamps: dict[str, tuple[int, ...] | None] | None
    headers: Headers

    def cache_key(self) -> str:
        """The digest, with any headers that cukern provides.

        If the digest may lack a header, this is a key that no earlier build has.
        """
        if self.headers.unresolved:
            return secrets.token_hex(32)
        folders = provided.folders_for(self.headers.names, nvrtc=True)
        return (
            fingerprint(self.digest, *map(provided.digest_of, folders)) if folders else self.digest
        )

    def provided_options(self, nvrtc: bool = False) -> list[str]:
        """They follow the source's own, so that its headers come first."""
        return [f"-I{each}" for each in provided.folders_for(self.headers.names, nvrtc)]

    def mentions(self, pattern: str) -> bool:
        """Whether the text or one of its own headers has a match."""
        files = (Path(each) for each in self.headers.paths if os.path.isfile(each))
        texts = (self.text, *(each.read_text("latin-1") for each in files))
        return any(re.search(pattern, each) for each in texts)

    def surely_current(self) -> bool:
        """A quick test, with no reading. If it fails, read the source again and compare digests."""
        stamps = self.stamps
        return stamps is not None and all(_stamp(path) == old for path, old in stamps.items())

    def placed_text(self) -> str:
        """The text, with a directive that makes messages point at the user's file and line."""
        code = self.source.code
        file, line = (str(code), 1) if isinstance(code, Path) else (code.file, code.line)
        return f"#line {line} {_quote(file)}\n{self.text}\n"

    def program(self, instances: Sequence[Instance], ending: str = "") -> Program:
        names = tuple(each.expression for each in instances)
        # CuPy's cache key covers the options but not the headers, so their digest goes in as one.
        digest = f"-DCUKERN_DIGEST=0x{self.cache_key()[:16]}"
        options = (*for_nvrtc(self.source.search_options), *self.provided_options(True), digest)
        code = self.placed_text() + proofs(instances) + ending
        return Program(str(self.source), code, names, options)


def proofs(instances: Sequence[Instance]) -> str:
    """Code to append to a source. Each cast compiles only if the declaration is right."""
    lines = type_includes([each.expression for each in instances])
    lines += dict.fromkeys(proof for each in instances for proof in each.structs)
    lines += [_PLAIN] * any(each.inferred for each in instances)
    for each in instances:
        cast = each.address
        if each.inferred:
            told, own = f"void (*)({each.parameters})", f"decltype({each.address})"
            cast = f"static_cast<cukern_plain_t<{told}>>(cukern_plain_t<{own}>())"
        lines += [declaration_marker(each.expression), f"static_assert(sizeof({cast}));"]
    return "".join(f"\n{line}" for line in lines) + "\n"


def type_includes(expressions: Sequence[str]) -> list[str]:
    """The directives for the types among their template arguments, which a source may not know."""
    return [
        f"#include <{header}>"
        for kind, header in _TYPE_HEADERS.items()
        if any(re.search(kind, each) for each in expressions)
    ]


def declaration_marker(declared: str) -> str:
    """A #line directive after which errors point at a declaration, and not into the source."""
    return f"#line 1 {_quote(f'the Python declaration of {declared}')}"


def _quote(text: str) -> str:
    printable = text.encode(errors="replace").decode().replace("\n", " ")
    return '"' + printable.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _stamp(path: str) -> tuple[int, ...] | None:
    """Changes when the file does. Unlike the time of modification, ctime cannot be put back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
