import itertools

import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing.data import random_bits, random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, dtypes, get, put

shapes = st.builds(
    lambda tokens, channels, frames, area: (tokens, channels, frames, *area),
    st.integers(1, 12),
    st.one_of(st.integers(1, 5), st.sampled_from([8, 33])),
    st.integers(1, 4),
    st.one_of(st.lists(st.integers(1, 9), max_size=2), st.sampled_from([[196], [16, 16]])),
)


def test_reference_index_by_index():
    x = random_floats((2, 3, 2, 4, 5), FLOAT32)
    result = reference.patch_layout(x, dtype=FLOAT32)
    assert result.shape == (2, 2, 4, 5, 3)
    for n, c, t, h, w in np.ndindex(x.shape):
        assert result[n, t, h, w, c] == x[n, c, t, h, w]


def test_rounds_to_nearest_even_and_keeps_subnormals(xp):
    cases = {
        0x3F808000: 0x3F80,  # a tie, down to even
        0x3F818000: 0x3F82,  # a tie, up to even
        0x3F808001: 0x3F81,
        0x7F7FFFFF: 0x7F80,  # to infinity
        0x00018000: 0x0002,  # subnormal
        0x80000000: 0x8000,
    }
    x = np.array([*cases] * 3, np.uint32).view(FLOAT32).reshape(1, 1, 1, -1)
    result = get(cukern.patch_layout(put(xp, x)))
    assert result.dtype == BFLOAT16
    assert result.view(np.uint16).ravel().tolist() == [*cases.values()] * 3


@pytest.mark.against_reference
def test_matches_the_reference(check):
    def out(x, dtype):
        tokens, channels, *positions = x.shape
        return testing.outputs((tokens, *positions, channels), dtype, layouts=WRITABLE)

    x = testing.arrays(shapes, values="bits", layouts=LAYOUTS)
    check(cukern.patch_layout, reference.patch_layout, {"x": x, "dtype": dtypes, "out": out})


@pytest.mark.against_reference
@pytest.mark.parametrize(
    ("source_dtype", "dtype"), list(itertools.product(FLOATS, FLOATS)), ids=str
)
@pytest.mark.parametrize(
    "shape",
    [(301, 3, 2, 14, 14), (64, 3, 2, 256), (77, 3, 1, 196), (3, 2050, 1, 7), (2, 3, 5, 4099)],
    ids=str,
)
def test_many_tiles(xp, shape, source_dtype, dtype):
    x = random_bits(shape, source_dtype, 0)
    result = get(cukern.patch_layout(put(xp, x), dtype=dtype))
    expected = reference.patch_layout(x, dtype=dtype)
    assert_same_bits(result, expected)
    if source_dtype == dtype:  # even the NaNs' payloads
        assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("shape", "source_dtype", "options", "error", "message"),
    [
        ((4, 3), FLOAT32, {}, ValueError, r"x: .*\(tokens, C, T, \*area\).*\(4, 3\)"),
        ((4, 3, 2, 5), np.uint8, {}, TypeError, "x: .*uint8"),
        ((4, 3, 2, 5), FLOAT32, {"dtype": np.float64}, TypeError, "dtype: .*float64"),
        ((4, 3, 2, 5), FLOAT32, {"dtype": "half-ish"}, TypeError, "dtype: .*half-ish"),
        ((4, 3, 2, 5), FLOAT32, {"dtype": None}, TypeError, "dtype: .*None"),
    ],
)
def test_bad_arguments(xp, shape, source_dtype, options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        cukern.patch_layout(put(xp, np.ones(shape, source_dtype)), **options)


def test_out_must_have_the_dtype_and_be_another_array(xp):
    x = put(xp, np.ones((4, 2, 2), FLOAT16))
    with pytest.raises(TypeError, match=r"^out: .*bfloat16.*float16"):
        cukern.patch_layout(x, out=xp.empty_like(x))
    with pytest.raises(ValueError, match=r"^out: .*apart from x"):
        cukern.patch_layout(x, dtype=FLOAT16, out=x)
