"""A call of attention as its kernels take it: see cuda_src/attention/problem.cuh."""

import math
from typing import NamedTuple

from cukern.geometry import ceil_div
from cukern.runtime.heads import Heads, Indexes, Pages, steps_of
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.structs import Pointer, declare_struct

_FARTHEST = 2**29  # kFarthest
_BAND_BYTES = 16 * 2**20
_BAND_JOBS = 400  # a few rounds of a GPU's blocks, over which long and short jobs even out

declare_struct(
    "Bias",
    "const void* data; i64 batch_stride, head_stride, token_stride; int key_stride, itemsize",
)
declare_struct("Mask", "int behind, ahead; float cap_scale, bias_scale; Bias bias")
declare_struct("Segments", "void* table; int count")
declare_struct("Arrays<T>", "Heads<const T> q, k, v; Heads<T> out; Heads<float> partials")
declare_struct(
    "Problem",
    """SmallDivisor group, kv_heads; int tokens, slots, width, value_width, job_rows, row_tiles,
    caches, band, splits; float logit_scale, scale; Indexes lengths; Mask mask; Bias sinks;
    Segments segments; Pages pages""",
)


class Bias(NamedTuple):
    """An array that broadcasts to four axes, with strides in bytes."""

    data: Pointer
    batch_stride: int
    head_stride: int
    token_stride: int
    key_stride: int
    itemsize: int

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "Bias | None":
        item = layout.dtype.itemsize
        *_, batch, head, token, key = 0, 0, 0, 0, *steps_of(layout)
        if any(n % item for n in (layout.phase, batch, head, token, key)) or abs(key) >= 2**31:
            return None
        return cls(Pointer(slot, layout.dtype, layout.phase), batch, head, token, key, item)


class Mask(NamedTuple):
    """The rule of cuda_src/attention/mask.cuh."""

    behind: int
    ahead: int
    cap_scale: float
    bias_scale: float
    bias: Bias | None

    @classmethod
    def of(
        cls,
        causal: bool,
        scale: float,
        window: int | None,
        softcap: float | None,
        bias: Bias | None,
    ) -> "Mask":
        reach = min(window or _FARTHEST, _FARTHEST) - 1
        cap_scale = scale / softcap if softcap else 0
        return cls(reach, 0 if causal else reach, cap_scale, softcap or scale, bias)


class Segments(NamedTuple):
    table: Rows
    count: int  # type: ignore[assignment]


class Arrays(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    out: Heads
    partials: Heads | None = None


class Call(NamedTuple):
    """The part of a call that is the same for every kernel."""

    arrays: Arrays
    slots: int
    lengths: Indexes | None
    mask: Mask
    sinks: Bias | None
    segments: Segments | None
    pages: Pages | None

    @property
    def extended(self) -> bool:
        """kExtended: whether the call has a soft cap, a bias or pages."""
        return bool(self.mask.cap_scale or self.mask.bias or self.pages)


class Problem:
    """A call, divided into jobs of `job_rows` rows."""

    def __init__(self, call: Call, job_rows: int) -> None:
        self.slots, self.lengths, self.mask = call.slots, call.lengths, call.mask
        self.sinks, self.segments, self.pages = call.sinks, call.segments, call.pages
        q, v = call.arrays.q, call.arrays.v
        batch, self.tokens, heads, self.width = q.shape
        self.kv_heads, self.value_width = v.shape[2:]
        self.group, self.caches = heads // self.kv_heads, batch * self.kv_heads
        self.job_rows, self.splits = job_rows, 1
        if call.segments:
            self.row_tiles = self.rows // job_rows + call.segments.count - 1
        else:
            self.row_tiles = ceil_div(self.rows, job_rows)
        self._slot_bytes = (self.width + self.value_width) * v.dtype.itemsize
        self.logit_scale = 1 if self.mask.bias else self.mask.bias_scale
        self.scale = self.logit_scale * math.log2(math.e)

    @property
    def rows(self) -> int:
        return self.tokens * self.group

    @property
    def jobs(self) -> int:
        return self.caches * self.row_tiles

    @property
    def band(self) -> int:
        """As many caches as L2 holds; or more, if jobs differ much in length. Bands are even."""
        least = max(_BAND_BYTES // (max(self.slots, 1) * self._slot_bytes), 1)
        if self.mask.ahead == 0 and self.most_keys == self.slots < 2 * self.tokens:
            least = max(least, ceil_div(_BAND_JOBS, self.row_tiles))
        return ceil_div(self.caches, max(self.caches // least, 1))

    @property
    def most_keys(self) -> int:
        """The most keys that one job can have."""
        tokens = min(self.job_rows, self.tokens)
        return min(self.slots, self.mask.behind + tokens + self.mask.ahead)
