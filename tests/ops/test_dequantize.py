import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import cukern
from cukern import QuantizedArray, reference, testing
from cukern.quantized import BLOCK_SIZES
from cukern.testing import Guarded
from cukern.testing.data import random_bits, random_quantized
from cukern.testing.layouts import WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import (
    BITS,
    FIXTURES,
    KINDS,
    assert_same_bits,
    dtypes,
    get,
    layouts,
    put,
    put_quantized,
    seeds,
)

EXPECTED = load_file(FIXTURES / "bitsandbytes_expected.safetensors")

quantized_arrays = st.builds(
    random_quantized,
    st.builds(
        lambda batch, columns: (*batch, columns),
        st.lists(st.integers(1, 6), max_size=2),
        st.one_of(st.integers(1, 130), st.sampled_from([256, 576, 2048, 4097, 8200])),
    ),
    st.sampled_from(list(BITS)),
    block_size=st.sampled_from(BLOCK_SIZES),
    nested=st.booleans(),
    nested_block_size=st.sampled_from(BLOCK_SIZES),
    dtype=dtypes,
    seed=seeds,
)


def test_layers_from_bitsandbytes(device):
    loaded = cukern.load_checkpoint(FIXTURES / "bitsandbytes_layers.safetensors", device=device)
    names = [name for name in EXPECTED if name.endswith(".weight")]
    assert len(names) == 20
    for name in names:
        assert_same_bits(cukern.dequantize(loaded[name]), EXPECTED[name])


@pytest.mark.parametrize("case", ["dynamic8", "dynamic8_nested"])
def test_dynamic8_from_bitsandbytes(xp, case):
    parts = {k.split(".")[1]: v for k, v in EXPECTED.items() if k.startswith(f"{case}.")}
    values = parts.pop("values")
    sizes = {"block_size": 64, "nested_block_size": 64}  # for dynamic8, bitsandbytes ties the two
    q = QuantizedArray(format="dynamic8", shape=values.shape, dtype=FLOAT32, **sizes, **parts)
    assert_same_bits(cukern.dequantize(put_quantized(xp, q)), values)


@pytest.mark.against_reference
def test_matches_the_reference(check):
    arguments = {
        "q": testing.quantized(testing.shapes(empty=True), layouts=WRITABLE),
        "dtype": dtypes,
        "out": lambda q, dtype: testing.outputs(q.shape, dtype, layouts=WRITABLE),
    }
    check(cukern.dequantize, reference.dequantize, arguments)


@given(quantized_arrays, layouts, layouts)
def test_any_nested_block_size(xp, q, parts_layout, out_layout):
    expected = reference.dequantize(q)
    out = Guarded.poisoned(xp, expected, out_layout)
    cukern.dequantize(put_quantized(xp, q, parts_layout), out=out.array)
    assert_same_bits(out.read(), expected)


@pytest.mark.against_reference
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("format", "nested"), KINDS)
def test_every_block_size_and_tail(xp, format, nested, dtype):
    # The longest has several nested blocks at every block size.
    cases = [(size, 64) for size in (1, 63, 65, 8192, 8193)]
    for size, block_size in cases + [(520 * b + 9, b) for b in BLOCK_SIZES]:
        q = random_quantized((size,), format, block_size=block_size, nested=nested)
        result = cukern.dequantize(put_quantized(xp, q), dtype=dtype)
        assert_same_bits(result, reference.dequantize(q, dtype=dtype))


@pytest.mark.against_reference
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("format", "nested"), KINDS)
def test_scales_of_any_bit_pattern(xp, format, nested, dtype):
    q = random_quantized((4096, 64), format, block_size=32, nested=nested, dtype=dtype)
    part = "nested_table" if nested else "scales"
    q = dataclasses.replace(q, **{part: random_bits(getattr(q, part).shape, FLOAT32, 0)})
    assert_same_bits(cukern.dequantize(put_quantized(xp, q)), reference.dequantize(q))


@pytest.mark.parametrize("format", BITS)
def test_nan_and_zero_scales_stay_in_their_blocks(xp, format):
    q = random_quantized((4, 64), format)
    clean = reference.dequantize(q)
    q.scales[1:3] = np.nan, 0
    result = get(cukern.dequantize(put_quantized(xp, q)))
    assert_same_bits(result[[0, 3]], clean[[0, 3]])
    assert np.isnan(result[1]).all()
    assert not result[2].any()


def test_a_nested_scale_is_rounded_twice(xp):
    # (1 + 2**-12)**2 is 1 + 2**-11 + 2**-24, whose last term only a fused multiply-add would keep.
    near_one = 1 + 2**-12
    q = dataclasses.replace(
        random_quantized((67,), "nf4", nested=True, dtype=FLOAT32),
        table=np.ones(16, FLOAT32),
        nested_table=np.full(256, near_one, FLOAT32),
        nested_scales=np.full(1, near_one, FLOAT32),
        nested_offset=np.full(1, -1, FLOAT32),
    )
    assert get(cukern.dequantize(put_quantized(xp, q))).tolist() == [2**-11] * 67


def test_a_scalar_array(xp):
    q = random_quantized((), "nf4", dtype=FLOAT32)
    assert get(cukern.dequantize(put_quantized(xp, q))) == q.table[q.codes[0] >> 4] * q.scales[0]


def test_the_dtype_comes_from_the_argument_then_out_then_q(xp):
    q = put_quantized(xp, random_quantized((2, 8), "nf4", dtype=FLOAT16))
    out = put(xp, np.zeros((2, 8), FLOAT32))
    assert cukern.dequantize(q).dtype == FLOAT16
    assert cukern.dequantize(q, dtype="bfloat16").dtype == BFLOAT16
    assert_same_bits(cukern.dequantize(q, out=out), cukern.dequantize(q, dtype=np.float32))
    with pytest.raises(TypeError, match=r"^out: .*bfloat16.*float32"):
        cukern.dequantize(q, dtype=BFLOAT16, out=out)


def test_bad_arguments(xp):
    q = put_quantized(xp, random_quantized((2, 8), "nf4"))
    with pytest.raises(TypeError, match=r"^q: .*QuantizedArray.*ndarray"):
        cukern.dequantize(q.codes)
    with pytest.raises(TypeError, match=r"^dtype: .*int8"):
        cukern.dequantize(q, dtype=np.int8)
    with pytest.raises(TypeError, match=r"^out: .*float64"):
        cukern.dequantize(q, out=xp.empty((2, 8), np.float64))
    with pytest.raises(ValueError, match=r"^out: .*\(2, 8\).*\(8, 2\)"):
        cukern.dequantize(q, out=xp.empty((8, 2), BFLOAT16))
