"""The compiler options, and where the kernels' sources are."""

import importlib.util
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from cukern.errors import wrong_type, wrong_value

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package; a checkout holds them beside it.
CUDA_SRC = (_PACKAGE if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent) / "cuda_src"

NVCC_OPTIONS = (
    "-std=c++17",
    "-O3",
    "-U__CUDA_NO_HALF_OPERATORS__",
    "-U__CUDA_NO_HALF_CONVERSIONS__",
    "-U__CUDA_NO_HALF2_OPERATORS__",
    "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "--expt-relaxed-constexpr",
    "--expt-extended-lambda",
    "--use_fast_math",
)

# The options with a value that cukern must understand, each with its other spellings.
_WITH_VALUE = {
    spelling: name
    for name, *others in [
        ("-D", "--define-macro"),
        ("-I", "--include-path", "-isystem", "--system-include"),
        ("-O", "--optimize"),
        ("-U", "--undefine-macro"),
        ("-Xcompiler", "--compiler-options"),
        ("-Xptxas", "--ptxas-options"),
        ("-arch", "--gpu-architecture", "-code", "--gpu-code", "-gencode", "--generate-code"),
        ("-default-stream", "--default-stream"),
        ("-ftz", "--ftz"),
        ("-include", "--pre-include"),
        ("-maxrregcount", "--maxrregcount"),
        ("-optf", "--options-file"),
        ("-rdc", "--relocatable-device-code"),
        ("-std", "--std"),
    ]
    for spelling in (name, *others)
}
_ONE_LETTER = ("-D", "-I", "-O", "-U")
# NVRTC rejects these. It always optimises, and it has no host code for the others to act on.
_NVCC_ONLY = {
    "-O",
    "-Xcompiler",
    "-default-stream",
    "--expt-relaxed-constexpr",
    "--expt-extended-lambda",
    "--verbose",
}
_REFUSED = {
    "-arch": "architectures in the arch argument",
    "-optf": "the options themselves, so that a change in them is seen",
    **dict.fromkeys(("-rdc", "-dc", "--device-c"), "no relocatable code, which needs a linker"),
}


def cupy_headers() -> list[Path]:
    """The folder of <cupy/complex.cuh>, which a RawKernel searches. This does not import CuPy."""
    spec = importlib.util.find_spec("cupy")
    return [Path(spec.origin).parent / "_core" / "include"] if spec and spec.origin else []


def compose(extra: str | Iterable[str], fast_math: bool = True) -> tuple[str, ...]:
    """The project's options, followed by a user's."""
    defaults = (each for each in NVCC_OPTIONS if fast_math or each != "--use_fast_math")
    return extend(defaults, extra)


def extend(options: Iterable[str], extra: str | Iterable[str]) -> tuple[str, ...]:
    """`options`, then `extra` with absolute paths, in a word each. A later -std or -O wins."""
    added = list(_parse(_words(extra)))
    for name, value in added:
        if name in _REFUSED and value != "false":
            raise wrong_value("options", _REFUSED[name], _spell(name, value))
    replaced = {name for name, _ in added} & {"-std", "-O"}
    kept = [_spell(name, value) for name, value in _parse(options) if name not in replaced]
    for name, value in added:
        is_path = value and (name == "-I" or (name == "-include" and Path(value).exists()))
        kept.append(_spell(name, str(Path(value).absolute()) if value and is_path else value))
    return tuple(kept)


def values_of(wanted: str, options: Iterable[str]) -> list[str]:
    """The values that `options` give to one option, such as "-I", in any of its spellings."""
    return [value for name, value in _parse(options) if name == wanted and value]


def without_paths(options: Iterable[str]) -> tuple[str, ...]:
    """The options that mean the same on every machine. The others act through the headers found."""
    return tuple(_spell(*each) for each in _parse(options) if each[0] not in ("-I", "-include"))


def for_nvrtc(nvcc_options: Iterable[str]) -> tuple[str, ...]:
    """The NVRTC options that mean the same as `nvcc_options`."""
    kept = []
    for name, value in _parse(nvcc_options):
        if name == "-Xptxas" and value:  # only nvcc splits it at commas
            kept += [_spell(name, each) for each in value.split(",")]
        elif name not in _NVCC_ONLY:
            kept.append(_spell(name, value))
    return tuple(kept)


def _words(options: str | Iterable[str]) -> list[str]:
    try:
        words = shlex.split(options) if isinstance(options, str) else list(options)
    except ValueError as error:
        raise wrong_value(
            "options", "words as a shell takes them", f"{options!r}: {error}"
        ) from None
    except TypeError:
        raise wrong_type("options", "strings", repr(options)) from None
    if not all(isinstance(word, str) for word in words):
        raise wrong_type("options", "strings", repr(words))
    return words


def _parse(options: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Each option's name and value. One that is not in the table is all name."""
    words = iter(options)
    for word in words:
        spelling, joined, value = word.partition("=")
        if spelling in _WITH_VALUE:
            if not joined and not (value := next(words, "")):
                raise wrong_value("options", f"a value after {word}", "none")
            yield _WITH_VALUE[spelling], value
        elif word[:2] in _ONE_LETTER and not re.match(r"-O\D", word):  # -Ofc is another option
            yield word[:2], word[2:]
        else:
            yield word, None


def _spell(name: str, value: str | None) -> str:
    return name if value is None else f"{name}{'' if name in _ONE_LETTER else '='}{value}"
