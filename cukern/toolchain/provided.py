"""The headers that cukern provides to users' kernels.

A folder is searched only for a source that includes one of its headers. Like the toolkit's, they
are no part of a source's digest, so a user's bundle outlives a change in them.
"""

import functools
from collections.abc import Set
from pathlib import Path

from cukern.toolchain.files import files_under, fingerprint
from cukern.toolchain.options import CUDA_SRC

PUBLIC = CUDA_SRC / "include"
STANDARD = CUDA_SRC / "std"
"""The standard library for NVRTC. nvcc and the emulator have their host compiler's."""
_INDIRECT = {STANDARD: {"cuda.h"}}  # the toolkit's headers that need the folder


def folders_for(included: Set[str], nvrtc: bool) -> list[Path]:
    offered = (PUBLIC, STANDARD) if nvrtc else (PUBLIC,)
    return [each for each in offered if included & _names(each)]


@functools.cache
def digest_of(folder: Path) -> str:
    """For the key of a cache. The public headers lead into ptx/."""
    return fingerprint(
        [each.read_bytes() for top in (folder, CUDA_SRC / "ptx") for each in files_under(top)]
    )


@functools.cache
def _names(folder: Path) -> set[str]:
    own = {each.relative_to(folder).as_posix() for each in files_under(folder)}
    return own | _INDIRECT.get(folder, set())
