"""From files to a GPU. Threads read into pinned memory while what they read before is uploaded."""

import collections
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from cukern.checkpoint.shard import Stored, bytes_of
from cukern.errors import import_extra
from cukern.geometry import ceil_div
from cukern.values import Array

# One thread copies from the page cache at a fraction of the bus's speed. Pieces of a megabyte or
# two would spend their time being handed from thread to thread.
_READERS = 8
PIECE_BYTES = 2**22
_PIECES_AHEAD = 12
_ALIGNMENT = 256  # as cudaMalloc's

Sources = Mapping[str, Stored | np.ndarray]


class _Block(NamedTuple):
    """The parts of one value as they will lie in one allocation, so that one copy takes several."""

    parts: dict[str, tuple[int, Stored | np.ndarray]]
    nbytes: int

    @classmethod
    def of(cls, sources: Sources) -> "_Block":
        parts, end = {}, 0
        for name, source in sources.items():
            start = ceil_div(end, _ALIGNMENT) * _ALIGNMENT
            parts[name], end = (start, source), start + source.nbytes
        return cls(parts, end)

    def read_into(self, piece: memoryview, at: int) -> None:
        for start, source in self.parts.values():
            first, last = max(start, at), min(start + source.nbytes, at + len(piece))
            if first >= last:
                continue
            if isinstance(source, Stored):
                source.file.read_into(piece[first - at : last - at], source.offset + first - start)
            else:
                piece[first - at : last - at] = bytes_of(source)[first - start : last - start]


class Uploader:
    """Gives values by name. While they are asked for in order, it reads on into the next ones."""

    def __init__(self, values: Mapping[str, Sources]) -> None:
        self._numbers = {name: number for number, name in enumerate(values)}
        self._blocks = [_Block.of(sources) for sources in values.values()]
        self._readers = ThreadPoolExecutor(_READERS)
        self._lock = threading.Lock()
        self._expected: int | None = None
        self._ahead: collections.deque[tuple[Future[None], Any]] = collections.deque()
        self._unread = (0, 0)  # a block's number, and a byte in it

    def upload(self, name: str) -> dict[str, Array]:
        """The parts on the current GPU, complete on return."""
        cupy = import_extra("cupy")
        number = self._numbers[name]
        block = self._blocks[number]
        memory = cupy.cuda.alloc(block.nbytes)
        with self._lock:
            in_order, self._expected = number == self._expected, None
            if not in_order:
                self._ahead.clear()
                self._unread = (number, 0)
            self._send(cupy.cuda, memory, block, len(self._blocks) if in_order else number + 1)
            self._expected = number + 1
        return {
            part: cupy.ndarray(source.shape, source.dtype, memory + start)
            for part, (start, source) in block.parts.items()
        }

    def _send(self, cuda: Any, memory: Any, block: _Block, horizon: int) -> None:
        # On the current stream, because earlier work there may still be using this very memory.
        stream = cuda.get_current_stream()
        sending = None  # must not go back to CuPy's pool before it has been copied
        try:
            for at in range(0, block.nbytes, PIECE_BYTES):
                self._read_ahead(cuda, horizon)
                read, piece = self._ahead.popleft()
                read.result()
                if sending is not None:
                    stream.synchronize()
                sending, size = piece, min(PIECE_BYTES, block.nbytes - at)
                (memory + at).copy_from_host_async(sending.ptr, size, stream)
        finally:
            stream.synchronize()

    def _read_ahead(self, cuda: Any, horizon: int) -> None:
        """Start on more pieces, of the blocks before number `horizon`."""
        number, at = self._unread
        while number < horizon and len(self._ahead) < _PIECES_AHEAD:
            block = self._blocks[number]
            if size := min(PIECE_BYTES, block.nbytes - at):
                piece = cuda.alloc_pinned_memory(size)
                view = memoryview(piece).cast("B")[:size]  # keeps the piece while it is read into
                self._ahead.append((self._readers.submit(block.read_into, view, at), piece))
            number, at = (number, at + size) if at + size < block.nbytes else (number + 1, 0)
        self._unread = (number, at)
