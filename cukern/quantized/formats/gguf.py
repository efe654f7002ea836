"""GGUF's types. `codes` has their blocks as a file does, with the scales inside.

In a block, `d` is the scale and `m` the minimum, `low` and `high` are the planes of the codes'
bits, and `c` has the scales and minimums of its sub-blocks. docs/formats.md has the formulas.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cukern.geometry import product
from cukern.quantized.formats.format import Format, Part, Spec
from cukern.quantized.formats.tiling import Tiling, with_table
from cukern.values import FLOAT16, FLOAT32, INT8, UINT8

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray

Decoder = Callable[..., np.ndarray]
"""Takes a block's members by name, each with a row for every block, and gives the values."""

TYPES: dict[int, "Blocks"] = {}
"""By their numbers in a file."""

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], INT8)
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], INT8)

_SCALED = Tiling("integers", scale=32, in_float16=True)
_RANGED = _SCALED._replace(minimum=32)
_SIX_BIT_PAIRS = _SCALED._replace(scale=256, minimum=256, zero=32, sub_scale=32)
_SIGNED_SUB_SCALES = _SCALED._replace(scale=256, sub_scale=16)


class Blocks(Format):
    part_names, struct, members = ("codes",), "Gguf", "const u8* codes; u32 type"
    fixed_block_size: int

    def __init__(
        self,
        number: int,
        bits: int,
        weights: int,
        block: Any,
        decoder: Decoder,
        tiling: Tiling | None,
    ) -> None:
        self.name, self.bits, self.fixed_block_size = decoder.__name__.lstrip("_"), bits, weights
        self._number, self.block, self._decoder = number, np.dtype(block), decoder
        self.alignment = min(self.block.itemsize & -self.block.itemsize, 8)
        self._tiling, self.may_tile = tiling, tiling is not None

    def parts(self, spec: Spec) -> dict[str, Part]:
        return {"codes": Part(product(self.whole_blocks(spec), self.block.itemsize), [UINT8])}

    def arguments(self, spec: Spec, parts: Any) -> dict[str, Any]:
        return {"type": self._number}

    def can_fetch(self, spec: Spec, parts: Any, count: int) -> bool:
        return True

    def tiling(self, q: "QuantizedArray") -> Tiling | None:
        return self._tiling

    def decode(self, q: "QuantizedArray") -> np.ndarray:
        members = self._members(np.ascontiguousarray(q.codes))
        wide = {n: m.astype(FLOAT32) if m.dtype == FLOAT16 else m for n, m in members.items()}
        return self._decoder(**wide).ravel()

    def random_parts(self, spec: Spec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        parts = super().random_parts(spec, rng)
        for name, member in self._members(parts["codes"]).items():
            if member.dtype == FLOAT16:
                member[...] = rng.standard_normal(member.shape) / self.fixed_block_size
            elif name == "exponent":
                member[...] = member % 8 + 120
        return parts

    def _members(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        blocks = codes.view(self.block)
        return {name: blocks[name] for name in self.block.names or ()}


def _type(
    number: int, bits: int, weights: int, tiling: Tiling | None, **sizes: int
) -> Callable[[Decoder], Blocks]:
    """Makes a type of its decoder, and names it after that. `sizes` are the members' bytes."""

    def register(decoder: Decoder) -> Blocks:
        block = [(n, "<f2", (1,)) if n in ("d", "m") else (n, "u1", (s,)) for n, s in sizes.items()]
        TYPES[number] = Blocks(number, bits, weights, block, decoder, tiling)
        return TYPES[number]

    return register


def _by_table(table: np.ndarray, header_bytes: int) -> Tiling:
    """The tiles have such a type's scales rounded, so they keep its blocks' headers too."""
    return with_table(table, scale=32)._replace(header_bytes=header_bytes)


def _fields(x: np.ndarray, width: int, run: int) -> np.ndarray:
    """For each `run` bytes: the lowest field of every byte, then the next one, and so on."""
    blocks, size = x.shape
    shifts = np.arange(0, 8, width, dtype=UINT8)[:, None]
    fields = x.reshape(blocks, size // run, 1, run) >> shifts & (1 << width) - 1
    return np.asarray(fields.reshape(blocks, size * 8 // width).view(INT8))


def _six_bit_pairs(c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scales and the minimums of Q4_K and Q5_K."""
    scales, minimums, nibbles = c[:, :4], c[:, 4:8], c[:, 8:]
    return (
        np.hstack([scales & 63, (nibbles & 15) + 16 * (scales >> 6)]),
        np.hstack([minimums & 63, (nibbles >> 4) + 16 * (minimums >> 6)]),
    )


def _spread(of_sub_blocks: np.ndarray) -> np.ndarray:
    return of_sub_blocks.repeat(256 // of_sub_blocks.shape[1], axis=1)


@_type(2, 4, 32, _SCALED, d=2, low=16)
def _q4_0(d: Any, low: Any) -> Any:
    return d * (_fields(low, 4, 16) - 8)


@_type(3, 4, 32, _RANGED, d=2, m=2, low=16)
def _q4_1(d: Any, m: Any, low: Any) -> Any:
    return d * _fields(low, 4, 16) + m


@_type(6, 5, 32, _SCALED, d=2, high=4, low=16)
def _q5_0(d: Any, high: Any, low: Any) -> Any:
    return d * (_fields(low, 4, 16) + 16 * _fields(high, 1, 1) - 16)


@_type(7, 5, 32, _RANGED, d=2, m=2, high=4, low=16)
def _q5_1(d: Any, m: Any, high: Any, low: Any) -> Any:
    return d * (_fields(low, 4, 16) + 16 * _fields(high, 1, 1)) + m


@_type(8, 8, 32, _SCALED, d=2, low=32)
def _q8_0(d: Any, low: Any) -> Any:
    return d * low.view(INT8)


@_type(10, 2, 256, None, c=16, low=64, d=2, m=2)
def _q2_k(c: Any, low: Any, d: Any, m: Any) -> Any:
    return _spread(d * (c & 15)) * _fields(low, 2, 32) - _spread(m * (c >> 4))


@_type(11, 3, 256, None, high=32, low=64, c=12, d=2)
def _q3_k(high: Any, low: Any, c: Any, d: Any) -> Any:
    scales = _fields(c[:, :8], 4, 8) + 16 * _fields(c[:, 8:], 2, 4) - 32
    return _spread(d * scales) * (_fields(low, 2, 32) + 4 * _fields(high, 1, 32) - 4)


@_type(12, 4, 256, _SIX_BIT_PAIRS, d=2, m=2, c=12, low=128)
def _q4_k(d: Any, m: Any, c: Any, low: Any) -> Any:
    scales, minimums = _six_bit_pairs(c)
    return _spread(d * scales) * _fields(low, 4, 32) - _spread(m * minimums)


@_type(13, 5, 256, _SIX_BIT_PAIRS, d=2, m=2, c=12, high=32, low=128)
def _q5_k(d: Any, m: Any, c: Any, high: Any, low: Any) -> Any:
    scales, minimums = _six_bit_pairs(c)
    codes = _fields(low, 4, 32) + 16 * _fields(high, 1, 32)
    return _spread(d * scales) * codes - _spread(m * minimums)


@_type(14, 6, 256, _SIGNED_SUB_SCALES, low=128, high=64, c=16, d=2)
def _q6_k(low: Any, high: Any, c: Any, d: Any) -> Any:
    return _spread(d * c.view(INT8)) * (_fields(low, 4, 64) + 16 * _fields(high, 2, 32) - 32)


@_type(20, 4, 32, _by_table(_IQ4, 2), d=2, low=16)
def _iq4_nl(d: Any, low: Any) -> Any:
    return d * _IQ4[_fields(low, 4, 16)]


@_type(23, 4, 256, _by_table(_IQ4, 8), d=2, c_high=2, c_low=4, low=128)
def _iq4_xs(d: Any, c_high: Any, c_low: Any, low: Any) -> Any:
    scales = _fields(c_low, 4, 1) + 16 * _fields(c_high, 2, 1) - 32
    return _spread(d * scales) * _IQ4[_fields(low, 4, 16)]


@_type(39, 4, 32, _by_table(_DOUBLED_E2M1, 1), exponent=1, low=16)
def _mxfp4_gguf(exponent: Any, low: Any) -> Any:
    """With half the scale and twice the code, the exponent 255 is a number, as in llama.cpp."""
    scale = np.ldexp(np.float32(1), exponent.astype(np.int32) - 128)
    return scale * _DOUBLED_E2M1[_fields(low, 4, 16)]
