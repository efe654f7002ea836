import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import cukern
from cukern import QuantizedArray, reference, testing
from cukern.ops import quantize as op
from cukern.quantized import BLOCK_SIZES, parts_of
from cukern.quantized.formats import FORMATS
from cukern.runtime.layout import Layout
from cukern.testing import Guarded
from cukern.testing.data import FLOAT_KINDS, random_bits, random_floats
from cukern.testing.layouts import LAYOUTS
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import BITS, FIXTURES, KINDS, assert_same_array, dtypes, get, put, seeds
from tests.support.plans import H100, plan_of

every_kind = pytest.mark.parametrize(("format", "nested"), KINDS)
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def checked(xp, x, format, layout="dense", **options):
    """Quantize in `xp`, compare with the reference, and give the result on the host."""
    placed = Guarded(xp, x, layout, guard=0)
    q = cukern.quantize(placed.array, format, **options)
    assert all(isinstance(part, xp.ndarray) for part in parts_of(q).values())
    assert_same_array(q, reference.quantize(x, format, **options))
    placed.assert_unchanged()
    return q.to_host()


def unpacked(q):
    if BITS[q.format] == 8:
        return q.codes
    return np.stack([q.codes >> 4, q.codes & 15], -1).ravel()[: np.prod(q.shape, dtype=int)]


def assert_nearest(values, scales, block_size, table, chosen):
    """In float64, by trying every code. The slack is the two roundings of the float32 quotient."""
    exact = values.astype(np.float64).ravel()
    starts = np.arange(0, exact.size, block_size)
    assert np.array_equal(scales, np.maximum.reduceat(abs(exact), starts))
    shares = exact / np.repeat(np.where(scales > 0, scales, 1), block_size)[: exact.size]
    least = abs(shares[:, None] - table.astype(np.float64)).min(axis=1)
    assert np.all(abs(shares - chosen) <= least + abs(shares) * 2.0**-21)


def assert_codes_are_nearest(x, q):
    if q.format == "int8":
        table, chosen = np.arange(-127, 128) / 127, q.codes / 127
    else:
        table, chosen = q.table, q.table[unpacked(q)]
    assert_nearest(x, q.scales, q.block_size, table, chosen)


def test_the_bytes_of_bitsandbytes(xp):
    sources = load_file(FIXTURES / "bitsandbytes_sources.safetensors")
    layers = cukern.load_checkpoint(FIXTURES / "bitsandbytes_layers.safetensors")
    assert len(sources) == 20
    for name, x in sources.items():
        theirs = layers[name]
        options = {"block_size": theirs.block_size} if theirs.format != "int8" else {}
        ours = checked(xp, x, theirs.format, nested=theirs.nested, **options)
        if theirs.format == "fp4":  # it writes both codes for zero, and breaks ties both ways
            assert_codes_are_nearest(x, plain := cukern.quantize(x, "fp4", **options))
            assert_codes_are_nearest(x, dataclasses.replace(plain, codes=theirs.codes))
        else:
            assert np.array_equal(ours.codes, theirs.codes)
        for part in ("table", "nested_table") if theirs.nested else ("table", "scales"):
            assert np.array_equal(getattr(ours, part), getattr(theirs, part))
        if theirs.nested:  # its mean is summed in float32
            assert ours.nested_offset == pytest.approx(theirs.nested_offset, rel=1e-6)


@pytest.mark.against_reference
def test_matches_the_reference(check):
    arguments = {
        "x": testing.arrays(testing.shapes(empty=True), values=FLOAT_KINDS, layouts=LAYOUTS),
        "format": st.sampled_from(list(BITS)),
        "block_size": st.sampled_from(BLOCK_SIZES),
        "nested": lambda format: format != "int8" and st.booleans(),
    }
    check(cukern.quantize, reference.quantize, arguments)


@given(st.integers(1, 3000), dtypes, seeds, st.sampled_from(list(BITS)), st.data())
def test_each_code_is_a_nearest_one(xp, size, dtype, seed, format, data):
    lowest, highest = (-26, 12) if dtype == FLOAT16 else (-150, 124)
    spread = np.exp2(-np.random.default_rng(seed).uniform(0, data.draw(st.integers(0, 24)), size))
    scale = 2.0 ** data.draw(st.integers(lowest, highest))
    x = (random_floats((size,), FLOAT32, seed) * spread * scale).astype(dtype)
    q = checked(xp, x, format, block_size=data.draw(st.sampled_from(BLOCK_SIZES)))
    assert_codes_are_nearest(x, q)


@pytest.mark.parametrize("format", BITS)
def test_each_side_of_every_threshold(xp, format):
    values = (
        np.arange(-127, 128, dtype=FLOAT32) / 127 if format == "int8" else FORMATS[format].table
    )
    values = np.unique(values)
    # The kernels' bins end at fifteenths, and at floats with six bits of fraction.
    ends = (np.arange(100 << 6, 127 << 6, dtype=np.int32) << 17).view(FLOAT32)
    marks = [(values[:-1] + values[1:]) / 2, values, np.arange(-15, 16) / 15, ends, -ends]
    marks = np.concatenate(marks).astype(FLOAT32)
    near = (abs(marks).view(np.int32)[:, None] + np.arange(-15, 17)).clip(0).astype(np.int32)
    x = np.copysign(near.view(FLOAT32), marks[:, None]).clip(-1, 1)
    x[:, -1] = 1
    assert_codes_are_nearest(x, checked(xp, x, format, block_size=32))


@pytest.mark.against_reference
@every_dtype
@every_kind
def test_every_block_size_and_tail(xp, format, nested, dtype):
    cases = [(size, 64) for size in (1, 63, 65, 8192, 8193)]
    for size, block_size in cases + [(260 * b + 9, b) for b in BLOCK_SIZES]:
        x = random_floats((size,), dtype)
        checked(xp, x, format, nested=nested, block_size=block_size)


@pytest.mark.against_reference
@every_dtype
@every_kind
def test_any_bit_pattern(xp, format, nested, dtype):
    x = random_bits((2048, 32), dtype, 0)
    checked(xp, x, format, nested=nested, block_size=32)
    with np.errstate(invalid="ignore"):
        by_size = x.ravel()[np.argsort(abs(x.astype(FLOAT32)), axis=None)].reshape(x.shape)
    for blocks in (by_size, by_size[:4]):  # the first have only subnormals
        checked(xp, blocks, format, nested=nested, block_size=32)


@every_dtype
@every_kind
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_block_with_no_finite_scale_is_all_nan_and_the_others_are_not(
    xp, format, nested, dtype, bad
):
    x = random_floats((600, 64), dtype)
    x[300, 17] = bad
    values = cukern.dequantize(checked(xp, x, format, nested=nested), dtype=FLOAT32)
    spoilt = np.s_[256:512] if nested else np.s_[300:301]  # a nested scale is shared
    assert np.isnan(values[spoilt]).all()
    x[300] = 0
    clean = cukern.dequantize(cukern.quantize(x, format, nested=nested), dtype=FLOAT32)
    assert np.array_equal(np.delete(values, spoilt, axis=0), np.delete(clean, spoilt, axis=0))


@every_kind
def test_zeros_stay_zero(xp, format, nested):
    x = random_floats((3, 64))
    x[1], x[2, ::2] = 0, -0.0
    q = checked(xp, x, format, nested=nested)
    assert not cukern.dequantize(q)[x == 0].any()
    assert set(unpacked(q)[64:128]) == {{"nf4": 7, "dynamic8": 127}.get(format, 0)}
    assert not cukern.dequantize(checked(xp, np.zeros_like(x), format, nested=nested)).any()


def test_an_odd_size_is_padded_with_the_code_for_zero(xp):
    assert checked(xp, np.array([-2, 2, -2], FLOAT32), "nf4").codes.tolist() == [0x0F, 0x07]


@pytest.mark.parametrize("blocks", [1, 255, 257, 4097, 9000])
def test_nested_scales_are_nearest_about_their_mean(xp, blocks):
    x = random_floats((blocks, 32), FLOAT32)
    plain, q = (checked(xp, x, "nf4", block_size=32, nested=nested) for nested in (False, True))
    assert np.array_equal(q.codes, plain.codes)
    assert q.nested_offset == np.float32(plain.scales.mean(dtype=np.float64))
    centred, table = plain.scales - q.nested_offset, q.nested_table
    assert_nearest(centred, q.nested_scales, 256, table, table[q.scales])


def test_the_order_of_the_sum_shows_in_the_offset(xp):
    """Alone, each small scale is lost beside the large ones, whose mean is a tie in float32."""
    x = np.zeros((8192, 32), FLOAT32)
    x[:2, 0], x[4096:4100, 0] = (1, 2.0**-24), 2.0**-54
    assert checked(xp, x, "nf4", block_size=32, nested=True).nested_offset == (1 + 2**-23) / 8192


@every_kind
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0,), (2, 0, 5), ()], ids=str)
def test_empty_arrays_and_scalars(xp, format, nested, shape):
    x = random_floats(shape)
    if format == "int8" and not shape:
        with pytest.raises(ValueError, match=r"^x: .*one axis"):
            cukern.quantize(put(xp, x), format)
        return
    for layout in ("dense", "transposed"):
        assert cukern.dequantize(checked(xp, x, format, layout, nested=nested)).shape == shape


@pytest.mark.against_reference
@pytest.mark.parametrize("shape", [(70_000, 3), (70_000, 16), (2, 300_001), (3, 131072)], ids=str)
def test_many_rows_and_long_rows_of_int8(xp, shape):
    checked(xp, random_floats(shape), "int8")


def test_the_result(xp):
    q = cukern.quantize(put(xp, random_floats((3, 100), FLOAT16)))
    assert isinstance(q, QuantizedArray)
    assert (q.format, q.shape, q.dtype, q.block_size) == ("nf4", (3, 100), FLOAT16, 64)
    assert not q.nested
    assert not np.shares_memory(get(q.table), FORMATS["nf4"].table)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones(4)}, TypeError, "x: .*float64"),
        ({"x": np.ones(4, np.uint16)}, TypeError, "x: .*uint16"),
        ({"x": None}, TypeError, "x: .*NoneType"),
        ({"x": [1.0]}, TypeError, "x: .*list"),
        ({"format": "int4"}, ValueError, "format: .*nf4, fp4, dynamic8, int8.*int4"),
        ({"format": ["nf4"]}, ValueError, "format: "),
        ({"block_size": 48}, ValueError, "block_size: .*power of two.*48"),
        ({"block_size": 16}, ValueError, "block_size: .*16"),
        ({"block_size": 64.0}, TypeError, "block_size: .*integer"),
        ({"nested": 1}, TypeError, "nested: .*True or False"),
        ({"format": "int8", "nested": True}, ValueError, "nested: .*int8"),
    ],
)
def test_bad_arguments(xp, change, error, message):
    arguments = {"x": random_floats((4,))} | change
    if isinstance(arguments["x"], np.ndarray):
        arguments["x"] = put(xp, arguments["x"])
    with pytest.raises(error, match=f"^{message}") as caught:
        cukern.quantize(**arguments)
    assert isinstance(caught.value, cukern.CukernError)


@pytest.mark.parametrize(("size", "sums"), [(0, 1), (2**30, 1), (2**30 + 1, 2), (2**42 + 1, 3)])
def test_the_sum_takes_as_many_rounds_as_it_needs(size, sums):
    given = [Layout.dense((size,), BFLOAT16)]
    launches, _ = plan_of(op._OP, H100, given, "nf4", 64, True)
    names = [launch.variant.kernel.name for launch in launches]
    assert names == ["quantize_blockwise", *["sum_tiles"] * sums, "quantize_scales"]
