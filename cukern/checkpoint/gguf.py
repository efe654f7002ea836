"""GGUF files, read from their headers.

The gguf package would make a NumPy array for each token of a vocabulary, which takes seconds, and
it sets no limits on what a file may claim.
"""

import math
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cukern.checkpoint.entry import Entries, Entry, Undecodable
from cukern.checkpoint.files import File
from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError, CukernError, wrong_value
from cukern.geometry import MAX_AXES, array_shape, integer
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.gguf import TYPES
from cukern.values import FLOAT32, UINT8, Shape

MAGIC, SUFFIX = b"GGUF", ".gguf"
SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
MAX_HEADER_BYTES = 2**26
"""A vocabulary of 260,000 tokens and its merges take a quarter of it."""
MAX_ITEMS = 2**16
"""Of keys, of tensors, and of arrays inside arrays, in one file."""
MAX_DEPTH = 8

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""The other types of values, as `struct` names them."""
_PLAIN = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8", 30: "bfloat16"}
_OTHERS = {9: "Q8_1", 15: "Q8_K", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0", 29: "IQ1_M"}
_OTHERS |= {16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"}


class Model(NamedTuple):
    files: list[Path]
    entries: Entries
    metadata: dict[str, Any]


def is_gguf(path: Path) -> bool:
    return File(path).read(len(MAGIC)) == MAGIC


def is_first_file(name: str) -> bool:
    """Whether it is the name of a whole model, or of the first file of a split one."""
    return int(match[2]) == 1 if (match := SPLIT.fullmatch(name)) else name.endswith(SUFFIX)


def open_model(path: Path) -> Model:
    """The file; or if it is one of a split model, all of them, with the first one's keys."""
    named = _open_file(path)
    count = named.metadata.get("split.count", 0)
    if type(count) is int and count in (0, 1):
        return named
    match = SPLIT.fullmatch(path.name)
    if not match or type(count) is not int or int(match[3]) != count:
        expected = "a name like NAME-00001-of-00003.gguf, with its split.count"
        raise CheckpointError(f"{path}: expected {expected}, which is {count!r:.40}")

    whole = Model([], {}, {})
    for number in range(count):
        file = path.with_name(f"{match[1]}-{number + 1:05}-of-{count:05}{SUFFIX}")
        split = named if file == path else _open_file(file)
        whole.metadata.update({} if number else split.metadata)
        _require_key(file, split.metadata, "split.no", number)
        _require_key(file, split.metadata, "split.count", count)
        for name in sorted(split.entries.keys() & whole.entries.keys()):
            raise CheckpointError(f"{file}: {name}: an earlier file has it too")
        whole.files.append(file)
        whole.entries.update(split.entries)
    _require_key(whole.files[0], whole.metadata, "split.tensors.count", len(whole.entries))
    return whole


def _require_key(path: Path, metadata: dict[str, Any], key: str, expected: int) -> None:
    if type(found := metadata.get(key)) is not int or found != expected:
        raise CheckpointError(f"{path}: {key}: expected {expected}, got {found!r:.40}")


class _Tensor(NamedTuple):
    offset: int
    name: str
    shape: Shape
    type: int


def _open_file(path: Path) -> Model:
    file = File(path)
    try:
        with file.buffered() as stream:
            header = _Header(stream, file.size)
            metadata, tensors = header.read()
        alignment = integer("general.alignment", metadata.get("general.alignment", 32), 1, 2**32)
    except OSError as error:
        raise CheckpointError(f"{path}: cannot read it ({error.strerror})") from error
    except CukernError as error:
        raise CheckpointError(f"{path}: not a whole, readable GGUF file ({error})") from error

    # A tensor must end before the next one starts, so that no byte is loaded twice.
    start, entries = header.position + -header.position % alignment, Entries()
    tensors.sort(key=lambda each: (each.offset, math.prod(each.shape)))
    ends = [*(start + each.offset for each in tensors[1:]), file.size]
    for tensor, end in zip(tensors, ends, strict=False):
        try:
            if tensor.name in entries:
                raise CheckpointError("the file has it twice")
            entries[tensor.name] = _entry(file, tensor._replace(offset=start + tensor.offset), end)
        except CukernError as error:
            raise CheckpointError(f"{path}: {tensor.name}: {error}") from error
    return Model([path], entries, metadata)


def _entry(file: File, tensor: _Tensor, end: int) -> Entry | Undecodable:
    offset, _, shape, number = tensor
    if number in _PLAIN:
        stored = Stored(file, offset, shape, np.dtype(_PLAIN[number]))
        entry = Entry.plain(stored)
    elif format := TYPES.get(number):
        spec = format.spec(shape, 0)
        stored = Stored(file, offset, (spec.parts["codes"].size,), UINT8)
        outline = QuantizedArray.assemble(spec, FLOAT32, {"codes": stored.outline()})
        entry = Entry(outline, {"codes": stored})
    else:
        cause = f"its GGUF type is {_OTHERS.get(number, number)}, which cukern does not decode"
        return Undecodable(file.path, cause, shape, max(min(end, file.size) - offset, 0))
    if stored.nbytes and (excess := offset + stored.nbytes - file.size) > 0:
        raise CheckpointError(f"the file is cut off {excess} bytes before its end")
    if stored.nbytes and offset + stored.nbytes > end:
        raise CheckpointError("it overlaps the next tensor")
    return entry


class _Header:
    """Each count is checked against the bytes that are left before anything is made for it."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._read, self._size = stream.read, size
        self._end, self._inner_arrays = min(size, MAX_HEADER_BYTES), 0
        self.position = 0

    def read(self) -> tuple[dict[str, Any], list[_Tensor]]:
        if self._bytes(len(MAGIC)) != MAGIC:
            raise CheckpointError(f"it does not start with {MAGIC.decode()}")
        if (version := self._number("I")) not in (2, 3):
            found = "a big-endian file" if version in (2 << 24, 3 << 24) else version
            raise wrong_value("version", "2 or 3, little-endian", found)
        counts = {what: self._number("Q") for what in ("tensors", "keys")}
        tensors, keys = (integer(f"the count of {w}", n, 0, MAX_ITEMS) for w, n in counts.items())
        metadata: dict[str, Any] = {}
        for _ in range(keys):
            if (key := self._name()) in metadata:
                raise CheckpointError(f"it has the key {key:.200} twice")
            metadata[key] = self._value(self._number("I"))
        return metadata, [self._tensor() for _ in range(tensors)]

    def _tensor(self) -> _Tensor:
        name = self._name()
        rank = integer(f"the rank of {name:.200}", self._number("I"), 0, MAX_AXES)
        shape = array_shape(f"{name:.200}", [self._number("Q") for _ in range(rank)][::-1])
        number = self._number("I")
        return _Tensor(self._number("Q"), name, shape, number)

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            return self._number(self._code(kind))
        kind, count = self._number("I"), self._number("Q")
        if kind == _STRING:
            return self._strings(count)
        if kind != _ARRAY:
            dtype = np.dtype("<" + self._code(kind))
            return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)
        self._inner_arrays += count
        integer("the count of arrays in arrays", self._inner_arrays, 0, MAX_ITEMS)
        integer("the depth of arrays", depth + 1, 0, MAX_DEPTH)
        return [self._value(_ARRAY, depth + 1) for _ in range(count)]

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise wrong_value("the type of a value", "0 to 12", kind)
        return _NUMBERS[kind]

    def _name(self) -> str:
        """With any bytes that are not UTF-8 spelt out, so that it can be printed and saved."""
        return self._bytes(self._number("Q")).decode(errors="backslashreplace")

    def _strings(self, count: int) -> list[str]:
        """A token may be part of a character. This loop is most of the time of opening a file."""
        self._claim(8 * count)
        read, strings, room = self._read, [], self._end - self.position
        for _ in range(count):
            if (room := room - (size := int.from_bytes(read(8), "little"))) < 0:
                self._claim(self._end)
            strings.append(read(size).decode(errors="surrogateescape"))
        self.position = self._end - room
        return strings

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._bytes(struct.calcsize("<" + code)))[0]

    def _bytes(self, count: int) -> bytes:
        self._claim(count)
        if len(data := self._read(count)) < count:
            raise CheckpointError("it has changed since it was opened")
        return data

    def _claim(self, count: int) -> None:
        self.position += count
        if self.position > self._end:
            limit = "the file" if self._end == self._size else f"the limit of {self._end} bytes"
            raise CheckpointError(f"its header runs past the end of {limit}")
