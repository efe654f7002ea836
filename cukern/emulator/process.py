"""One launch, in a process of its own: whatever a kernel does, Python goes on and Ctrl-C works."""

import ctypes
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cukern.emulator.program import FAULT_STATUS, FOLDER, GLOBAL_MEMORY, tool
from cukern.errors import CACHE_CURE, BuildError, KernelFault

_BETWEEN, _READ, _WRITE = 1, 2, 3  # Rights
_GAP = 2**26  # between arrays, so that an overrun of one does not land in the next
_VECTOR_BYTES = 16


class Memory(NamedTuple):
    """An array that a kernel is given."""

    name: str
    array: np.ndarray
    writable: bool


class Settings(NamedTuple):
    """The members of `Launch` in runtime/launch.h, as far as the caller knows them."""

    grid: Sequence[int]
    block: Sequence[int]
    dynamic_bytes: int
    most_shared_bytes: int
    shared_poison: int
    seed: int


def run(
    program: Path, name: str, settings: Settings, arguments: bytes, pointers: Mapping[int, Memory]
) -> None:
    """`pointers` has the arrays, by where their addresses go in `arguments`.

    They are copied to a sparse file and back, each with its strides and its place in a vector.
    """
    starts, size = dict[tuple[int, int], int](), _GAP
    for low, high in dict.fromkeys(byte_bounds(each.array) for each in pointers.values()):
        starts[low, high] = size + low % _VECTOR_BYTES  # an output that is an input stays one
        size += ((high - low) // _GAP + 2) * _GAP

    def start_of(array: np.ndarray) -> int:
        return starts[byte_bounds(array)] + int(array.ctypes.data) - byte_bounds(array)[0]

    filled = bytearray(arguments)
    for at, each in pointers.items():
        struct.pack_into("Q", filled, at, GLOBAL_MEMORY + start_of(each.array))
    header = struct.pack("11Q", *settings.grid, *settings.block, *settings[2:], size) + filled

    with tempfile.TemporaryFile() as file:
        memory = np.memmap(file, np.uint8, "w+", shape=2 * size)
        memory[: len(header)] = np.frombuffer(header, np.uint8)
        memory[size : size + len(header)] = _READ

        def view(array: np.ndarray, dtype: np.dtype, shift: int = 0) -> np.ndarray:
            return np.ndarray(array.shape, dtype, memory, start_of(array) + shift, array.strides)

        for (low, high), start in starts.items():
            ctypes.memmove(memory.ctypes.data + start, low, high - low)
            memory[size + start :][: high - low] = _BETWEEN
        for _, array, writable in sorted(pointers.values(), key=lambda each: each.writable):
            rights = bytes([_WRITE if writable else _READ]) * array.itemsize
            view(array, np.dtype((np.void, array.itemsize)), size)[...] = rights
        try:
            done = subprocess.run(program, stdin=file, capture_output=True)
        except OSError as error:
            raise BuildError(f"{name} did not start: {error}. {CACHE_CURE}") from error
        sys.stdout.write(done.stdout.decode(errors="replace"))
        if done.returncode:
            placed = {starts[byte_bounds(each.array)]: each for each in pointers.values()}
            raise _fault(program, name, done, placed)
        for _, array, writable in pointers.values():
            if writable:
                array[...] = view(array, array.dtype)


def _fault(
    program: Path, name: str, done: subprocess.CompletedProcess[bytes], arrays: Mapping[int, Memory]
) -> KernelFault:
    printed = done.stderr.decode(errors="replace")
    if done.returncode != FAULT_STATUS:
        return KernelFault(f"{name} ended with status {done.returncode}. {printed}".strip())
    what, thread, address, callers = printed.rsplit("\n", 3)
    for start, (operand, array, _) in arrays.items():
        (low, high), at = byte_bounds(array), int(address) - GLOBAL_MEMORY - start
        if -_GAP // 2 <= at < high - low + _GAP // 2:
            what += f", at byte {at} of {operand}, which spans {high - low}"
    lines = tool("addr2line", "--inlines", "--exe", program, *callers.split())
    # addr2line puts a folder even before the <name> of a source that is a string.
    places = re.findall(r"^(?:.*/(?=<))?([^?].*:[1-9]\d*)", lines, re.MULTILINE)
    own = [f"\n  at {each}" for each in places if not each.startswith((str(FOLDER), "/usr/inc"))]
    error = KernelFault(f"{name}: in {thread} {what}{''.join(own[:6])}")
    error.fault = "bounds" if "outside" in what else "crash"
    return error
