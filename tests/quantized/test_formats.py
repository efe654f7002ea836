"""The formats that cukern only reads, wherever a QuantizedArray goes."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.quantized import parts_of
from cukern.testing.data import random_bits, random_floats, random_quantized
from cukern.testing.layouts import WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS, UINT8, UINT16
from tests.support import READ_ONLY, assert_same_array, assert_same_bits, get, put, put_quantized
from tests.support.linear import MOST_ERROR, layer_in, relative_error

every_format = pytest.mark.parametrize("format", READ_ONLY)
SEEDS = range(6)  # enough for each choice of parts to come up


def decoded(q):
    return get(cukern.dequantize(q, dtype=FLOAT32))


def integers(shape, bits=4, group=32, shuffled=False, dtype=FLOAT16):
    q = random_quantized(shape, f"int{bits}_grouped", block_size=group)
    parts = {"codes": q.codes, "scales": random_floats(q.scales.shape, dtype)}
    parts["zeros"] = random_bits(q.scales.shape, UINT8) >> 8 - bits
    order = np.random.default_rng(0).permutation(shape[-1])
    return q.with_parts(parts | {"groups": (order // group).astype(UINT16) if shuffled else None})


@pytest.mark.against_reference
@every_format
def test_dequantize_matches_the_reference(check, format):
    shapes = testing.shapes(empty=True, max_elements=2**15).filter(lambda s: np.prod(s[:-1]) < 999)
    arguments = {
        "q": testing.quantized(shapes, format=format, layouts=WRITABLE),
        "dtype": testing.dtypes(),
        "out": lambda q, dtype: testing.outputs(q.shape, dtype, layouts=WRITABLE),
    }
    check(cukern.dequantize, reference.dequantize, arguments)


@pytest.mark.against_reference
@every_format
def test_parts_of_any_bit_pattern(xp, format):
    for seed in SEEDS:
        q = random_quantized((33, 2304), format, seed=seed)
        parts = {n: random_bits(p.shape, p.dtype, seed) for n, p in parts_of(q).items()}
        q = q.with_parts(parts | {"groups": q.parts.get("groups")} if seed % 2 else parts)
        for dtype in FLOATS:
            actual = cukern.dequantize(put_quantized(xp, q), dtype=dtype)
            assert_same_bits(actual, reference.dequantize(q, dtype=dtype))


@pytest.mark.against_reference
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("shape", "group"),
    [
        ((1, 8), 8),
        ((3, 4104), 128),
        ((5, 8184), 8),
        ((2, 8192), 8),
        ((4, 203), 7),
        ((2100, 1024), 32),
    ],
    ids=str,
)
def test_shuffled_groups_at_the_edges_of_their_kernel(xp, bits, shape, group):
    q = integers(shape, bits, group, shuffled=True)
    for dtype in FLOATS:
        actual = cukern.dequantize(put_quantized(xp, q), dtype=dtype)
        assert_same_bits(actual, reference.dequantize(q, dtype=dtype))


@pytest.mark.parametrize("columns", [64, 61])
def test_a_column_whose_group_is_out_of_range_is_nan(xp, columns):
    q = integers((3, columns), shuffled=True)
    expected = decoded(q)
    q.parts["groups"][[5, 60]], expected[:, [5, 60]] = (2, 65535), np.nan
    assert_same_bits(decoded(put_quantized(xp, q)), expected)
    assert np.isnan(get(layer_in(xp, q)(put(xp, np.ones(columns, BFLOAT16))))).all()


@every_format
def test_slices_joins_and_pickles_keep_every_bit(xp, format):
    for seed in SEEDS:
        q = random_quantized((3, 5, 256), format, block_size=48, seed=seed)
        whole, placed = decoded(q), put_quantized(xp, q)
        assert np.isfinite(whole).all()
        for index in (1, np.s_[1:], np.s_[2, 1:4], np.s_[2, 4], np.s_[:0]):
            assert_same_bits(decoded(placed[index]), whole[index])
        joined = cukern.join_rows(
            [placed[2], placed[0, :0], put_quantized(xp, q[1], "every_other")]
        )
        assert_same_bits(decoded(joined), np.concatenate([whole[2], whole[1]]))
        assert_same_array(pickle.loads(pickle.dumps(placed)), q)
    assert format in repr(q)
    assert format in q._repr_html_()


@pytest.mark.against_reference
def test_join_rows_matches_the_reference(check):
    shapes = (st.integers(1, 9), testing.sizes(1, 600))
    check(
        lambda q, stream=None: cukern.join_rows([q, q], stream=stream),
        lambda q: reference.join_rows([q, q]),
        {"q": testing.quantized(shapes, format=READ_ONLY, layouts=WRITABLE)},
    )


@pytest.mark.parametrize("part", ["multipliers", "divisors"])
def test_nvfp4_layers_with_different_global_scales_join(xp, part):
    q = random_quantized((3, 48), "nvfp4")
    arrays = [
        q.with_parts({"codes": q.codes, "scales": q.scales, part: np.full(1, n, FLOAT32)})
        for n in (3, 7)
    ]
    joined = cukern.join_rows([put_quantized(xp, each) for each in arrays])
    assert_same_bits(decoded(joined), np.concatenate([decoded(each) for each in arrays]))
    assert_same_bits(decoded(joined[3:]), decoded(arrays[1]))


def test_other_shuffled_groups_are_refused_or_on_a_gpu_give_nan(xp):
    q, other = (integers((3, 64), shuffled=True) for _ in range(2))
    other.parts["groups"][9] ^= 1
    if xp is np:
        with pytest.raises(ValueError, match=r"^arrays\[1\]: .*groups of arrays\[0\]"):
            cukern.join_rows([q, other])
    else:
        joined = cukern.join_rows([put_quantized(xp, each) for each in (q, other, q)])
        assert (np.isnan(decoded(joined)) == (np.arange(64) == 9)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": 64}, "block size 32"),
        ({"dtype": FLOAT32}, "float16 scales"),
        ({"shuffled": True}, "got .*groups"),
    ],
)
def test_arrays_with_other_parts_do_not_join(options, message):
    with pytest.raises(ValueError, match=rf"^arrays\[1\]: expected .*{message}"):
        cukern.join_rows([integers((3, 64)), integers((3, 64), **options)])


@pytest.mark.against_reference
@every_format
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_it_makes_a_layer(xp, format, dtype):
    ragged = not random_quantized((1, 256), format).spec.format.fixed_block_size
    for seed, columns in zip(SEEDS, [1280, 256, 1280, 203 if ragged else 512] * 2, strict=False):
        weight, bias = random_quantized((37, columns), format, seed=seed), random_floats((37,))
        layer = layer_in(xp, weight, bias)
        assert_same_array(layer.weight, weight)
        assert layer.nbytes == weight.nbytes + 37 * 4
        for tokens in (5, 40, 100):
            x = random_floats((tokens, columns), dtype)
            assert relative_error(layer(put(xp, x)), weight, x, bias) < MOST_ERROR[dtype]
        picked = get(layer_in(xp, weight)(put(xp, np.eye(64, columns, columns - 64, dtype))))
        testing.assert_close(
            picked.T + dtype.type(0), (decoded(weight)[:, -64:] + 0).astype(dtype), ulps=1
        )


@given(st.data())
def test_the_strategy_fits_each_formats_rows(data):
    sample = data.draw(testing.quantized((2, testing.sizes(1, 300)), format=READ_ONLY))
    assert np.isfinite(decoded(sample.make())).all()


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("q4_k", {}, "shape: .*multiple of 256"),
        ("nvfp4", {"shape": ()}, "shape: "),
        ("fp8", {"nested": True}, "format: "),
    ],
)
def test_a_sample_that_its_format_cannot_have(format, options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        testing.QuantizedSample(**{"shape": (2, 32), "dtype": FLOAT32, "format": format} | options)


@every_format
def test_quantize_does_not_make_it(format):
    with pytest.raises(ValueError, match=f"^format: expected one of nf4, .*{format}"):
        cukern.quantize(np.ones((2, 256), FLOAT32), format)
