"""A checkpoint as a mapping that reads each value when it is asked for."""

import functools
import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from cukern.checkpoint.entry import Arrays, Entry, Undecodable
from cukern.checkpoint.folder import open_contents
from cukern.checkpoint.pinned import Uploader
from cukern.checkpoint.shard import Stored
from cukern.checkpoint.summary import as_html, summarize
from cukern.devices import gpu_number, on_device
from cukern.errors import ArgumentValueError, CheckpointError, import_extra
from cukern.quantized import QuantizedArray
from cukern.values import Array, as_path


def load_checkpoint(path: str | os.PathLike[str], *, device: str = "cpu") -> "Checkpoint":
    """A safetensors or GGUF file, an index or a folder, for "cpu", "cuda" or "cuda:1".

    The tensors of a quantized layer become one QuantizedArray, "<layer>.weight". This checks them
    all, but reads none: each lookup reads its value anew. `dict()` keeps them. A value that cukern
    cannot decode is listed too, and looking it up raises. `.metadata` has the file's key-values.
    """
    return Checkpoint(path, device)


class Checkpoint(Mapping[str, Array | QuantizedArray]):
    def __init__(self, path: str | os.PathLike[str], device: str = "cpu") -> None:
        self.path = as_path("path", path)
        self._device, self._gpu = device, gpu_number(device)
        self.contents = open_contents(self.path)
        self.metadata: Mapping[str, Any] = MappingProxyType(self.contents.metadata)
        self.entries = dict(sorted(self.contents.entries.items()))
        decodable = {name: each for name, each in self.entries.items() if isinstance(each, Entry)}
        self.outlines = {name: entry.outline for name, entry in decodable.items()}
        if self._gpu is not None:
            self._uploader = Uploader({name: each.sources for name, each in decodable.items()})

    def __getitem__(self, name: str) -> Array | QuantizedArray:
        if self._gpu is None:
            return self.read_to_host(name)
        return on_device(self._gpu, lambda: self._read_to_gpu(name))

    def read_to_host(self, name: str) -> Array | QuantizedArray:
        sources = self.decodable(name).sources.items()
        arrays = {n: s.read() if isinstance(s, Stored) else s.copy() for n, s in sources}
        return self._filled(name, arrays)

    def decodable(self, name: str) -> Entry:
        if isinstance(entry := self.entries[name], Undecodable):
            raise entry.error(name)
        return entry

    def _read_to_gpu(self, name: str) -> Array | QuantizedArray:
        repacks = self.decodable(name).repack
        value = self._filled(name, self._uploader.upload(name))
        if repacks:
            import_extra("cupy").cuda.get_current_stream().synchronize()
        return value

    def _filled(self, name: str, arrays: Arrays) -> Array | QuantizedArray:
        entry = self.decodable(name)
        try:
            return entry.filled(arrays)
        except ArgumentValueError as error:  # a fault that only its values show
            paths = (each.file.path for each in entry.sources.values() if isinstance(each, Stored))
            raise CheckpointError(f"{[*paths][-1]}: {name}: {error}") from error

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __reduce__(self) -> tuple[Any, ...]:
        """As its path: the other process opens it again."""
        return functools.partial(load_checkpoint, device=self._device), (str(self.path),)

    def __repr__(self) -> str:
        quantized = sum(isinstance(each, QuantizedArray) for each in self.outlines.values())
        nbytes = sum(each.nbytes for each in self.entries.values())
        return (
            f"<checkpoint {str(self.path)!r}: {len(self)} tensors, {quantized} of them quantized, "
            f"{nbytes:_} bytes, for {self._device!r}>"
        )

    def _repr_html_(self) -> str:
        return as_html(summarize(self), self._device)
