"""The rows of a table, plain or quantized, by their ids."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div
from cukern.ops.weight import Parts, WeightKernel, part_operands
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.format import Format, Spec
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.heads import INDEX_TYPES, Indexes
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.op import Op, Outputs, unchecked
from cukern.runtime.operands import Operand, result_dtype
from cukern.values import FLOATS, Array, DType, Shape, float_dtype_or_none, require_dtype


def embedding(
    table: Array | QuantizedArray,
    ids: Array,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """table[ids], for a table (rows, width) and int32 or int64 ids of any shape.

    Only those rows are decoded, and are rounded to `dtype`: by default that of `out`, or else the
    table's. An id outside the table, a negative one included, gives a row of NaN.
    """
    if not isinstance(table, QuantizedArray):
        return _PLAIN_OP.run([table, ids, out], (dtype,), stream)[0]
    arrays, options = [*table.parts.values(), ids, out], (table.spec, table.dtype, dtype)
    return _quantized_op(table.spec.format).run(arrays, options, stream)[0]


def _results(shape: Shape, ids: Layout, dtype: DType) -> Outputs:
    if len(shape) != 2:
        raise wrong_value("table", "two axes, (rows, width)", f"shape {shape}")
    require_dtype("ids", ids.dtype, *INDEX_TYPES)
    return [((*ids.shape, shape[1]), dtype)]


def _geometry(out: Rows) -> dict[str, Any]:
    return {"grid": ceil_div(out.size, _THREADS * per_vector(out.dtype)), "block": _THREADS}


def _check(table: Layout, ids: Layout, out: Layout | None, dtype: DType | None) -> Outputs:
    require_dtype("table", table.dtype, *FLOATS)
    return _results(table.shape, ids, result_dtype(dtype, out, table.dtype))


def _plan(table: Rows, ids: Indexes, out: Rows) -> Launch:
    vectored = table.count > 0 and table.aligned and out.aligned
    return _PLAIN.variant(T=out.dtype, From=table.dtype).launch(
        **_geometry(out), table=table, ids=ids, out=out, vectored=vectored
    )


def _reference(
    table: np.ndarray, ids: np.ndarray, out: np.ndarray | None, dtype: DType | None
) -> np.ndarray:
    return reference.embedding(table, ids, dtype=result_dtype(dtype, out, table.dtype))


def _check_quantized(
    ids: Layout, out: Layout | None, spec: Spec, table_dtype: DType, dtype: DType | None
) -> Outputs:
    return _results(spec.shape, ids, result_dtype(dtype, out, table_dtype))


def _plan_quantized(table: Parts, ids: Indexes, out: Rows, spec: Spec) -> Launch:
    fetches = spec.shape[0] > 0 and spec.format.can_fetch(spec, table, per_vector(out.dtype))
    arguments = {"table_rows": spec.shape[0], "ids": ids, "vectored": fetches and out.aligned}
    return _QUANTIZED.launch(spec, table, T=out.dtype, **_geometry(out), out=out, **arguments)


def _quantized_reference(
    table: Parts,
    ids: np.ndarray,
    out: np.ndarray | None,
    spec: Spec,
    table_dtype: DType,
    dtype: DType | None,
) -> np.ndarray:
    dtype = result_dtype(dtype, out, table_dtype)
    return reference.embedding(QuantizedArray.assemble(spec, dtype, table), ids)


@functools.cache
def _quantized_op(format: Format) -> Op:
    return Op(
        _QUANTIZED.declaration(format),
        [*part_operands("table", format), _IDS],
        [_OUT],
        options={"spec": unchecked, "table_dtype": unchecked, "dtype": float_dtype_or_none},
        check=_check_quantized,
        plan=_plan_quantized,
        reference=_quantized_reference,
    )


_FILE, _THREADS = "embedding.cu", 256  # kThreads
_IDS, _OUT = Operand("ids", view=Indexes.flat), Operand("out", row_axis=-1)
_PARAMETERS = "Indexes ids; Rows<T> out; bool vectored"
_PLAIN = built_in(
    _FILE,
    "embedding",
    f"Rows<const From> table; {_PARAMETERS}",
    combinations(T=FLOATS, From=FLOATS),
)
_QUANTIZED = WeightKernel(
    _FILE, "quantized_embedding", f"i64 table_rows; {_PARAMETERS}", {"T": FLOATS}
)
_PLAIN_OP = Op(
    _PLAIN,
    [Operand("table", row_axis=-1), _IDS],
    [_OUT],
    options={"dtype": float_dtype_or_none},
    check=_check,
    plan=_plan,
    reference=_reference,
)
