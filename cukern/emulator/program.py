"""A kernel as a program for the host, compiled once into CuPy's cache folder."""

import functools
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from cukern.errors import CACHE_CURE, BuildError, CompileError
from cukern.toolchain import nvrtc
from cukern.toolchain.files import cache_folder, files_under, fingerprint, sha256
from cukern.toolchain.options import CUDA_SRC, values_of
from cukern.toolchain.source import Instance, Source, proofs

FOLDER = Path(__file__).resolve().parent
GLOBAL_MEMORY = 2**36
"""The address at which a program maps the file of its arrays."""
FAULT_STATUS = 70

_OPTIONS = ("-w", "-g1", "-fno-pie", "-U_FORTIFY_SOURCE", f"-I{FOLDER / 'include'}")
_KERNEL_OPTIONS = (
    *("-O1", "-Wfatal-errors", "-ffunction-sections", "-fdata-sections"),
    # What CUDA code counts on, and C++ does not promise.
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-finite-loops"),
    *("-fno-exceptions", "-fno-threadsafe-statics", "-fstack-clash-protection"),
    # For the calls that runtime/checks.cpp answers.
    "-fsanitize=thread,alignment,bounds,return",
    "-fsanitize=integer-divide-by-zero,shift-exponent,float-cast-overflow",
    *("-include", str(FOLDER / "include" / "cuda_builtins.h")),
)
_CURE = (
    "The emulator needs g++ and binutils, on Linux. "
    "Install them, as by: apt install g++. CXX may name the compiler"
)


def compile_kernel(source: Source, instance: Instance, offsets: Sequence[int], arch: int) -> Path:
    """The program of one instance. `offsets` are those of its arguments in a launch's buffer."""
    snapshot = source.read()
    places = "".join(f", cukern_arguments + {at}" for at in offsets)
    entry = f"""constexpr auto cukern_kernel = {instance.address};
        void emulator::run_kernel(const char* cukern_arguments) {{
          call<cukern_kernel>(cukern_kernel{places});
        }}"""
    text = f'{snapshot.placed_text()}{proofs([instance])}#line 1 "{FOLDER}/entry"\n{entry}\n'
    options = [*_KERNEL_OPTIONS, f"-DCUKERN_ARCH={arch}0", *_for_host(source.search_options)]
    options += snapshot.provided_options()

    def build(work: Path) -> None:
        code, compiled = work / "kernel.cpp", work / "kernel.o"
        code.write_bytes(text.encode(errors="replace"))
        _compile(*options, f"-fdebug-prefix-map={work}={FOLDER}", "-c", code, "-o", compiled)
        renames = [f"--redefine-sym=mem{each}=__tsan_mem{each}" for each in ("cpy", "move", "set")]
        tool("objcopy", *renames, compiled)
        aliases = _aliases(tool("nm", "--undefined-only", "--format=sysv", compiled))
        _compile(_runtime(), compiled, *aliases, "-no-pie", "-Wl,--gc-sections", "-o", work / "out")

    try:
        return _cached(fingerprint(text, snapshot.cache_key(), options), build)
    except CompileError as error:
        limits = "If it compiles for a GPU, it uses something that the emulator lacks"
        what = f"{instance.expression} in {source} did not compile for the emulator"
        raise CompileError(f"{what}:\n{error}\n{limits}: see docs/emulator.md.") from None


def tool(*command: str | Path) -> str:
    """What a program of the host's toolchain prints."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} did not start ({error.strerror}). {_CURE}") from error
    if done.returncode:
        raise CompileError(done.stderr.strip() or f"{command[0]} ended with {done.returncode}")
    return done.stdout


def _for_host(options: Sequence[str]) -> list[str]:
    """Those that decide which code there is. The twins of cuda_src/ptx go before the originals."""
    kept = [f"-std={values_of('-std', options)[-1]}"]
    kept += [name + value for name in ("-D", "-U") for value in values_of(name, options)]
    for folder in values_of("-I", options):
        kept += [f"-I{FOLDER / 'twins'}"] * (Path(folder) == CUDA_SRC) + [f"-I{folder}"]
    return kept + [word for name in values_of("-include", options) for word in ("-include", name)]


def _aliases(undefined: str) -> list[str]:
    """Defines each extern __shared__ array, and the initializer that GCC may call for it."""
    arrays = re.findall(r"^(\w+).*\| *TLS\|", undefined, re.MULTILINE)
    initializers = re.findall(r"^_ZTH\w+", undefined, re.MULTILINE)
    meanings = dict.fromkeys(arrays, "cukern_dynamic_shared")
    meanings |= dict.fromkeys(initializers, "__tsan_init")  # which does nothing
    return [f"-Wl,--defsym={name}={meaning}" for name, meaning in meanings.items()]


def _compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "g++"))


def _compile(*arguments: str | Path) -> None:
    toolkit = [f"-isystem{folder}" for folder in nvrtc.include_folders()]
    tool(*_compiler(), *_OPTIONS, *arguments, *toolkit)


def _runtime() -> Path:
    options = [f"-DCUKERN_GLOBAL_MEMORY={GLOBAL_MEMORY}", f"-DCUKERN_FAULT_STATUS={FAULT_STATUS}"]
    options += ["-std=c++17", "-O2", "-no-pie", "-nostdlib", "-r"]
    sources = sorted(FOLDER.glob("runtime/*.cpp"))
    return _cached("runtime", lambda work: _compile(*options, *sources, "-o", work / "out"))


@functools.cache
def _toolchain_digest(compiler: tuple[str, ...]) -> str:
    files = [*files_under(FOLDER), nvrtc.include_folders()[0] / "cuda_fp16.hpp"]
    if "clang" in (version := tool(*compiler, "--version")):
        raise BuildError(f"{compiler[0]} is Clang, which hides misaligned vectors. {_CURE}")
    # A program's debug information holds FOLDER, and a fault's report hides the frames under it.
    # So a package that has moved needs new programs.
    return fingerprint(version, str(FOLDER), [sha256(each.read_bytes()) for each in files])


def _cached(key: str, build: Callable[[Path], None]) -> Path:
    """`build` writes `out` in the folder that it is given. No process ever sees half of it."""
    cache = cache_folder()
    path = cache / f"{fingerprint(key, _toolchain_digest(_compiler()))}.emulated"
    if not path.is_file():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as work:
                build(Path(work))
                Path(work, "out").replace(path)
        except OSError as error:
            raise BuildError(f"a kernel cannot be cached: {error}. {CACHE_CURE}") from error
    return path
