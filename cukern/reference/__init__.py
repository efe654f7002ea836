"""The definition of each op, in NumPy.

These take the op's arguments, less `out` and `stream`, and check none of them: the op itself, given
NumPy arrays, checks its arguments and then runs its reference.
"""

from cukern.reference.attention import attention
from cukern.reference.dequantize import dequantize
from cukern.reference.gated_activation import gated_activation
from cukern.reference.join_rows import join_rows
from cukern.reference.linear import linear
from cukern.reference.patch_layout import patch_layout
from cukern.reference.patchify import patchify
from cukern.reference.quantize import quantize
from cukern.reference.quantized_linear import QuantizedLinear
from cukern.reference.rms_norm import add_rms_norm, rms_norm
from cukern.reference.rotary import rotary, rotary_append

__all__ = [
    "QuantizedLinear",
    "add_rms_norm",
    "attention",
    "dequantize",
    "gated_activation",
    "join_rows",
    "linear",
    "patch_layout",
    "patchify",
    "quantize",
    "rms_norm",
    "rotary",
    "rotary_append",
]
