"""Compile with NVRTC for a named architecture, without a GPU or a driver."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cukern.errors import CompileError, MissingDependencyError, import_extra

# RawModule appends these, so the same program gives the same code here.
_ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


@dataclass(frozen=True)
class Program:
    """One instance of a kernel, as NVRTC or `cupy.RawModule` takes it."""

    code: str
    name_expression: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    registers: int
    local_bytes: int
    """The stack frame, which holds spilled registers and arrays indexed at run time."""


def compile_program(program: Program, arch: str) -> Compiled:
    """Compile `program` for an architecture such as "sm_90"."""
    nvrtc = import_extra("cuda.bindings.nvrtc")
    options = [*program.options, *_ADDED_BY_CUPY, f"-I{_cuda_headers()}", f"-arch={arch}"]
    options.append("--ptxas-options=-v")
    if _value(nvrtc.nvrtcVersion()) >= [12, 9]:
        options.append("--no-cache")  # a hit in the driver's cache has no resource report
    (handle,) = _value(nvrtc.nvrtcCreateProgram(program.code.encode(), b"kernel.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        (size,) = _value(getattr(nvrtc, f"nvrtcGet{what}Size")(handle))
        buffer = bytearray(size)
        _value(getattr(nvrtc, f"nvrtcGet{what}")(handle, buffer))
        return bytes(buffer)

    try:
        _value(nvrtc.nvrtcAddNameExpression(handle, program.name_expression.encode()))
        (failed,) = nvrtc.nvrtcCompileProgram(handle, len(options), [o.encode() for o in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise CompileError(f"{program.name_expression} did not compile for {arch}:\n{log}")
        return Compiled(
            cubin=fetch("CUBIN"),
            ptx=fetch("PTX").rstrip(b"\0").decode(),
            registers=_largest(r"Used (\d+) registers", log),
            local_bytes=_largest(r"(\d+) bytes stack frame", log),
        )
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _cuda_headers() -> str:
    folder: str | None = import_extra("cuda.pathfinder").find_nvidia_header_directory("cudart")
    if folder is None:
        raise MissingDependencyError("CUDA's headers were not found: pip install '.[cuda13]'")
    return folder


def _largest(pattern: str, log: str) -> int:
    return max(map(int, re.findall(pattern, log)))


def _value(returned: Sequence[Any]) -> list[Any]:
    status, *values = returned
    if status:
        raise CompileError(f"NVRTC failed with {status.name}")
    return values
