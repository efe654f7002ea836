"""What the schemes of integers share: fields in 32-bit words, and each column's group."""

from collections.abc import Sequence

import numpy as np

from cukern.checkpoint.entry import Arrays, Unsupported
from cukern.devices import download, upload_beside
from cukern.errors import wrong_value
from cukern.geometry import ceil_div
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Spec
from cukern.quantized.formats.integers import (
    INT4_GROUPED,
    INT8_GROUPED,
    MAX_SHUFFLED_GROUPS,
    Integers,
)
from cukern.values import INT32, UINT16, Array

FORMATS = (INT4_GROUPED, INT8_GROUPED)


def format_for(bits: float, method: str) -> Integers:
    for format in FORMATS:
        if format.bits == bits:
            return format
    raise Unsupported(f"it is {bits:g}-bit {method}, and cukern decodes 4 and 8 bits")


def in_order(bits: int) -> range:
    """The order of a word's fields in every scheme but AWQ."""
    return range(32 // bits)


def merge_rows(elements: np.ndarray, order: Sequence[int], addend: int = 0) -> np.ndarray:
    """The words from which `split_rows` gives a matrix of `elements`. Spare fields are zero."""
    bits, fields = 32 // len(order), len(order)
    if (largest := elements.max(initial=0)) >= 2**bits:
        raise wrong_value("zeros", f"values of {bits} bits", largest)
    words = np.zeros((ceil_div(len(elements), fields), elements.shape[1]), np.uint32)
    for field, row in enumerate(order):
        rows = elements[row::fields]
        words[: len(rows)] |= rows.astype(np.uint32) << bits * field
    return np.asarray(words - np.uint32(addend)).view(INT32)


def shuffled_groups(g_idx: Array, spec: Spec) -> Arrays:
    """The part "groups" for a file's `g_idx`; or none, if that puts the columns in order."""
    indices = _checked(download(g_idx), spec)
    if np.array_equal(indices, _regular(spec)):
        return {}
    if "groups" not in spec.parts:
        raise wrong_value("g_idx", f"at most {MAX_SHUFFLED_GROUPS} shuffled groups", "more")
    return {"groups": upload_beside(g_idx, indices.astype(UINT16))}


def g_idx_of(q: QuantizedArray) -> np.ndarray:
    groups = q.parts["groups"]
    return _regular(q.spec) if groups is None else _checked(groups.astype(INT32), q.spec)


def _regular(spec: Spec) -> np.ndarray:
    return (np.arange(spec.shape[-1]) // spec.block_size).astype(INT32)


def _checked(indices: np.ndarray, spec: Spec) -> np.ndarray:
    groups = ceil_div(spec.shape[-1], spec.block_size)
    for index in indices[(indices < 0) | (indices >= groups)][:1]:
        raise wrong_value("g_idx", f"groups from 0 to {groups - 1}", index)
    return indices
