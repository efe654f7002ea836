"""The stated bounds, where they are hardest to keep: see docs/decoder.md."""

import numpy as np
import pytest

import cukern
from cukern.testing import assert_close
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import get, put
from tests.support.attention import assert_right, error_bound, every_way, in_float64, inputs, run


def one_key_above_the_rest(dtype, tokens, slots, nats, its_value, place=0):
    """The others all have the value 1."""
    q, k = np.zeros((1, tokens, 1, 64), dtype), np.zeros((1, slots, 1, 64), dtype)
    v = np.ones_like(k)
    q[..., 0], k[0, place, 0, 0], v[0, place] = 1, nats, its_value
    return {"q": q, "k": k, "v": v, "scale": 1.0, "causal": False}


@pytest.mark.parametrize("tokens", [1, 130])
def test_small_weights_do_not_vanish_in_float16(anywhere, tokens):
    assert_right(anywhere, one_key_above_the_rest(FLOAT16, tokens, 2048, 18, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 300, 1), (1, 300, 64), (140, 1, 2)], ids=str)
@pytest.mark.parametrize("slots", [32768, 131072])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_key_above_a_long_cache(cupy, dtype, slots, shape):
    """The larger shapes fill the GPU, so that no keys are split, and one sum takes them all."""
    for nats, its_value, place in [
        (18, 0, 0),
        (18, 1, 0),
        (17, 1, 0),
        (15, 1, 0),
        (26, 0, 0),
        (18, 0, -1),
    ]:
        call = one_key_above_the_rest(dtype, 1, slots, nats, its_value, place)
        exact, bound = in_float64(**call), error_bound(**call)
        if dtype != FLOAT32:
            bound += slots * 2**-24 * exact * its_value + slots * 2**-38 * (dtype == FLOAT16)
        q, k, v = (put(cupy, call[name]) for name in "qkv")
        k, v = (cupy.broadcast_to(each, (shape[0], *each.shape[1:])) for each in (k, v))
        result = get(
            cukern.attention(cupy.broadcast_to(q, (*shape, 64)), k, v, causal=False, scale=1.0)
        )
        assert_close(result, np.broadcast_to(exact, result.shape), ulps=0.5, atol=bound.max())


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("slope", [0.001, 0.015, 0.03])
def test_scores_that_keep_rising(anywhere, dtype, slope):
    """A row's maximum then lags as far as it may, again and again."""
    q, k = np.zeros((1, 140, 1, 64), dtype), np.zeros((1, 600, 1, 64), dtype)
    q[..., 0], k[0, :, 0, 0] = 1, np.arange(-600, 0) * slope
    assert_right(anywhere, {"q": q, "k": k, "v": random_floats(k.shape, dtype), "scale": 1.0})


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
def test_huge_scores_do_not_overflow(cupy, way, dtype):
    q, k, v, lengths = inputs(way, dtype, 64)
    q[:], k[:] = 50_000, np.where(np.isnan(k), k, -40_000)  # all equal, and about -1e11
    exact = in_float64(0 * q, k, v, lengths)
    assert_close(run(cupy, q, k, v, lengths), exact, atol=error_bound(0 * q, k, v, lengths))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("softcap", [0.01, 50.0, 1e6])
def test_a_soft_cap_of_any_size(anywhere, dtype, softcap):
    q, k, v, lengths = inputs((1, 140, 1, 1, 140), dtype, 64)
    assert_right(
        anywhere, {"q": q, "k": k, "v": v, "lengths": lengths, "scale": 0.3, "softcap": softcap}
    )
