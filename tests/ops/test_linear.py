import contextlib

import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.ops.linear import _OP
from cukern.runtime import cublas
from cukern.runtime.layout import Layout
from cukern.testing import Guarded, assert_close
from cukern.testing.data import random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, get, put
from tests.support.linear import whole_numbers
from tests.support.plans import H100, plan_of

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def test_reference_term_by_term():
    x, weight, bias = (whole_numbers(shape) for shape in [(2, 3, 5), (4, 5), (4,)])
    result = reference.linear(x, weight, bias)
    for a, b, n in np.ndindex(2, 3, 4):
        assert result[a, b, n] == sum(x[a, b, k] * weight[n, k] for k in range(5)) + bias[n]


@pytest.mark.against_reference
def test_whole_numbers_are_exact(check):
    """float32 holds their sums in any order, so one wrong term shows."""

    def whole(shape, dtype=FLOATS):
        return testing.arrays(shape, dtype, values="integers", layouts=LAYOUTS)

    batches = st.sampled_from([(), (1,), (2,), (8,), (9,), (16,), (17,), (2, 3), (5, 8)])
    columns = testing.sizes(0, 2200) | testing.sizes(8, 2200, multiple_of=8)
    arguments = {
        "weight": whole((testing.sizes(1, 70), columns)),
        "x": lambda weight: whole(batches.map(lambda b: (*b, weight.shape[1])), weight.dtype),
        "bias": lambda weight: st.none() | whole(weight.shape[:1], [weight.dtype, FLOAT32]),
        "out": lambda x, weight: testing.outputs(
            (*x.shape[:-1], weight.shape[0]), x.dtype, layouts=WRITABLE
        ),
    }
    check(cukern.linear, reference.linear, arguments, atol=2.0**-30)  # zeros may differ in sign


@pytest.mark.against_reference
@every_dtype
@pytest.mark.parametrize("tokens", [1, 7, 16, 40])
@pytest.mark.parametrize("shape", [(300, 4096), (1000, 576), (33, 14337)], ids=str)
def test_random_values_are_summed_in_float32(xp, dtype, tokens, shape):
    x, weight = random_floats((tokens, shape[1]), dtype), random_floats(shape, dtype, 1)
    result = cukern.linear(put(xp, x), put(xp, weight))
    exact = reference.linear(x.astype(float), weight)
    assert_close(result, exact, ulps=1, atol=2e-7 * shape[1])


@pytest.mark.against_reference
@every_dtype
@pytest.mark.parametrize(("tokens", "columns"), [(3, 1608), (20, 1608), (300, 1603)])
@pytest.mark.parametrize("layout", ["offset", "odd_rows", "padded_rows", "transposed"])
def test_the_bits_do_not_depend_on_the_layout(xp, dtype, tokens, columns, layout):
    x, weight = random_floats((tokens, columns), dtype), random_floats((50, columns), dtype, 1)
    result = cukern.linear(*(Guarded(xp, each, layout).array for each in (x, weight)))
    assert_same_bits(result, cukern.linear(put(xp, x), put(xp, weight)))


@pytest.mark.against_reference
@every_dtype
@pytest.mark.parametrize("tokens", [17, 300, 3000])
@pytest.mark.parametrize(
    "shape", [(64, 1024), (8, 16384), (1536, 384), (37, 1024), (64, 1020)], ids=str
)
def test_many_tokens_are_rounded_only_after_the_bias(xp, dtype, tokens, shape):
    """The sums are exact in float32, and too long for 16 bits."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-15, 16, s).astype(dtype) for s in ((tokens, shape[1]), shape, shape[0])]
    result = get(cukern.linear(*(put(xp, each) for each in arrays)))
    assert (result == reference.linear(*arrays)).all()


@every_dtype
@pytest.mark.parametrize("rows", [1536, 1535])
def test_a_bias_needs_no_more_scratch(monkeypatch, dtype, rows):
    monkeypatch.setattr(cublas, "library", object)  # as if it were installed
    layouts = [Layout.dense(shape, dtype) for shape in [(32768, 384), (rows, 384), (rows,)]]
    assert plan_of(_OP, H100, layouts, None)[1] == [cublas.WORKSPACE_BYTES]


@pytest.mark.parametrize("layout", ["dense", "padded_rows", "heads"])
@pytest.mark.parametrize("emulated", [False, True])
def test_an_activation_alone_after_cublas(xp, layout, emulated):
    arrays = [whole_numbers(shape, BFLOAT16) for shape in [(2, 20, 48), (24, 48), (24,)]]
    out = Guarded(xp, np.zeros((2, 20, 24), BFLOAT16), layout).array
    with cukern.emulate() if emulated else contextlib.nullcontext():
        cukern.linear(*(put(xp, each) for each in arrays), activation="relu", out=out)
    assert (get(out) == np.maximum(reference.linear(*arrays), 0)).all()


@every_dtype
def test_a_nan_stays_in_its_token_or_its_row(xp, dtype):
    x, weight = np.ones((5, 200), dtype), np.ones((20, 200), dtype)
    x[4, 199] = weight[19, 199] = np.nan
    expected = np.full((5, 20), 200, dtype)
    expected[4] = expected[:, 19] = np.nan
    assert_same_bits(cukern.linear(put(xp, x), put(xp, weight)), expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:cuBLAS was not found")
@every_dtype
def test_many_tokens_without_cublas(cupy, monkeypatch, request, dtype):
    monkeypatch.setattr(cublas, "library", lambda: None)
    _OP.forget_plans()  # an earlier test's trace would plan this shape for cuBLAS too
    request.addfinalizer(_OP.forget_plans)
    x, weight = whole_numbers((77, 136), dtype), whole_numbers((19, 136), dtype, 1)
    result = get(cukern.linear(put(cupy, x), put(cupy, weight)))
    assert (result == reference.linear(x, weight)).all()


@pytest.mark.parametrize(
    ("name", "array", "error", "message"),
    [
        ("x", np.ones((2, 7), FLOAT16), ValueError, r"\(\.\.\., 8\)"),
        ("x", np.ones((2, 8)), TypeError, "float64"),
        ("weight", np.ones(8, FLOAT16), ValueError, r"\(N, K\)"),
        ("weight", np.ones((4, 8), BFLOAT16), TypeError, "float16, got bfloat16"),
        ("bias", np.ones(8, FLOAT16), ValueError, r"\(4,\)"),
        ("bias", np.ones(4, BFLOAT16), TypeError, "float16 or float32"),
    ],
)
def test_bad_arguments(xp, name, array, error, message):
    call = {"x": np.ones((2, 8), FLOAT16), "weight": np.ones((4, 8), FLOAT16)} | {name: array}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        cukern.linear(**{name: put(xp, each) for name, each in call.items()})
