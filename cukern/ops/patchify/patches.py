"""The launch that cuts an image into patches: see cuda_src/patchify/patchify.cu."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern.geometry import ceil_div
from cukern.ops.patchify.image import MAX_CHANNELS, MOST_SHARED_BYTES, Image, Tiling, staging_pitch
from cukern.ops.patchify.resize import Resize
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import VECTOR_BYTES, Rows, per_vector
from cukern.runtime.structs import declare_struct
from cukern.runtime.target import Target
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, FLOATS, DType

Grid = tuple[int, int, int]


class Patches(NamedTuple):
    """The form of a patch, and then the grid of them."""

    side: int
    merge: int
    depth: int
    channels: int
    channels_last: bool
    steps: int
    down: int
    across: int

    @property
    def run(self) -> int:
        return self.channels if self.channels_last else self.depth * self.side**2


class Strip(NamedTuple):
    vectors: int
    team: int
    patches: int
    share: int
    frame_pitch: int
    plane_pitch: int
    line_pitch: int
    threads: int
    shared_bytes: int

    @classmethod
    def of(cls, target: Target, image: Image, patches: Patches, units: int) -> "Strip | None":
        """For patches of `units` stores each. None if not even one fits shared memory."""
        team = ceil_div(units, ceil_div(units, _MOST_THREADS))
        teams = max(_THREADS // team, 1)
        frames = min(patches.depth, image.frames)
        t, h, w = patches.steps, patches.down, patches.across
        # A long strip spreads the cost of a block's start; but every multiprocessor needs work.
        longest = min(
            _STRIP_BYTES // (frames * image.planes * patches.side**2 * image.step),
            _MOST_SHARE * teams,
            ceil_div(t * h * w, _BLOCKS_PER_PROCESSOR * target.processors),
        )
        count = ceil_div(w, ceil_div(w, max(longest, 1)))
        nbytes = count * patches.side * image.step
        line = staging_pitch(nbytes, image.line_stride)
        # A warp reads down many lines: near an odd number of vectors apart, they share few banks.
        line += VECTOR_BYTES * (1 - (line + VECTOR_BYTES // 2) // VECTOR_BYTES % 2)
        plane = staging_pitch(patches.side * line, image.plane_stride)
        frame = staging_pitch(image.planes * plane, image.frame_stride)
        if frames * frame > MOST_SHARED_BYTES:
            return None
        vectors = ceil_div(nbytes + VECTOR_BYTES - 1, VECTOR_BYTES)
        share, threads = ceil_div(count, teams), ceil_div(team * teams, WARP) * WARP
        return cls(vectors, team, count, share, frame, plane, line, threads, frames * frame)


def channels_of(means: Sequence[float], deviations: Sequence[float]) -> dict[str, Any]:
    pairs = zip(means, array.array("f", deviations), strict=True)
    return {"of": [{"mean": m, "deviation": d, "reciprocal": 1 / d} for m, d in pairs]}


def plan(
    target: Target, resize: Resize, patches: Patches, channels: dict[str, Any], out: Rows
) -> list[Launch]:
    width = next((n for n in _widths(out.dtype) if out.has_aligned_runs(n)), 0)

    def fit() -> Strip | None:
        return Strip.of(target, resize.image, patches, out.columns // width) if width else None

    strip = fit()
    if resize.down.size and not (strip and resize.image.in_vectors):
        resize.finish()
        strip = fit()
    image, t, h, w = resize.image, patches.steps, patches.down, patches.across
    if strip:
        variant = _STRIPS.variant(T=out.dtype, N=width, kResize=resize.down.size > 0)
        tiling = Tiling(ceil_div(w, strip.patches), h)
        own: dict[str, Any] = {"block": strip.threads, "shared_bytes": strip.shared_bytes}
        own |= {"table": resize.table, "filter": resize.down, "strip": strip}
    else:
        variant, team = ELEMENTS.variant(T=out.dtype), min(out.columns, _THREADS)
        tiling = Tiling(ceil_div(w, _THREADS // team), h)
        own = {"block": (team, _THREADS // team)}
    launch = variant.launch(
        grid=t * h * tiling.across,
        pixels=image.start,
        image=image,
        patches=patches,
        tiling=tiling,
        channels=channels,
        out=out,
        **own,
    )
    return [*resize.launches, launch]


def _widths(dtype: DType) -> list[int]:
    """The elements of one store. Half a vector is for such patches as 3 x 14 x 14."""
    whole = per_vector(dtype)
    return [whole] if dtype == FLOAT32 else [whole, whole // 2]


declare_struct("Channel", "float mean, deviation, reciprocal")
declare_struct("Channels", f"Channel of[{MAX_CHANNELS}]")
declare_struct(
    "Patches", "SmallDivisor side, merge, run; int depth, down, across; bool channels_last"
)
declare_struct(
    "Strip", "SmallDivisor vectors, team; int patches, share, frame_pitch, plane_pitch, line_pitch"
)
_MOST_THREADS = 512  # kMostThreads
_THREADS = 256
_STRIP_BYTES = 40_000  # leaves room for the pitches' padding
_MOST_SHARE = 16  # patches for one thread
_BLOCKS_PER_PROCESSOR = 6
_FILE = "patchify/patchify.cu"
_COMMON = (
    "const u8* pixels; Image image; Patches patches; Tiling tiling; Channels channels; Rows<T> out"
)
_STRIPS = built_in(
    _FILE,
    "patchify",
    f"{_COMMON}; Strip strip; const int* table; Filter filter",
    [v for T in FLOATS for v in combinations(T=[T], N=_widths(T), kResize=(False, True))],
    optional=("table",),
)
ELEMENTS = built_in(_FILE, "patchify_elements", _COMMON, combinations(T=FLOATS))
