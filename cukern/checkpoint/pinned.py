"""From files to a GPU. Threads read into pinned memory while what they read before is uploaded."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern.checkpoint.readers import Read
from cukern.checkpoint.shard import Stored, bytes_of
from cukern.devices import allocatable
from cukern.errors import import_extra
from cukern.values import Array

PIECE_BYTES = 2**22  # a megabyte or two would spend its time being handed from thread to thread
_PIECES_AHEAD = 12

Sources = Mapping[str, Stored | np.ndarray]


class _Block(NamedTuple):
    """The parts of one value end to end, so that small ones share a piece of pinned memory."""

    sources: Sources
    nbytes: int

    def spans(self, at: int, size: int) -> Iterator[tuple[str, int, slice]]:
        """For each part in the piece at `at`: its name, its first byte there, and its place."""
        start = -at
        for name, source in self.sources.items():
            first, last = max(start, 0), min(start + source.nbytes, size)
            if first < last:
                yield name, first - start, slice(first, last)
            start += source.nbytes

    def read_into(self, piece: memoryview, at: int) -> None:
        for name, offset, place in self.spans(at, len(piece)):
            if isinstance(source := self.sources[name], Stored):
                source.file.read_into(piece[place], source.offset + offset)
            else:
                piece[place] = bytes_of(source)[offset : offset + place.stop - place.start]


class _ReadAhead:
    """The pieces of the blocks from number `first` on, in order."""

    def __init__(self, blocks: Sequence[_Block], first: int) -> None:
        self._blocks = blocks
        self._started = collections.deque[tuple[Read, Any]]()
        self._unread = (first, 0)  # a block's number, and a byte in it

    def next_piece(self, cuda: Any, horizon: int) -> Any:
        """Also starts on later ones, of the blocks before number `horizon`."""
        number, at = self._unread
        while number < horizon and len(self._started) < _PIECES_AHEAD:
            block = self._blocks[number]
            if size := min(PIECE_BYTES, block.nbytes - at):
                piece = cuda.alloc_pinned_memory(size)
                view = memoryview(piece).cast("B")[:size]  # keeps the piece while it is read into
                self._started.append((Read(functools.partial(block.read_into, view, at)), piece))
            number, at = (number, at + size) if at + size < block.nbytes else (number + 1, 0)
        self._unread = (number, at)
        read, piece = self._started.popleft()
        read.wait()
        return piece


class Uploader:
    """Gives values by name. While they are asked for in order, it reads on into the next ones."""

    def __init__(self, values: Mapping[str, Sources]) -> None:
        self._numbers = {name: number for number, name in enumerate(values)}
        self._blocks = [
            _Block(sources, sum(each.nbytes for each in sources.values()))
            for sources in values.values()
        ]
        # A lookup takes the read-ahead for itself, and puts it back only when it has succeeded. So
        # threads need no lock, and an interrupt leaves nothing half done.
        self._expected: dict[int, _ReadAhead] = {}

    def upload(self, name: str) -> dict[str, Array]:
        """The parts on the current GPU, complete on return. Each can be freed by itself."""
        cupy, number = import_extra("cupy"), self._numbers[name]
        block, pieces = self._blocks[number], self._expected.pop(number, None)
        horizon = len(self._blocks) if pieces else number + 1
        pieces = pieces or _ReadAhead(self._blocks, number)
        parts = {
            part: cupy.empty(each.shape, allocatable(each.dtype)).view(each.dtype)
            for part, each in block.sources.items()
        }
        # On the current stream, because earlier work there may still be using this very memory.
        stream = cupy.cuda.get_current_stream()
        sending = None  # must not go back to CuPy's pool before it has been copied
        for at in range(0, block.nbytes, PIECE_BYTES):
            piece = pieces.next_piece(cupy.cuda, horizon)
            if sending is not None:
                stream.synchronize()
            sending = piece
            for part, offset, place in block.spans(at, PIECE_BYTES):
                target, size = parts[part].data + offset, place.stop - place.start
                target.copy_from_host_async(sending.ptr + place.start, size, stream)
        stream.synchronize()
        self._expected = {number + 1: pieces}
        return parts
