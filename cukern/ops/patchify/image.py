"""Frames of bytes as the kernels address them: see cuda_src/patchify/image.cuh."""

from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.runtime.layout import VECTOR_BYTES, Layout, Rows
from cukern.runtime.op import Scratch
from cukern.runtime.structs import declare_struct
from cukern.values import UINT8

MAX_CHANNELS = 64  # kMaxChannels
MOST_SHARED_BYTES = 48 * 1024  # what every GPU gives a block

declare_struct(
    "Image",
    """i64 origin, frame_stride, plane_stride, line_stride, low, high; SmallDivisor planes;
    int frames, height, line_bytes, step, first_channel, channel_step""",
)
declare_struct("Tiling", "SmallDivisor across, down")


class Image(NamedTuple):
    start: Rows
    low: int
    high: int
    frames: int
    planes: int
    height: int
    width: int
    channels: int
    """In each plane."""
    frame_stride: int
    plane_stride: int
    line_stride: int
    step: int
    channel_step: int = 0
    origin: int = 0
    """Where the first line begins, from `start`."""

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "Image | None":
        """(frames, H, W, C) or (H, W, C), unless its lines run backwards or are mostly gaps."""
        frames, height, width, channels = (1, *layout.shape)[-4:]
        frame, line, step, channel = (0, *layout.strides)[-4:]
        step, channel = step if width > 1 else channels, channel if channels > 1 else 0
        if not 0 < step <= min(max(2 * channels, 4), MAX_CHANNELS):  # a line's bytes fit int32
            return None
        array = layout.start(slot), *layout.span, frames
        if abs(channel) * (channels - 1) >= step:
            return cls(*array, channels, height, width, 1, frame, channel, line, step)
        image = cls(*array, 1, height, width, channels, frame, 0, line, step, channel)
        return image._replace(origin=-image.first_channel)

    @property
    def first_channel(self) -> int:
        """Where it lies in a pixel."""
        return max(0, -self.channel_step) * (self.channels - 1)

    @property
    def line_bytes(self) -> int:
        return (self.width - 1) * self.step + abs(self.channel_step) * (self.channels - 1) + 1

    @property
    def in_vectors(self) -> bool:
        """Whether each line may be read as whole, aligned vectors."""
        edges = (self.start.phase + self.origin, self.start.phase + self.high)
        strides = (self.frame_stride, self.plane_stride, self.line_stride)
        return not any(each % VECTOR_BYTES for each in (*edges, *strides))

    def anew(self, scratch: Scratch, band: int = 1) -> tuple["Image", Rows]:
        """Room for an image of this form; and its lines, as whole vectors in whole bands."""
        pitch = ceil_div(self.line_bytes, VECTOR_BYTES) * VECTOR_BYTES
        height = ceil_div(self.height, band) * band
        lines = scratch((self.frames * self.planes * height, pitch), UINT8)
        image = self._replace(start=lines, low=0, high=lines.size, origin=0, line_stride=pitch)
        plane = height * pitch
        return image._replace(frame_stride=self.planes * plane, plane_stride=plane), lines


class Tiling(NamedTuple):
    across: int
    down: int


def staging_pitch(nbytes: int, stride: int) -> int:
    """For `stage_lines`: the least that holds `nbytes` at any phase, and has that of `stride`."""
    room = nbytes + VECTOR_BYTES - 1
    return room + (stride - room) % VECTOR_BYTES
