"""A second way to run a planned launch: the same .cu file, on the CPU. See docs/emulator.md.

`program` compiles a kernel with the host's compiler, and `process` runs it on NumPy arrays.
"""

import contextlib
import contextvars
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import INT64_MAX, integer
from cukern.toolchain import architectures
from cukern.toolchain.architectures import ArchLike
from cukern.values import UINT8, DType, Shape

PROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128}
"""By compute capability: those of a T4, an A100, an RTX 3090 and an RTX 4090."""


class Emulation(NamedTuple):
    arch: int
    seeds: random.Random
    """Each launch draws one, for the order of its blocks and threads."""
    poison: int = 0xFF
    """The byte that fills shared memory, and what an op allocates."""
    dry: bool = False
    """Whether ops only check, plan and allocate: for the shapes of their results."""

    def allocate(self, shape: Shape, dtype: DType) -> np.ndarray:
        array = np.empty(shape, dtype)
        if not self.dry:
            array.reshape(-1).view(UINT8)[:] = self.poison
        return array


CURRENT = contextvars.ContextVar[Emulation | None]("emulation", default=None)


def start(arch: ArchLike = "sm_80", seed: int = 0) -> Emulation:
    if (number := architectures.parse("arch", arch).number) not in PROCESSORS:
        raise wrong_value("arch", " or ".join(f"sm_{each}" for each in PROCESSORS), arch)
    return Emulation(number, random.Random(integer("seed", seed, 0, INT64_MAX)))


@contextlib.contextmanager
def emulate(arch: ArchLike = "sm_80", *, seed: int = 0) -> Iterator[None]:
    """Within this block and thread, NumPy arrays run each kernel's source on the CPU.

    Ops and `Kernel`s are compiled and planned as for `arch`, a GPU from before Hopper. Each launch
    runs its threads in another order, which `seed` decides. A faulty one raises a `KernelFault`.
    """
    token = CURRENT.set(start(arch, seed))
    try:
        yield
    finally:
        CURRENT.reset(token)
