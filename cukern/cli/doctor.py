"""`cukern doctor`: check all that a kernel needs, and give each problem's cure."""

import argparse
import importlib.metadata
import os
import platform
import re
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import cukern
from cukern.devices import count_gpus, upload
from cukern.errors import CACHE_CURE, INSTALL_CURE, CukernError, DeviceError, import_extra
from cukern.runtime import cublas, loader
from cukern.runtime.declaration import Declaration
from cukern.testing.compare import ulps
from cukern.testing.data import random_floats
from cukern.toolchain import nvrtc
from cukern.toolchain.architectures import capability
from cukern.toolchain.nvcc import Nvcc
from cukern.toolchain.source import BUILT_IN
from cukern.toolchain.targets import present_gpus


class Problem(CukernError):
    """A finding, with its cure."""


class Shortfall(Problem):
    """A finding that leaves cukern's ops right, but slow or short of a feature."""


def register(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the GPU, the compilers and a real launch")
    parser.add_argument("--bundle", metavar="DIR", help="also say what would load from this bundle")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    print(
        f"cukern {cukern.__version__}, Python {platform.python_version()}, {platform.platform()}\n"
    )
    compiles, verdicts = not os.environ.get("CUKERN_BUNDLE"), set[str]()

    def report(subject: str, check: Callable[[], str], needed: bool = True) -> bool:
        verdict, text = _verdict(check, needed)
        verdicts.add(verdict)
        _print(verdict, subject, text)
        return verdict == "ok"

    has_gpu = report("CuPy", _cupy) and report("driver", _driver) and report("GPU", _gpus)
    report("NVRTC", _nvrtc, needed=compiles)
    report("nvcc", _nvcc, needed=False)
    report("cuBLAS", _cublas)
    report("cache", _cache, needed=compiles)
    report("code", lambda: _own_code(has_gpu))
    if arguments.bundle is not None:
        report("bundle", lambda: _choices(cukern.Bundle(arguments.bundle), has_gpu))
    if has_gpu:
        report("launch", _launch)
    else:
        _print("skipped", "launch", "it needs CuPy, a driver and a GPU")
    if "PROBLEM" in verdicts:
        print("\nMend each PROBLEM, from the top.")
        return 1
    print("\nIt works, but see each WARNING." if "WARNING" in verdicts else "\nAll is well.")
    return 0


def _verdict(check: Callable[[], str], needed: bool) -> tuple[str, str]:
    try:
        return "ok", check()
    except Exception as error:  # a broken installation can raise anything
        text = str(error)
        if not isinstance(error, CukernError):
            text = f"{type(error).__name__}: {text}\nReinstall. {INSTALL_CURE}"
        verdict = "WARNING" if isinstance(error, Shortfall) else "PROBLEM"
        return verdict if needed else "unneeded", text


def _print(verdict: str, subject: str, text: str) -> None:
    print(f"{verdict:<9}{subject:<8}{textwrap.indent(text, ' ' * 17).lstrip()}", flush=True)


def _cupy() -> str:
    names = {each.name or "" for each in importlib.metadata.distributions()}
    found = sorted(each for each in names if re.fullmatch(r"cupy([-_]cuda\w+)?", each))
    if len(found) > 1:
        raise Problem(f"{' and '.join(found)} overwrite each other. Uninstall all, and install one")
    cupy = import_extra("cupy")
    import_extra("cuda.bindings.driver")
    if tuple(map(int, cupy.__version__.split(".")[:2])) < (14, 2):
        raise Problem(f"{cupy.__version__} is older than 14.2. {INSTALL_CURE}")
    return f"{cupy.__version__}, for CUDA {_cuda_version(cupy.cuda.driver.get_build_version())}"


def _driver() -> str:
    cuda = import_extra("cupy").cuda
    if not (driver := cuda.runtime.driverGetVersion()):
        raise Problem(
            "there is no NVIDIA driver. Install one, or start the container with --gpus all. "
            "Without it, the references and cukern build still work"
        )
    if driver // 1000 < cuda.driver.get_build_version() // 1000:
        raise Problem(
            f"it supports CUDA {_cuda_version(driver)}, which is too old for this CuPy. Update it, "
            f"or uninstall CuPy and run pip install '.[cuda{driver // 1000}]'"
        )
    return f"supports CUDA {_cuda_version(driver)}"


def _gpus() -> str:
    runtime = import_extra("cupy").cuda.runtime
    try:
        found = [runtime.getDeviceProperties(device) for device in range(count_gpus())]
    except DeviceError as error:
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and present_gpus():
            raise Problem(f"{error}. CUDA_VISIBLE_DEVICES is {visible!r}: unset it") from error
        raise Problem(f"{error}. Check that nvidia-smi lists one") from error
    return "\n".join(
        f"{each['name'].decode()}, compute capability {each['major']}.{each['minor']}, "
        f"{each['totalGlobalMem'] / 2**30:.0f} GiB"
        for each in found
    )


def _nvrtc() -> str:
    archs = sorted(nvrtc.supported_archs())
    span = f"{capability(archs[0])} to {capability(archs[-1])}"
    folders = nvrtc.include_folders()
    found = f"{nvrtc.version()}, for {span}; headers in {folders[0]}"
    if not any((folder / "crt").is_dir() for folder in folders):
        raise Shortfall(f"{found}\nThose of crt/ are missing, so <mma.h> will fail. {INSTALL_CURE}")
    return found


def _nvcc() -> str:
    nvcc = Nvcc()
    return f"{nvcc.version}, at {nvcc.command[0]}"


def _cublas() -> str:
    if (library := cublas.library()) is None:
        raise Shortfall(cublas.ABSENT)
    return str(library._name)


def _cache() -> str:
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return "in memory, by CUPY_CACHE_IN_MEMORY: every process compiles anew"
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser().absolute()
    try:
        tempfile.TemporaryFile(dir=next(p for p in (folder, *folder.parents) if p.exists())).close()
    except OSError as error:
        raise Problem(f"{folder} cannot be written ({error.strerror}). {CACHE_CURE}") from error
    sizes = [each.stat().st_size for each in folder.glob("*.cubin")]
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB"


def _own_code(has_gpu: bool) -> str:
    kernels = [each for each in BUILT_IN if isinstance(each, Declaration)]
    if bundles := [found[0] for found in map(loader.find_in_bundle, kernels) if found]:
        return _choices(bundles[0], has_gpu)
    arch = (
        f" for {loader.arch_to_compile(kernels[0].source, loader.gpu_of(None))}" if has_gpu else ""
    )
    return f"compiled on first use{arch}, since CUKERN_BUNDLE is not set"


def _choices(bundle: cukern.Bundle, has_gpu: bool) -> str:
    """What loads from the bundle; or with no GPU, what it has."""
    manifest = bundle.manifest()
    lines = [f"{bundle.path}, by {manifest.compiler}"]
    for name, listing in manifest.kernels.items():
        for record in listing.artifacts:
            bundle.verified(record)
        if has_gpu:
            artifact, _, refusals = bundle.load(name)
            lines += [
                f"{name}: loads {artifact.path.name}",
                *(f"  not {each}" for each in refusals),
            ]
        else:
            lines.append(f"{name}: has {', '.join(str(each.arch) for each in listing.artifacts)}")
    return "\n".join(lines)


def _launch() -> str:
    x = random_floats((64, 4096))
    if not np.all(ulps(cukern.rms_norm(upload(x, None)).get(), cukern.rms_norm(x)) <= 1):
        raise Problem("rms_norm ran, and is WRONG. Empty the cache; if it stays wrong, report it")
    return "rms_norm ran, and agrees with its reference"


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
