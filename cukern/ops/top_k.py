"""The largest elements of each row."""

from typing import Any

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import integer
from cukern.runtime import select
from cukern.runtime.declaration import Launch, built_in, combinations
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.values import FLOATS, INT64, Array

MAX_K = 4096
_USUAL_CAPACITY = 2048
_KEY_BYTES = 8
_THREADS_A_PROCESSOR, _LEAST_THREADS = 512, 256


def top_k(x: Array, k: int, *, stream: Any = None) -> tuple[Array, Array]:
    """The `k` largest values along the last axis, largest first, and their int64 indices.

    A tie goes to the lower index, and NaN is larger than any number.
    """
    values, indices = _OP.run([x, None, None], (k,), stream)
    return values, indices


def _check(x: Layout, k: int) -> Outputs:
    select.require_scannable("x", x)
    if k > x.shape[-1]:
        raise wrong_value("k", f"at most x's {x.shape[-1]} columns", k)
    shape = (*x.shape[:-1], k)
    return [(shape, x.dtype), (shape, INT64)]


def _plan(target: Target, x: Rows, values: Rows, indices: Rows, k: int) -> Launch:
    # The result is exact, so the team may depend on the batch: many rows need fewer threads each.
    most_threads = max(target.processors * _THREADS_A_PROCESSOR // x.count, _LEAST_THREADS)
    capacity = _USUAL_CAPACITY if 2 * k <= _USUAL_CAPACITY else MAX_K
    capacity = min(capacity, 1 << (x.columns - 1).bit_length())
    return _KERNEL.variant(T=x.dtype).launch(
        **select.geometry(target, x, most_threads),
        shared_bytes=capacity * _KEY_BYTES,
        k=k,
        capacity=capacity,
        x=x,
        values=values,
        indices=indices,
    )


_KERNEL = built_in(
    "top_k.cu",
    "top_k",
    "int k, capacity; Rows<const T> x; T* values; i64* indices",
    combinations(T=FLOATS),
)
_OP = Op(
    _KERNEL,
    [Operand("x", row_axis=-1)],
    [Operand("values"), Operand("indices")],
    options={"k": lambda name, value: integer(name, value, 0, MAX_K)},
    check=_check,
    plan=_plan,
    reference=reference.top_k,
)
