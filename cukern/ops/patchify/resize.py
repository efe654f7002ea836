"""The launches that resize an image: see cuda_src/patchify/resize.cu."""

from typing import NamedTuple

import numpy as np

from cukern.geometry import ceil_div
from cukern.ops.patchify.image import MOST_SHARED_BYTES, Image, Tiling, staging_pitch
from cukern.reference.resize import height_first
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import VECTOR_BYTES, Rows
from cukern.runtime.op import Scratch
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP


class Filter(NamedTuple):
    """One pass of the resize. A size of 0 means no pass."""

    offset: int = 0
    source: int = 0
    size: int = 0
    taps: int = 0

    @classmethod
    def of(cls, source: int, size: int, offset: int) -> "Filter":
        if source == size:
            return cls(offset)
        # The cubic is four pixels wide, of the coarser image. Rounding can add one to a window,
        # but only one so far out that its weight is zero.
        return cls(offset, source, size, min(ceil_div(4 * max(source, size), size), source))

    @property
    def end(self) -> int:
        return self.offset + self.size * (self.taps + 1)


class Resize:
    """A plan that stops short of a last vertical pass, which the next kernel may do instead."""

    def __init__(
        self, image: Image, size: tuple[int, int], release: tuple[int, ...], scratch: Scratch
    ) -> None:
        self.launches: list[Launch] = []
        self.image = image
        """As the launches leave it."""
        across = Filter.of(image.width, size[1], 0)
        self.down = Filter.of(image.height, size[0], across.end)
        """The vertical pass, while it is still to do."""
        self.table: Rows | None = None
        self._scratch = scratch
        if across.size or self.down.size:
            self._weigh(across)
        if across.size:
            if height_first((image.height, image.width), size, release):
                self.finish()
            self._pass_across(across)

    def finish(self) -> None:
        """Plan the vertical pass, if there is one."""
        image, filter = self.image, self.down
        if not filter.size:
            return
        self.image, lines = image._replace(height=filter.size).anew(self._scratch)
        self.down, block = Filter(), (WARP, _THREADS // WARP)
        tiling = Tiling(
            ceil_div(lines.columns, WARP * VECTOR_BYTES), ceil_div(filter.size, block[1])
        )
        launch = _DOWN.variant().launch(
            grid=image.frames * image.planes * tiling.down * tiling.across,
            block=block,
            pixels=image.start,
            image=image,
            table=self.table,
            filter=filter,
            tiling=tiling,
            out=lines,
        )
        self.launches.append(launch)

    def _weigh(self, across: Filter) -> None:
        self.table = self._scratch((self.down.end,), np.dtype(np.int32))
        launch = _WEIGHTS.variant().launch(
            grid=(ceil_div(max(across.size, self.down.size), WARP), 2),
            block=(WARP, min(max(across.taps, self.down.taps), _THREADS // WARP)),
            table=self.table,
            across=across,
            down=self.down,
        )
        self.launches.append(launch)

    def _pass_across(self, filter: Filter) -> None:
        image = self.image
        between = ceil_div(_THREADS - 1, image.channels)  # from a block's first pixel to its last
        reach = ceil_div(between * filter.source, filter.size) + 1 + filter.taps
        pitch = staging_pitch(min(reach, filter.source) * image.step, image.line_stride)
        band = 2 * _LINES if pitch <= 1024 else _LINES  # so that several blocks fit at once
        shared_bytes = pitch * band + VECTOR_BYTES
        staged = shared_bytes <= MOST_SHARED_BYTES

        channel_step = min(image.channels - 1, 1)
        packed = image._replace(width=filter.size, step=image.channels, channel_step=channel_step)
        self.image, lines = packed.anew(self._scratch, band)
        tiling = Tiling(ceil_div(lines.columns, _THREADS), ceil_div(image.height, band))
        launch = _ACROSS.variant(kStaged=staged).launch(
            grid=image.frames * image.planes * tiling.down * tiling.across,
            block=_THREADS,
            shared_bytes=shared_bytes * staged,
            pixels=image.start,
            image=image,
            table=self.table,
            filter=filter,
            tiling=tiling,
            channels=image.channels,
            band=band,
            pitch=pitch * staged,
            out=lines,
        )
        self.launches.append(launch)


declare_struct("Filter", "i64 offset; int source, size, taps")
_THREADS, _LINES = 256, 16  # kThreads, kLines
_FILE = "patchify/resize.cu"
_PASS = "const u8* pixels; Image image; const int* table; Filter filter; Tiling tiling"
_WEIGHTS = built_in(_FILE, "bicubic_weights", "int* table; Filter across, down")
_ACROSS = built_in(
    _FILE,
    "resize_across",
    f"{_PASS}; SmallDivisor channels; int band, pitch; Rows<u8> out",
    combinations(kStaged=(True, False)),
)
_DOWN = built_in(_FILE, "resize_down", f"{_PASS}; Rows<u8> out")
