"""AWQ's GEMM packing: 4-bit integers, transposed. Each word has a nibble of eight rows."""

from typing import Any

from cukern.checkpoint.entry import Arrays, Entry, Unsupported
from cukern.checkpoint.schemes import words
from cukern.checkpoint.schemes.gptq import group_size
from cukern.checkpoint.schemes.layer import Layer, Written, outline_of, spelling_of
from cukern.ops.repack import copy, split_rows
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Spec
from cukern.quantized.formats.grouped import unpack_codes
from cukern.quantized.formats.integers import INT4_GROUPED
from cukern.values import FLOATS, INT32, UINT8

METHOD = "awq"

_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def obstacle(settings: dict[str, Any]) -> str | None:
    for key in ("version", "format"):  # transformers 5 renamed it
        if (packing := f"{settings.get(key) or 'gemm'!s:.40}").lower() != "gemm":
            return f"it is AWQ in the {packing} packing, not in GEMM"
    if settings.get("backend") == "llm-awq":
        return "it is AWQ in the packing of llm-awq, not in GEMM"
    bits = settings.get("bits", settings.get("w_bit", 4))
    return None if bits == 4 else f"it is {bits!s:.40}-bit AWQ"


def take(layer: Layer) -> Entry | None:
    if layer.settings.method != METHOD or not layer.has("qweight"):
        return None
    codes, scales = layer.take_matrix("qweight", [INT32]), layer.take_matrix("scales", FLOATS)
    (columns, row_words), (groups, rows) = codes.shape, scales.shape
    if rows != 8 * row_words or columns % 8:
        shapes = f"qweight {codes.shape} and scales {scales.shape}"
        raise Unsupported(f"{shapes} are not 4-bit AWQ in the GEMM packing, in multiples of 8")
    zeros = layer.take("qzeros", [INT32], (groups, row_words))
    size = group_size(layer.settings.values, columns, groups, indexed=False)
    parts = {"codes": UINT8, "scales": scales.dtype, "zeros": UINT8}
    outline = outline_of(Spec(INT4_GROUPED, (rows, columns), size), scales.dtype, parts, METHOD)
    return Entry(outline, {"qweight": codes, "qzeros": zeros, "scales": scales}, _repack)


def scatter(q: QuantizedArray) -> Written | None:
    if not spelling_of(q, METHOD) or q.parts["zeros"] is None or q.parts["groups"] is not None:
        return None
    rows = q.shape[0]
    tensors = {
        ".qweight": words.merge_rows(unpack_codes(q.codes, 4).reshape(q.shape), _ORDER).T,
        ".qzeros": words.merge_rows(q.parts["zeros"].reshape(rows, -1), _ORDER).T,
        ".scales": q.scales.reshape(rows, -1).T,
    }
    return Written(tensors, {"quant_method": METHOD, "group_size": q.block_size})


def _repack(arrays: Arrays) -> Arrays:
    rows = arrays["scales"].shape[1]
    return {
        "codes": split_rows(arrays["qweight"].T, rows, _ORDER, paired=True),
        "scales": copy(arrays["scales"].T),
        "zeros": split_rows(arrays["qzeros"].T, rows, _ORDER),
    }
