"""What NVRTC and nvcc have in common: the builder's view of them, and reading what they print."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from cukern.errors import CompileError
from cukern.toolchain.architectures import Arch
from cukern.toolchain.source import Snapshot

REPORT_OPTION = "-Xptxas=-v"

_REPORT_LINE = re.compile(r"ptxas (info\s*:(?!.*Performance Loss)|\s+\.)|\s+\d+ bytes stack frame")
_OUT_OF_MEMORY = re.compile(
    r"\bKilled\b|signal 9\b|out.of.memory|bad_alloc|memory allocation failure", re.IGNORECASE
)
_STAND_IN = re.compile(r' in the compilation of ".*"')  # names a file that the user never wrote
_KILLED = (-9, 137)
_STANDARD_HEADER = re.compile(r'cannot open source file "(c[a-z]+|std\w+\.h|math\.h|[a-z_]+)"')


class Resources(NamedTuple):
    """What a kernel uses, by the compiler's own report."""

    registers: int
    """For each thread."""
    shared_bytes: int
    """Static shared memory, for each block."""
    stack_bytes: int
    """Local memory for each thread: spilled registers, and arrays indexed at run time."""
    spill_bytes: int
    """What each thread stores because it has too few registers."""


class Symbol(NamedTuple):
    lowered: str
    """The name that the driver knows."""
    resources: Resources


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    symbols: Mapping[str, Symbol]
    warnings: str

    def code_for(self, arch: Arch) -> bytes:
        return self.ptx.encode() if arch.ptx else self.cubin


class Compiler(Protocol):
    version: str
    archs: Collection[int]
    include_folders: Sequence[Path]
    """Those of the toolkit and of CuPy."""
    user_folders: Sequence[Path]
    """Those that environment variables add."""
    settings: Sequence[str]
    """All that shapes its output, other than its version, the source and the options."""

    def spell(self, options: Sequence[str]) -> Sequence[str]:
        """The options that it is really given for these."""

    def compile(self, snapshot: Snapshot, arch: Arch) -> Compiled:
        """Thread-safe. Even PTX is assembled, since only that checks its inline instructions."""

    def close(self) -> None:
        """Stop whatever still runs."""


def collect(cubin: bytes, ptx: str, lowered: Mapping[str, str], log: str) -> Compiled:
    """A compiler's results. Undeclared kernels go by their plain name, if that is unambiguous."""
    used = {}
    for section in log.split("Compiling entry function '")[1:]:
        figures = ("registers", "bytes smem", "bytes stack frame", "bytes spill stores")
        found = (re.findall(rf"(\d+) {figure}", section) for figure in figures)
        used[section.partition("'")[0]] = Resources(*(max(map(int, f), default=0) for f in found))
    plain = {symbol: _plain_name(symbol) for symbol in used if symbol not in lowered.values()}
    counts = Counter([*plain.values(), *lowered])
    names = {name if counts[name] == 1 else symbol: symbol for symbol, name in plain.items()}
    symbols = {
        name: Symbol(each, used[each]) for name, each in sorted({**names, **lowered}.items())
    }
    return Compiled(cubin, ptx, symbols, without_report(log))


def without_report(log: str) -> str:
    return "\n".join(line for line in log.splitlines() if not _REPORT_LINE.match(line)).strip()


def failure(what: str, log: str, status: int = 1, *, nvrtc: bool = False) -> CompileError:
    """The compiler's own message, and the cure where the message does not make it plain."""
    log, cure = _STAND_IN.sub("", without_report(log)), ""
    located = re.search(r"\(\d+\): (catastrophic )?error|:\d+: (fatal )?error", log)
    if status in _KILLED or (not located and _OUT_OF_MEMORY.search(log)):
        cure = "The compiler was killed, most likely for lack of memory. Build with fewer jobs."
    elif nvrtc and _STANDARD_HEADER.search(log):
        cure = (
            "NVRTC takes no host code, and has only the standard headers that device code can use. "
            "Put the rest under #ifndef __CUDACC_RTC__, or build with nvcc."
        )
    elif not nvrtc and re.search(r"unsupported \w+ version|host compiler|cl\.exe", log):
        cure = (
            "Set NVCC_CCBIN to a host compiler that works, or build with NVRTC, which needs none."
        )
    elif "the Python declaration of" in log.partition("\n")[0]:
        cure = "The name, parameters, structs and template arguments must be those of the source."
    log = log or f"The compiler printed nothing, and ended with status {status}."
    return CompileError(f"{what} did not compile:\n{log}\n{cure}".rstrip())


def _plain_name(symbol: str) -> str:
    """fill, from _Z4fillPf. Templates and members of namespaces keep their mangled names."""
    match = re.match(r"_Z(\d+)", symbol)
    if not match:
        return symbol
    end = match.end() + int(match[1])
    return symbol if symbol[end : end + 1] == "I" else symbol[match.end() : end]
