"""What every op promises about layouts, outputs and memory."""

import numpy as np
import pytest

import cukern
from cukern.testing import Guarded
from cukern.testing.compare import ulps
from cukern.testing.data import random_floats
from cukern.testing.layouts import WRITABLE
from cukern.values import BFLOAT16
from tests.support import assert_same_bits, get, put, run_python
from tests.support.cases import every_op, every_op_with_out
from tests.support.linear import on_turing


@every_op
@pytest.mark.parametrize("layout", WRITABLE)
def test_each_argument_in_turn_in_each_layout(xp, case, layout):
    dense = case.inputs(xp)
    expected = [get(each) for each in case(**dense)]
    for name, array in dense.items():
        placed = Guarded(xp, get(array), layout)
        for result, values in zip(case(**dense | {name: placed.array}), expected, strict=True):
            assert isinstance(result, xp.ndarray)
            assert result.flags.c_contiguous
            assert_same_bits(result, values)
        placed.assert_unchanged()
    for index, name in enumerate(case.outputs):
        out = Guarded.poisoned(xp, expected[index], layout)
        assert case(**dense, **{name: out.array})[index] is out.array
        assert_same_bits(out.read(), expected[index])


@every_op
def test_an_empty_batch(xp, case):
    results, fulls = case(**case.inputs(xp, 0)), case(**case.inputs(np))
    assert all(isinstance(result, xp.ndarray) for result in results)
    for result, full in zip(results[:2], fulls[:2], strict=True):  # any others are tables
        assert (result.shape, result.dtype) == ((0, *full.shape[1:]), full.dtype)


@pytest.mark.against_reference
@every_op
def test_more_rows_than_a_grid_has_in_y(xp, case):
    expected = case(**case.inputs(np, 70_000))
    for result, values in zip(case(**case.inputs(xp, 70_000)), expected, strict=True):
        assert ulps(get(result), values).max() <= case.ulps


@every_op_with_out
def test_a_broadcast_out_is_refused(xp, case):
    inputs = case.inputs(xp)
    for name, result in zip(case.outputs, case(**inputs), strict=True):
        with pytest.raises(ValueError, match=f"^{name}: .*broadcast"):
            case(**inputs, **{name: xp.broadcast_to(result[:1], result.shape)})


@every_op_with_out
def test_a_read_only_out_is_refused(case):
    inputs = case.inputs(np)
    out = case(**inputs)[0]
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"^out: .*read-only"):
        case(**inputs, out=out)


@pytest.mark.parametrize("layout", WRITABLE)
@pytest.mark.parametrize("width", [64, 769])
def test_an_exact_alias_works(xp, layout, width):
    values = random_floats((3, 4, width))
    x = Guarded(xp, values, layout)
    cukern.rms_norm(x.array, out=x.array)
    assert_same_bits(x.read(), cukern.rms_norm(put(xp, values)))


def test_overlaps_are_refused_before_anything_is_written(xp):
    placed = Guarded(xp, random_floats((9, 8)))
    buffer, other = placed.array, put(xp, random_floats((8, 8)))
    flat = buffer.reshape(-1)
    cukern.rms_norm(buffer[:-1], out=xp.empty_like(other))  # the same layouts, now in the cache
    calls = [
        ("out: .*from x, or exactly x", lambda: cukern.rms_norm(buffer[:-1], out=buffer[1:])),
        ("out: .*from x", lambda: cukern.rms_norm(flat[:-1], out=flat[1:])),
        ("out: .*from x", lambda: cukern.rms_norm(buffer[:8], out=buffer[:8].T)),
        ("out: .*from x", lambda: cukern.rms_norm(buffer, out=buffer[::-1])),
        ("out: .*from weight", lambda: cukern.rms_norm(other, buffer[7], out=buffer[:8])),
        (
            "residual_out: .*from out",
            lambda: cukern.add_rms_norm(other, other, out=buffer[:8], residual_out=buffer[:8]),
        ),
    ]
    for message, call in calls:
        with pytest.raises(ValueError, match=f"^{message}"):
            call()
    placed.assert_unchanged()


def test_interleaved_slices_do_not_overlap(xp):
    values = random_floats((5, 2, 64))
    fused = put(xp, values)
    cukern.rms_norm(fused[:, 0], out=fused[:, 1])
    assert_same_bits(get(fused)[:, 0], values[:, 0])
    assert_same_bits(get(fused)[:, 1], cukern.rms_norm(put(xp, values[:, 0])))


@pytest.mark.parametrize(
    "x", [np.ma.masked_less(np.ones(4, np.float32), 0), np.float32(1), np.ones(4, ">f4")]
)
def test_look_alikes_are_refused(x):
    with pytest.raises(TypeError, match=r"^x: "):
        cukern.rms_norm(x)


def test_a_stream_with_numpy_arrays_is_refused():
    with pytest.raises(TypeError, match=r"^stream: "):
        cukern.rms_norm(np.ones(4, BFLOAT16), stream=object())


@pytest.mark.gpu
def test_mixed_places_name_the_argument(cupy):
    host = np.ones(8, BFLOAT16)
    with pytest.raises(TypeError, match=r"^weight: .*cuda:0, like x, got a NumPy array"):
        cukern.rms_norm(put(cupy, host), host)
    with pytest.raises(TypeError, match=r"^out: .*NumPy array, like x, got an array on cuda:0"):
        cukern.rms_norm(host, out=put(cupy, host))


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("layout", ["dense", "offset", "spaced", "reversed_rows"])
def test_only_the_output_is_allocated(cupy, case, layout):
    case.prepare(cupy)
    host = case.make(6, 0)
    inputs = {n: Guarded(cupy, a, layout if a.ndim > 1 else "dense").array for n, a in host.items()}
    expected = case(**host)
    outs = [Guarded.poisoned(cupy, each, layout).array for each in expected[: len(case.outputs)]]
    sizes = []
    with cupy.cuda.using_allocator(
        lambda size: sizes.append(size) or cupy.get_default_memory_pool().malloc(size)
    ):
        case(**inputs)
        if outs:
            case(**inputs, **dict(zip(case.outputs, outs, strict=True)))
    scratch = [6 * 4, 8] if case.name == "quantize_nested" else []  # the exact scales; their sum
    if case.name == "linear_tiled" and layout in ("offset", "reversed_rows"):
        scratch = [host["x"].nbytes] * 2  # neither TMA nor cp.async can read x, in either call
    if case.name == "linear_tiled" and on_turing(cupy):
        scratch = [6 * 4, host["x"].nbytes] * 2  # x in float16, after its tokens' factors
    if case.name == "linear_fused":  # the normed x, and its product with the adapter's first matrix
        scratch = [host["x"].nbytes, 6 * 4 * host["x"].itemsize] * 2
    if case.name in ("attention_decode", "attention_prefill") and layout in (
        "offset",
        "reversed_rows",
    ):
        copied = ("q", "k", "v") if layout == "offset" else ("k", "v")
        scratch = [host[name].nbytes for name in copied] * 2  # for the tensor cores, in either call
        scratch += [expected[0].nbytes] * (layout == "offset")
    if case.name == "experts":  # a row for each choice: of the activations, and of down's results
        copies = [host[name].nbytes for name in ("weights", "experts") if layout != "dense"]
        assert sizes[0] == expected[0].nbytes
        assert sum(sizes[1:]) <= 2 * (sum(copies) + (4 if on_turing(cupy) else 3) * 12 * (128 + 4))
        return
    if case.name == "patchify_resized":
        scratch = [(4 * 6 + 4 * 4) * 4, 6 * 32 * 16] * 2  # the weights; a band of lines a frame
        scratch += [6 * 4 * 16] * (layout == "offset")  # into such an out, no pass is fused
    assert sizes == [each.nbytes for each in expected] + scratch


@pytest.mark.gpu
@every_op
def test_the_same_bits_every_time(cupy, case):
    inputs = case.inputs(cupy, 5000)
    first = get(case(**inputs)[0])
    for _ in range(10):
        assert_same_bits(case(**inputs)[0], first)


def test_import_and_numpy_calls_touch_no_cuda():
    code = """
import sys, numpy, cukern
cukern.rms_norm(numpy.ones(4, "float32"))
print([m for m in sys.modules if m.split(".")[0] in ("cupy", "hypothesis") or "cuda.bindings" in m])
print("libcuda" in open("/proc/self/maps").read())
"""
    assert run_python(code).split() == ["[]", "False"]


def test_without_cupy_the_error_names_the_install_command():
    code = """
import sys
sys.modules["cupy"] = None
from cukern import CukernError, dequantize
from cukern.testing.data import random_quantized
q = random_quantized((2, 8), "nf4")
print(dequantize(q).shape)
try:
    q.to_device()
except CukernError as error:
    print(error)
"""
    shape, message = run_python(code).splitlines()
    assert shape == "(2, 8)"
    assert "pip install '.[cuda13]'" in message
