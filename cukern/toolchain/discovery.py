"""From files, folders, globs and declarations to the named sources of a build."""

import dataclasses
import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from cukern.errors import wrong_value
from cukern.toolchain.files import files_under
from cukern.toolchain.options import CUDA_SRC
from cukern.toolchain.source import Declared, Source
from cukern.values import as_path

PathLike = str | os.PathLike[str]


def as_list(values: Any) -> list[Any]:
    """An argument that is one thing, or several."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return [values]
    return list(values)


def include_options(folders: PathLike | Iterable[PathLike]) -> list[str]:
    paths = [as_path("include", each) for each in as_list(folders)]
    for path in paths:
        if not path.is_dir():
            raise wrong_value("include", "a folder", f"{path}, which is not one")
    return [f"-I{path}" for path in paths]


def expand(name: str, given: PathLike) -> tuple[Path, list[Path]]:
    """The files that a file, folder or glob stands for, and the folder that they are named from."""
    path = as_path(name, given)
    root, found = _glob(path)
    if not found:
        raise wrong_value(name, "a file, a folder or a glob that matches", f"{given}")
    files = [file for each in found for file in (files_under(each) if each.is_dir() else [each])]
    return root, files


def matcher(name: str, pattern: PathLike, root: Path) -> Callable[[Source], bool]:
    """Picks sources by their name or file, or by a folder of theirs that lies below `root`.

    A pattern is matched against the end of a path. One with a slash is also tried as a path.
    """
    path, text = as_path(name, pattern), Path(pattern).as_posix()
    is_path = "/" in os.fspath(pattern).replace(os.sep, "/") and not text.startswith("**")
    paths = set(_glob(path)[1] if is_path else ())
    tail = text.removeprefix("**/").removesuffix("/**")

    def matches(source: Source) -> bool:
        file = source.code if isinstance(source.code, Path) else root / source.file_name
        if CUDA_SRC in file.parents:  # by name alone: `linear` is one file, not all its folder
            file = CUDA_SRC / file.name
        places = [file, file.with_suffix(""), *(p for p in file.parents if root in p.parents)]
        return any(p in paths or p.name == tail or (tail != "." and p.match(tail)) for p in places)

    return matches


def find_sources(
    given: Sequence[PathLike | Declared], exclude: Sequence[PathLike], options: tuple[str, ...]
) -> tuple[Path, dict[str, Source]]:
    """The sources by name, and the folder above them all. Undeclared files get `options`."""
    roots, files, declared = [], [], []
    for each in given:
        if isinstance(each, Declared):
            declared.append(each.source)
            roots += [each.source.code.parent] if isinstance(each.source.code, Path) else []
            continue
        root, found = expand("sources", each)
        if not (found := [file for file in found if file.suffix == ".cu"]):
            raise wrong_value("sources", ".cu files", f"none in {each}")
        roots.append(root)
        files += found
    top = Path(os.path.commonpath(roots)) if roots else Path.cwd()

    plain = (Source(file, options) for file in reversed(files))
    merged = {_identity(source): source for source in plain} | _merge(declared)
    excluded = [matcher("exclude", pattern, top) for pattern in exclude]
    sources = [each for each in merged.values() if not any(match(each) for match in excluded)]
    if not sources:
        raise wrong_value("sources", "something to build", "nothing that is not excluded")
    return top, _name(sources, top)


def _glob(path: Path) -> tuple[Path, list[Path]]:
    """Whatever exists is taken literally, so a folder may be called `é[1]`."""
    if path.exists():
        return path if path.is_dir() else path.parent, [path]
    root = next(folder for folder in path.parents if folder.exists())
    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    return root, [root / each for each in sorted(found)]


def _identity(source: Source) -> object:
    if isinstance(code := source.code, Path):
        return code.parent.resolve(), code.name, source.part
    return code.stem, code.text


def _merge(declared: Iterable[Source]) -> dict[object, Source]:
    """One source for each file or part of one, with the kernels of all its declarations."""
    merged: dict[object, Source] = {}
    for source in declared:
        first = merged.setdefault(_identity(source), source)
        if (first.options, first.archs) != (source.options, source.archs):
            expected = "the same options and architectures for every kernel of a file"
            raise wrong_value("sources", expected, f"different ones for {source}")
        instances = tuple(sorted({*first.instances, *source.instances}))
        merged[_identity(source)] = dataclasses.replace(first, instances=instances)
    return merged


def _name(sources: Sequence[Source], top: Path) -> dict[str, Source]:
    stems = Counter((source.code.stem, source.part) for source in sources)
    named: dict[str, Source] = {}
    for source in sources:
        name = source.code.stem
        if stems[name, source.part] > 1 and isinstance(source.code, Path):
            name = source.code.relative_to(top).with_suffix("").as_posix()
        name += f"_{source.part}" * bool(source.part)
        if (other := named.setdefault(name, source)) is not source:
            raise wrong_value("sources", "different names", f"{name!r} for {other} and {source}")
    return dict(sorted(named.items()))
