"""A toy format, from outside the package.

Its 4-bit codes have the first in the low nibble. Groups never cross rows, and the last may be
short. Scales have one of two dtypes, and the zero points may be left out.
"""

import math
from pathlib import Path

import numpy as np

from cukern.geometry import ceil_div
from cukern.quantized.formats.format import Format, Part
from cukern.values import FLOAT16, FLOAT32, UINT8


class ZeroPoint(Format):
    name, bits, part_names = "zero_point", 4, ("codes", "scales", "zeros")
    header, struct = Path(__file__).with_suffix(".cuh"), "ZeroPoint<Scale>"
    members = (
        "const u8* codes; const Scale* scales; const u8* zeros; Divisor columns, group; i64 groups"
    )
    variants = ({"Scale": FLOAT16}, {"Scale": FLOAT32})

    def parts(self, spec):
        *batch, columns = spec.shape
        assert columns % 2 == 0
        groups = math.prod(batch) * ceil_div(columns, spec.block_size)
        return {
            "codes": Part(math.prod(spec.shape) // 2, [UINT8]),
            "scales": Part(groups, [FLOAT16, FLOAT32]),
            "zeros": Part(groups, [UINT8], optional=True),
        }

    def arguments(self, spec, parts):
        columns, group = spec.shape[-1], spec.block_size
        sizes = {"columns": columns, "group": group, "groups": ceil_div(columns, group)}
        return {"Scale": parts["scales"].dtype, **sizes}

    def decode(self, q):
        def for_each_element(part):
            groups = part.reshape(-1, ceil_div(q.shape[-1], q.block_size)).astype(FLOAT32)
            return groups.repeat(q.block_size, axis=1)[:, : q.shape[-1]].ravel()

        codes, zeros = np.stack([q.codes & 15, q.codes >> 4], axis=-1).ravel(), q.parts["zeros"]
        zeros = np.float32(8) if zeros is None else for_each_element(zeros)
        return (codes - zeros) * for_each_element(q.scales)
