"""One safetensors file: where its tensors lie, and writing one a tensor at a time.

safetensors checks every header, those written here too. The bytes move here, since the library
cannot read into pinned memory, and writes only what is all in memory at once.
"""

import json
import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import safetensors

from cukern.checkpoint import foreign
from cukern.checkpoint.files import File
from cukern.errors import CheckpointError, CukernError
from cukern.geometry import array_shape
from cukern.values import BFLOAT16, E8M0, FLOAT8S, UINT8, DType, Shape, one_of

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype(np.complex64),
    **{f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    **{f"F8_{kind}": dtype for kind, dtype in {**FLOAT8S, "E8M0": E8M0}.items()},
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # NumPy has no dtype of less than a byte
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<Q")
_COPIED_BYTES = 2**23
MAX_ENTRY_BYTES = 90 * 10**6
"""Of a header's entries together. safetensors reads no header above 100 MB."""


class Stored(NamedTuple):
    """A tensor in a file."""

    file: File
    offset: int
    shape: Shape
    dtype: DType
    packed_dtype: str | None = None
    """The file's name for a dtype that NumPy lacks. The shape and dtype are then of its bytes."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def as_bytes(self) -> "Stored":
        return self._replace(shape=(self.nbytes,), dtype=UINT8)

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self.file.read_into(bytes_of(array), self.offset)
        return array

    def outline(self) -> np.ndarray:
        """An array of this shape and dtype that takes no memory."""
        return np.ndarray(self.shape, self.dtype, bytes(8), strides=(0,) * len(self.shape))


class Shard(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def bytes_of(dense: np.ndarray) -> memoryview:
    return dense.reshape(-1).view(UINT8).data


def open_shard(path: Path) -> Shard:
    file = File(path)
    start = file.read(64)
    try:
        with safetensors.safe_open(path, framework="numpy") as header:
            slices = {name: header.get_slice(name) for name in header.offset_keys()}
            entries = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
            metadata = header.metadata() or {}
        same = os.path.samestat(file.status, path.stat())
    except (safetensors.SafetensorError, OSError) as error:
        if kind := foreign.by_start(start) or foreign.by_suffix(path):
            raise CheckpointError(f"{path}: this is {kind}") from None
        kind = "GGUF" if path.suffix == ".gguf" else "safetensors"
        raise CheckpointError(
            f"{path}: not a whole, readable {kind} file ({_first_fault(file) or error})"
        ) from error
    if not same:
        raise CheckpointError(f"{path}: it was replaced as it was opened. Load it again")

    # The library has checked that, in this order, the tensors fill the rest of the file exactly.
    tensors, offset = {}, _LENGTH.size + _LENGTH.unpack_from(start)[0]
    for name, (code, shape) in entries.items():
        try:
            shape = array_shape("shape", shape)
            if code in _PACKED_BITS:
                nbytes = math.prod(shape) * _PACKED_BITS[code] // 8
                tensors[name] = Stored(file, offset, (nbytes,), UINT8, code)
            else:
                tensors[name] = Stored(file, offset, shape, DTYPES[one_of("dtype", code, DTYPES)])
        except CukernError as error:
            raise CheckpointError(f"{path}: {name}: {error}") from error
        offset += tensors[name].nbytes
    return Shard(tensors, metadata)


def _first_fault(file: File) -> str | None:
    """For a file that the library has refused without naming a tensor: the one at fault."""
    try:
        end = _LENGTH.size + _LENGTH.unpack(file.read(_LENGTH.size))[0]
        header = json.loads(file.read(min(end, 2**24))[_LENGTH.size :])
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            first, last = entry["data_offsets"]
            shape, dtype = array_shape("shape", entry["shape"]), DTYPES[entry["dtype"]]
            if last - first != Stored(file, first, shape, dtype).nbytes:
                return f"{name}: {last - first} bytes do not make {dtype} of shape {shape}"
            if end + last > file.size:
                return f"{name}: the file is cut off {end + last - file.size} bytes before its end"
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        pass
    except struct.error:
        return f"it has only {file.size} bytes"
    return None


class ShardWriter:
    """Takes tensors as they come. They wait in `spool`, since the header must come before them."""

    def __init__(self, spool: BinaryIO) -> None:
        self._spool = spool
        self._waiting: dict[str, tuple[DType, Shape, int, int]] = {}
        self._nbytes = self._entry_bytes = 0
        self._metadata: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def has_room(self, tensors: Mapping[str, np.ndarray], most_bytes: int) -> bool:
        nbytes = self._nbytes + sum(each.nbytes for each in tensors.values())
        entry_bytes = self._entry_bytes + sum(map(_entry_bytes, tensors, tensors.values()))
        return nbytes <= most_bytes and entry_bytes <= MAX_ENTRY_BYTES

    def add(self, name: str, dense: np.ndarray) -> None:
        self._waiting[name] = (dense.dtype, dense.shape, self._nbytes, dense.nbytes)
        self._spool.write(bytes_of(dense))
        self._nbytes += dense.nbytes
        self._entry_bytes += _entry_bytes(name, dense)

    def describe(self, metadata: Mapping[str, str]) -> None:
        """Adds metadata that is for the present file alone."""
        self._metadata |= metadata
        self._entry_bytes += len(json.dumps(metadata)) if metadata else 0

    def finish(self, path: Path, metadata: Mapping[str, str]) -> None:
        """Write the file, and start on a new one."""
        # The widest dtypes go first, so that every tensor is aligned for readers that map the file.
        order = sorted(self._waiting.items(), key=lambda item: (-item[1][0].itemsize, item[0]))
        header: dict[str, object] = {
            "__metadata__": dict(sorted({**metadata, **self._metadata}.items()))
        }
        end = 0
        for name, (dtype, shape, _, size) in order:
            header[name] = {
                "dtype": _CODES[dtype],
                "shape": shape,
                "data_offsets": (end, end + size),
            }
            end += size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with path.open("xb") as file:
            file.write(_LENGTH.pack(len(text)) + text)
            for _, (_, _, start, size) in order:
                self._spool.seek(start)
                for done in range(0, size, _COPIED_BYTES):
                    file.write(self._spool.read(min(_COPIED_BYTES, size - done)))
            file.flush()
            os.fsync(file.fileno())
        self._spool.seek(0)
        self._waiting, self._metadata, self._nbytes, self._entry_bytes = {}, {}, 0, 0


def _entry_bytes(name: str, array: np.ndarray) -> int:
    """At most, in a header: 80 cover the keys, the dtype and the offsets."""
    return len(json.dumps(name)) + len(str(array.shape)) + 80
