"""Compile with NVRTC for a named architecture, without a GPU or a driver."""

import contextlib
import functools
import os
import pickle
import re
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from cukern.errors import INSTALL_CURE, MissingDependencyError, import_extra
from cukern.toolchain import nvrtc_worker
from cukern.toolchain.architectures import Arch
from cukern.toolchain.compiler import REPORT_OPTION, Compiled, collect, failure
from cukern.toolchain.options import cupy_headers, for_nvrtc
from cukern.toolchain.source import Program, Snapshot

# ptxas can assemble a file's kernels side by side, to the same code. The number is fixed because
# the cubin records it, and a bundle's bytes should not depend on the machine that built it.
_MANY_KERNELS, _SPLIT_OPTION = 16, "-Xptxas=--split-compile=8"


class Nvrtc:
    """The builder's default compiler: each thread that calls it gets a process of its own."""

    def __init__(self) -> None:
        self.version = version()
        self.archs = supported_archs()
        self.include_folders = include_folders()
        self.user_folders: Sequence[Path] = ()
        self.settings: Sequence[str] = ()
        self._workers: dict[int, _Worker] = {}

    def spell(self, options: Sequence[str]) -> Sequence[str]:
        return for_nvrtc(options)

    def compile(self, snapshot: Snapshot, arch: Arch) -> Compiled:
        if (thread := threading.get_ident()) not in self._workers:
            self._workers[thread] = _Worker()
        program = snapshot.program(snapshot.source.instances)
        return _results(program, arch, self._workers[thread].run(program, arch))

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()


def compile_program(program: Program, arch: Arch) -> Compiled:
    """Compile in this process."""
    return _results(program, arch, nvrtc_worker.run(*_request(program, arch)))


@functools.cache
def release() -> tuple[int, int]:
    nvrtc = import_extra("cuda.bindings.nvrtc")
    try:
        major, minor = nvrtc_worker.checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise did_not_load(error, ", or build with nvcc") from error
    return major, minor


def did_not_load(error: Exception, other_cure: str) -> MissingDependencyError:
    reason = textwrap.shorten(str(error), 80)
    return MissingDependencyError(f"NVRTC did not load ({reason}). {INSTALL_CURE}{other_cure}")


@functools.cache
def version() -> str:
    """With the build number, which NVRTC gives only at the head of its PTX."""
    log, _, ptx, _ = nvrtc_worker.run("", (), _fixed_options())
    if not (found := re.search(r"release [\d.]+, V([\d.]+)", ptx)):
        raise MissingDependencyError(f"NVRTC does not work ({log.strip()}). {INSTALL_CURE}")
    return f"NVRTC {found[1]}"


def supported_archs() -> Collection[int]:
    release()
    (archs,) = nvrtc_worker.checked(import_extra("cuda.bindings.nvrtc").nvrtcGetSupportedArchs())
    return frozenset(archs)


@functools.cache
def include_folders() -> Sequence[Path]:
    find = import_extra("cuda.pathfinder").find_nvidia_header_directory
    if (runtime := find("cudart")) is None:
        raise MissingDependencyError(f"CUDA's headers were not found. {INSTALL_CURE}")
    found = [Path(folder) for folder in dict.fromkeys([runtime, find("cccl")]) if folder]
    return [*found, *crt_headers(), *cupy_headers()]


@functools.cache
def crt_headers() -> list[Path]:
    """The folder of <crt/mma.h>, if it lies apart from the runtime's, as in CUDA 12's wheels."""
    find = import_extra("cuda.pathfinder").find_nvidia_header_directory
    together = (runtime := find("cudart")) and Path(runtime, "crt").is_dir()
    return [] if together or not (apart := find("nvcc")) else [Path(apart)]


def _fixed_options() -> list[str]:
    # RawModule adds the first. A hit in the driver's cache would have no resource report.
    return ["--device-as-default-execution-space", *(["--no-cache"] * (release() >= (12, 9)))]


def _request(program: Program, arch: Arch) -> tuple[str, Sequence[str], Sequence[str]]:
    options = [*program.options, *_fixed_options(), f"-arch={arch.as_cubin()}", REPORT_OPTION]
    options += [f"-I{folder}" for folder in include_folders()]
    if len(program.name_expressions) >= _MANY_KERNELS:
        options.append(_SPLIT_OPTION)
    return program.code, program.name_expressions, options


def _results(program: Program, arch: Arch, outcome: nvrtc_worker.Outcome) -> Compiled:
    log, cubin, ptx, lowered = outcome
    if not cubin:
        raise failure(f"{program.title} for {arch}", log, nvrtc=True)
    return collect(cubin, ptx, lowered, log)


class _Worker:
    """A process that runs nvrtc_worker.py. multiprocessing would run the user's script again."""

    def __init__(self) -> None:
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", nvrtc_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )

    def run(self, program: Program, arch: Arch) -> nvrtc_worker.Outcome:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            pickle.dump(_request(program, arch), requests)
            requests.flush()
            outcome: nvrtc_worker.Outcome = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            self._printed.seek(0)
            printed = self._printed.read().decode(errors="backslashreplace")
            raise failure(f"{program.title} for {arch}", printed, status, nvrtc=True) from None
        return outcome

    def close(self) -> None:
        with contextlib.suppress(OSError), self._printed, self._process:
            self._process.kill()
