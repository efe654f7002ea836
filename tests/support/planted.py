"""Functions with one planted fault each, and what a user would write to test them.

Each takes `planted`, and gives the arguments of `testing.check`. Most launch kernels in planted.cu.
"""

from pathlib import Path

import numpy as np

from cukern import Kernel, testing
from cukern.errors import import_extra
from cukern.geometry import ceil_div
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS

KERNELS = []


def declare(name, x="const T*", out="T*", sizes=("size",), **options):
    variants = {"kPlanted": [False, True]} | ({"T": FLOATS} if "T" in x else {})
    parameters = {"x": x, "out": out, **dict.fromkeys(sizes, "i64")}
    source = Path(__file__).with_suffix(".cu")
    KERNELS.append(Kernel(source, name, parameters, variants=variants, **options))
    return KERNELS[-1]


DROPPED_TAIL = declare("dropped_tail")
WRITE_PAST_THE_END = declare("write_past_the_end")
IGNORED_STRIDE = declare("ignored_stride", sizes=("rows", "step", "columns"), strided="x")
UNWRITTEN_OUTPUT = declare("unwritten_output")
NARROW_ACCUMULATION = declare("narrow_accumulation")
TRUNCATING_CAST = declare("truncating_cast", "const float*", "bf16*")
MISSING_BARRIER = declare("missing_barrier")
REUSED_SHARED_BUFFER = declare("reused_shared_buffer", "const float*", "float*")
UNCLEARED_SHARED_MEMORY = declare("uncleared_shared_memory")
CHANGED_INPUT = declare("changed_input", "T*")
READ_PAST_THE_END = declare("read_past_the_end")
UNORDERED_SUM = declare("unordered_sum", "const float*", "float*")
MISALIGNED_VECTOR = declare("misaligned_vector", "const float*", "float*")


def module_of(x):
    return np if isinstance(x, np.ndarray) else import_extra("cupy")


def flat(dtype=FLOATS, **options):
    return testing.arrays(testing.shapes(1), dtype, layouts=["dense", "offset"], **options)


def like_x(x):
    return testing.outputs(x.shape, x.dtype)


def each_element(kernel, planted, x, out, stream=None):
    grid = ceil_div(x.size + 1, 256)
    kernel(x, out, x.size, grid=grid, block=256, kPlanted=planted, stream=stream)
    return out


def elementwise(kernel, planted, reference, dtype=FLOATS, **more):
    return {
        "function": lambda x, out: each_element(kernel, planted, x, out),
        "reference": reference,
        "arguments": {"x": flat(dtype), "out": like_x},
    } | more


def row_sum(kernel, planted, block):
    def function(x, out):
        kernel(x, out, x.shape[1], grid=len(x), block=block, kPlanted=planted)

    x = testing.arrays(testing.shapes(2), [BFLOAT16, FLOAT16], layouts="dense")
    return {
        "function": function,
        "reference": lambda x: x.astype(np.float64).sum(-1),
        "arguments": {"x": x, "out": lambda x: testing.outputs(x.shape[:1], x.dtype)},
        "ulps": 0.51,
        "atol": lambda x: 1e-6 * abs(x.astype(np.float64)).sum(-1),
    }


def dropped_tail(planted):
    return elementwise(DROPPED_TAIL, planted, lambda x: -x)


def write_past_the_end(planted):
    return elementwise(WRITE_PAST_THE_END, planted, lambda x: x)


def ignored_stride(planted):
    def function(x, out):
        strides = (each // x.itemsize for each in x.strides)
        IGNORED_STRIDE(x, out, *strides, x.shape[1], grid=len(x), block=256, kPlanted=planted)

    arguments = {"x": testing.arrays(testing.shapes(2)), "out": like_x}
    return {"function": function, "reference": lambda x: x, "arguments": arguments}


def unwritten_output(planted):
    return elementwise(UNWRITTEN_OUTPUT, planted, lambda x: np.where(x > 0, x, np.zeros_like(x)))


def narrow_accumulation(planted):
    return row_sum(NARROW_ACCUMULATION, planted, block=32)


def truncating_cast(planted):
    arguments = {"x": flat(FLOAT32), "out": lambda x: testing.outputs(x.shape, BFLOAT16)}
    options = {"arguments": arguments, "ulps": 0.51}
    return elementwise(TRUNCATING_CAST, planted, lambda x: x.astype(np.float64) / 3, **options)


def missing_barrier(planted):
    return row_sum(MISSING_BARRIER, planted, block=256)


def reused_shared_buffer(planted):
    def function(x, out):
        REUSED_SHARED_BUFFER(x, out, x.shape[1], grid=len(x), block=128, kPlanted=planted)

    def reference(x):
        x = x.astype(np.float64)
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1)

    shape = testing.sizes(1, 8), testing.sizes(1, 4096)
    x = testing.arrays(shape, FLOAT32, values="normal", layouts="dense")
    arguments = {"x": x, "out": like_x}
    return {"function": function, "reference": reference, "arguments": arguments, "atol": 1e-4}


def uncleared_shared_memory(planted):
    return elementwise(UNCLEARED_SHARED_MEMORY, planted, lambda x: x, ulps=0.5)


def wrong_stream(planted):
    def function(x, out):
        null = import_extra("cupy").cuda.Stream.null
        each_element(DROPPED_TAIL, False, x, out, null if planted else None)

    return dropped_tail(False) | {"function": function}


def ignored_stream_argument(planted):
    def function(x, out, stream=None):
        each_element(DROPPED_TAIL, False, x, out, None if planted else stream)

    return dropped_tail(False) | {"function": function}


def host_synchronization(planted):
    def function(x, out):
        each_element(DROPPED_TAIL, False, x, out)
        if planted:
            import_extra("cupy").cuda.get_current_stream().synchronize()

    return dropped_tail(False) | {"function": function}


def changed_input(planted):
    return elementwise(CHANGED_INPUT, planted, lambda x: -x)


def read_past_the_end(planted):
    def function(x, out):
        READ_PAST_THE_END(x, out, x.size, grid=1, block=1, kPlanted=planted)

    x = testing.arrays((testing.sizes(),), values="normal", layouts="dense")
    arguments = {"x": x, "out": lambda x: testing.outputs((), x.dtype)}
    return {"function": function, "reference": lambda x: x.max(), "arguments": arguments}


def allocating(kernel, planted, reference):
    def function(x):
        return each_element(kernel, planted, x, module_of(x).empty_like(x))

    return {"function": function, "reference": reference, "arguments": {"x": flat()}}


def dropped_tail_of_its_own_allocation(planted):
    return allocating(DROPPED_TAIL, planted, lambda x: -x)


def write_past_its_own_allocation(planted):
    return allocating(WRITE_PAST_THE_END, planted, lambda x: x)


def total(planted, allocator):
    def function(x):
        out = getattr(module_of(x), allocator)((), FLOAT32)
        return each_element(UNORDERED_SUM, planted, x, out)

    return {
        "function": function,
        "reference": lambda x: x.astype(np.float64).sum(),
        "arguments": {"x": testing.arrays((testing.sizes(),), FLOAT32, layouts="dense")},
        "atol": lambda x: x.size * 2.0**-24 * abs(x).sum(),
    }


def unordered_sum(planted):
    return total(planted, "zeros")


def sum_that_is_not_cleared(planted):
    return total(False, "empty" if planted else "zeros")


def misaligned_vector(planted):
    return elementwise(MISALIGNED_VECTOR, planted, lambda x: x, FLOAT32)
