"""Cases run again under compute-sanitizer, which can only watch a process that it has started."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from cukern.errors import (
    CheckFailure,
    DeviceError,
    MissingDependencyError,
    import_extra,
    wrong_type,
    wrong_value,
)
from cukern.runtime.loader import LINE_INFO
from cukern.testing import gpu
from cukern.testing.case import Arguments, Call, Case, Poison
from cukern.testing.runs import failure
from cukern.toolchain.discovery import as_list
from cukern.values import one_of

Tools: TypeAlias = bool | str | Collection[str]

_USUAL_TOOLS = ("memcheck", "racecheck")
_TOOLS = (*_USUAL_TOOLS, "synccheck", "initcheck")
_OPTIONS = (
    "--show-backtrace=device",
    "--report-api-errors=no",
    "--strip-paths=no",
    "--print-limit=1",
)
_MARK = "cukern starts case"
_PREFIX = "========="
_FINDING = re.compile(r"\bat .*0x[0-9a-f]+")  # a place in a kernel


class Sanitizer:
    """With no tools, it finds nothing."""

    def __init__(self, tools: Tools, device: int | None) -> None:
        named = as_list(_USUAL_TOOLS if tools is True else () if tools is False else tools)
        self.tools = tuple(one_of("sanitizer", each, _TOOLS) for each in named)
        self._device, self._program = device, ""
        if not self.tools:
            return
        if device is None:
            raise wrong_value("sanitizer", 'False, unless `device` is "cuda"', repr(tools))
        self._program = shutil.which("compute-sanitizer") or ""
        if not self._program:
            cure = "It comes with the CUDA Toolkit: put that one's bin folder on PATH"
            raise MissingDependencyError(f"compute-sanitizer was not found. {cure}")

    def first_finding(
        self, function: Callable[..., Any], cases: Sequence[Arguments]
    ) -> tuple[Arguments, CheckFailure] | None:
        for tool in self.tools:
            if not (found := self._run(tool, function, cases)):
                continue
            # A report may be printed after the next case has begun, so its case is tried alone.
            suspects = reversed(cases[: found[0] + 1]) if len(cases) > 1 else ()
            confirmed = (
                (c, alone[1]) for c in suspects if (alone := self._run(tool, function, [c]))
            )
            case, report = next(confirmed, (cases[found[0]], found[1]))
            return case, failure("sanitizer", f"compute-sanitizer's {tool} reports:\n{report}")
        return None

    def explain(self, error: CheckFailure, function: Callable[..., Any], case: Arguments) -> None:
        """Adds any finding to the message of a case that has failed already."""
        if found := self.first_finding(function, [case]):
            error.args = (f"{error}\n\n{found[1]}",)

    def _run(
        self, tool: str, function: Callable[..., Any], cases: Sequence[Arguments]
    ) -> tuple[int, str] | None:
        """The first finding, after the number of the last case that had begun."""
        try:
            work = import_extra("cloudpickle").dumps((function, cases, self._device))
        except (TypeError, pickle.PicklingError) as error:
            expected = "one that can be pickled, for the sanitizer's process"
            raise wrong_type("function", expected, error) from error
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "cases")).write_bytes(work)
            script = f"import {__name__} as sanitizer; sanitizer.run_cases({str(file)!r})"
            done = subprocess.run(
                [self._program, f"--tool={tool}", *_OPTIONS, sys.executable, "-c", script],
                env=os.environ | {LINE_INFO: "1", "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        found = parse(done.stdout)
        if not found and done.returncode:
            raise DeviceError(
                f"the cases did not run under compute-sanitizer:\n{done.stdout[-2000:]}"
            )
        return found


def parse(printed: str) -> tuple[int, str] | None:
    """A finding is a paragraph of the sanitizer's that names a place in a kernel."""
    begun, paragraph = -1, list[str]()
    for line in [*printed.splitlines(), _PREFIX]:
        before, is_own, text = line.partition(_PREFIX)
        begun += _MARK in before and not paragraph
        if text.strip() and "COMPUTE-SANITIZER" not in text:
            paragraph.append(text.rstrip())
        elif is_own:
            if any(map(_FINDING.search, paragraph)):
                return max(begun, 0), "\n".join(paragraph)
            paragraph = []
    return None


def run_cases(file: str) -> None:
    """In the watched process. With no memory pool and no guard bands, it sees each array's ends."""
    cupy = import_extra("cupy")
    cupy.cuda.set_allocator(None)
    function, cases, device = pickle.loads(Path(file).read_bytes())
    cupy.cuda.runtime.setDevice(device)
    for arguments in cases:
        print(_MARK, flush=True)
        call = Call(Case(function, arguments), cupy, 0, Poison())
        kept = gpu.on_own_stream(call)
        gpu.synchronize()
        del kept
