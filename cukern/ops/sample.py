"""From logits to the ids of the next tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cukern import reference
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, require
from cukern.runtime import select
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.heads import INDEX_TYPES, Indexes, require_indexes
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.runtime.structs import Scalar, declare_struct
from cukern.runtime.target import Target
from cukern.values import FLOAT32, FLOAT64, FLOATS, INT64, Array, is_real, require_dtype


class _Setting(NamedTuple):
    kind: str
    """Its type in C++."""
    most: float
    expected: str


_SETTINGS = {
    "temperature": _Setting("float", float(np.finfo(FLOAT32).max), "a finite number, 0 or more"),
    "top_k": _Setting("i64", INT64_MAX, "an integer, 0 or more"),
    "top_p": _Setting("float", 1, "a number from 0 to 1"),
    "min_p": _Setting("float", 1, "a number from 0 to 1"),
}


def sample(
    logits: Array,
    seeds: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """An int64 id from each row of `logits`: a pure function of that row, its seed and settings.

    The settings apply in this order, as in transformers, and a temperature of 0 takes the likeliest
    id. Each is a number, or like `seeds` an array with a value for each row. A row with nothing to
    choose gives -1.
    """
    arrays, numbers = [logits, seeds], []
    given = (temperature, top_k, top_p, min_p)
    for (name, setting), value in zip(_SETTINGS.items(), given, strict=True):
        if is_real(value):
            if not 0 <= value <= setting.most:
                raise wrong_value(name, setting.expected, value)
            arrays.append(None)
            numbers.append(value)
        elif hasattr(value, "shape"):
            arrays.append(value)
            numbers.append(0)
        else:
            raise wrong_type(name, "a number, or an array with one for each row", type_name(value))
    return _OP.run([*arrays, out], (), stream, numbers)[0]


def _check(logits: Layout, seeds: Layout, per_row: Mapping[str, Layout | None]) -> Outputs:
    select.require_scannable("logits", logits)
    require_indexes("seeds", seeds, logits.shape[:-1])
    for name, array in per_row.items():
        if array:
            dtypes = (FLOAT32, FLOAT64) if _SETTINGS[name].kind == "float" else INDEX_TYPES
            require_dtype(name, array.dtype, *dtypes)
            require(name, logits.shape[:-1], array.shape)
    return [(logits.shape[:-1], INT64)]


def _as_column(ids: Layout, slot: int) -> Rows | None:
    """Rows of one id each, so that a strided `out`, such as `tokens[:, step]`, needs no copy."""
    return ids.rows(len(ids.shape), slot)


def _plan(
    target: Target,
    logits: Rows,
    seeds: Indexes,
    per_row: Mapping[str, Indexes | None],
    out: Rows,
    temperature: Scalar,
    top_k: Scalar,
    top_p: Scalar,
    min_p: Scalar,
) -> Launch:
    common = zip(_SETTINGS, (temperature, top_k, top_p, min_p), strict=True)
    settings: dict[str, Any] = {
        f"{name}s": {"common": each, "of_row": per_row[name]} for name, each in common
    }
    return _KERNEL.variant(T=logits.dtype).launch(
        **select.geometry(target, logits), logits=logits, ids=out, seeds=seeds, **settings
    )


def _reference(
    logits: np.ndarray,
    seeds: np.ndarray,
    per_row: Mapping[str, np.ndarray | None],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> np.ndarray:
    common = zip(_SETTINGS, (temperature, top_k, top_p, min_p), strict=True)
    settings: dict[str, Any] = {n: each if per_row[n] is None else per_row[n] for n, each in common}
    return reference.sample(logits, seeds, **settings)


declare_struct("Setting<F>", "F common; Indexes of_row")
_KERNEL = built_in(
    "sample.cu",
    "sample",
    """Rows<const T> logits; Rows<i64> ids; Indexes seeds; Setting<float> temperatures;
    Setting<i64> top_ks; Setting<float> top_ps, min_ps""",
    combinations(T=FLOATS),
)
_OP = Op(
    _KERNEL,
    [
        Operand("logits", row_axis=-1),
        Operand("seeds", view=Indexes.flat),
        *(Operand(n, optional=True, view=Indexes.flat, part_of=("per_row", n)) for n in _SETTINGS),
    ],
    [Operand("out", view=_as_column)],
    scalars={name: setting.kind for name, setting in _SETTINGS.items()},
    check=_check,
    plan=_plan,
    reference=_reference,
)
