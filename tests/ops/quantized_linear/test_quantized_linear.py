import dataclasses
import gc
import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cukern
from cukern import QuantizedLinear, testing
from cukern.ops.quantized_linear import crossover
from cukern.runtime import cublas
from cukern.testing import Guarded, gpu
from cukern.testing.data import random_floats, random_quantized
from cukern.testing.layouts import WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import (
    FIXTURES,
    KINDS,
    assert_same_array,
    assert_same_bits,
    dtypes,
    get,
    put,
    put_quantized,
    run_python,
    seeds,
)
from tests.support.linear import (
    MOST_ERROR,
    assert_exact,
    exact_weight,
    is_tiled,
    layer_in,
    on_turing,
    relative_error,
    slack,
    whole_numbers,
)

TILED, RAGGED, UNTILED = (95, 576), (95, 637), (37, 203)
WAYS_TO_DECODE = pytest.mark.parametrize(
    ("shape", "block_size"), [((256, 2048), 64), ((250, 1001), 64), ((250, 1001), 32)], ids=str
)
ROUTES = pytest.mark.parametrize(
    ("shape", "dtype", "tokens"),
    [
        (TILED, BFLOAT16, 5),
        (TILED, FLOAT16, 300),
        (TILED, FLOAT32, 5),
        (TILED, FLOAT32, 70),
        (RAGGED, BFLOAT16, 5),
        (RAGGED, FLOAT16, 70),
        (RAGGED, FLOAT32, 5),
        (UNTILED, BFLOAT16, 20),
        (UNTILED, FLOAT16, 70),
    ],
    ids=str,
)


def test_the_reference_by_hand():
    weight = cukern.QuantizedArray(
        format="nf4",
        shape=(2, 3),
        dtype=BFLOAT16,
        block_size=4,
        codes=np.array([0x12, 0x34, 0x56], np.uint8),
        scales=np.array([1, 10], FLOAT32),
        table=np.arange(16, dtype=FLOAT32),
    )
    layer = cukern.reference.QuantizedLinear(weight, np.array([0.5, -1], FLOAT16))
    assert layer(np.array([1, 0, 2], FLOAT32)).tolist() == [1 + 2 * 3 + 0.5, 4 + 2 * 60 - 1]


@given(
    rows=st.integers(1, 300) | st.sampled_from([64, 128, 192, 1000]),
    columns=st.integers(1, 700) | st.integers(1, 80).map(lambda n: 32 * n),
    tokens=st.integers(1, 20) | st.sampled_from([32, 33, 64, 65, 128, 129, 257, 600]),
    kind=st.sampled_from(KINDS),
    block_size=st.sampled_from([64, 32, 128, 4096, 16, 4, 1]),
    dtype=dtypes,
    bias_dtype=st.none() | dtypes,
    seed=seeds,
)
def test_every_term_of_any_shape(
    xp, rows, columns, tokens, kind, block_size, dtype, bias_dtype, seed
):
    format, nested = kind
    weight = exact_weight((rows, columns), format, seed, nested=nested, block_size=block_size)
    bias = None if bias_dtype is None else whole_numbers((rows,), bias_dtype, seed)
    x = whole_numbers((tokens, columns), dtype, seed)
    assert_exact(layer_in(xp, weight, bias)(put(xp, x)), weight, bias, x)


@pytest.mark.against_reference
@pytest.mark.parametrize("format", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [TILED, (128, 1056), RAGGED, UNTILED, (24, 200)], ids=str)
def test_under_the_harness(xp, check, format, shape):
    weight, bias = exact_weight(shape, format), np.full(shape[0], 1 / 16, FLOAT32)
    layer, reference = layer_in(xp, weight, bias), cukern.reference.QuantizedLinear(weight, bias)
    batches = st.sampled_from([(), (1,), (7,), (16,), (3, 11), (2, 3, 4), (64,), (65,), (2, 150)])
    shapes = batches.map(lambda batch: (*batch, shape[1]))
    arguments = {
        "x": testing.arrays(shapes, FLOATS, values=["integers"]),
        "out": lambda x: testing.outputs((*x.shape[:-1], shape[0]), x.dtype),
    }
    tolerance = {"ulps": 1, "atol": lambda x: slack(weight, x)["atol"]} if format == "int8" else {}
    check(layer, reference, arguments, examples=settings().max_examples // 4, **tolerance)


@pytest.mark.against_reference
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("format", "nested"), KINDS)
@WAYS_TO_DECODE
def test_the_error_on_real_tables(xp, dtype, format, nested, shape, block_size):
    values = random_floats(shape, dtype) / dtype.type(50)
    weight = cukern.quantize(values, format, nested=nested, block_size=block_size)
    bias = random_floats(shape[:1], dtype, 1)
    layer = layer_in(xp, weight, bias)
    for tokens in (1, 24, 200):
        x = random_floats((tokens, shape[1]), dtype, tokens)
        y = layer(put(xp, x))
        for rounded_to in {FLOAT32, dtype}:
            assert relative_error(y, weight, x, bias, rounded_to) < MOST_ERROR[dtype]


@pytest.mark.against_reference
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@WAYS_TO_DECODE
@pytest.mark.parametrize(("table", "scales"), [(1, 1), (1e-9, 1e9), (1e9, 1e-9), (1, 1e-7)])
def test_the_error_on_any_table_at_any_size(xp, dtype, shape, block_size, table, scales):
    """float16 holds none of these but the first."""
    for seed in range(3):
        q = random_quantized(shape, "fp4", seed=seed, block_size=block_size)
        weight = dataclasses.replace(q, table=q.table * table, scales=q.scales * scales)
        x = (random_floats((16, shape[1]), FLOAT32) * min(1e4, 1 / table / scales)).astype(dtype)
        assert relative_error(layer_in(xp, weight)(put(xp, x)), weight, x) < MOST_ERROR[dtype]


def test_a_row_is_as_exact_however_large_the_others_are(xp):
    q = exact_weight((64, 512))
    sizes = np.repeat(2.0 ** np.arange(-96, 96, 3), 8).astype(FLOAT32)
    weight, x = dataclasses.replace(q, scales=q.scales * sizes), whole_numbers((3, 512), BFLOAT16)
    assert_exact(layer_in(xp, weight)(put(xp, x)), weight, None, x)


def test_a_token_is_as_exact_however_large_the_others_are(xp):
    sizes = 2.0 ** np.arange(-96, 96, 3)[:, None]
    weight, x = exact_weight((64, 512)), (whole_numbers((64, 512)) * sizes).astype(BFLOAT16)
    assert_exact(layer_in(xp, weight)(put(xp, x)), weight, None, x)


def test_large_inputs_do_not_overflow_on_the_way(xp):
    weight = exact_weight((64, 512))
    x = (whole_numbers((3, 512)) * 2.0**112).astype(BFLOAT16)
    y = layer_in(xp, weight)(put(xp, x))
    assert np.isfinite(get(y)).all()
    assert_exact(y, weight, None, x)


@ROUTES
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_stays_in_its_token_or_its_row(xp, shape, dtype, tokens, bad):
    weight, x = exact_weight(shape), whole_numbers((tokens, shape[1]), dtype)
    x[3, -1] = x[1, 0] = weight.scales[-1] = weight.scales[0] = bad
    y = get(layer_in(xp, weight)(put(xp, x)))
    finite = np.ones(y.shape, bool)
    finite[[1, 3]] = finite[:, [0, -1]] = False
    assert (np.isfinite(y) == finite).all()
    assert (y[finite] == cukern.reference.QuantizedLinear(weight)(x)[finite]).all()


def test_a_nan_in_the_table_touches_only_its_own_codes(xp):
    weight, x = exact_weight(TILED), whole_numbers((2, 576), BFLOAT16)
    weight.codes[:] |= 0x11
    weight.table[0] = np.nan
    assert_exact(layer_in(xp, weight)(put(xp, x)), weight, None, x)


@pytest.mark.against_reference
@pytest.mark.parametrize(("rows", "columns"), [(0, 64), (5, 0), (0, 0)])
@pytest.mark.parametrize("format", ["nf4", "int8"])
@pytest.mark.parametrize("tokens", [0, 3, 100])
def test_empty_weights_and_batches(xp, rows, columns, format, tokens):
    weight, bias = exact_weight((rows, columns), format), whole_numbers((rows,))
    x = whole_numbers((tokens, columns), BFLOAT16)
    assert_exact(layer_in(xp, weight, bias)(put(xp, x)), weight, bias, x)


@pytest.mark.against_reference
@ROUTES
@pytest.mark.parametrize("layout", WRITABLE)
def test_every_layout_gives_the_same_bits(xp, shape, dtype, tokens, layout):
    weight = random_quantized(shape, "nf4", nested=True)
    bias, x = random_floats(shape[:1], dtype), random_floats((tokens, shape[1]), dtype)
    expected = get(layer_in(xp, weight, bias)(put(xp, x)))
    layer = QuantizedLinear(put_quantized(xp, weight, layout), Guarded(xp, bias, layout).array)
    placed, out = Guarded(xp, x, layout), Guarded.poisoned(xp, expected, layout)
    assert layer(placed.array, out=out.array) is out.array
    assert_same_bits(out.read(), expected)
    placed.assert_unchanged()


@pytest.mark.parametrize("index", [1, (2, slice(3, 70)), (0, slice(16, 80))], ids=str)
@pytest.mark.parametrize("columns", [576, 200, 33])
def test_an_expert_or_some_of_its_rows(xp, index, columns):
    experts = exact_weight((3, 96, columns), nested=True, block_size=128)
    x = whole_numbers((4, columns), BFLOAT16)
    layer = QuantizedLinear(put_quantized(xp, experts)[index])
    assert_exact(layer(put(xp, x)), experts[index], None, x)


def test_the_layers_that_bitsandbytes_saved(xp):
    tensors = cukern.load_checkpoint(FIXTURES / "bitsandbytes_layers.safetensors")
    weights = [q for q in tensors.values() if isinstance(q, cukern.QuantizedArray)]
    assert {q.format for q in weights} == {"nf4", "fp4", "int8"}
    for weight in (q for q in weights if len(q.shape) == 2):
        x = random_floats((64, weight.shape[1]))
        assert relative_error(layer_in(xp, weight)(put(xp, x)), weight, x) < MOST_ERROR[BFLOAT16]


@pytest.mark.parametrize(("format", "nested"), KINDS)
@pytest.mark.parametrize("shape", [TILED, (64, 1056), RAGGED, UNTILED], ids=str)
def test_the_weight_comes_back_and_the_layer_pickles(xp, format, nested, shape):
    weight, bias = random_quantized(shape, format, nested=nested), random_floats(shape[:1])
    layer, x = layer_in(xp, weight, bias), put(xp, random_floats((3, shape[1])))
    assert layer.shape == shape
    assert_same_array(layer.weight, weight)
    assert_same_bits(layer.bias, bias.astype(FLOAT32))
    copy = pickle.loads(pickle.dumps(layer))
    assert repr(copy) == repr(layer)
    assert_same_bits(copy(x), layer(x))


def test_bad_arguments_are_named(xp):
    weight = put_quantized(xp, exact_weight(TILED))
    layer, x = QuantizedLinear(weight), put(xp, whole_numbers((2, 576), BFLOAT16))
    square = QuantizedLinear(put_quantized(xp, exact_weight((576, 576))))

    def empty(*shape, dtype=BFLOAT16):
        return xp.empty(shape, dtype)

    cube = put_quantized(xp, exact_weight((2, 8, 64)))
    for error, message, call in [
        (TypeError, "weight: .*a QuantizedArray", lambda: QuantizedLinear(x)),
        (ValueError, r"weight: .*\(N, K\), got shape \(2, 8, 64\)", lambda: QuantizedLinear(cube)),
        (ValueError, r"bias: .*\(95,\), got \(576,\)", lambda: QuantizedLinear(weight, x[0])),
        (TypeError, "bias: .*float64", lambda: QuantizedLinear(weight, empty(95, dtype="f8"))),
        (TypeError, "bias: .*list", lambda: QuantizedLinear(weight, [0.0] * 95)),
        (ValueError, r"x: expected shape \(..., 576\), got \(576, 2\)", lambda: layer(x.T)),
        (ValueError, r"x: .*got \(\)", lambda: layer(empty())),
        (TypeError, "x: .*uint16", lambda: layer(x.view("uint16"))),
        (TypeError, "x: .*float64", lambda: layer(empty(576, dtype="f8"))),
        (TypeError, "x: .*list", lambda: layer([0.0] * 576)),
        (TypeError, "x: .*None", lambda: layer(None)),
        (ValueError, r"out: .*\(2, 95\)", lambda: layer(x, out=empty(95, 2))),
        (TypeError, "out: .*float16", lambda: layer(x, out=empty(2, 95, dtype="f2"))),
        (ValueError, "out: .*apart from x", lambda: square(x, out=x)),
    ]:
        with pytest.raises(error, match=f"^{message}") as raised:
            call()
        assert isinstance(raised.value, cukern.CukernError)


@pytest.mark.gpu
def test_mixed_places_name_the_argument(cupy):
    weight, x = exact_weight(TILED), whole_numbers((2, 576), BFLOAT16)
    with pytest.raises(TypeError, match=r"^x: .*cuda:0, like weight, got a NumPy array"):
        layer_in(cupy, weight)(x)
    with pytest.raises(TypeError, match=r"^x: .*NumPy array, like weight, got an array on cuda:0"):
        layer_in(np, weight)(put(cupy, x))
    with pytest.raises(TypeError, match=r"^bias: .*cuda:0, like weight"):
        QuantizedLinear(weight.to_device(), np.ones(95, FLOAT32))


@pytest.mark.gpu
def test_making_a_layer_inside_a_capture_is_refused(cupy):
    weight = exact_weight(TILED).to_device()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ValueError, match="before a capture"):
            QuantizedLinear(weight)
        stream.end_capture()


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "nested"), KINDS)
@pytest.mark.parametrize("block_size", [32, 64, 4096])
def test_a_layer_holds_one_copy_and_a_call_makes_none(cupy, kernel, format, nested, block_size):
    host = random_quantized((1536, 576), format, nested=nested, block_size=block_size)
    inputs = [put(cupy, random_floats((64, 1152), dtype))[:, :576] for dtype in FLOATS]
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        layer = layer_in(cupy, host)
        gc.collect()
    assert layer.nbytes <= pool.used_bytes() <= 1.15 * host.nbytes
    for x in inputs:
        sizes = []
        with cupy.cuda.using_allocator(lambda n, sizes=sizes: sizes.append(n) or pool.malloc(n)):
            y = layer(x)
        in_float16 = is_tiled(layer) and x.dtype == BFLOAT16 and on_turing(cupy)
        assert sizes == [y.nbytes] + [64 * 4, x.nbytes] * in_float16


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(512, 4096), (500, 1001), UNTILED], ids=str)
@pytest.mark.parametrize("tokens", [1, 64, 300])
def test_two_streams_share_a_layer(cupy, kernel, stall, shape, tokens):
    layer = layer_in(cupy, random_quantized(shape, "nf4"))
    inputs = [put(cupy, random_floats((tokens, shape[1]), seed=seed)) for seed in (0, 1)]
    expected = [get(layer(x)) for x in inputs]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
    for stream in streams:
        with stream:
            stall()  # so that both queues fill, and then run side by side
    results = [
        [layer(x, stream=s) for x, s in zip(inputs, streams, strict=True)] for _ in range(50)
    ]
    cupy.cuda.Device().synchronize()
    for pair in results:
        for result, values in zip(pair, expected, strict=True):
            assert_same_bits(result, values)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [576, 4096, 1001, 203])
@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
def test_overlapped_launches_see_their_predecessors(cupy, kernel, stall, width, tokens, captured):
    """Each call reads what the last one wrote, and overwrites what that one read."""
    values = put(cupy, random_floats((width, width)))
    layers = [QuantizedLinear(cukern.quantize(values, format)) for format in ("nf4", "int8")]

    def chain(a, settle):
        b = cupy.empty_like(a)
        for _ in range(10):
            for step, x, out in [(layers[0], a, b), (layers[1], b, a), (cukern.rms_norm, a, a)]:
                step(x, out=out)
                settle()
        return b

    with cupy.cuda.Stream(non_blocking=True) as stream:
        expected, result = (put(cupy, random_floats((tokens, width))) for _ in range(2))
        chain(expected, stream.synchronize)
        if captured:
            graph, _kept = gpu.capture(stream, lambda: chain(result, lambda: None))
            graph.launch()
        else:
            stall()
            chain(result, lambda: None)
        assert np.isfinite(get(expected)).all()
        assert_same_bits(result, expected)


@pytest.mark.gpu
def test_a_layer_is_ready_for_any_stream(cupy, kernel, stall):
    weight, x = exact_weight(TILED), whole_numbers((2, 576), BFLOAT16)
    on_gpu, placed = weight.to_device(), put(cupy, x)
    QuantizedLinear(on_gpu)(placed)  # loads the kernels
    with cupy.cuda.Stream(non_blocking=True):
        stall()
        layer = QuantizedLinear(on_gpu)
    with cupy.cuda.Stream(non_blocking=True):
        assert_exact(layer(placed), weight, None, x)


@pytest.mark.gpu
def test_the_first_call_of_cublas_may_be_in_a_capture():
    code = """
import cupy
from tests.support.linear import *
weight, x = exact_weight((37, 203)), whole_numbers((70, 203))
layer, placed = layer_in(cupy, weight), put(cupy, x)
with cupy.cuda.Stream(non_blocking=True) as stream:
    stream.begin_capture()
    y = layer(placed)
    stream.end_capture().launch()
    assert_exact(y, weight, None, x)
print("right")
"""
    assert run_python(code) == "right"


@pytest.mark.gpu
def test_many_tokens_without_cublas(cupy, monkeypatch):
    monkeypatch.setattr(cublas, "library", lambda: None)
    weight, x = exact_weight((41, 200)), whole_numbers((333, 200), BFLOAT16)
    cublas._warn_of_absence.cache_clear()
    with pytest.warns(RuntimeWarning, match="cuBLAS was not found"):
        assert_exact(layer_in(cupy, weight)(put(cupy, x)), weight, None, x)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [TILED, RAGGED], ids=str)
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_past_the_crossover_cublas_takes_over_if_it_is_there(
    cupy, kernel, monkeypatch, shape, format
):
    monkeypatch.setattr(crossover, "most_tokens", lambda tiles, target: 100)
    monkeypatch.setattr(kernel.OP, "run", tiled := mock.Mock(wraps=kernel.OP.run))
    weight, bias = exact_weight(shape, format), whole_numbers(shape[:1])
    layer = layer_in(cupy, weight, bias)

    def goes_by_tiles(tokens):
        tiled.reset_mock()
        x = whole_numbers((tokens, shape[1]), BFLOAT16)
        assert_exact(layer(put(cupy, x)), weight, bias, x)
        return tiled.called

    assert goes_by_tiles(100)
    assert not goes_by_tiles(101)
    monkeypatch.setattr(cublas, "library", lambda: None)
    assert goes_by_tiles(101)
