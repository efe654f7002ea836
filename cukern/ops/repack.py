"""Moving the parts of a quantized array about, where they are: for loading and for `join_rows`.

CuPy's own kernels would need a compiler, which a machine with a bundle lacks.
"""

from collections.abc import Sequence

import numpy as np

from cukern.errors import import_extra
from cukern.geometry import ceil_div
from cukern.reference import repack as reference
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.restride import RESTRIDE, plan_copy
from cukern.values import UINT8, Array, Shape


def copy(x: Array, shape: Shape | None = None, out: Array | None = None) -> Array:
    """`x`, broadcast to `shape` if one is given, in `out` or a new dense array."""
    if shape is not None:
        x = (np if isinstance(x, np.ndarray) else import_extra("cupy")).broadcast_to(x, shape)
    return _COPY.run([x, out], (), None)[0]


def split_rows(
    words: Array, rows: int, order: Sequence[int], addend: int = 0, paired: bool = False
) -> Array:
    """`rows` rows of bytes, from a matrix of int32 whose words have a field for several rows each.

    With P fields in a word, field j of row r is for row r * P + order[j]. `addend` is added to each
    word first, and wraps. If `paired`, a byte has the nibbles of two columns, the first one low.
    """
    return _SPLIT.run([words, None], (rows, tuple(order), addend, paired), None)[0]


def _check_split(words: Layout, rows: int, paired: bool) -> Outputs:
    return [((rows, words.shape[1] // (1 + paired)), UINT8)]


def _plan_split(words: Rows, out: Rows, order: Sequence[int], addend: int, paired: bool) -> Launch:
    return _SPLIT_ROWS.variant().launch(
        grid=ceil_div(words.count * out.columns, _THREADS),
        block=_THREADS,
        words=words,
        bits=32 // len(order),
        order=sum(row << 4 * field for field, row in enumerate(order)),
        addend=addend,
        paired=paired,
        out=out,
    )


def _as_it_is(layout: Layout, slot: int) -> tuple[Layout, int]:
    return layout, slot


_COPY = Op(
    RESTRIDE,
    [Operand("x", view=_as_it_is)],
    [Operand("out", view=_as_it_is)],
    check=lambda x: [(x.shape, x.dtype)],
    plan=lambda x, out: plan_copy(*x, *out),
    reference=lambda x: x.copy(),
)

_THREADS = 256  # kThreads
_SPLIT_ROWS = built_in(
    "repack.cu",
    "split_rows",
    "Rows<const i32> words; u32 bits, order, addend; bool paired; Rows<u8> out",
)
_SPLIT = Op(
    _SPLIT_ROWS,
    [Operand("words", row_axis=-1)],
    [Operand("out", row_axis=-1)],
    options=dict.fromkeys(("rows", "order", "addend", "paired"), unchecked),
    check=_check_split,
    plan=_plan_split,
    reference=reference.split_rows,
)
