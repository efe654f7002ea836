"""Calls of attention, their exact results, and the bound on their error."""

import numpy as np
import pytest

import cukern
from cukern import reference
from cukern.geometry import ceil_div
from cukern.testing import assert_close
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT16, FLOAT32
from tests.support import get, put

# (batch, tokens, heads, kv_heads, slots), for each way in which the work is divided.
WAYS = {
    "one_block": (3, 1, 4, 2, 30),
    "a_cluster": (2, 1, 9, 3, 1000),
    "several_clusters": (1, 2, 8, 1, 17000),
    "many_sequences": (70, 1, 4, 2, 600),
    "a_few_tokens": (2, 7, 10, 2, 700),
    "a_prompt": (2, 300, 6, 2, 333),
    "a_later_chunk": (5, 257, 10, 10, 700),
    "a_next_turn": (2, 45, 8, 2, 5000),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def in_float64(q, k, v, lengths=None, **options):
    return reference.attention(q.astype(float), k, v, lengths, **options)


def error_bound(q, k, v, lengths=None, **options):
    """A rounding of each weight, and of the result: relative to the weighted mean of |v|."""
    share = {BFLOAT16: 2 * 2**-8, FLOAT16: 2 * 2**-11, FLOAT32: 1e-5}[q.dtype]
    return share * in_float64(q, k, abs(v), lengths, **options)


def inputs(way, dtype, width):
    """The first sequence fills its cache. Past the others' lengths lies NaN."""
    batch, tokens, heads, kv_heads, slots = way
    q = random_floats((batch, tokens, heads, width), dtype)
    k, v = random_floats((2, batch, slots, kv_heads, width), dtype, 1)
    lengths = np.append(slots, np.random.default_rng(2).integers(1, slots, batch - 1))
    unused = np.arange(slots) >= lengths[:, None]
    k[unused] = v[unused] = np.nan
    return q, k, v, lengths.astype(np.int32)


def run(xp, *arrays, **options):
    options = {n: put(xp, x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
    return get(cukern.attention(*(put(xp, each) for each in arrays), **options))


def assert_right(xp, call):
    assert_close(run(xp, **call), in_float64(**call), ulps=0.5, atol=error_bound(**call))


def assert_each_key_counts_once(xp, call):
    """With equal weights, the result tallies the keys. A tolerance would hide one among many."""
    v = call["v"]
    slots = np.arange(v.shape[0] * v.shape[1]).reshape(*v.shape[:2], 1, 1)
    tally = (slots % v.shape[3] == np.arange(v.shape[3])) * (-1.0) ** (slots // v.shape[3])
    call = call | {"q": 0 * call["q"], "v": 0 * v + tally.astype(v.dtype)}
    assert_close(run(xp, **call), in_float64(**call), ulps=2)


def call_of(way, dtype, width, features=""):
    """The arguments by name, with each feature that is named, in that order."""
    call = dict(zip(("q", "k", "v", "lengths"), inputs(way, dtype, width), strict=True))
    for name in features.split():
        call |= _FEATURES[name](**call)
    return call


def _window(q, k, v, lengths, **_):
    """The slots that it has left behind hold NaN."""
    window = k.shape[1] // 3
    stale = (np.arange(k.shape[1]) <= lengths[:, None] - q.shape[1] - window)[..., None, None]
    nan = np.array(np.nan, k.dtype)
    return {"window": window, "k": np.where(stale, nan, k), "v": np.where(stale, nan, v)}


def _bools(q, k, **_):
    seen = np.random.default_rng(4).random((len(q), 1, q.shape[1], k.shape[1])) < 0.6
    seen[-1, :, 0] = False
    return {"mask": seen}


def _starts(q, k, v, lengths, **_):
    """Sequences of many lengths, one of them empty, and padding on either side if there is room."""
    first, end = lengths[0] - q.shape[1], lengths[0]
    inner = np.random.default_rng(5).integers(first, end, 5)
    starts = np.sort([max(first + 3 * (q.shape[1] > 40), 0), *inner, inner[0], end - 1])
    return {"q": q[:1], "k": k[:1], "v": v[:1], "lengths": lengths[:1], "starts": starts}


def paged(k, v, page_size):
    """The caches in shuffled pages. A page that would be all NaN has the number -1."""
    batch, count = len(k), ceil_div(k.shape[1], page_size)
    pages = np.random.default_rng(6).permutation(batch * count + 2)[2:].reshape(batch, count)
    caches = {}
    for name, dense in (("k", k), ("v", v)):
        whole = np.full((batch, count * page_size, *dense.shape[2:]), np.nan, dense.dtype)
        whole[:, : dense.shape[1]] = dense
        caches[name] = np.full((batch * count + 2, page_size, *dense.shape[2:]), np.nan, k.dtype)
        caches[name][pages] = whole.reshape(batch, count, *caches[name].shape[1:])
    pages[np.isnan(caches["k"][pages]).all(axis=(2, 3, 4))] = -1
    return caches | {"pages": pages.astype(np.int32)}


def _pages(page_size):
    def feature(k, v, mask=None, **_):
        more = [(0, 0)] * (np.ndim(mask) - 1) + [(0, -k.shape[1] % page_size)]
        return paged(k, v, page_size) | {"mask": None if mask is None else np.pad(mask, more)}

    return feature


_FEATURES = {
    "not_causal": lambda **_: {"causal": False},
    "window": _window,
    "softcap": lambda **_: {"softcap": 1.5},
    "sinks": lambda q, **_: {
        "sinks": (4 + 2 * random_floats(q.shape[2:3], FLOAT32)).astype(q.dtype)
    },
    "bools": _bools,
    "bias": lambda q, k, **_: {"mask": random_floats((*q.shape[2:0:-1], k.shape[1]), q.dtype, 7)},
    "key_bias": lambda k, **_: {"mask": random_floats((len(k), 1, 1, k.shape[1]), FLOAT32, 8)},
    "starts": _starts,
    "pages": _pages(16),
    "long_pages": _pages(48),
    "odd_pages": _pages(5),
    "narrow_v": lambda v, **_: {"v": v[..., : min(v.shape[3] - 8, 128)]},
}
