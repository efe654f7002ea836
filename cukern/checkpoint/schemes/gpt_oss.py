"""gpt-oss's MXFP4: the tensors <layer>_blocks and <layer>_scales, with an axis for the experts."""

from cukern.checkpoint.entry import Entry
from cukern.checkpoint.schemes.layer import Layer, Written, outline_of, spelling_of
from cukern.errors import wrong_value
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.minifloats import MXFP4
from cukern.values import BFLOAT16, UINT8

METHOD = "mxfp4"
SUFFIXES = ("_blocks", "_scales")

_BLOCK_BYTES = 16


def take(layer: Layer) -> Entry | None:
    if layer.settings.method != METHOD or not any(map(layer.has, SUFFIXES)):
        return None
    codes = layer.take("_blocks", [UINT8])
    if len(codes.shape) < 2 or codes.shape[-1] != _BLOCK_BYTES or not codes.nbytes:
        raise wrong_value("_blocks", f"shape (..., blocks, {_BLOCK_BYTES}), not empty", codes.shape)
    scales = layer.take("_scales", [UINT8], codes.shape[:-1])
    spec = MXFP4.spec((*codes.shape[:-2], 2 * _BLOCK_BYTES * codes.shape[-2]), 0)
    outline = outline_of(spec, BFLOAT16, {"codes": UINT8, "scales": UINT8}, METHOD)
    return Entry(outline, {"codes": codes.as_bytes(), "scales": scales.as_bytes()})


def scatter(q: QuantizedArray) -> Written | None:
    """A matrix that came from elsewhere is left to compressed-tensors."""
    if q.spec.format is not MXFP4 or (len(q.shape) == 2 and not spelling_of(q, METHOD)):
        return None
    shape = (*q.shape[:-1], q.shape[-1] // q.block_size)
    tensors = {"_blocks": q.codes.reshape(*shape, _BLOCK_BYTES), "_scales": q.scales.reshape(shape)}
    return Written(tensors, {"quant_method": METHOD})
