"""The formats that cukern only reads, through the tiled kernels."""

import gc
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern.ops.quantized_linear.tiling import plan_tiles, tile
from cukern.testing.data import random_floats, random_quantized
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS, UINT8
from tests.support import (
    assert_same_array,
    assert_same_bits,
    dtypes,
    get,
    put,
    put_quantized,
    seeds,
)
from tests.support.linear import (
    MOST_ERROR,
    assert_exact,
    is_tiled,
    layer_in,
    relative_error,
    whole_numbers,
)
from tests.support.weights import TILED_KINDS, nearest_columns

every_kind = pytest.mark.parametrize("kind", TILED_KINDS.values(), ids=TILED_KINDS)
in_16_bits = pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
SHUFFLED = TILED_KINDS["gptq-shuffled"]
RAGGED = 1061  # 17 tiles, the last of which ends within a byte, a word and a group


def tiled_layer(cupy, weight):
    layer = layer_in(cupy, weight)
    assert is_tiled(layer)
    return layer


def in_order(weight):
    return weight.with_parts({**weight.parts, "groups": None})


def assert_each_element(layer, weight, dtype, place):
    """By one-hot tokens. An element has four roundings at most, each of a term of its group."""
    rows, columns = weight.shape
    actual = get(layer(place(np.eye(columns, dtype=dtype)))).T.astype(FLOAT32)
    exact = cukern.dequantize(weight, dtype=FLOAT32)
    if (groups := weight.parts.get("groups")) is not None:
        actual, exact = (each[:, np.argsort(groups, kind="stable")] for each in (actual, exact))
    largest = abs(exact).reshape(rows, -1, 32).max(axis=2).repeat(32, axis=1)
    rounding, subnormal = (2.0**-8, 0) if dtype == BFLOAT16 else (2.0**-11, 2.0**-24)
    assert (abs(actual - exact) <= 4 * rounding * largest + subnormal).all()


@every_kind
@pytest.mark.parametrize("shape", [(576, 1536), (512, 3584), (1000, 4096)], ids=str)
def test_the_layers_of_models_take_the_quickest_decoder(kind, shape):
    assert plan_tiles(in_order(kind.random(shape))).tiles.decoder.name == kind.decoder


@every_kind
@pytest.mark.parametrize("columns", [576, 4304, 3420])
def test_rows_may_end_within_a_pair_of_tiles(kind, columns):
    assert plan_tiles(in_order(kind.random((1152, nearest_columns(kind, columns)))))


@pytest.mark.parametrize(
    ("format", "group"), [("q2_k", 256), ("q3_k", 256), ("int4_grouped", 16), ("fp8", 32)]
)
def test_others_stay_as_they_are(format, group):
    assert not plan_tiles(in_order(random_quantized((64, 4096), format, block_size=group)))


@every_kind
def test_in_the_emulator(kind):
    weight = kind.random((32, 512))
    with cukern.emulate():
        assert_same_array(weight.with_parts(tile(weight).restored()), weight)
        assert_each_element(cukern.QuantizedLinear(weight), weight, BFLOAT16, np.asarray)


@pytest.mark.gpu
@every_kind
@in_16_bits
def test_each_element(cupy, kernel, kind, dtype):
    weight = kind.random((127, 1280))
    layer = tiled_layer(cupy, weight)
    assert_each_element(layer, weight, dtype, lambda x: put(cupy, x))


@pytest.mark.gpu
@every_kind
def test_the_error_against_float64(cupy, kernel, kind):
    weight = kind.random((255, 2048))
    for dtype in FLOATS:
        bias = random_floats((255,), dtype, 1)
        layer = layer_in(cupy, weight, bias)
        for tokens in (1, 24, 200):
            x = random_floats((tokens, 2048), dtype, tokens) / dtype.type(16)
            assert relative_error(layer(put(cupy, x)), weight, x, bias) < MOST_ERROR[dtype]


@pytest.mark.gpu
@given(
    kind=st.sampled_from([*TILED_KINDS.values()]),
    rows=st.integers(1, 300) | st.sampled_from([64, 128, 1000]),
    columns=st.integers(1, 1500) | st.integers(1, 80).map(lambda n: 32 * n),
    tokens=st.integers(1, 20) | st.sampled_from([33, 64, 65, 257]),
    dtype=dtypes,
    seed=seeds,
)
def test_every_term_of_any_shape(cupy, kernel, kind, rows, columns, tokens, dtype, seed):
    weight = kind.exact((rows, nearest_columns(kind, columns)), seed)
    layer, x = layer_in(cupy, weight), whole_numbers((tokens, weight.shape[1]), dtype, seed)
    assert_exact(layer(put(cupy, x)), weight, None, x)
    assert_same_array(layer.weight, weight)


@pytest.mark.gpu
@every_kind
def test_every_route_with_ragged_edges(cupy, kernel, kind):
    weight = kind.exact((255, nearest_columns(kind, RAGGED)))
    layer = tiled_layer(cupy, weight)
    for dtype in FLOATS:
        for tokens in (1, 20, 70):
            wider = np.full((tokens, weight.shape[1] + 3), np.nan, dtype)
            wider[:, 1:-2] = x = whole_numbers((tokens, weight.shape[1]), dtype)
            assert_exact(layer(put(cupy, wider)[:, 1:-2]), weight, None, x)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("layout", ["dense", "odd_byte", "every_other"])
def test_the_weight_comes_back_and_the_layer_pickles(cupy, kind, layout):
    weight = kind.random((255, nearest_columns(kind, RAGGED)))
    layer = cukern.QuantizedLinear(put_quantized(cupy, weight, layout))
    assert is_tiled(layer)
    assert_same_array(layer.weight, weight)
    x = put(cupy, random_floats((3, weight.shape[1])))
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x), layer(x))


@pytest.mark.gpu
@every_kind
def test_a_layer_holds_one_copy(cupy, kind):
    weight, pool = kind.random((1536, 1024)), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        layer = layer_in(cupy, weight)
        gc.collect()
    assert is_tiled(layer)
    assert layer.nbytes <= pool.used_bytes() <= 1.15 * weight.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["awq", "int4-32", "int8-32", "int8-row", "fp8-128"])
def test_rows_and_tokens_of_any_size_stay_exact(cupy, kernel, name):
    q = TILED_KINDS[name]._replace(scale_dtype=FLOAT32).exact((64, 1024))
    sizes = np.repeat(2.0 ** np.arange(-96, 96, 3), q.scales.size // 64).astype(FLOAT32)
    weight, x = q.with_parts(q.parts | {"scales": q.scales * sizes}), whole_numbers((3, 1024))
    for each, size in [(weight, 1), (q, 2.0**110)]:
        scaled = (x * size).astype(BFLOAT16)
        layer = tiled_layer(cupy, each)
        assert_exact(layer(put(cupy, scaled)), each, None, scaled)


def spoiled(name, part, index, value):
    weight = TILED_KINDS[name].exact((64, 1024))
    weight.parts[part].view(np.asarray(value).dtype)[index] = value
    return weight


def uneven_groups():
    weight = SHUFFLED.exact((64, 1024))
    weight.parts["groups"][weight.parts["groups"] == 3] = 4
    return weight


MISFITS = {
    "a zero point beyond the codes": lambda: spoiled("awq", "zeros", 9, UINT8.type(200)),
    "a NaN among FP8 codes": lambda: spoiled("fp8-row", "codes", 1030, UINT8.type(0xFF)),
    "a NaN among NVFP4 scales": lambda: spoiled("nvfp4", "scales", 70, UINT8.type(0x7F)),
    "a GGUF scale that is large": lambda: spoiled("q4_k", "codes", 72, FLOAT16.type(4096)),
    "a GGUF scale that is NaN": lambda: spoiled("q8_0", "codes", 17, FLOAT16.type(np.nan)),
    "groups of different sizes": uneven_groups,
}


@pytest.mark.parametrize("make", MISFITS.values(), ids=MISFITS)
def test_what_tiles_cannot_hold_is_found(make):
    with cukern.emulate():
        assert tile(make()) is None


@pytest.mark.gpu
@pytest.mark.parametrize("make", MISFITS.values(), ids=MISFITS)
def test_such_a_weight_takes_the_general_kernel(cupy, make):
    weight, x = make(), np.eye(8, 1024, dtype=FLOAT32)
    layer = layer_in(cupy, weight)
    assert not is_tiled(layer)
    assert_exact(layer(put(cupy, x)), weight, None, x)


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize("name", ["awq", "int4-64", "int8-32", "fp8-128"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_scale_spoils_only_its_row(cupy, kernel, name, dtype, bad):
    weight, x = TILED_KINDS[name].exact((128, RAGGED)), whole_numbers((2, RAGGED), dtype)
    weight.scales.reshape(128, -1)[[5, 8, 127], [0, -1, -1]] = bad
    layer = tiled_layer(cupy, weight)
    y = get(layer(put(cupy, x)))
    assert np.flatnonzero(~np.isfinite(y).all(axis=0)).tolist() == [5, 8, 127]
