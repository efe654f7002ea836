"""`cukern.build`: from CUDA sources to a bundle, on a machine that needs no GPU."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cukern.errors import BuildError, type_name, wrong_type, wrong_value
from cukern.geometry import integer
from cukern.toolchain import discovery, provided
from cukern.toolchain.architectures import Arch, ArchList
from cukern.toolchain.bundle import Bundle
from cukern.toolchain.bundle_writer import BundleWriter, exclusive
from cukern.toolchain.compiler import Compiler
from cukern.toolchain.discovery import PathLike, as_list
from cukern.toolchain.files import fingerprint, sha256, write_if_changed
from cukern.toolchain.headers import Scanner
from cukern.toolchain.jobs import Unit, run_all
from cukern.toolchain.nvcc import Nvcc
from cukern.toolchain.nvrtc import Nvrtc
from cukern.toolchain.options import compose, extend
from cukern.toolchain.python_module import render
from cukern.toolchain.source import BUILT_IN, Declared, Source
from cukern.toolchain.static_library import StaticLibrary
from cukern.toolchain.targets import Targets
from cukern.values import as_path, flag

Paths = PathLike | Iterable[PathLike]


@dataclass(frozen=True)
class Build:
    """What `build` did."""

    bundle: Bundle
    compiled: list[tuple[str, str]]
    """The name and the target of each compilation. It is empty if nothing had changed."""
    warnings: list[str]
    link_flags: list[str]
    """For the static library, if one was asked for."""


def build(
    sources: PathLike | Declared | Iterable[PathLike | Declared] | None = None,
    *,
    out: PathLike,
    arch: ArchList | None = None,
    ptx: ArchList | None = None,
    arch_for: Mapping[str, ArchList] | None = None,
    exclude: Paths = (),
    include: Paths = (),
    watch: Paths = (),
    options: str | Iterable[str] = (),
    fast_math: bool = True,
    compiler: str | None = None,
    nvcc: PathLike | None = None,
    static_library: PathLike | None = None,
    python_module: PathLike | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Build:
    """Compile `sources` into a bundle in the folder `out`, redoing only what has changed.

    `sources` are .cu files, folders, globs and `Kernel` objects; by default, cukern's own kernels.
    `arch` lists the cubins to make, as in "sm_80,sm_90", and `ptx` the fallback; either may be
    "none". `arch_for` maps patterns, like those of `exclude`, to the architectures of those files.
    A change in `watch` rebuilds everything. `options` are in nvcc's spelling, and follow the
    project's. `compiler` is "nvrtc" or "nvcc"; `nvcc` is the program, or the root of its toolkit.
    A failure leaves the last good bundle as it was. docs/bundles.md has the details.
    """
    folder = as_path("out", out)
    library_path = None if static_library is None else as_path("static_library", static_library)
    module_path = None if python_module is None else as_path("python_module", python_module)
    workers = None if jobs is None else integer("jobs", jobs, 1, 4096)
    extra = extend(discovery.include_options(include), options)
    top, named = discovery.find_sources(
        BUILT_IN if sources is None else as_list(sources),
        as_list(exclude),
        compose((), flag("fast_math", fast_math)),
    )
    if not fast_math and all(source.instances for source in named.values()):
        raise wrong_value("fast_math", "True: a declared kernel has its own setting", False)

    with contextlib.ExitStack() as stack:
        tool = _compiler(compiler, nvcc, library_path)
        stack.callback(tool.close)
        targets = Targets(tool, arch, ptx)
        archs = _archs(named, top, targets, {} if arch_for is None else arch_for)
        try:
            module = render(module_path, folder, named) if module_path else b""
            stack.enter_context(exclusive(folder))
            watched = _watched(watch, [folder, library_path, module_path])
            units = _units(named, archs, extra, tool, watched)
            writer = BundleWriter(folder, tool, units)
            library = None
            if library_path and isinstance(tool, Nvcc):
                library = StaticLibrary(library_path, tool, units)
            work = writer.jobs() + (library.jobs() if library else [])
            warnings = targets.notes + run_all(work, workers, progress)
            if library:
                library.archive()  # the last step that a compiler can fail
            writer.commit()
            link_flags: list[str] = library.commit() if library else []
            if module_path:
                write_if_changed(module_path, module)
        except OSError as error:
            cure = "Check that the path is right, that you may write there, and that there is room"
            raise BuildError(f"the build into {folder} failed: {error}. {cure}") from error
        compiled = [(job.unit.name, job.target) for job in work]
        return Build(Bundle(folder), compiled, warnings, link_flags)


def _compiler(name: str | None, nvcc: PathLike | None, library: Path | None) -> Compiler:
    needs_nvcc = nvcc is not None or library is not None
    if name not in (None, "nvrtc", "nvcc"):
        raise wrong_value("compiler", '"nvrtc" or "nvcc"', repr(name))
    if name == "nvrtc" and needs_nvcc:
        raise wrong_value("compiler", '"nvcc" along with nvcc or static_library', repr(name))
    if needs_nvcc or name == "nvcc":
        return Nvcc(nvcc)
    return Nvrtc()


def _archs(
    named: Mapping[str, Source], top: Path, targets: Targets, overrides: Mapping[str, ArchList]
) -> dict[str, list[Arch]]:
    if not isinstance(overrides, Mapping):
        raise wrong_type(
            "arch_for", "a mapping from patterns to architectures", type_name(overrides)
        )
    archs = {
        name: targets.instead(f"arch of {name}", source.archs) if source.archs else targets.common
        for name, source in named.items()
    }
    for pattern, override in overrides.items():
        matches = discovery.matcher("arch_for", pattern, top)
        if not (names := [name for name, source in named.items() if matches(source)]):
            raise wrong_value("arch_for", f"a pattern for some of {list(named)}", repr(pattern))
        archs |= dict.fromkeys(names, targets.instead(f"arch_for[{pattern!r}]", override))
    return {name: sorted({*map(named[name].built_for, each)}) for name, each in archs.items()}


def _watched(watch: Paths, outputs: Sequence[Path | None]) -> list[tuple[str, str]]:
    """The name and the hash of each watched file. A build's own outputs do not count."""
    return [
        (file.relative_to(root).as_posix(), sha256(file.read_bytes()))
        for root, files in (discovery.expand("watch", each) for each in as_list(watch))
        for file in files
        if file.is_file() and not any(each in outputs for each in (file, *file.parents))
    ]


def _units(
    named: Mapping[str, Source],
    archs: Mapping[str, Sequence[Arch]],
    extra: Sequence[str],
    tool: Compiler,
    watched: object,
) -> list[Unit]:
    scanner, units = Scanner(), []
    made_by = (tool.version, tool.settings, tool.spell(()))
    for name, own in named.items():
        source = dataclasses.replace(own, options=extend(own.options, extra))
        snapshot = source.read(scanner)
        searched = extend(source.options, discovery.include_options(tool.user_folders))
        toolkit = provided.folders_for(snapshot.headers.names, isinstance(tool, Nvrtc))
        toolkit += tool.include_folders
        everything = dataclasses.replace(source, options=searched).read(scanner, toolkit)
        declared = [(each.expression, each.parameters, *each.structs) for each in source.instances]
        key = fingerprint(snapshot.digest, everything.cache_key(), declared, made_by, watched)
        units.append(Unit(name, snapshot, archs[name], own.read(scanner).digest, key))
    return units
