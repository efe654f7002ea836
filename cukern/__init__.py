"""CUDA inference kernels for CuPy arrays. Given NumPy arrays, each op runs its reference."""

from cukern import geometry, reference, testing
from cukern.checkpoint import load_checkpoint, save_checkpoint
from cukern.emulator import emulate
from cukern.errors import CukernError
from cukern.fusion import LoRA, RMSNorm
from cukern.ops.attention import attention
from cukern.ops.dequantize import dequantize
from cukern.ops.embedding import embedding
from cukern.ops.experts import Experts
from cukern.ops.gated_activation import activate, gated_activation
from cukern.ops.join_rows import join_rows
from cukern.ops.layer_norm import add_layer_norm, layer_norm
from cukern.ops.linear import linear
from cukern.ops.patch_layout import patch_layout
from cukern.ops.patchify import patchify
from cukern.ops.quantize import quantize
from cukern.ops.quantized_linear import QuantizedLinear
from cukern.ops.rms_norm import add_rms_norm, rms_norm
from cukern.ops.rotary import rotary, rotary_append
from cukern.ops.route import route
from cukern.ops.sample import sample
from cukern.ops.scale_add import scale_add
from cukern.ops.segment_mean import segment_mean
from cukern.ops.softmax import softmax
from cukern.ops.top_k import top_k
from cukern.quantized import QuantizedArray
from cukern.runtime.kernel import Kernel
from cukern.sizes import fit_size
from cukern.testing.tuning import tune
from cukern.toolchain.builder import build
from cukern.toolchain.bundle import Bundle

__version__ = "0.1.0"
__all__ = [
    "Bundle",
    "CukernError",
    "Experts",
    "Kernel",
    "LoRA",
    "QuantizedArray",
    "QuantizedLinear",
    "RMSNorm",
    "activate",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "build",
    "dequantize",
    "embedding",
    "emulate",
    "fit_size",
    "gated_activation",
    "geometry",
    "join_rows",
    "layer_norm",
    "linear",
    "load_checkpoint",
    "patch_layout",
    "patchify",
    "quantize",
    "reference",
    "rms_norm",
    "rotary",
    "rotary_append",
    "route",
    "sample",
    "save_checkpoint",
    "scale_add",
    "segment_mean",
    "softmax",
    "testing",
    "top_k",
    "tune",
]
