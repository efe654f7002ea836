"""The calls into NVRTC. Run as a script, it serves them to the builder over its standard streams.

In a process of its own, a compiler that crashes or is killed takes nothing else with it, and
compilations do not wait for each other's locks. To start quickly, it imports nothing of cukern's.
"""

import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any

Outcome = tuple[str, bytes, str, dict[str, str]]
"""The log; then the cubin, the PTX and the lowered names, which are empty after a failure."""


def run(code: str, expressions: Sequence[str], options: Sequence[str]) -> Outcome:
    from cuda.bindings import nvrtc

    # NVRTC searches the folder in a program's name for headers. This one does not exist.
    (handle,) = checked(nvrtc.nvrtcCreateProgram(code.encode(), b"/<cukern>/kernel.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        (size,) = checked(getattr(nvrtc, f"nvrtcGet{what}Size")(handle))
        buffer = bytearray(size)
        checked(getattr(nvrtc, f"nvrtcGet{what}")(handle, buffer))
        return bytes(buffer)

    def text(what: str) -> str:
        return fetch(what).rstrip(b"\0").decode(errors="backslashreplace")

    try:
        for expression in expressions:
            checked(nvrtc.nvrtcAddNameExpression(handle, expression.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), list(map(os.fsencode, options)))
        if status:
            return text("ProgramLog") or status.name, b"", "", {}
        lowered = {
            each: checked(nvrtc.nvrtcGetLoweredName(handle, each.encode()))[0].decode()
            for each in expressions
        }
        return text("ProgramLog"), fetch("CUBIN"), text("PTX"), lowered
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def checked(returned: Sequence[Any]) -> list[Any]:
    status, *values = returned
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the compiler prints must stay out of the replies
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(run(*request), replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
