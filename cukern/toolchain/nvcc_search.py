"""Finding nvcc."""

import importlib.util
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from cukern.errors import BuildError

ROOT_VARIABLES = ("CUDA_PATH", "CUDA_HOME", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR")
# Folders, each with a pattern for the toolkits in it.
USUAL_PLACES = (
    ("/usr/local", "cuda"),
    ("/opt", "cuda"),
    ("/usr/lib", "cuda"),
    ("/usr/local", "cuda-*"),
    ("C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA", "v*"),
)


def find_nvcc(given: str | os.PathLike[str] | None = None) -> list[str]:
    """The command that runs nvcc. `given` is the program, or the root of a CUDA toolkit.

    One that was asked for by name and is not there is an error: no other takes its place.
    """
    if given is not None:
        return _command("nvcc", os.fspath(given))
    if named := os.environ.get("NVCC"):
        return _command("NVCC", named)
    for folder in _folders():
        if program := shutil.which("nvcc", path=folder):
            return [os.path.abspath(program)]
    raise BuildError(
        f"nvcc was not found by NVCC, {', '.join(ROOT_VARIABLES)} or PATH, in the usual places or "
        "among NVIDIA's wheels. Only static libraries and host code need it. For those, install "
        "a CUDA toolkit, or run: pip install 'cuda-toolkit[nvcc,cccl]'"
    )


def _command(name: str, value: str) -> list[str]:
    if os.path.isdir(value):
        candidates = [[os.path.join(value, "bin", "nvcc")], [os.path.join(value, "nvcc")]]
    else:
        candidates = [[value]]
        if name == "NVCC" and not shutil.which(value):  # as make takes it: "ccache nvcc"
            candidates.append(shlex.split(value))
    for program, *arguments in filter(None, candidates):
        if found := shutil.which(program):
            return [os.path.abspath(found), *arguments]
    raise BuildError(f"{name} is {value!r}, which is neither a program nor a toolkit with bin/nvcc")


def _folders() -> Iterator[str]:
    yield from (os.path.join(root, "bin") for root in map(os.getenv, ROOT_VARIABLES) if root)
    yield os.environ.get("PATH", "")
    places = list(USUAL_PLACES)
    if wheels := importlib.util.find_spec("nvidia"):
        places += [(folder, "cu*") for folder in wheels.submodule_search_locations or ()]
    for folder, pattern in places:
        for root in sorted(Path(folder).glob(pattern), key=_version, reverse=True):
            yield str(root / "bin")


def _version(root: Path) -> list[int]:
    return list(map(int, re.findall(r"\d+", root.name)))
