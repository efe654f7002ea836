"""An op's planned steps on NumPy arrays, with its kernels in the emulator."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cukern.emulator import PROCESSORS, Emulation, process, program
from cukern.errors import DeviceError, wrong_value
from cukern.runtime.cublas import Product
from cukern.runtime.declaration import Launch, Variant
from cukern.runtime.layout import Rows
from cukern.runtime.target import Target
from cukern.toolchain.targets import with_fallback
from cukern.values import FLOAT32, UINT8


def target_of(emulation: Emulation) -> Target:
    return Target.typical(emulation.arch, PROCESSORS[emulation.arch])._replace(emulated=True)


def run(
    emulation: Emulation,
    steps: Sequence[Launch | Product],
    operands: Sequence[process.Memory],
    scratch: Sequence[int],
    scalars: Sequence[bytes],
) -> None:
    """`scratch` has the sizes of the buffers that take the slots after the operands'."""
    buffers = (emulation.allocate((size,), UINT8) for size in scratch)
    slots = [*operands, *(process.Memory("a scratch buffer", each, True) for each in buffers)]
    for step in steps:
        if isinstance(step, Product):
            x, weight, out = (_matrix(rows, slots[rows.slot].array) for rows in step[:3])
            with np.errstate(all="ignore"):
                sums = x.astype(FLOAT32) @ weight.astype(FLOAT32).T * np.float32(step.factor)
                if addend := step.out if step.accumulates else step.bias:
                    sums += _matrix(addend, slots[addend.slot].array)
                out[...] = sums
        else:
            _launch(emulation, step, slots, scalars)


def _matrix(rows: Rows, dense: np.ndarray) -> np.ndarray:
    return dense.reshape(-1).view(rows.dtype).reshape(rows.count, rows.columns)


def _launch(
    emulation: Emulation, launch: Launch, slots: Sequence[process.Memory], scalars: Sequence[bytes]
) -> None:
    variant, most_shared = launch.variant, target_of(emulation).block_shared_bytes
    if math.prod(launch.cluster) > 1:
        raise DeviceError(f"{variant} is launched in clusters, which the emulator lacks")
    if variant.kernel.cooperative:
        raise DeviceError(f"{variant} is cooperative, and the emulator runs one block at a time")
    if launch.shared_bytes > most_shared:
        raise wrong_value("shared_bytes", f"at most {most_shared} on this GPU", launch.shared_bytes)
    arguments = bytearray(launch.arguments)
    for at, scalar in launch.scalars:
        arguments[at : at + scalar.dtype.itemsize] = scalars[scalar.slot]
    shared = (launch.shared_bytes, most_shared, emulation.poison)
    settings = process.Settings(launch.grid, launch.block, *shared, emulation.seeds.getrandbits(64))
    pointers = {8 * word: slots[slot] for word, slot in launch.slots}
    if not (compiled := _program(variant, launch.offsets, emulation.arch)).is_file():
        _program.cache_clear()  # the cache folder has been emptied
        compiled = _program(variant, launch.offsets, emulation.arch)
    process.run(compiled, str(variant), settings, bytes(arguments), pointers)


@functools.cache
def _program(variant: Variant, offsets: tuple[int, ...], arch: int) -> Path:
    source = variant.kernel.source
    if source.archs and all(each.obstacle(arch) for each in with_fallback(source.archs)):
        archs = ", ".join(map(str, source.archs))
        raise DeviceError(f"{source} is declared for {archs}, and the emulator is sm_{arch}")
    return program.compile_kernel(source, variant.instance, offsets, arch)
