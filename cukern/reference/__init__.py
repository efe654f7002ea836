"""The definition of each op, in NumPy.

These take the op's arguments, less `out` and `stream`, and check none of them: the op itself, given
NumPy arrays, checks its arguments and then runs its reference.
"""

from cukern.reference.attention import attention
from cukern.reference.dequantize import dequantize
from cukern.reference.embedding import embedding
from cukern.reference.experts import Experts
from cukern.reference.gated_activation import activate, gated_activation
from cukern.reference.join_rows import join_rows
from cukern.reference.layer_norm import add_layer_norm, layer_norm
from cukern.reference.linear import linear
from cukern.reference.patch_layout import patch_layout
from cukern.reference.patchify import patchify
from cukern.reference.quantize import quantize
from cukern.reference.quantized_linear import QuantizedLinear
from cukern.reference.rms_norm import add_rms_norm, rms_norm
from cukern.reference.rotary import rotary, rotary_append
from cukern.reference.route import route
from cukern.reference.sample import sample
from cukern.reference.scale_add import scale_add
from cukern.reference.segment_mean import segment_mean
from cukern.reference.softmax import softmax
from cukern.reference.top_k import top_k

__all__ = [
    "Experts",
    "QuantizedLinear",
    "activate",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "dequantize",
    "embedding",
    "gated_activation",
    "join_rows",
    "layer_norm",
    "linear",
    "patch_layout",
    "patchify",
    "quantize",
    "rms_norm",
    "rotary",
    "rotary_append",
    "route",
    "sample",
    "scale_add",
    "segment_mean",
    "softmax",
    "top_k",
]
