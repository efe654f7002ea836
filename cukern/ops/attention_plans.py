"""Which attention kernel runs, and how its work is cut.

Only shapes and the target decide, never strides: so any layout gives the same bits.
"""

import math
import struct
from typing import Any, NamedTuple

from cukern.geometry import ceil_div
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.heads import Heads, Indexes
from cukern.runtime.layout import per_vector
from cukern.runtime.loader import Target
from cukern.runtime.parameters import encode_small_divisor
from cukern.runtime.signature import Scratch, Step
from cukern.runtime.team import WARP, usable_processors
from cukern.runtime.tensor_map import MAX_STRIDE, TensorMap
from cukern.values import BFLOAT16, FLOAT16, FLOATS, UINT8

MAX_WIDTH = 512

_WIDTHS = (64, 128, 256)  # of the tensor-core kernels, which pad a narrower head with zeros
_WARPS = 8  # in a block of any kernel, besides Hopper's producers
_DECODE_ROWS, _PROMPT_ROWS = 8, 128
_DECODE_KEYS = 16 * _WARPS  # that a block takes at a time
_PARTIAL_COLUMNS, _PARTIAL_BYTES = 8, 48
_MOST_CLUSTERS = 16  # whose results one thread merges without a long wait
_BAND_BYTES = 16 * 2**20


def _for_tensor_cores(heads: Heads) -> bool:
    width = heads.shape[-1]
    return heads.dtype.itemsize == 2 and width % per_vector(heads.dtype) == 0 and width <= 256


def can_address(heads: Heads) -> bool:
    return heads.aligned or not _for_tensor_cores(heads)


def can_stream(cache: Heads) -> bool:
    """For K and V, which the copy engine may have to read."""
    mappable = all(0 <= stride * cache.dtype.itemsize < MAX_STRIDE for stride in cache.strides)
    return (cache.aligned and mappable) or not _for_tensor_cores(cache)


class Problem(NamedTuple):
    """`Problem` in attention.cuh."""

    group: int
    kv_heads: int
    tokens: int
    slots: int
    width: int
    job_rows: int
    row_tiles: int
    caches: int
    band: int
    scale: float
    causal: bool

    @property
    def jobs(self) -> int:
        return self.caches * self.row_tiles

    def __bytes__(self) -> bytes:
        divisors = b"".join(map(encode_small_divisor, self._fields, self[:2]))
        return divisors + struct.pack("7if?3x", *self[2:])


def split_for(target: Target, jobs: int, slots: int) -> tuple[int, int]:
    """How many clusters share a job's keys, and the blocks in each.

    One cluster needs no scratch and no second launch, but may leave too many multiprocessors idle
    to keep memory busy. The weights of that choice were measured on an H100.
    """
    steps = ceil_div(slots, _DECODE_KEYS)

    def room(size: int) -> int:
        """The blocks that a job can have, in clusters of that size, with all running at once."""
        return min(usable_processors(target.processors, size) // jobs, steps) // size * size

    sizes = range(1, 9 if target.has_clusters else 2)
    single = max(size for size in sizes if size == 1 or room(size))
    size = next((size for size in sizes[1:] if room(size) <= _MOST_CLUSTERS * size), sizes[-1])
    if room(size) > single and steps / single > 1.5 * ceil_div(steps, room(size)) + 3:
        return room(size) // size, size
    return 1, single


class Work(NamedTuple):
    target: Target
    q: Heads
    k: Heads
    v: Heads
    lengths: Indexes | None
    out: Heads
    causal: bool
    scale: float

    def plan(self, scratch: Scratch) -> list[Step]:
        if not (self.target.has_mma and _for_tensor_cores(self.q) and self.k.shape[1]):
            return [self._in_general()]
        # Eight rows of 256 take more shared memory than some other GPUs have.
        cramped = self._width == 256 and not self.target.has_wgmma
        few = self._problem(_DECODE_ROWS // (1 + cramped))
        if few.row_tiles == 1 or few.jobs <= self.target.processors:
            return self._decode(few, scratch)
        return [self._on_hopper() if self.target.has_wgmma else self._prompt()]

    @property
    def _width(self) -> int:
        return next(width for width in _WIDTHS if width >= self.q.shape[-1])

    @property
    def _arrays(self) -> dict[str, Any]:
        return {"lengths": self.lengths, "q": self.q, "k": self.k, "v": self.v, "out": self.out}

    def _problem(self, job_rows: int) -> Problem:
        (batch, tokens, heads, width), (_, slots, kv_heads, _) = self.q.shape, self.k.shape
        group, caches = heads // kv_heads, batch * kv_heads
        cache_bytes = 2 * max(slots, 1) * width * self.k.dtype.itemsize
        band = min(max(_BAND_BYTES // cache_bytes, 4), caches)
        sizes = (tokens, slots, width, job_rows, ceil_div(tokens * group, job_rows), caches, band)
        return Problem(group, kv_heads, *sizes, self.scale * math.log2(math.e), self.causal)

    def _in_general(self) -> Launch:
        problem = self._problem(1)
        columns = next(n for n in _COLUMNS if n * WARP >= problem.width)
        return _GENERAL.variant(T=self.q.dtype, kColumns=columns).launch(
            grid=problem.jobs, block=_WARPS * WARP, problem=problem, **self._arrays
        )

    def _prompt(self) -> Launch:
        problem = self._problem(_PROMPT_ROWS)
        return _PROMPT.variant(T=self.q.dtype, kWidth=self._width).launch(
            grid=problem.jobs,
            block=_WARPS * WARP,
            shared_bytes=2 * 32768,  # two Stages
            problem=problem,
            **self._arrays,
        )

    def _decode(self, problem: Problem, scratch: Scratch) -> list[Step]:
        clusters, blocks = split_for(self.target, problem.jobs, problem.slots)
        per_row = self._width // _PARTIAL_COLUMNS
        items = min(problem.tokens * problem.group, problem.job_rows) * per_row
        inbox = ceil_div(items, blocks) * blocks * (blocks > 1)
        shape = (problem.jobs, clusters, _DECODE_ROWS * per_row, _PARTIAL_BYTES)
        partials = scratch(shape, UINT8) if clusters > 1 else None
        common: dict[str, Any] = {"block": _WARPS * WARP, "problem": problem, "partials": partials}
        first = _DECODE.variant(T=self.q.dtype, kWidth=self._width).launch(
            grid=(problem.jobs, clusters * blocks),
            cluster=(1, blocks),
            shared_bytes=(items * _WARPS + inbox) * _PARTIAL_BYTES,
            blocks=blocks,
            **common,
            **self._arrays,
        )
        if not partials:
            return [first]
        second = _MERGE.variant(T=self.q.dtype, kWidth=self._width).launch(
            grid=problem.jobs, clusters=clusters, lengths=self.lengths, out=self.out, **common
        )
        return [first, second]

    def _on_hopper(self) -> Launch:
        problem, keys = self._problem(_PROMPT_ROWS), 128 if self._width < 256 else 64  # kKeys

        def mapped(cache: Heads) -> TensorMap:
            batch, slots, heads, width = cache.shape
            batch_stride, slot_stride, head_stride = (2 * stride for stride in cache.strides)
            strides = (slot_stride, head_stride, batch_stride)
            box = (64, keys, 1, 1)
            return TensorMap(cache.slot, 2, (width, slots, heads, batch), strides, box, True)

        return HOPPER.variant(T=self.q.dtype, kWidth=self._width).launch(
            grid=min(problem.jobs, self.target.processors),
            block=(_WARPS + 4) * WARP,
            shared_bytes=6 * keys * self._width * 2,  # tiles: of the two rings, and any of q
            problem=problem,
            k=mapped(self.k),
            v=mapped(self.v),
            lengths=self.lengths,
            q=self.q,
            out=self.out,
        )


_NARROW, _COLUMNS = (BFLOAT16, FLOAT16), (4, MAX_WIDTH // WARP)
_ARRAYS = {"lengths": "Indexes", **dict.fromkeys("qkv", "Heads<const T>"), "out": "Heads<T>"}
_GENERAL = built_in(
    "attention_general.cu",
    "attention_general",
    {"problem": "Problem", **_ARRAYS},
    variants=combinations(T=FLOATS, kColumns=_COLUMNS),
    optional=("lengths",),
    overlaps=True,
)
_DECODE = built_in(
    "attention.cu",
    "attention",
    {"problem": "Problem", "blocks": "SmallDivisor", **_ARRAYS, "partials": "void*"},
    variants=combinations(T=_NARROW, kWidth=_WIDTHS),
    optional=("lengths", "partials"),
    overlaps=True,
)
_MERGE = built_in(
    "attention.cu",
    "attention_merge",
    {
        "problem": "Problem",
        "clusters": "int",
        "lengths": "Indexes",
        "partials": "const void*",
        "out": "Heads<T>",
    },
    variants=combinations(T=_NARROW, kWidth=_WIDTHS),
    optional=("lengths",),
    overlaps=True,
)
_PROMPT = built_in(
    "attention_prompt.cu",
    "attention_prompt",
    {"problem": "Problem", **_ARRAYS},
    variants=combinations(T=_NARROW, kWidth=_WIDTHS),
    optional=("lengths",),
    overlaps=True,
)
HOPPER = built_in(
    "attention_hopper.cu",
    "attention_hopper",
    {
        "k": "TensorMap",
        "v": "TensorMap",
        "problem": "Problem",
        "lengths": "Indexes",
        "q": "Heads<const T>",
        "out": "Heads<T>",
    },
    variants=combinations(T=_NARROW, kWidth=_WIDTHS),
    optional=("lengths",),
    overlaps=True,
    specialized=True,
)
