"""`cukern build`: compile kernels into a bundle."""

import argparse
import contextlib
import importlib
import runpy
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cukern
from cukern.errors import wrong_value


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "build",
        help="compile kernels into a bundle; needs no GPU",
        description="Compile kernels into a bundle, redoing only what has changed. Needs no GPU.",
    )
    add = parser.add_argument

    def repeatable(*names: str, metavar: str, help: str, **more: Any) -> None:
        add(*names, action="append", default=[], metavar=metavar, help=help, **more)

    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help=".cu files, folders, globs, or .py files that declare Kernels (default: cukern's own)",
    )
    add("--out", required=True, metavar="DIR", help="the bundle's folder")
    repeatable("--import", dest="modules", metavar="MODULE", help="build this module's Kernels too")
    repeatable("--exclude", metavar="PATTERN", help="leave out these files or folders")
    repeatable("--arch", metavar="LIST", help="cubins to make, as in sm_80,sm_90; or none")
    add("--ptx", metavar="ARCH", help="the fallback, or none (default: the oldest of --arch)")
    repeatable("--arch-for", metavar="PATTERN=LIST", help="other architectures for these files")
    repeatable("-I", "--include", metavar="DIR", help="search this folder for headers")
    repeatable("-D", dest="macros", metavar="NAME[=VALUE]", help="define a macro")
    repeatable("--option", metavar="WORD", help="a compiler option, as in --option=-lineinfo")
    repeatable("--watch", metavar="PATH", help="rebuild when these files change")
    add("--no-fast-math", action="store_true", help="leave out --use_fast_math")
    add("--compiler", choices=["nvrtc", "nvcc"], help="default: nvrtc, unless nvcc is needed")
    add("--nvcc", "--cuda-root", metavar="PATH", help="nvcc, or the root of its toolkit")
    add("--static-library", metavar="FILE", help="also make this library, with nvcc")
    add("--python-module", metavar="FILE", help="also write a module with a name for each file")
    add("-j", "--jobs", type=int, help="compilations at once (default: the physical cores)")
    add("-v", "--verbose", action="store_true", help="list each kernel's registers and memory")
    add("-q", "--quiet", action="store_true", help="print only warnings and link flags")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    built = cukern.build(
        list(_sources(arguments)) or None,
        out=arguments.out,
        arch=arguments.arch or None,
        ptx=arguments.ptx,
        arch_for=dict(map(_override, arguments.arch_for)),
        exclude=arguments.exclude,
        include=arguments.include,
        watch=arguments.watch,
        options=[*(f"-D{macro}" for macro in arguments.macros), *arguments.option],
        fast_math=not arguments.no_fast_math,
        compiler=arguments.compiler,
        nvcc=arguments.nvcc,
        static_library=arguments.static_library,
        python_module=arguments.python_module,
        jobs=arguments.jobs,
        progress=False if arguments.quiet else None,
    )
    for warning in built.warnings:
        print(warning, file=sys.stderr)
    if not arguments.quiet:
        _print_contents(built.bundle, arguments.verbose)
        done = f"Compilations: {len(built.compiled)}" if built.compiled else "Nothing to compile"
        print(f"{done}, in {time.perf_counter() - start:.1f} s.")
    if built.link_flags:
        print(("" if arguments.quiet else "Link with: ") + shlex.join(built.link_flags))
    return 0


def _sources(arguments: argparse.Namespace) -> Iterator[str | cukern.Kernel]:
    for source in arguments.sources:
        if not source.endswith(".py"):
            yield source
            continue
        if not Path(source).is_file():
            raise wrong_value("sources", "a file that exists", source)
        with _importing_from(Path(source).parent):
            yield from _kernels_in(source, runpy.run_path(source))
    for name in arguments.modules:
        with _importing_from(Path()):
            try:
                yield from _kernels_in(name, vars(importlib.import_module(name)))
            except ModuleNotFoundError as error:
                raise wrong_value(
                    "--import", "a module that imports", f"{name}: {error}"
                ) from error


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, entry := str(folder.absolute()))
    try:
        yield
    finally:
        sys.path.remove(entry)


def _kernels_in(source: str, names: Mapping[str, object]) -> list[cukern.Kernel]:
    if not (kernels := [each for each in names.values() if isinstance(each, cukern.Kernel)]):
        raise wrong_value("sources", "a cukern.Kernel at the top level", f"none in {source}")
    return kernels


def _override(text: str) -> tuple[str, str]:
    pattern, _, archs = text.rpartition("=")
    if not pattern:
        raise wrong_value("--arch-for", "PATTERN=LIST, as in 'hopper_*=sm_90a'", repr(text))
    return pattern, archs


def _print_contents(bundle: cukern.Bundle, verbose: bool) -> None:
    manifest = bundle.manifest()
    print(f"{bundle.path}, by {manifest.compiler}:")
    width = max(map(len, manifest.kernels))
    for name, listing in manifest.kernels.items():
        print(f"  {name:<{width}}  {', '.join(str(each.arch) for each in listing.artifacts)}")
        for record in listing.artifacts if verbose else ():
            for symbol, (_, used) in record.symbols.items():
                print(
                    f"    {record.arch!s:<12} {used.registers:3} registers {used.shared_bytes:6} B "
                    f"shared {used.spill_bytes:4} B spilled  {symbol}"
                )
