import math
import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.ops import rms_norm as op
from cukern.runtime.layout import Layout
from cukern.testing import Guarded
from cukern.testing.data import random_bits, random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, dtypes, get, layouts, put, seeds, widths
from tests.support.plans import TARGETS, plan_of

# In float32, the roundings of the sum, the reciprocal square root and the products all show.
ULPS = {BFLOAT16: 1, FLOAT16: 1, FLOAT32: 8}

batches = st.lists(st.integers(1, 4), max_size=3).map(tuple)


@np.errstate(all="ignore")
def in_float64(x, weight=None, eps=1e-6, weight_shift=0.0):
    wide = x.astype(np.float64)
    normed = wide / np.sqrt(np.square(wide).sum(-1, keepdims=True) / x.shape[-1] + eps)
    if weight is not None:
        normed *= weight.astype(np.float64) + weight_shift
    return normed.astype(x.dtype)


def assert_close(actual, expected):
    testing.assert_close(actual, expected, ulps=ULPS)


@st.composite
def problems(draw):
    dtype, width, seed = draw(dtypes), draw(widths), draw(seeds)
    x = random_floats((*draw(batches), width), FLOAT32, seed) * draw(
        st.sampled_from([1, 1e-3, 500])
    )
    weight_dtype = draw(st.sampled_from([dtype, FLOAT32, None]))
    weight = None if weight_dtype is None else random_floats((width,), weight_dtype, seed + 1)
    eps = draw(st.sampled_from([1e-6, 1e-5, 0.25]))
    shift = 0 if weight is None else draw(st.sampled_from([0, 1, -0.5]))
    return x.astype(dtype), weight, eps, shift


def test_reference_on_a_row_worked_by_hand():
    x, weight = np.array([1, -1, 5, 3], FLOAT32), np.array([2, 5, -1, 0], FLOAT32)  # mean square 9
    result = reference.rms_norm(x, weight, eps=7, weight_shift=1)
    assert result.tolist() == [0.75, -1.5, 0, 0.75]


@given(st.lists(st.floats(-1e4, 1e4, width=16), min_size=1, max_size=20))
def test_reference_against_exact_arithmetic(values):
    root = math.sqrt(sum(Fraction(v) ** 2 for v in values) / len(values) + Fraction(1, 4))
    expected = np.array([v / root for v in values], FLOAT16)
    assert_close(reference.rms_norm(np.array(values, FLOAT16), eps=0.25), expected)


@pytest.mark.against_reference
def test_matches_float64(check):
    def weight(x):
        return st.none() | testing.arrays(x.shape[-1:], [x.dtype, FLOAT32], layouts=LAYOUTS)

    arguments = {
        "x": testing.arrays(testing.shapes((1, 2, 3, 4)), scale=[1, 1e-3, 500], layouts=LAYOUTS),
        "weight": weight,
        "eps": st.sampled_from([1e-6, 1e-5, 0.25]),
        "weight_shift": lambda weight: st.sampled_from([0, 1, -0.5] if weight else [0]),
        "out": lambda x: testing.outputs(x.shape, x.dtype, layouts=WRITABLE),
    }
    check(cukern.rms_norm, in_float64, arguments, ulps=ULPS)


@pytest.mark.against_reference
def test_add_matches_float64(check):
    def in_two_steps(x, residual):
        summed = (x.astype(np.float64) + residual.astype(np.float64)).astype(x.dtype)
        return in_float64(summed), summed

    arguments = {
        "x": testing.arrays(testing.shapes()),
        "residual": lambda x: testing.arrays(x.shape, x.dtype),
    }
    check(cukern.add_rms_norm, in_two_steps, arguments, ulps=ULPS)


@given(problems(), st.booleans(), layouts, layouts, layouts)
def test_layout_does_not_change_the_bits(xp, problem, cast, x_layout, weight_layout, out_layout):
    x, weight, eps, shift = problem
    options = {"eps": eps, "weight_shift": shift, "cast_before_weight": cast}
    dense_weight = placed_weight = None
    if weight is not None:
        dense_weight, placed_weight = put(xp, weight), Guarded(xp, weight, weight_layout, 0).array
    source, out = Guarded(xp, x, x_layout, guard=0), Guarded.poisoned(xp, x, out_layout)
    assert cukern.rms_norm(source.array, placed_weight, out=out.array, **options) is out.array
    assert_same_bits(out.read(), cukern.rms_norm(put(xp, x), dense_weight, **options))
    source.assert_unchanged()


@given(problems(), st.booleans(), st.tuples(layouts, layouts, layouts, layouts))
def test_add_normalises_the_rounded_sum(xp, problem, cast, where):
    x, weight, eps, shift = problem
    options = {"eps": eps, "weight_shift": shift, "cast_before_weight": cast}
    residual = random_floats(x.shape, x.dtype, 7)
    weight = None if weight is None else put(xp, weight)
    inputs = Guarded(xp, x, where[0], guard=0), Guarded(xp, residual, where[1], guard=0)
    out, summed = Guarded.poisoned(xp, x, where[2]), Guarded.poisoned(xp, x, where[3])
    cukern.add_rms_norm(
        *(each.array for each in inputs),
        weight,
        out=out.array,
        residual_out=summed.array,
        **options,
    )
    exact = (x.astype(np.float64) + residual.astype(np.float64)).astype(x.dtype)
    assert_same_bits(summed.read(), exact)
    assert_same_bits(out.read(), cukern.rms_norm(put(xp, exact), weight, **options))
    for each in inputs:
        each.assert_unchanged()


@given(dtypes, widths, st.integers(2, 40), seeds)
def test_a_row_has_the_same_bits_in_any_batch(xp, dtype, width, rows, seed):
    x = random_floats((rows, width), dtype, seed)
    together = get(cukern.rms_norm(put(xp, x)))
    for row in (0, 1, rows - 1):
        assert_same_bits(cukern.rms_norm(put(xp, x[row])), together[row])


@pytest.mark.against_reference
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "width", [1, 46, 769, 3584, 4099, 16384, 18432, 40000, 131072, 131073, 262144, 600_008]
)
def test_awkward_and_wide_rows(xp, dtype, width):
    x, residual = random_floats((3, width), dtype), random_floats((3, width), dtype, 1)
    for weight in (random_floats((width,), dtype, 2), random_floats((width,), FLOAT32, 2)):
        aligned = cukern.rms_norm(put(xp, x), put(xp, weight))
        assert_close(aligned, in_float64(x, weight))
        assert_same_bits(
            cukern.rms_norm(Guarded(xp, x, "offset", 0).array, put(xp, weight)), aligned
        )
        normed, summed = cukern.add_rms_norm(put(xp, x), put(xp, residual), put(xp, weight))
        assert_same_bits(summed, x + residual)
        assert_close(normed, in_float64(x + residual, weight))


@pytest.mark.parametrize("width", [24, 4096, 4099, 70000])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cast_before_weight_rounds_twice(xp, dtype, width):
    x, weight = random_floats((5, width), dtype), random_floats((width,), dtype, 1)
    result = cukern.rms_norm(put(xp, x), put(xp, weight), cast_before_weight=True)
    assert_same_bits(result, get(cukern.rms_norm(put(xp, x))) * weight)


def test_the_shift_is_added_in_float32(xp):
    # In bfloat16, 1 + 2**-8 rounds to 1. Here n is 1.5, and 1.5 * (1 + 2**-8) rounds up.
    x = put(xp, np.array([3, 1, 1, 1], BFLOAT16))
    weight = put(xp, np.full(4, 2**-8, BFLOAT16))
    assert get(cukern.rms_norm(x, weight, eps=1, weight_shift=1))[0] == 1.5 + 2**-7


@pytest.mark.parametrize("width", [8, 46, 4096, 4099, 65536])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_nan_and_inf_stay_in_their_rows(xp, dtype, width):
    x = random_floats((6, width), dtype)
    clean = get(cukern.rms_norm(put(xp, x)))
    x[1], x[2, -1], x[4, 0] = 0, np.nan, np.inf
    result = get(cukern.rms_norm(put(xp, x)))
    assert_same_bits(result[[0, 3, 5]], clean[[0, 3, 5]])
    assert not result[1].any()
    assert np.isnan(result[2]).all()
    assert np.isnan(result[4, 0])
    assert not result[4, 1:].any()


@pytest.mark.parametrize("width", [8, 46, 4096, 4099, 65536])
@pytest.mark.parametrize("eps", [0, 2**-120, 2**-20, 2**127])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_rows_whose_squares_leave_float32(xp, dtype, eps, width):
    exponents = np.array([0, 125, 0, -128, 64, -64, 56, -50, -110])[:, None]
    x = np.ldexp(random_floats((9, width), FLOAT32), exponents).astype(dtype)
    expected = in_float64(x, eps=eps)
    assert_close(cukern.rms_norm(put(xp, x), eps=eps), expected)
    x, zeros = put(xp, x), put(xp, np.zeros_like(x))
    cukern.add_rms_norm(x, zeros, eps=eps, out=x, residual_out=zeros)
    assert_close(x, expected)


@given(dtypes, st.integers(1, 40), seeds)
def test_any_bit_patterns(xp, dtype, width, seed):
    x = random_bits((50, width), dtype, seed)
    assert_close(cukern.rms_norm(put(xp, x)), in_float64(x))


@pytest.mark.parametrize("width", [40, 769, 4096, 50001, 65536])
@pytest.mark.parametrize("outs", [(0, 1), (1, 0)])
def test_add_in_place(xp, width, outs):
    arrays = [put(xp, random_floats((5, width), seed=seed)) for seed in (0, 1)]
    expected = cukern.add_rms_norm(*arrays)
    cukern.add_rms_norm(*arrays, out=arrays[outs[0]], residual_out=arrays[outs[1]])
    for index, values in zip(outs, expected, strict=True):
        assert_same_bits(arrays[index], values)


def test_broadcast_inputs(xp):
    x, weight = random_floats((64,)), np.full(64, 1.5, BFLOAT16)
    wide_x, wide_weight = xp.broadcast_to(put(xp, x), (5, 64)), put(xp, weight[:1])
    result = cukern.rms_norm(wide_x, xp.broadcast_to(wide_weight, (64,)))
    assert_same_bits(result, np.tile(get(cukern.rms_norm(put(xp, x), put(xp, weight))), (5, 1)))


@pytest.mark.parametrize("one", [1, np.int64(1), np.float16(1), np.float64(1), BFLOAT16.type(1)])
def test_scalars_convert(xp, one):
    x, weight = put(xp, random_floats((2, 8))), put(xp, random_floats((8,)))
    assert_same_bits(
        cukern.rms_norm(x, weight, eps=one, weight_shift=one, cast_before_weight=np.True_),
        cukern.rms_norm(x, weight, eps=1.0, weight_shift=1.0, cast_before_weight=True),
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": ((2, 0), BFLOAT16), "weight": None}, ValueError, r"x: .*one column.*\(2, 0\)"),
        ({"x": ((), BFLOAT16), "weight": None}, ValueError, "x: .*one column"),
        ({"x": ((2, 8), np.float64)}, TypeError, "x: .*bfloat16.*float64"),
        ({"x": ((2, 8), np.uint16)}, TypeError, "x: .*uint16"),
        ({"x": None}, TypeError, "x: .*None"),
        ({"x": [1.0]}, TypeError, "x: .*list"),
        ({"residual": None}, TypeError, "residual: .*None"),
        ({"residual": ((8,), BFLOAT16)}, ValueError, r"residual: .*\(2, 8\).*\(8,\)"),
        ({"residual": ((2, 8), FLOAT32)}, TypeError, "residual: .*bfloat16.*float32"),
        ({"weight": ((7,), BFLOAT16)}, ValueError, r"weight: .*\(8,\).*\(7,\)"),
        ({"weight": ((8, 1), BFLOAT16)}, ValueError, r"weight: .*\(8, 1\)"),
        ({"weight": ((8,), FLOAT16)}, TypeError, "weight: .*bfloat16 or float32.*float16"),
        ({"weight": None, "weight_shift": 1}, ValueError, "weight_shift: .*no weight"),
        ({"out": ((8, 2), BFLOAT16)}, ValueError, r"out: .*\(2, 8\).*\(8, 2\)"),
        ({"residual_out": ((2, 8), FLOAT16)}, TypeError, "residual_out: .*float16"),
        ({"eps": -1e-9}, ValueError, "eps: .*negative.*-1e-09"),
        ({"eps": math.nan}, ValueError, "eps: .*finite.*nan"),
        ({"eps": 1e39}, ValueError, "eps: .*finite"),
        ({"eps": 10**400}, ValueError, "eps: .*finite"),
        ({"eps": "1e-6"}, TypeError, "eps: .*number"),
        ({"eps": [1e-6]}, TypeError, "eps: .*number"),
        ({"eps": True}, TypeError, "eps: .*number"),
        ({"weight_shift": -math.inf}, ValueError, "weight_shift: .*finite"),
        ({"cast_before_weight": "no"}, TypeError, "cast_before_weight: .*'no'"),
    ],
)
def test_bad_arguments(xp, change, error, message):
    good = {"x": ((2, 8), BFLOAT16), "residual": ((2, 8), BFLOAT16), "weight": ((8,), BFLOAT16)}
    arguments = {
        name: put(xp, np.ones(*value)) if isinstance(value, tuple) else value
        for name, value in (good | change).items()
    }
    with pytest.raises(error, match=f"^{message}") as caught:
        cukern.add_rms_norm(**arguments)
    assert isinstance(caught.value, cukern.CukernError)


def plan(shape, dtype=BFLOAT16, arch=90, phase=0):
    x = Layout.dense(shape, dtype)._replace(phase=phase)
    (launch,), scratch = plan_of(op._RMS_NORM, TARGETS[arch], [x], 1e-6, 0.0, False)
    assert not scratch
    return launch


@given(dtypes, st.one_of(widths, st.integers(1, 2**33)), st.integers(1, 2**20), st.booleans())
def test_plans_cover_every_row_with_a_valid_team(dtype, width, rows, hopper):
    arch = 90 if hopper else 80
    launch = plan((rows, width), dtype, arch)
    (threads, teams, _), (blocks, cluster, _) = launch.block, launch.grid
    assert (blocks - 1) * teams < rows <= blocks * teams
    assert threads * teams % 32 == 0
    assert threads * teams <= 512
    assert 32 % threads == 0 if teams > 1 else threads % 32 == 0
    assert launch.cluster == (1, cluster, 1)
    assert hopper or cluster == 1
    if held := re.fullmatch(r"Held<(\d)>", launch.variant.template["Form"]):
        assert width * dtype.itemsize % 16 == 0
        assert int(held[1]) * threads * cluster * 16 >= width * dtype.itemsize
    alone = plan((1, width), dtype, arch, phase=dtype.itemsize)
    assert (alone.block, alone.cluster) == (launch.block, launch.cluster)
    assert alone.variant.template["Form"].startswith(("Streamed", "Staged"))


def test_usual_widths_are_read_once():
    for width in (64, 128, 576, 4096, 8192, 16384, 131072):
        assert plan((7, width)).variant.template["Form"].startswith("Held")
    for width in (46, 100):
        assert plan((7, width)).variant.template["Form"] == "Staged"


@pytest.mark.gpu
@pytest.mark.parametrize("width", [20000, 40000, 131072, 300_001])
def test_the_plan_for_gpus_without_clusters(cupy, plan_for, width):
    plan_for(op._RMS_NORM, TARGETS[80])
    x, weight = random_floats((3, width)), random_floats((width,))
    assert_close(cukern.rms_norm(put(cupy, x), put(cupy, weight)), in_float64(x, weight))
