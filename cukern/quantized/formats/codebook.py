"""nf4, fp4 and dynamic8: table[code] * scale, in blocks that run across rows."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cukern.devices import download, upload_beside
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, log2, product
from cukern.quantized.formats.absmax import Absmax, normalize, scaled
from cukern.quantized.formats.format import Part, Spec
from cukern.quantized.formats.tiling import Tiling, with_table
from cukern.values import FLOAT32, UINT8, Array, Shape

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray

_SLAB = 2**20  # searchsorted gives 8 bytes an element, so it takes this many at a time


class Codebook(Absmax):
    part_names = ("codes", "scales", "table", "nested_scales", "nested_table", "nested_offset")
    struct = "Codebook<kBits, Scale>"
    members = """const u8* codes; const Scale* scales; const float* table;
        const float* nested_scales; const float* nested_table; const float* nested_offset;
        u32 log2_block_size, log2_nested_block_size"""

    def __init__(self, name: str, table: np.ndarray) -> None:
        """`table` is the one that `encode` uses. An array is decoded with its own."""
        self.name, self.table, self.bits = name, table, log2(table.size)
        self.variants = [{"kBits": self.bits, "Scale": dtype} for dtype in (FLOAT32, UINT8)]
        self.may_tile = self.read_from_tiles = self.bits == 4

    def parts(self, spec: Spec) -> dict[str, Part]:
        # Rows that start inside a block can need smaller ones than any that a file has.
        if spec.block_size.bit_count() != 1 or spec.block_size > 4096:
            raise wrong_value("block_size", "a power of two up to 4096", spec.block_size)
        size = product(*spec.shape)
        blocks = ceil_div(size, spec.block_size)
        parts = {
            "codes": Part(ceil_div(size * self.bits, 8), [UINT8]),
            "scales": Part(blocks, [UINT8 if spec.nested else FLOAT32]),
            "table": Part(2**self.bits, [FLOAT32], common=True),
        }
        if spec.nested:
            parts["nested_scales"] = Part(ceil_div(blocks, spec.nested_block_size), [FLOAT32])
            parts["nested_table"], parts["nested_offset"] = Part(256, [FLOAT32]), Part(1, [FLOAT32])
        return parts

    def arguments(self, spec: Spec, parts: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "kBits": self.bits,
            "Scale": parts["scales"].dtype,
            "log2_block_size": log2(spec.block_size),
            "log2_nested_block_size": log2(spec.nested_block_size),
        }

    def can_fetch(self, spec: Spec, parts: Mapping[str, Any], count: int) -> bool:
        """Blocks run across rows, so the length of a row does not matter."""
        return super().can_fetch(spec._replace(shape=(count,)), parts, count)

    def tiling(self, q: "QuantizedArray") -> Tiling | None:
        """With a table that is not finite, padding, which is code 0 times 0, would not be zero."""
        if not (self.may_tile and np.isfinite(table := download(q.table)).all()):
            return None
        return with_table(table, math.gcd(q.block_size, q.shape[-1]))._replace(run_on=q.block_size)

    def decode(self, q: "QuantizedArray") -> np.ndarray:
        return scaled(q.table[self._unpack(q)], _scales_of(q), q.block_size)

    def encode(self, x: np.ndarray, spec: Spec) -> dict[str, np.ndarray]:
        padded = np.zeros(ceil_div(x.size, spec.block_size) * spec.block_size, FLOAT32)
        padded[: x.size] = x.ravel()
        scales = normalize(padded.reshape(-1, spec.block_size), top=1)
        codes = self._pack(_nearest(self.table, padded))[: spec.parts["codes"].size]
        parts = {"codes": codes, "scales": scales, "table": self.table.copy()}
        if spec.nested:
            offset = np.float32(_sum_in_pairs(np.nan_to_num(scales)) / max(scales.size, 1))
            nested = DYNAMIC8.encode(
                scales - offset, DYNAMIC8.spec(scales.shape, spec.nested_block_size)
            )
            parts["scales"], parts["nested_scales"], parts["nested_table"] = nested.values()
            parts["nested_offset"] = np.array([offset])
        return parts

    def join(self, arrays: Sequence["QuantizedArray"], spec: Spec) -> dict[str, np.ndarray]:
        def scales(q: "QuantizedArray") -> np.ndarray:
            blocks = ceil_div(math.prod(q.shape), spec.block_size)
            return _scales_of(q).repeat(q.block_size // spec.block_size)[:blocks]

        return {
            "codes": self._pack(np.concatenate([self._unpack(q) for q in arrays])),
            "scales": np.concatenate([scales(q) for q in arrays]),
            "table": arrays[0].table.copy(),
        }

    @np.errstate(all="ignore")
    def rows(self, q: "QuantizedArray", first: int, shape: Shape) -> "QuantizedArray":
        size, spec = math.prod(shape), q.spec._replace(shape=shape)
        start = first * shape[-1] if size else 0
        block, skipped = divmod(start, q.block_size)
        blocks = slice(block, ceil_div(start + size, q.block_size))
        groups = slice(block // q.nested_block_size, ceil_div(blocks.stop, q.nested_block_size))
        parts = {"codes": self._codes(q, start, size), "table": q.table, "scales": q.scales[blocks]}
        if not skipped and not (q.nested and block % q.nested_block_size):
            parts["nested_scales"] = q.nested_scales[groups] if q.nested else None
            return q.assemble(spec, q.dtype, q.parts | parts)

        # The rows start inside a block, or a nested one. So their scales are written out in full,
        # for blocks small enough to start where they do: on the host, which keeps subnormals.
        scales = download(parts["scales"])
        if q.nested:
            group = np.arange(blocks.start, blocks.stop) // q.nested_block_size - groups.start
            scales = download(q.nested_table)[scales] * download(q.nested_scales[groups])[group]
            scales += download(q.nested_offset)
        block_size = math.gcd(q.block_size, skipped)
        scales = scales.repeat(q.block_size // block_size)[skipped // block_size :]
        parts["scales"] = upload_beside(q.codes, scales[: ceil_div(size, block_size)])
        return q.assemble(spec._replace(block_size=block_size), q.dtype, parts)

    def _codes(self, q: "QuantizedArray", start: int, size: int) -> Array:
        per_byte = 8 // self.bits
        first, count = start // per_byte, ceil_div(size, per_byte)
        if start % per_byte == 0:
            return q.codes[first : first + count]
        pairs = np.append(download(q.codes[first : first + count + 1]), np.uint8(0))
        return upload_beside(q.codes, pairs[:count] << 4 | pairs[1 : count + 1] >> 4)

    def _unpack(self, q: "QuantizedArray") -> np.ndarray:
        if self.bits == 8:
            return np.asarray(q.codes)
        return np.stack([q.codes >> 4, q.codes & 15], axis=-1).ravel()[: math.prod(q.shape)]

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        if self.bits == 8:
            return codes
        codes = np.pad(codes, (0, 1)) if len(codes) % 2 else codes
        return np.asarray(codes[::2] << 4 | codes[1::2])


def _scales_of(q: "QuantizedArray") -> np.ndarray:
    """One for each block, in float32."""
    if not q.nested:
        return np.asarray(q.scales)
    scales = scaled(q.nested_table[q.scales], q.nested_scales, q.nested_block_size)
    return np.asarray(scales + q.nested_offset)


def _nearest(table: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A tie goes to the lower value, and of two codes for one value, to the first."""
    ascending, code_of = np.unique(table, return_index=True)
    midpoints = (ascending[:-1] + ascending[1:]) / 2
    slabs = np.split(values, range(_SLAB, values.size, _SLAB))
    return np.concatenate([code_of[midpoints.searchsorted(s)].astype(np.uint8) for s in slabs])


def _sum_in_pairs(values: np.ndarray) -> float:
    """Neighbours added in float64, then those sums, and so on. NumPy's own order is not fixed."""
    sums = values.astype(np.float64)
    while sums.size > 1:
        sums = np.append(sums, np.zeros(sums.size % 2))
        sums = sums[0::2] + sums[1::2]
    return float(sums.sum())


def _dynamic8() -> np.ndarray:
    """Each of seven decades has twice the values of the one below: the middles of its equal parts.

    The edges are counted from the nearer end, which gives the bits of bitsandbytes.
    """
    low, decades = np.float32(0.1), []
    for decade in range(7):
        parts = 2**decade
        i, step = np.arange(parts + 1), float((1 - low) / parts)
        edges = np.where(2 * i < parts, low + step * i, 1 - step * (parts - i)).astype(FLOAT32)
        decades.append((edges[:-1] + edges[1:]) / 2 * np.float32(10.0 ** (decade - 6)))
    positive = np.concatenate(decades)
    return np.array([*-positive[::-1], 0, *positive, 1], FLOAT32)


# Quantiles of a normal distribution, scaled to [-1, 1].
_NF4_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_FP4_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3)

NF4 = Codebook("nf4", np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE], FLOAT32))
FP4 = Codebook("fp4", np.array(_FP4_TWELFTHS, FLOAT32) / 12)
DYNAMIC8 = Codebook("dynamic8", _dynamic8())
