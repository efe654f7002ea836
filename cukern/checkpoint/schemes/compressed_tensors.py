"""compressed-tensors: packed integers, FP8, NVFP4 and MXFP4, in any mix.

Its config gives each group of settings to layers by class, by name or by regular expression. A
file cannot be trusted with those, and does not have the classes. So a layer gets the settings
that its tensors fit, and is refused if they fit two that would decode it differently.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from cukern.checkpoint.entry import Arrays, Entry, Unsupported
from cukern.checkpoint.schemes import fp4, fp8, words
from cukern.checkpoint.schemes.layer import Layer, Written, outline_of, spelling_of
from cukern.checkpoint.settings import Settings
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.ops.repack import split_rows
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Spec
from cukern.values import FLOATS, INT8, INT32, UINT8, Shape

METHOD = "compressed-tensors"
MAX_KINDS = 64
"""Of different settings for weights. Each is tried on every layer."""

_GLOBAL_SCALE = {"divisors": "weight_global_scale"}
_WHOLE = 2**31  # rows or columns: more than any weight has
_INT64 = np.dtype(np.int64)


class _Kind(NamedTuple):
    is_integer: bool
    bits: int
    symmetric: bool
    block: Shape
    """The rows and the columns that share a scale."""


def obstacle(settings: dict[str, Any]) -> str | None:
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key):
            return f"it is compressed-tensors with a {key}"
    return None


def take(layer: Layer) -> Entry | None:
    if layer.settings.method != METHOD:
        return None
    if layer.has("weight_packed", UINT8):
        is_nvfp4 = not layer.has("weight_scale", UINT8)
        return fp4.take(layer, METHOD, "weight_packed", _GLOBAL_SCALE if is_nvfp4 else {})
    if layer.has("weight_packed") and layer.has("scale_packed"):
        raise Unsupported("it is compressed-tensors in the format marlin-24")
    if layer.has("weight_packed"):
        return _take_integers(layer)
    if layer.has("weight", INT8) and layer.has("weight_scale"):
        raise Unsupported("it is compressed-tensors in the format int-quantized")
    return fp8.take_with(layer, (k.block for k in layer.settings.once(_kinds) if not k.is_integer))


def scatter(q: QuantizedArray) -> Written | None:
    settings: dict[str, Any] = {"quant_method": METHOD}
    for global_scale in ({}, _GLOBAL_SCALE):
        if fp4.has_only(q, global_scale):
            return Written(fp4.scatter(q, METHOD, "weight_packed", global_scale), settings)
    if q.spec.format not in words.FORMATS:
        return None

    rows, bits, zeros = q.shape[0], q.spec.format.bits, q.parts["zeros"]
    spelling = spelling_of(q, METHOD)
    tensors = {
        ".weight_packed": q.codes.view(INT32).reshape(rows, -1),
        ".weight_scale": q.scales.reshape(rows, -1),
        ".weight_shape": np.array(q.shape, spelling.get("shape_dtype", _INT64)),
    }
    if zeros is not None:
        packed = words.merge_rows(zeros.reshape(rows, -1), words.in_order(bits))
        tensors[".weight_zero_point"] = packed
    if spelling.get("indexed") or q.parts["groups"] is not None:
        tensors[".weight_g_idx"] = words.g_idx_of(q)
    weights = {"type": "int", "num_bits": bits, "symmetric": zeros is None}
    weights |= {"strategy": "group", "group_size": q.block_size}
    return Written(tensors, settings | {"config_groups": {"group_0": {"weights": weights}}})


def _take_integers(layer: Layer) -> Entry:
    codes, scales = layer.take_matrix("weight_packed", [INT32]), layer.take("weight_scale", FLOATS)
    stored_shape = layer.take("weight_shape", [_INT64, INT32], (2,))
    rows, columns = stored_shape.read().tolist()
    if rows != codes.shape[0] or not 0 < columns <= 8 * codes.nbytes // rows:
        raise wrong_value("weight_shape", f"one that fits {codes.shape} words", (rows, columns))
    symmetric = not layer.has("weight_zero_point")
    bits, size = _fitting(layer.settings, (rows, columns), codes.shape[1], scales.shape, symmetric)
    format = words.format_for(bits, METHOD)
    spec = Spec(format, (rows, columns), size)
    require("weight_packed", spec.parts["codes"].size, codes.nbytes)

    sources = {"codes": codes.as_bytes(), "scales": scales}
    parts = {"codes": UINT8, "scales": scales.dtype}
    if not symmetric:
        if not layer.has("weight_zero_point", INT32):
            raise Unsupported("it is compressed-tensors with zero points that are not packed")
        packed_shape = (ceil_div(rows * bits, 32), scales.shape[1])
        sources["zeros"] = layer.take("weight_zero_point", [INT32], packed_shape)
        parts["zeros"] = UINT8
    if indexed := layer.has("weight_g_idx"):
        sources["g_idx"] = layer.take("weight_g_idx", [INT32], (columns,))
    choices = {"indexed": indexed, "shape_dtype": stored_shape.dtype}
    outline = outline_of(spec, scales.dtype, parts, METHOD, **choices)
    return Entry(outline, sources, functools.partial(_repack, spec))


def _fitting(
    settings: Settings, shape: Shape, row_words: int, scales: Shape, symmetric: bool
) -> tuple[int, int]:
    """The bits and the group size of a layer of integers."""
    rows, columns = shape

    def fits(kind: _Kind) -> bool:
        # Where the bits do not divide 32, a code may or may not run on into the next word.
        counts = (ceil_div(columns * kind.bits, 32), ceil_div(columns, 32 // kind.bits))
        grouped = kind.block[0] == 1 and scales == (rows, ceil_div(columns, kind.block[1]))
        return kind.is_integer and kind.symmetric == symmetric and row_words in counts and grouped

    found = {
        (kind.bits, min(kind.block[1], columns)) for kind in settings.once(_kinds) if fits(kind)
    }
    if len(found) != 1:
        layer = f"{'' if symmetric else 'a'}symmetric integers {shape} with scales {scales}"
        groups = f"{len(found) or 'none'} of its config_groups"
        raise Unsupported(f"it is compressed-tensors, and {groups} fit {layer}, by row or by group")
    return found.pop()


def _kinds(settings: dict[str, Any]) -> set[_Kind]:
    groups = settings.get("config_groups")
    groups = groups.values() if isinstance(groups, dict) else ()
    weights = (group.get("weights") for group in groups if isinstance(group, dict))
    kinds = {kind for each in weights if isinstance(each, dict) and (kind := _kind(each))}
    if len(kinds) > MAX_KINDS:
        raise wrong_value("config_groups", f"at most {MAX_KINDS} kinds of weights", len(kinds))
    return kinds


def _kind(weights: dict[str, Any]) -> _Kind | None:
    """None for settings that no layer can have."""
    blocks = {
        "tensor": [_WHOLE, _WHOLE],
        "channel": [1, _WHOLE],
        "group": [1, weights.get("group_size")],
        "block": weights.get("block_structure"),
    }
    block: Any = blocks.get(str(weights.get("strategy")))
    bits = weights.get("num_bits")
    if not fp8.is_block(block) or type(bits) is not int or not 0 < bits <= 32:
        return None
    is_integer = weights.get("type", "int") == "int"
    return _Kind(is_integer, bits, bool(weights.get("symmetric", True)), tuple(block))


def _repack(spec: Spec, arrays: Arrays) -> Arrays:
    parts = {"codes": arrays["codes"], "scales": arrays["scales"]}
    if "g_idx" in arrays:
        parts |= words.shuffled_groups(arrays["g_idx"], spec)
    if "zeros" in arrays:
        order = words.in_order(spec.format.bits)
        parts["zeros"] = split_rows(arrays["zeros"], spec.shape[0], order)
    return parts
