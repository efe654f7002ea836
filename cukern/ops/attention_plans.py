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
from cukern.runtime.team import WARP
from cukern.runtime.tensor_map import MAX_STRIDE, TensorMap
from cukern.values import BFLOAT16, FLOAT16, FLOATS, UINT8

MAX_WIDTH = 512

_WIDTHS = (64, 128, 256)  # of the tensor-core kernels, which pad a narrower head with zeros
_HOPPER_WIDTHS = (64, 128)  # with 256, q and the sums would leave too few registers
_WARP_ROWS, _PROMPT_ROWS = 16, 128
_TILE_ELEMENTS = 8192  # kTileElements
_STAGE_BYTES = 2 * 2 * _TILE_ELEMENTS
_PARTIAL_COLUMNS, _PARTIAL_BYTES = 8, 48
_MERGE_THREADS = 128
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


class Split(NamedTuple):
    """How the keys of a job are shared."""

    clusters: int
    blocks: int
    """In each cluster."""
    stages: int


def split_for(target: Target, jobs: int, tiles: int) -> Split:
    """Enough blocks to keep memory busy. One cluster needs no scratch, and no second launch."""
    wanted = max(min(target.processors // jobs, tiles), 1)
    most = 16 if target.arch == 90 else 8 if target.has_clusters else 1
    blocks = min(wanted, most)
    clusters = wanted // blocks if tiles >= 8 * blocks or blocks == 1 else 1
    stages = min(ceil_div(tiles, clusters * blocks), 3, target.shared_bytes // _STAGE_BYTES - 1)
    return Split(clusters, blocks, stages)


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
        few = self._problem(_WARP_ROWS)
        if few.row_tiles == 1 or few.jobs <= self.target.processors:
            return self._by_keys(few, scratch)
        on_hopper = self.target.has_wgmma and self._width in _HOPPER_WIDTHS
        return [self._on_hopper() if on_hopper else self._by_rows()]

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
        band = max(min(_BAND_BYTES // cache_bytes, caches), 1)
        sizes = (tokens, slots, width, job_rows, ceil_div(tokens * group, job_rows), caches, band)
        return Problem(group, kv_heads, *sizes, self.scale * math.log2(math.e), self.causal)

    def _in_general(self) -> Launch:
        problem = self._problem(1)
        columns = next(n for n in _COLUMNS if n * WARP >= problem.width)
        return _GENERAL.variant(T=self.q.dtype, kColumns=columns).launch(
            grid=problem.jobs, block=8 * WARP, problem=problem, **self._arrays
        )

    def _by_rows(self) -> Launch:
        problem, stages = self._problem(_PROMPT_ROWS), 2
        return _TILED.variant(T=self.q.dtype, kWidth=self._width, kByKeys=False).launch(
            grid=problem.jobs,
            block=_PROMPT_ROWS // _WARP_ROWS * WARP,
            shared_bytes=stages * _STAGE_BYTES,
            problem=problem,
            stages=stages,
            cluster_blocks=1,
            inbox_offset=0,
            partials=None,
            **self._arrays,
        )

    def _by_keys(self, problem: Problem, scratch: Scratch) -> list[Step]:
        keys, per_row = _TILE_ELEMENTS // self._width, self._width // _PARTIAL_COLUMNS
        warps, items = keys // 16, min(problem.tokens * problem.group, _WARP_ROWS) * per_row
        clusters, blocks, stages = split_for(
            self.target, problem.jobs, ceil_div(problem.slots, keys)
        )
        ring = max(stages * _STAGE_BYTES, items * warps * _PARTIAL_BYTES)
        inbox = ceil_div(items, blocks) * blocks * _PARTIAL_BYTES * (blocks > 1)
        shape = (problem.jobs, _WARP_ROWS, per_row, clusters, _PARTIAL_BYTES)
        partials = scratch(shape, UINT8) if clusters > 1 else None
        first = _TILED.variant(T=self.q.dtype, kWidth=self._width, kByKeys=True).launch(
            grid=(problem.jobs, clusters * blocks),
            block=warps * WARP,
            cluster=(1, blocks),
            shared_bytes=ring + inbox,
            problem=problem,
            stages=stages,
            cluster_blocks=blocks,
            inbox_offset=ring,
            partials=partials,
            **self._arrays,
        )
        if not partials:
            return [first]
        second = _MERGE.variant(T=self.q.dtype).launch(
            grid=(problem.jobs, ceil_div(items, _MERGE_THREADS)),
            block=_MERGE_THREADS,
            problem=problem,
            per_row=per_row,
            count=clusters,
            lengths=self.lengths,
            partials=partials,
            out=self.out,
        )
        return [first, second]

    def _on_hopper(self) -> Launch:
        problem, keys = self._problem(_PROMPT_ROWS), 128  # kKeys

        def mapped(cache: Heads) -> TensorMap:
            batch, slots, heads, width = cache.shape
            batch_stride, slot_stride, head_stride = (2 * stride for stride in cache.strides)
            strides = (slot_stride, head_stride, batch_stride)
            box = (64, keys, 1, 1)
            return TensorMap(cache.slot, 2, (width, slots, heads, batch), strides, box, True)

        return HOPPER.variant(T=self.q.dtype, kWidth=self._width).launch(
            grid=min(problem.jobs, self.target.processors),
            block=12 * WARP,  # kThreads
            shared_bytes=2 * 3 * keys * self._width * 2,  # two rings of kStages
            problem=problem,
            **self._arrays | {"k": mapped(self.k), "v": mapped(self.v)},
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
_TILED = built_in(
    "attention.cu",
    "attention",
    {
        "problem": "Problem",
        **dict.fromkeys(("stages", "cluster_blocks", "inbox_offset"), "int"),
        **_ARRAYS,
        "partials": "void*",
    },
    variants=combinations(T=_NARROW, kWidth=_WIDTHS, kByKeys=(True, False)),
    optional=("lengths", "partials"),
    overlaps=True,
)
_MERGE = built_in(
    "attention.cu",
    "attention_merge",
    {
        "problem": "Problem",
        "per_row": "int",
        "count": "int",
        "lengths": "Indexes",
        "partials": "const void*",
        "out": "Heads<T>",
    },
    variants=combinations(T=_NARROW),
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
    variants=combinations(T=_NARROW, kWidth=_HOPPER_WIDTHS),
    optional=("lengths",),
    overlaps=True,
    specialized=True,
)
