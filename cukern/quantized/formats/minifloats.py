"""fp8, mxfp4 and nvfp4: codes that are small floats, times a scale for each group."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from cukern.geometry import product
from cukern.quantized.formats.format import Part, Spec
from cukern.quantized.formats.grouped import SCALE_TYPES, Grouped, unpack_codes
from cukern.quantized.formats.tiling import WHOLE_ROW, Tiling, with_table
from cukern.values import E4M3, E8M0, FLOAT32, UINT8

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray

_E2M1 = np.arange(16, dtype=UINT8).view(ml_dtypes.float4_e2m1fn).astype(FLOAT32)


class Fp8(Grouped):
    """E4M3 codes. A scale that a file has for several rows is repeated for each."""

    name, bits, part_names, struct = "fp8", 8, ("codes", "scales"), "Fp8"
    members = """const u8* codes; const void* scales;
        Divisor columns; SmallDivisor group_size; u32 row_groups, scale_type"""

    def parts(self, spec: Spec) -> dict[str, Part]:
        rows, columns, groups = self.grid(spec)
        codes = Part(product(rows, columns), [UINT8])
        return {"codes": codes, "scales": Part(rows * groups, SCALE_TYPES)}

    def arguments(self, spec: Spec, parts: Mapping[str, Any]) -> dict[str, Any]:
        return self.grouping(spec, parts)

    def tiling(self, q: "QuantizedArray") -> Tiling:
        return Tiling("e4m3", self.group_columns(q.spec))

    def decode(self, q: "QuantizedArray") -> np.ndarray:
        scales = q.scales.view(E8M0) if q.scales.dtype == UINT8 else q.scales
        rows, columns, groups = self.grid(q.spec)
        scales = scales.astype(FLOAT32).reshape(rows, groups)[:, np.arange(columns) // q.block_size]
        return np.asarray(q.codes.view(E4M3).astype(FLOAT32) * scales.ravel())

    def random_parts(self, spec: Spec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        scales = rng.standard_normal(spec.parts["scales"].size, np.float32) / 64
        dtype = SCALE_TYPES[rng.integers(len(SCALE_TYPES))]
        scales = abs(scales).astype(E8M0).view(UINT8) if dtype == UINT8 else scales.astype(dtype)
        return {"codes": _random_e4m3(spec.parts["codes"].size, rng), "scales": scales}


class Fp4(Grouped):
    """E2M1 codes, two to a byte, and a byte for each scale."""

    bits, alignment = 4, 4

    def parts(self, spec: Spec) -> dict[str, Part]:
        groups = self.whole_blocks(spec)
        return {"codes": Part(product(*spec.shape) // 2, [UINT8]), "scales": Part(groups, [UINT8])}

    def _scaled(self, q: "QuantizedArray", scales: np.ndarray) -> np.ndarray:
        return np.asarray(_E2M1[unpack_codes(q.codes, self.bits)] * scales.repeat(q.block_size))


class Mxfp4(Fp4):
    name, part_names, fixed_block_size = "mxfp4", ("codes", "scales"), 32
    struct, members = "Mxfp4", "const u8* codes; const u8* scales"

    def tiling(self, q: "QuantizedArray") -> Tiling:
        return with_table(_E2M1, q.block_size)

    def decode(self, q: "QuantizedArray") -> np.ndarray:
        return self._scaled(q, q.scales.view(E8M0).astype(FLOAT32))

    def random_parts(self, spec: Spec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        parts = super().random_parts(spec, rng)
        return parts | {"scales": parts["scales"] % 8 + 120}


class Nvfp4(Fp4):
    """An E4M3 scale is multiplied by a global scale (ModelOpt), or divided by one (compressed-
    tensors). A reciprocal would change bits, so the two are different parts.
    """

    name, fixed_block_size, struct = "nvfp4", 16, "Nvfp4"
    part_names = ("codes", "scales", "multipliers", "divisors")
    members = """const u8* codes; const u8* scales; const float* multipliers; const float* divisors;
        Divisor columns; bool multiplier_a_row, divisor_a_row"""

    def parts(self, spec: Spec) -> dict[str, Part]:
        each_row = Part(self.grid(spec).rows, [FLOAT32], optional=True, broadcasts=True)
        return super().parts(spec) | {"multipliers": each_row, "divisors": each_row}

    def arguments(self, spec: Spec, parts: Mapping[str, Any]) -> dict[str, Any]:
        several = {name for name, part in parts.items() if part and part.size > 1}
        return {
            "columns": spec.shape[-1],
            "multiplier_a_row": "multipliers" in several,
            "divisor_a_row": "divisors" in several,
        }

    def tiling(self, q: "QuantizedArray") -> Tiling:
        return with_table(_E2M1, WHOLE_ROW)._replace(sub_scale=q.block_size)

    def decode(self, q: "QuantizedArray") -> np.ndarray:
        rows, _, groups = self.grid(q.spec)
        scales = q.scales.view(E4M3).astype(FLOAT32).reshape(rows, groups)
        if (multipliers := q.parts["multipliers"]) is not None:
            scales *= multipliers[:, None]
        if (divisors := q.parts["divisors"]) is not None:
            scales /= divisors[:, None]
        return self._scaled(q, scales)

    def random_parts(self, spec: Spec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        parts = super().random_parts(spec, rng)
        divisors = rng.uniform(100, 1000, self.grid(spec).rows if rng.integers(2) else 1)
        name, values = ("divisors", divisors) if rng.integers(2) else ("multipliers", 1 / divisors)
        scales = _random_e4m3(parts["scales"].size, rng)
        return {"codes": parts["codes"], "scales": scales, name: values.astype(FLOAT32)}


def _random_e4m3(size: int, rng: np.random.Generator) -> np.ndarray:
    """The bytes of any values but NaN, whose low seven bits are all ones."""
    codes = rng.integers(0, 254, size, np.uint8)
    return np.asarray(codes + (codes >= 127))


FP8, MXFP4, NVFP4 = Fp8(), Mxfp4(), Nvfp4()
