"""bitsandbytes' LLM.int8: (code * scale) * (1 / 127), with a scale for each row."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import product
from cukern.quantized.formats.absmax import Absmax, normalize, scaled
from cukern.quantized.formats.format import Part, Spec
from cukern.quantized.formats.tiling import WHOLE_ROW, Tiling
from cukern.values import FLOAT32, INT8

if TYPE_CHECKING:
    from cukern.quantized import QuantizedArray

_GAIN = 1 / 127


class Int8(Absmax):
    name, bits, part_names, per_row = "int8", 8, ("codes", "scales"), True
    struct, members = "Int8", "const i8* codes; const float* scales; Divisor columns"
    may_tile = read_from_tiles = True

    def parts(self, spec: Spec) -> dict[str, Part]:
        if not spec.shape:
            raise wrong_value("shape", "at least one axis for int8", spec.shape)
        if spec.block_size != spec.shape[-1]:
            raise wrong_value("block_size", f"the row length {spec.shape[-1]}", spec.block_size)
        size, rows = product(*spec.shape), product(*spec.shape[:-1])
        return {"codes": Part(size, [INT8]), "scales": Part(rows, [FLOAT32])}

    def arguments(self, spec: Spec, parts: Mapping[str, Any]) -> dict[str, Any]:
        return {"columns": spec.block_size}

    def tiling(self, q: "QuantizedArray") -> Tiling:
        return Tiling("integers", WHOLE_ROW, gain=_GAIN)

    def decode(self, q: "QuantizedArray") -> np.ndarray:
        values = scaled(q.codes.astype(FLOAT32), q.scales, q.block_size)
        return np.asarray(values * np.float32(_GAIN))

    def encode(self, x: np.ndarray, spec: Spec) -> dict[str, np.ndarray]:
        rows = x.astype(FLOAT32, order="C").reshape(product(*x.shape[:-1]), spec.block_size)
        scales = normalize(rows, top=127)
        return {"codes": np.rint(rows).astype(INT8).ravel(), "scales": scales}


ROWWISE_INT8 = Int8()
