"""Time `cukern build` against nvcc, and rewrite those figures of docs/performance.md."""

import argparse
import functools
import importlib.metadata
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import page
from cukern.toolchain import nvrtc
from cukern.toolchain.jobs import physical_cores
from cukern.toolchain.nvcc import Nvcc
from cukern.toolchain.options import CUDA_SRC, NVCC_OPTIONS
from cukern.toolchain.source import BUILT_IN, Source

_REPEATS, _SMALL_FILES = 3, 32
_LONG_SECONDS = 20  # a build that takes longer is timed once
_TARGETS = ["--arch", "sm_80,sm_90", "--ptx", "compute_75"]
_FOR_A_FILE = [
    "-fatbin",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=sm_90",
    "-gencode=arch=compute_75,code=compute_75",
]
_FOR_A_TARGET = [["-cubin", "-arch=sm_90"], ["-cubin", "-arch=sm_80"], ["-ptx", "-arch=compute_75"]]
_SMALL = """#include <cuda_bf16.h>
extern "C" __global__ void scale_{n}(const __nv_bfloat16* x, __nv_bfloat16* y, long long size) {{
  const long long step = gridDim.x * (long long)blockDim.x;
  for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < size; i += step) {{
    y[i] = tanhf(float(x[i])) * {n}.5f;
  }}
}}
"""


def _file_name(source: Source) -> str:
    return source.part + source.file_name


def _own_files(folder: Path) -> list[Path]:
    """For nvcc, a file with the variants of each entry in cukern's bundle, the longest first."""
    texts: dict[str, str] = {}
    for source in (kernel.source for kernel in BUILT_IN):
        texts.setdefault(name := _file_name(source), f'#include "{source.code}"\n')
        for expression, *_ in source.instances:
            number = texts[name].count("\n")
            texts[name] += f"const void* kernel_{number} = (void*)&{expression};\n"
    return _write(folder, dict(sorted(texts.items(), key=lambda item: -len(item[1]))))


def _for_file(file: Path, call: Sequence[str]) -> Sequence[str]:
    """nvcc too compiles for sm_90a where cukern does."""
    sources = (k.source for k in BUILT_IN if _file_name(k.source) == file.name)
    if not any(each.specialized or each.superseded for each in sources):
        return call
    return [word.replace("_90", "_90a") for word in call]


def _write(folder: Path, texts: dict[str, str]) -> list[Path]:
    folder.mkdir()
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [folder / name for name in texts]


def _seconds(run: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(_REPEATS):
        before()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        if times[-1] > _LONG_SECONDS:
            break
    return statistics.median(times)


def _row(title: str, sources: Sequence[Path], files: Sequence[Path], jobs: int) -> list[str]:
    folder, nvcc = files[0].parent, [*Nvcc().command, *NVCC_OPTIONS, f"-I{CUDA_SRC}"]
    out = folder.with_suffix(".bundle")
    command = [sys.executable, "-m", "cukern", "build", *map(str, sources), *_TARGETS]
    build = functools.partial(subprocess.check_call, [*command, f"--out={out}", f"-j{jobs}", "-q"])

    def with_nvcc(calls: Sequence[Sequence[str]]) -> None:
        commands = [
            [*nvcc, *_for_file(file, call), str(file), "-o", f"{file}.{number}"]
            for file in files
            for number, call in enumerate(calls)
        ]
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(subprocess.check_call, commands))

    cold = _seconds(build, before=lambda: shutil.rmtree(out, ignore_errors=True))
    rebuild = _seconds(build)
    peers = [
        _seconds(functools.partial(with_nvcc, each)) for each in ([_FOR_A_FILE], _FOR_A_TARGET)
    ]
    return [title, f"{rebuild:.2f}", f"{cold:.2f}", *(f"{t:.2f} ({t / cold:.1f}×)" for t in peers)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.build", description=__doc__)
    parser.add_argument("--jobs", type=int, help="print the table for this many; write nothing")
    asked = parser.parse_args().jobs
    jobs, variants = asked or physical_cores(), sum(len(k.source.instances) for k in BUILT_IN)
    with tempfile.TemporaryDirectory() as temporary:
        own = _own_files(Path(temporary, "own"))
        texts = {f"scale_{n}.cu": _SMALL.format(n=n) for n in range(_SMALL_FILES)}
        small = _write(Path(temporary, "small"), texts)
        rows = [
            ["Sources", "Rebuild", "Cold build", "nvcc, a call a file", "nvcc, a call a target"],
            _row(f"{len(small)} files of one short kernel", small, small, jobs),
            _row(f"cukern's own: {len(own)} files, {variants} kernels", [], own, jobs),
        ]
    ml_dtypes = importlib.metadata.version("ml_dtypes")
    setting = f"With {jobs} jobs, {nvrtc.version()}, {Nvcc().version} and ml_dtypes {ml_dtypes}."
    print(text := f"{page.markdown('Seconds', rows)}\n\n{setting}")
    if asked is None:
        page.replace_figures("measured builds", text)


if __name__ == "__main__":
    main()
