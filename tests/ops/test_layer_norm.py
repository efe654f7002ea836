import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing import Guarded
from cukern.testing.data import random_bits, random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, dtypes, get, layouts, put, seeds, widths

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def error_bound(x, weight=None, bias=None, eps=1e-5, weight_shift=0.0):
    """Besides the last rounding."""
    with np.errstate(all="ignore"):
        normed = np.nan_to_num(reference.layer_norm(x.astype(float), eps=eps), posinf=0, neginf=0)
    factor = 1 if weight is None else abs(weight.astype(float) + weight_shift)
    return 1e-6 * np.maximum(abs(normed), 1) * factor


def assert_right(actual, x, *parameters, **options):
    expected = reference.layer_norm(x, *parameters, **options)
    testing.assert_close(actual, expected, ulps=1, atol=error_bound(x, *parameters, **options))


def test_reference_on_a_row_worked_by_hand():
    x = np.array([13, 7, 13, 7], FLOAT32)  # mean 10, variance 9
    weight, bias = np.array([[3, -1, 0, 1], [0.5, 0, 0, 8]], FLOAT32)
    result = reference.layer_norm(x, weight, bias, eps=7, weight_shift=1)
    assert result.tolist() == [3.5, 0, 0.75, 6.5]


@given(st.lists(st.floats(-1e4, 1e4, width=16), min_size=1, max_size=20))
def test_reference_against_exact_arithmetic(values):
    mean = sum(map(Fraction, values)) / len(values)
    centred = [Fraction(v) - mean for v in values]
    root = math.sqrt(sum(v**2 for v in centred) / len(values) + Fraction(1, 4))
    result = reference.layer_norm(np.array(values), eps=0.25)
    assert result == pytest.approx([v / root for v in centred], abs=1e-10)


@pytest.mark.against_reference
def test_matches_the_reference(check):
    def shapes_for(x):
        rows = st.tuples(*(st.sampled_from([1, n]) for n in x.shape[:-1]))
        return st.just(x.shape[-1:]) | rows.map(lambda outer: (*outer, x.shape[-1]))

    def parameter(x, dtype):
        return st.none() | testing.arrays(shapes_for(x), dtype, layouts=LAYOUTS)

    arguments = {
        "x": testing.arrays(testing.shapes((1, 2, 3, 4)), scale=[1, 1e-3, 500], layouts=LAYOUTS),
        "weight": lambda x: parameter(x, [x.dtype, FLOAT32]),
        "bias": lambda x, weight: parameter(x, weight.dtype if weight else [x.dtype, FLOAT32]),
        "eps": st.sampled_from([1e-5, 1e-12, 0.25]),
        "weight_shift": lambda weight: st.sampled_from([0, 1, -0.5] if weight else [0]),
        "out": lambda x: testing.outputs(x.shape, x.dtype, layouts=WRITABLE),
    }
    check(cukern.layer_norm, reference.layer_norm, arguments, ulps=1, atol=error_bound)


@pytest.mark.against_reference
@every_dtype
@pytest.mark.parametrize("width", [1, 46, 100, 384, 4096, 4099, 18432, 131072, 131073, 300_008])
def test_awkward_and_wide_rows(xp, dtype, width):
    x, residual = random_floats((2, 3, width), dtype)
    for kind in (dtype, FLOAT32):
        parameters = random_floats((2, width), kind, 1)
        weight, bias = (put(xp, each) for each in parameters)
        normed, summed = cukern.add_layer_norm(put(xp, x), put(xp, residual), weight, bias)
        assert_same_bits(summed, x + residual)
        assert_right(normed, x + residual, *parameters)
        for layout in ("dense", "offset"):
            placed = Guarded(xp, x + residual, layout, 0).array
            assert_same_bits(cukern.layer_norm(placed, weight, bias), normed)


@pytest.mark.against_reference
@every_dtype
@pytest.mark.parametrize("width", [46, 384, 4099, 200_000])
def test_rows_far_from_zero(xp, dtype, width):
    means = np.array([[1000], [-1000], [6e4], [1e6 if dtype == FLOAT32 else 30]])
    x = (random_floats((4, width), FLOAT32) + means).astype(dtype)
    assert_right(cukern.layer_norm(put(xp, x)), x)


@every_dtype
@pytest.mark.parametrize("width", [3, 100, 4096, 4099, 200_000])
def test_a_constant_row_gives_its_bias(xp, dtype, width):
    values = [0, 0.1, -1000.1, 65504, *([1e20, 3e38, 1e-40] if dtype != FLOAT16 else [])]
    x = np.repeat(np.array(values, dtype)[:, None], width, axis=1)
    bias = random_floats((width,), dtype)
    for eps in (1e-12, 1e-44):
        assert (get(cukern.layer_norm(put(xp, x), None, put(xp, bias), eps=eps)) == bias).all()


@pytest.mark.against_reference
@pytest.mark.parametrize("width", [8, 46, 4096, 4099, 65536])
@pytest.mark.parametrize("eps", [0, 2**-120, 2**-20, 2**127])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_rows_whose_squares_leave_float32(xp, dtype, eps, width):
    exponents = np.array([0, 124, 0, -128, 64, -64, 56, -50, -110])[:, None]
    x = np.ldexp(random_floats((9, width), FLOAT32) + 3, exponents).astype(dtype)
    weight, bias = random_floats((2, width), dtype)
    given, zeros = put(xp, x), put(xp, np.zeros_like(x))
    parameters = put(xp, weight), put(xp, bias)
    cukern.add_layer_norm(given, zeros, *parameters, eps=eps, out=given, residual_out=zeros)
    assert_right(given, x, weight, bias, eps=eps)


@given(dtypes, st.integers(1, 40), seeds)
def test_any_bit_patterns(xp, dtype, width, seed):
    x = random_bits((50, width), dtype, seed)
    assert_right(cukern.layer_norm(put(xp, x)), x)


@every_dtype
@pytest.mark.parametrize("width", [8, 46, 4096, 4099])
def test_nan_and_infinity_stay_in_their_rows(xp, dtype, width):
    x, parameters = random_floats((6, width), dtype), put(xp, random_floats((2, width), dtype, 1))
    expected = get(cukern.layer_norm(put(xp, x), *parameters))
    x[2, -1], x[4, 0], expected[[2, 4]] = np.nan, np.inf, np.nan
    assert_same_bits(cukern.layer_norm(put(xp, x), *parameters), expected)


@given(dtypes, widths, st.integers(2, 40), seeds, layouts, layouts)
def test_a_row_has_the_same_bits_anywhere(xp, dtype, width, rows, seed, x_layout, out_layout):
    x = random_floats((rows, width), dtype, seed)
    parameters = [put(xp, each) for each in random_floats((2, width), dtype)]
    out = Guarded.poisoned(xp, x, out_layout)
    cukern.layer_norm(Guarded(xp, x, x_layout).array, *parameters, out=out.array)
    for row in (0, 1, rows - 1):
        assert_same_bits(cukern.layer_norm(put(xp, x[row]), *parameters), out.read()[row])


@pytest.mark.parametrize("width", [46, 1152])
def test_a_diffusion_transformers_modulation_from_slices_of_one_projection(xp, width):
    x, projection = random_floats((3, 7, width)), random_floats((3, 1, 6 * width), seed=1)
    shift, scale, *_ = xp.split(put(xp, projection), 6, axis=-1)
    result = get(cukern.layer_norm(put(xp, x), scale, shift, weight_shift=1))
    for i in range(3):
        alone = cukern.layer_norm(put(xp, x[i]), scale[i, 0], shift[i, 0], weight_shift=1)
        assert_same_bits(alone, result[i])
    assert_right(result, x, get(scale), get(shift), weight_shift=1)


def test_a_weight_that_two_strides_do_not_lead_to(xp):
    x, weight = random_floats((2, 3, 4, 24)), random_floats((2, 1, 4, 24), seed=1)
    assert_right(cukern.layer_norm(put(xp, x), put(xp, weight)), x, weight)


@pytest.mark.parametrize("width", [40, 46, 4096, 50001, 200_000])
@pytest.mark.parametrize("outs", [(0, 1), (1, 0)])
def test_add_in_place(xp, width, outs):
    arrays = [put(xp, random_floats((5, width), seed=seed)) for seed in (0, 1)]
    expected = cukern.add_layer_norm(*arrays)
    cukern.add_layer_norm(*arrays, out=arrays[outs[0]], residual_out=arrays[outs[1]])
    for index, values in zip(outs, expected, strict=True):
        assert_same_bits(arrays[index], values)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((2, 3, 0), BFLOAT16)}, ValueError, "x: .*one column"),
        ({"x": np.ones((2, 3, 8))}, TypeError, "x: .*float64"),
        ({"weight": np.ones(7, BFLOAT16)}, ValueError, r"weight: .*\(8,\).*\(7,\)"),
        ({"weight": np.ones((), BFLOAT16)}, ValueError, r"weight: .*\(8,\)"),
        ({"weight": np.ones((2, 8), BFLOAT16)}, ValueError, r"weight: .*broadcast.*\(2, 8\)"),
        ({"bias": np.ones((3, 1), BFLOAT16)}, ValueError, r"bias: .*\(3, 1\)"),
        ({"bias": np.ones((1, 2, 3, 8), BFLOAT16)}, ValueError, r"bias: .*\(1, 2, 3, 8\)"),
        ({"bias": np.ones(8, FLOAT32)}, TypeError, "bias: .*bfloat16, got float32"),
        ({"weight": None, "bias": np.ones(8, FLOAT16)}, TypeError, "bias: .*bfloat16 or float32"),
        ({"weight": None, "weight_shift": 1}, ValueError, "weight_shift: .*no weight"),
        ({"eps": -1.0}, ValueError, "eps: .*negative"),
    ],
)
def test_bad_arguments(xp, change, error, message):
    call = {"x": np.ones((2, 3, 8), BFLOAT16), "weight": np.ones(8, BFLOAT16)} | change
    with pytest.raises(error, match=f"^{message}"):
        cukern.layer_norm(**{n: put(xp, v) if hasattr(v, "shape") else v for n, v in call.items()})
