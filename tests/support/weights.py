"""Weights of the formats that cukern only reads, in each of the ways that they go into tiles."""

from typing import NamedTuple

import numpy as np

from cukern.quantized.formats import FORMATS
from cukern.testing.data import random_quantized
from cukern.values import BFLOAT16, E4M3, FLOAT16, FLOAT32, UINT8, UINT16

_WHOLE_ROW = 2**20


class Kind(NamedTuple):
    format: str
    decoder: str
    """That of a weight whose K is a multiple of 256."""
    group: int = 128
    scale_dtype: np.dtype = FLOAT16
    zeros: str | None = None
    """Either "random", or "middle" as in a symmetric GPTQ file."""
    shuffled: bool = False

    def random(self, shape, seed=0):
        """Every code, sub-scale and zero point may occur."""
        q = random_quantized(shape, self.format, block_size=self.group, seed=seed)
        if q.spec.format.fixed_block_size:
            return q
        rng, groups, levels = np.random.default_rng(seed), q.scales.size, 2**q.spec.format.bits
        scales = rng.standard_normal(groups) / levels
        parts = {"codes": q.codes, "scales": scales.astype(self.scale_dtype)}
        if self.zeros:
            zeros = rng.integers(levels, size=groups, dtype=UINT8)
            parts["zeros"] = zeros if self.zeros == "random" else np.full_like(zeros, levels // 2)
        if self.shuffled:
            parts["groups"] = (rng.permutation(shape[1]) // self.group).astype(UINT16)
        return q.with_parts(parts)

    def exact(self, shape, seed=0):
        """As `exact_weight`: bfloat16 holds each weight, and each term on the way to it."""
        q, rng = self.random(shape, seed), np.random.default_rng(seed)
        parts = {name: part for name, part in q.parts.items() if part is not None}

        def set_powers(part):
            part[...] = rng.choice([1 / 32, -1 / 16, 1 / 8], part.shape)

        def set_e4m3(part):
            part.view(E4M3)[...] = rng.integers(-16, 17, part.shape) / 4

        if block := getattr(FORMATS[self.format], "block", None):
            blocks = q.codes.view(block)
            for name in block.names:
                if name in ("d", "m"):
                    set_powers(blocks[name])
                elif name in _SMALL_SUB_SCALES:
                    blocks[name] = rng.choice(_SMALL_SUB_SCALES[name], blocks[name].shape)
            if "m" in block.names:
                blocks["m"] = blocks["d"] * (1 if "c" in block.names else -3)
            elif "c" in block.names:
                blocks["c"] -= 4
        elif self.format == "nvfp4":
            set_e4m3(q.scales)
            set_powers(parts.get("multipliers", parts.get("divisors")))
        elif q.scales.dtype != UINT8:
            set_powers(q.scales)
        if self.format == "fp8":
            set_e4m3(q.codes)
        return q


_SMALL_SUB_SCALES = {"c": range(8), "c_high": [0xAA], "c_low": [0x01, 0x12, 0x24, 0x40]}

TILED_KINDS = {
    "awq": Kind("int4_grouped", "Int4", zeros="random"),
    "gptq": Kind("int4_grouped", "Int4", zeros="middle"),
    "gptq-shuffled": Kind("int4_grouped", "Int4", zeros="random", shuffled=True),
    "int4-row": Kind("int4_grouped", "Int4", _WHOLE_ROW, FLOAT32),
    "int4-64": Kind("int4_grouped", "Affine4", 64, BFLOAT16),
    "int4-32": Kind("int4_grouped", "Affine4", 32, zeros="random", shuffled=True),
    "int8-row": Kind("int8_grouped", "Int8", _WHOLE_ROW, BFLOAT16),
    "int8-128": Kind("int8_grouped", "Affine8", zeros="random", shuffled=True),
    "int8-32": Kind("int8_grouped", "Affine8", 32, FLOAT32, zeros="random"),
    "fp8-row": Kind("fp8", "Fp8", _WHOLE_ROW, FLOAT32),
    "fp8-128": Kind("fp8", "Fp8", 128, FLOAT32),
    "nvfp4": Kind("nvfp4", "Table16"),
    **{name: Kind(name, "Table32") for name in ("mxfp4", "mxfp4_gguf", "iq4_nl", "iq4_xs")},
    **{name: Kind(name, "Affine4") for name in ("q4_0", "q4_1", "q4_k")},
    **{name: Kind(name, "Affine5") for name in ("q5_0", "q5_1", "q5_k")},
    "q6_k": Kind("q6_k", "Int6"),
    "q8_0": Kind("q8_0", "Affine8"),
}


def nearest_columns(kind, columns):
    """The least K from `columns` on that a weight of this kind can have."""
    block = FORMATS[kind.format].fixed_block_size or 1
    return columns + -columns % block
