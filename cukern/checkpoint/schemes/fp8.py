"""An E4M3 weight, with a scale for all of it, for each row or for each block."""

import functools
from collections.abc import Iterable
from typing import Any

from cukern.checkpoint.entry import Arrays, Entry, Unsupported
from cukern.checkpoint.schemes.layer import Layer, Written, outline_of, spelling_of
from cukern.geometry import ceil_div
from cukern.ops.repack import copy
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Spec
from cukern.quantized.formats.minifloats import FP8
from cukern.values import BFLOAT16, E4M3, E8M0, FLOAT16, FLOATS, UINT8, Shape

METHOD = "fp8"
METHODS = (None, METHOD, "fbgemm_fp8", "modelopt")
MIN_BLOCK_COLUMNS = 32
"""Of a block of several rows. Each row gets a copy of its scale, which must stay small."""

_SCALES = ("weight_scale_inv", "weight_scale")  # despite its name, the first multiplies too


def take(layer: Layer) -> Entry | None:
    if layer.settings.method not in METHODS:
        return None
    return take_with(layer, [layer.settings.values.get("weight_block_size")])


def take_with(layer: Layer, blocks: Iterable[Any]) -> Entry | None:
    """`blocks` are the sizes, as [rows, columns], that the config has for any of its layers."""
    suffix = next(filter(layer.has, _SCALES), None)
    if not suffix or not layer.has("weight", E4M3):
        return None
    if len(shape := layer.tensors["weight"].shape) > 2:
        raise Unsupported(f"it is scaled FP8 of {len(shape)} axes")
    codes, scales = layer.take_matrix("weight", [E4M3]), layer.take(suffix, [*FLOATS, E8M0, UINT8])
    block_rows, block_columns = _block(shape, scales.shape, blocks)
    held = scales.as_bytes() if scales.dtype == E8M0 else scales
    outline = outline_of(
        Spec(FP8, shape, block_columns),
        FLOAT16 if scales.dtype == FLOAT16 else BFLOAT16,
        {"codes": UINT8, "scales": held.dtype},
        METHOD,
        suffix=suffix,
        block_rows=block_rows,
        scales_shape=scales.shape,
        as_bytes=scales.dtype == UINT8,
    )
    sources = {"codes": codes.as_bytes(), "scales": held}
    return Entry(outline, sources, functools.partial(_repack, shape[0], block_rows))


def scatter(q: QuantizedArray) -> Written | None:
    if q.spec.format is not FP8:
        return None
    spelling, scales = spelling_of(q, METHOD), q.scales.reshape(q.shape[0], -1)
    block_rows = spelling.get("block_rows", 1)
    shared = scales[::block_rows]
    if spelling and shared.repeat(block_rows, axis=0)[: len(scales)].tobytes() == scales.tobytes():
        scales = shared.reshape(spelling["scales_shape"])
    else:
        block_rows = 1
    if scales.dtype == UINT8 and not spelling.get("as_bytes"):
        scales = scales.view(E8M0)
    suffix = spelling.get("suffix", _SCALES[0])
    tensors = {".weight": q.codes.view(E4M3).reshape(q.shape), f".{suffix}": scales}
    settings = {"quant_method": METHOD, "weight_block_size": [block_rows, q.block_size]}
    return Written(tensors, settings)


def is_block(value: Any) -> bool:
    """Whether a value from a config is a number of rows and a number of columns."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(type(size) is int and size > 0 for size in value)


def _block(shape: Shape, scales: Shape, blocks: Iterable[Any]) -> Shape:
    """Blocks at the edges may be short, so the shapes tell only a whole weight or a whole row."""
    rows, columns = shape
    if scales in ((), (1,), (1, 1)):
        return shape
    if scales in ((rows,), (rows, 1)):
        return 1, columns
    clipped = {tuple(map(min, block, shape)) for block in blocks if is_block(block)}
    fitting = [block for block in clipped if tuple(map(ceil_div, shape, block)) == scales]
    if len(fitting) != 1:
        found = f"{len(fitting) or 'no'} block sizes for scales {scales} on a weight {shape}"
        raise Unsupported(f"it is block FP8, and its quantization_config has {found}")
    if fitting[0][0] > 1 and fitting[0][1] < min(MIN_BLOCK_COLUMNS, columns):
        raise Unsupported(f"it is FP8 in blocks of fewer than {MIN_BLOCK_COLUMNS} columns")
    return fitting[0]


def _repack(rows: int, block_rows: int, arrays: Arrays) -> Arrays:
    if block_rows == 1:
        return arrays
    scales = arrays["scales"].reshape(ceil_div(rows, block_rows), 1, -1)
    repeated = copy(scales, (len(scales), block_rows, scales.shape[2]))
    return arrays | {"scales": repeated.reshape(-1, scales.shape[2])[:rows]}
