"""The compiler options, and where the kernels' sources are."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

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

# NVRTC rejects these. It always optimises, and it has no host code for the others to act on.
_NVCC_ONLY = {"-O3", "--expt-relaxed-constexpr", "--expt-extended-lambda", "--verbose"}
_NVCC_ONLY_WITH_VALUE = {"--compiler-options", "-Xcompiler", "--default-stream"}


def for_nvrtc(nvcc_options: Iterable[str]) -> tuple[str, ...]:
    """The NVRTC options that mean the same as `nvcc_options`."""
    kept = []
    options = iter(nvcc_options)
    for option in options:
        name, joined, _ = option.partition("=")
        if name in _NVCC_ONLY_WITH_VALUE:
            if not joined:
                next(options, None)
        elif option not in _NVCC_ONLY:
            kept.append(option)
    return tuple(kept)


def include_options(folder: Path) -> tuple[str, ...]:
    """Options that find the headers in `folder`, and that change whenever one of them does.

    CuPy's cache key covers the options but not the headers, so their digest goes in as a macro.
    """
    digest = hashlib.sha256()
    for header in sorted(folder.glob("*.cuh")):
        digest.update(header.name.encode() + hashlib.sha256(header.read_bytes()).digest())
    return (f"-I{folder}", f"-DCUKERN_HEADERS=0x{digest.hexdigest()[:16]}")
