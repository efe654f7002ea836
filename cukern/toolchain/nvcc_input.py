"""The file and the options that nvcc is given for a source.

nvcc cuts its arguments at commas and passes them through a shell, badly quoted: `-DA="$x"` would
lose its `$x` with no error. So such macros go into the file, and such paths behind a plain link.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cukern.toolchain.files import plain_name
from cukern.toolchain.options import cupy_headers, values_of
from cukern.toolchain.source import Snapshot, proofs

_AWKWARD = re.compile(r"""[,'"`$\\]""")
_PATH_OPTION = re.compile(r"(-I|-include=)(/.*)", re.DOTALL)
_MACRO_OPTION = re.compile(r"-([DU])((\w+)[^=]*)(?:=(.*))?", re.DOTALL)


class Input(NamedTuple):
    file: Path
    options: list[str]
    links: list[tuple[str, str]]
    """Each link and the path that it stands for, to put back in the compiler's messages."""


@contextlib.contextmanager
def prepare(snapshot: Snapshot, table: str) -> Iterator[Input]:
    """The source, its proofs, and an array declared as `table` of its kernels' addresses."""
    source = snapshot.source
    awkward = {re.split(r"\W", m)[0] for m in values_of("-D", source.options) if _AWKWARD.search(m)}
    searched = [*snapshot.provided_options(), *(f"-I{each}" for each in cupy_headers())]
    with tempfile.TemporaryDirectory() as folder:
        unit, lines = Input(Path(folder, f"{plain_name(source.code.stem)}.cu"), [], []), []
        for option in (*source.options, *searched):
            if (macro := _MACRO_OPTION.fullmatch(option)) and macro[3] in awkward:
                lines.append(f"#undef {macro[3]}")
                if macro[1] == "D":
                    lines.append(f"#define {macro[2]} {1 if macro[4] is None else macro[4]}")
            elif (path := _PATH_OPTION.fullmatch(option)) and _AWKWARD.search(option):
                if path[1] == "-I":
                    os.symlink(path[2], link := os.path.join(folder, f"{len(unit.links)}.link"))
                    unit.links.append((link, path[2]))
                    unit.options.append(f"-I{link}")
                else:
                    lines.append(f'#include "{path[2]}"')
            else:
                unit.options.append(option)

        is_file = isinstance(source.code, Path)
        lines.append(f'#include "{source.code}"' if is_file else snapshot.placed_text())
        if source.instances:
            addresses = ", ".join(f"(const void*)&{each.expression}" for each in source.instances)
            lines.append(f"{proofs(source.instances)}{table}[] = {{{addresses}}};")
        unit.file.write_bytes("\n".join([*lines, ""]).encode(errors="surrogateescape"))
        yield unit
