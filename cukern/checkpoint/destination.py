"""Where a conversion may write."""

import os
from pathlib import Path

from cukern.checkpoint.folder import ADAPTER, SUFFIX, USUAL_NAMES, Contents, index_of, stem_of
from cukern.checkpoint.save import file_for
from cukern.checkpoint.staging import shards_of
from cukern.errors import CheckpointError


class Destination:
    def __init__(self, path: Path, source: Contents, overwrite: bool) -> None:
        self._path, self._source, self._overwrite = path, source, overwrite
        usual = USUAL_NAMES[source.entry.name.startswith("diffusion_")]
        self.file = file_for(path, ADAPTER + SUFFIX if stem_of(source.entry) == ADAPTER else usual)
        self.is_folder = self.file.parent == path
        self.require_free()

    def require_free(self) -> None:
        taken = [path for path in (self.file, index_of(self.file)) if os.path.lexists(path)]
        replaced = {_place(path) for path in (*taken, *shards_of(self.file))}
        read = [self._source.entry, *self._source.files]
        if self._is_the_model() or replaced & {*map(_place, read), *map(Path.resolve, read)}:
            raise CheckpointError(f"{self._path}: this is the source. Name another place")
        if os.path.isdir(self._path):
            taken += [path for path in self._path.glob("*") if path.suffix != ".partial"]
        if taken and not self._overwrite:
            raise CheckpointError(f"{taken[0]}: it exists. Name another place, or add --overwrite")

    def _is_the_model(self) -> bool:
        folder = self._source.entry.parent
        return self._source.of_a_model and os.path.isdir(self._path) and self._path.samefile(folder)


def _place(path: Path) -> Path:
    """Where its name is, even if that is a link."""
    return Path(os.path.realpath(path.parent), path.name)
