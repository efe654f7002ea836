"""GPTQ: integers, transposed. A word of `qweight` runs along a row, and one of `qzeros` across."""

import functools
from typing import Any

from cukern.checkpoint.entry import Arrays, Entry, Unsupported
from cukern.checkpoint.schemes import words
from cukern.checkpoint.schemes.layer import Layer, Written, outline_of, spelling_of
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, require
from cukern.ops.repack import copy, split_rows
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Spec
from cukern.values import FLOATS, INT32, UINT8

METHOD = "gptq"

_V1, _V2 = "gptq", "gptq_v2"


def obstacle(settings: dict[str, Any]) -> str | None:
    version = "marlin" if settings.get("is_marlin_format") else _version(settings)
    return None if version in (_V1, _V2) else f"it is GPTQ in the checkpoint_format {version}"


def take(layer: Layer) -> Entry | None:
    if layer.settings.method != METHOD or not layer.has("qweight"):
        return None
    if not layer.has("qweight", INT32):
        raise Unsupported(f"it is GPTQ packed in {layer.tensors['qweight'].dtype}, not in int32")
    codes, zeros = (layer.take_matrix(name, [INT32]) for name in ("qweight", "qzeros"))
    scales = layer.take_matrix("scales", FLOATS)
    groups, rows = scales.shape
    format = words.format_for(32 * zeros.shape[1] / rows, "GPTQ")
    require("qweight", (codes.shape[0], rows), codes.shape)
    require("qzeros", (groups, zeros.shape[1]), zeros.shape)

    columns = codes.shape[0] * 32 // format.bits
    sources = {"qweight": codes, "qzeros": zeros, "scales": scales}
    if indexed := layer.has("g_idx"):
        sources["g_idx"] = layer.take("g_idx", [INT32], (columns,))
    size = group_size(layer.settings.values, columns, groups, indexed)
    spec, version = Spec(format, (rows, columns), size), _version(layer.settings.values)
    parts = {"codes": UINT8, "scales": scales.dtype, "zeros": UINT8}
    outline = outline_of(spec, scales.dtype, parts, METHOD, version=version, indexed=indexed)
    return Entry(outline, sources, functools.partial(_repack, spec, version))


def scatter(q: QuantizedArray) -> Written | None:
    if not (spelling := spelling_of(q, METHOD)) or q.parts["zeros"] is None:
        return None
    rows, bits, version = q.shape[0], q.spec.format.bits, spelling["version"]
    zeros = q.parts["zeros"].reshape(rows, -1)
    tensors = {
        ".qweight": q.codes.view(INT32).reshape(rows, -1).T,
        ".qzeros": words.merge_rows(zeros, words.in_order(bits), _addend(bits, version)).T,
        ".scales": q.scales.reshape(rows, -1).T,
    }
    if spelling["indexed"] or q.parts["groups"] is not None:
        tensors[".g_idx"] = words.g_idx_of(q)
    settings = {"quant_method": METHOD, "checkpoint_format": version, "group_size": q.block_size}
    return Written(tensors, settings)


def group_size(settings: dict[str, Any], columns: int, groups: int, indexed: bool) -> int:
    """The config's, if it fits. `dynamic` may give a layer another, which the shapes alone do not
    tell, since the last group may be short. But with a `g_idx`, any size that fits will do.
    """
    named = settings.get("group_size", settings.get("q_group_size"))
    least = ceil_div(columns, groups)
    guesses = [1 << (least - 1).bit_length(), least] if indexed else []
    for size in (columns if groups == 1 else named, *guesses):
        if type(size) is int and size > 0 and ceil_div(columns, size) == groups:
            return size
    expected = f"one that makes {groups} groups of {columns} columns"
    raise wrong_value("group_size", expected, f"{named!r:.40}")


def _version(settings: dict[str, Any]) -> str:
    return f"{settings.get('checkpoint_format') or settings.get('format') or _V1!s:.40}".lower()


def _addend(bits: int, version: str) -> int:
    """v1 took one from each zero point in a single subtraction from the word, with borrows."""
    return (2**32 - 1) // (2**bits - 1) if version == _V1 else 0


def _repack(spec: Spec, version: str, arrays: Arrays) -> Arrays:
    bits, rows = spec.format.bits, spec.shape[0]
    return {
        **(words.shuffled_groups(arrays["g_idx"], spec) if "g_idx" in arrays else {}),
        "codes": copy(arrays["qweight"].T).view(UINT8),
        "scales": copy(arrays["scales"].T),
        "zeros": split_rows(arrays["qzeros"].T, rows, words.in_order(bits), _addend(bits, version)),
    }
