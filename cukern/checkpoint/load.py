"""A checkpoint as a mapping that reads each value when it is asked for."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from cukern.checkpoint.folder import open_contents
from cukern.checkpoint.pinned import Uploader
from cukern.checkpoint.schemes import gather
from cukern.checkpoint.shard import Stored
from cukern.checkpoint.summary import as_html, summarize
from cukern.devices import gpu_number, on_device
from cukern.quantized import QuantizedArray
from cukern.values import Array, as_path


def load_checkpoint(
    path: str | os.PathLike[str], *, device: str = "cpu"
) -> Mapping[str, Array | QuantizedArray]:
    """The tensors of a safetensors file, an index or a folder, on "cpu", "cuda" or "cuda:1".

    The tensors that bitsandbytes writes for a layer become one QuantizedArray, "<layer>.weight".
    This checks them all, but reads none: each lookup reads its value anew. `dict()` keeps them.
    """
    return Checkpoint(path, device)


class Checkpoint(Mapping[str, Array | QuantizedArray]):
    def __init__(self, path: str | os.PathLike[str], device: str = "cpu") -> None:
        self.path = as_path("path", path)
        self._device, self._gpu = device, gpu_number(device)
        self.contents = open_contents(self.path)
        self.entries = gather(self.contents.tensors)
        self.outlines = {name: entry.outline for name, entry in self.entries.items()}
        if self._gpu is not None:
            self._uploader = Uploader({name: each.sources for name, each in self.entries.items()})

    def __getitem__(self, name: str) -> Array | QuantizedArray:
        if self._gpu is None:
            return self.read_to_host(name)
        return self.entries[name].filled(on_device(self._gpu, lambda: self._uploader.upload(name)))

    def read_to_host(self, name: str) -> Array | QuantizedArray:
        entry = self.entries[name]
        return entry.filled(
            {
                part: source.read() if isinstance(source, Stored) else source.copy()
                for part, source in entry.sources.items()
            }
        )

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
        outlines = self.outlines.values()
        quantized = sum(isinstance(each, QuantizedArray) for each in outlines)
        return (
            f"<checkpoint {str(self.path)!r}: {len(self)} tensors, {quantized} of them quantized, "
            f"{sum(each.nbytes for each in outlines):_} bytes, for {self._device!r}>"
        )

    def _repr_html_(self) -> str:
        return as_html(summarize(self), self._device)
