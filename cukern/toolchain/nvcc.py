"""Compile with nvcc: device code as NVRTC gives it, and objects for a static library."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from cukern.errors import BuildError
from cukern.toolchain import nvcc_input
from cukern.toolchain.architectures import Arch
from cukern.toolchain.compiler import REPORT_OPTION, Compiled, collect, failure, without_report
from cukern.toolchain.files import fingerprint, plain_name
from cukern.toolchain.nvcc_search import find_nvcc
from cukern.toolchain.options import cupy_headers, values_of
from cukern.toolchain.source import Snapshot

_WINDOWS = sys.platform == "win32"
_FLAG_VARIABLES = ("CUDA_NVCC_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_PATH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
_LIBRARIES = ("cudart_static", "stdc++", "m", "dl", "rt", "pthread")
# nvcc has no call that lowers a name. So a table takes each kernel's address, and the PTX tells.
_TABLE = "cukern_declared_kernels"
_TABLE_IN_PTX = re.compile(rf"({_TABLE}\[\d+\]) = \{{(.*?)\}}")


class Nvcc:
    def __init__(self, given: str | os.PathLike[str] | None = None) -> None:
        self.command = find_nvcc(given)
        self._fixed = ["--default-stream=per-thread"]
        if host := os.environ.get("NVCC_CCBIN"):
            self._fixed += ["-ccbin", host, "-allow-unsupported-compiler"]
        if flags := os.environ.get("CUDA_NVCC_FLAGS"):
            self._fixed += ["--compiler-options", flags]

        about = self._run("nvcc --version", "--version")
        if not (found := re.search(r"release (\d+)\.(\d+), V([\d.]+)", about)):
            raise BuildError(
                f"{self.command[0]} is not nvcc. Asked for its version, it said:\n{about}"
            )
        self._release, self.version = (int(found[1]), int(found[2])), f"nvcc {found[3]}"
        codes = self._run("nvcc --list-gpu-code", "--list-gpu-code")
        self.archs: Collection[int] = frozenset(map(int, re.findall(r"sm_(\d+)", codes)))

        # The command may be a wrapper that lies anywhere, so only nvcc knows where its toolkit is.
        steps = self._run("An empty file", *self._fixed, "--dryrun", "-c", "empty.cu")
        self._library_folders = [
            folder for folder in _folders(steps, "LIBRARIES") if folder.name != "stubs"
        ]
        variables = [os.environ.get(each, "") for each in (*_FLAG_VARIABLES, *_PATH_VARIABLES)]
        words = " ".join(variables[: len(_FLAG_VARIABLES)]).replace(",", " ").split()
        searched = os.pathsep.join(variables[len(_FLAG_VARIABLES) :]).split(os.pathsep)
        named = [*values_of("-I", words), *searched]
        self.user_folders: Sequence[Path] = [Path(each) for each in named if os.path.isdir(each)]
        toolkit = _folders(steps, "(?:SYSTEM_)?INCLUDES")
        self.include_folders: Sequence[Path] = [*toolkit, *cupy_headers()]
        self.settings: Sequence[str] = [*variables, _host_version(steps)]

    def spell(self, options: Sequence[str]) -> Sequence[str]:
        return [*options, *self._fixed]

    def compile(self, snapshot: Snapshot, arch: Arch) -> Compiled:
        what = f"{snapshot.source} for {arch}"
        with nvcc_input.prepare(snapshot, f"__device__ const void* {_TABLE}") as unit:
            options = [*self.spell(unit.options), f"-arch={arch.as_cubin()}"]
            ptx_file, cubin_file = unit.file.with_suffix(".ptx"), unit.file.with_suffix(".cubin")
            log = self._run(what, *options, "-ptx", unit.file, "-o", ptx_file, links=unit.links)
            ptx = _product(what, ptx_file).decode(errors="backslashreplace")
            table = _TABLE_IN_PTX.search(ptx)
            names = [each.expression for each in snapshot.source.instances]
            lowered = dict(zip(names, table[2].split(", ") if table else (), strict=True))
            ptx = _TABLE_IN_PTX.sub(r"\1", ptx)  # so that the code does not depend on the table
            ptx_file.write_bytes(ptx.encode())
            log += self._run(what, *options, REPORT_OPTION, "-cubin", ptx_file, "-o", cubin_file)
            return collect(_product(what, cubin_file), ptx, lowered, log)

    def compile_object(self, snapshot: Snapshot, archs: Sequence[Arch]) -> tuple[bytes, str]:
        """Position-independent host code with device code for all of `archs`, and any warnings."""
        source, what = snapshot.source, str(snapshot.source)
        table = f"const void* {_TABLE}_{fingerprint(snapshot.digest, source.instances)[:16]}"
        with nvcc_input.prepare(snapshot, table) as unit:
            options = [*self.spell(unit.options), *([] if _WINDOWS else ["-Xcompiler=-fPIC"])]
            options += [f"-gencode=arch={arch.as_ptx()},code={arch}" for arch in archs]
            if source.instances and self._release >= (12, 8):  # so that other files can launch them
                options.append("-static-global-template-stub=false")
            product = unit.file.with_suffix(".o")
            log = self._run(what, *options, "-c", unit.file, "-o", product, links=unit.links)
            return _product(what, product), without_report(log)

    def archive(self, objects: Mapping[str, bytes]) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library, suffix = Path(folder, "library"), "obj" if _WINDOWS else "o"
            members = [
                Path(folder, f"{n}_{plain_name(name)}.{suffix}") for n, name in enumerate(objects)
            ]
            for member, data in zip(members, objects.values(), strict=True):
                member.write_bytes(data)
            self._run("The static library", *self._fixed, "-lib", *members, "-o", library)
            return _product("The static library", library)

    def link_flags(self, library: Path) -> list[str]:
        """What the platform's C or C++ compiler needs in order to link against `library`."""
        if _WINDOWS:
            folders = [f"/LIBPATH:{folder}" for folder in self._library_folders]
            return [str(library), *folders, "cudart_static.lib"]
        folders = [f"-L{folder}" for folder in self._library_folders]
        return [str(library), *folders, *(f"-l{name}" for name in _LIBRARIES)]

    def close(self) -> None:
        """Nothing outlasts a call."""

    def _run(self, what: str, *arguments: str | Path, links: Sequence[tuple[str, str]] = ()) -> str:
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise BuildError(f"{self.command[0]} did not start: {error.strerror}") from error
        log = done.stdout.decode(errors="backslashreplace")
        for link, real in links:
            log = log.replace(link, real)
        if done.returncode:
            raise failure(what, log, done.returncode)
        return log


def _product(what: str, path: Path) -> bytes:
    if not path.is_file() or not (data := path.read_bytes()):
        raise failure(what, f"nvcc reported success, but wrote nothing to {path.name}.")
    return data


def _folders(steps: str, variable: str) -> list[Path]:
    """The folders in a variable that `nvcc --dryrun` prints."""
    values = " ".join(re.findall(rf"^#\$ {variable}=(.*)$", steps, re.MULTILINE))
    words = (re.sub(r"^(-I|-L|/LIBPATH:|-isystem$)", "", w) for w in re.findall(r'"(.*?)"', values))
    return [Path(word).resolve() for word in words if word]


def _host_version(steps: str) -> str:
    """What the host compiler, which preprocesses even device code, says of itself."""
    step = re.search(r"^#\$ (.*?) -D__CUDA_ARCH", steps, re.MULTILINE)
    try:
        command = [shlex.split(step[1])[0], "--version"] if step else []
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except (IndexError, OSError, ValueError):
        return ""
    return (done.stdout or done.stderr).decode(errors="replace").partition("\n")[0]
