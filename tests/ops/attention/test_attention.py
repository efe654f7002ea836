import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.ops import attention as op
from cukern.runtime.layout import Layout
from cukern.testing import Guarded, assert_close
from cukern.testing.data import random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32
from tests.support import assert_same_bits, dtypes, get, put
from tests.support.plans import H100, TARGETS, plan_of

OLDER = {f"sm_{arch}": TARGETS[arch] for arch in (75, 86, 120)}  # with at most 99 KB a block
# (batch, tokens, heads, kv_heads, slots), for each way in which the work is divided.
WAYS = {
    "one_block": (3, 1, 4, 2, 30),
    "a_cluster": (2, 1, 9, 3, 1000),
    "several_clusters": (1, 2, 8, 1, 17000),
    "many_sequences": (70, 1, 4, 2, 600),
    "a_few_tokens": (2, 7, 10, 2, 700),
    "a_prompt": (2, 300, 6, 2, 333),
    "a_later_chunk": (5, 257, 10, 10, 700),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
every_kind = pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (BFLOAT16, 64),
        (BFLOAT16, 128),
        (FLOAT16, 128),
        (BFLOAT16, 256),
        (FLOAT16, 80),
        (FLOAT32, 70),
    ],
    ids=str,
)


def error_bound(q, k, v, lengths=None, **options):
    """A rounding of each weight, and of the result: relative to the weighted mean of |v|."""
    share = {BFLOAT16: 2 * 2**-8, FLOAT16: 2 * 2**-11, FLOAT32: 1e-5}[q.dtype]
    return share * in_float64(q, k, abs(v), lengths, **options)


def in_float64(q, k, v, lengths=None, **options):
    return reference.attention(q.astype(float), k, v, lengths, **options)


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
    return get(cukern.attention(*(put(xp, each) for each in arrays), **options))


@pytest.mark.parametrize("causal", [True, False])
def test_reference_key_by_key(causal):
    q, (k, v) = random_floats((2, 3, 4, 5), FLOAT32), random_floats((2, 2, 6, 2, 5), FLOAT32, 1)
    lengths = np.array([5, 2])
    result = reference.attention(q, k, v, lengths, causal=causal)
    for b, t, h in np.ndindex(2, 3, 4):
        seen = range(lengths[b] - (2 - t) * causal)
        weights = [math.exp(q[b, t, h] @ k[b, s, h // 2] / math.sqrt(5)) for s in seen]
        expected = sum(weights[s] / sum(weights) * v[b, s, h // 2] for s in seen)
        assert result[b, t, h] == pytest.approx(expected + np.zeros(5), abs=1e-6)


@st.composite
def calls(draw):
    dtype, width = draw(dtypes), draw(st.sampled_from([64, 128, 256, 8, 72, 136, 1, 37, 264, 512]))
    batch, kv_heads, group = (draw(st.integers(1, most)) for most in (3, 3, 9))
    tokens = draw(st.just(1) | testing.sizes(1, 30_000 // (width + 100)))
    slots = draw(testing.sizes(0, 700))
    kinds = st.sampled_from(["dense", "heads", "spaced"]) | st.sampled_from(LAYOUTS)

    def array(*middle):
        return draw(testing.arrays((batch, *middle, width), dtype, values="normal", layouts=kinds))

    each = st.lists(testing.sizes(0, slots + 1), min_size=batch, max_size=batch)
    lengths = st.builds(np.array, each, st.sampled_from([np.int32, np.int64]))
    q = array(tokens, kv_heads * group)
    return {
        "q": q,
        "k": array(slots, kv_heads),
        "v": array(slots, kv_heads),
        "lengths": draw(st.none() | lengths),
        "causal": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, 0.01, 2 / math.sqrt(width)])),
        "out": draw(testing.outputs(q.shape, dtype, layouts=WRITABLE)),
    }


@pytest.mark.against_reference
def test_matches_the_reference(check):
    check(cukern.attention, in_float64, calls(), ulps=0.5, atol=error_bound)


def assert_right(xp, way, dtype, width, causal=True):
    arrays = inputs(way, dtype, width)
    bound, exact = error_bound(*arrays, causal=causal), in_float64(*arrays, causal=causal)
    assert_close(run(xp, *arrays, causal=causal), exact, atol=bound)


def assert_each_key_counts_once(xp, way, dtype, width):
    """With equal weights, the result tallies the keys. A tolerance would hide one among many."""
    q, k, v, lengths = inputs(way, dtype, width)
    slots = np.arange(k.shape[1])[:, None, None]
    v *= 0
    v += (slots % width == np.arange(width)) * (-1.0) ** (slots // width)
    assert_close(run(xp, 0 * q, k, v, lengths), in_float64(0 * q, k, v, lengths), ulps=2)


def assert_each_query_finds_its_key(xp, way, dtype, width):
    """A query that is one of the keys, at a scale at which no other has any weight."""
    q, k, v, lengths = inputs(way, dtype, width)
    k = np.sign(k)
    batch, _, head = np.indices(q.shape[:3])
    slot = np.random.default_rng(3).integers(0, lengths[batch])
    found = batch, slot, head * k.shape[2] // q.shape[2]
    result = run(xp, k[found], k, v, lengths, causal=False, scale=20)
    assert_close(result, v[found], ulps=1)


@pytest.mark.gpu
@every_way
@every_kind
def test_each_way_of_dividing_the_work(cupy, way, dtype, width):
    assert_right(cupy, way, dtype, width, causal=width != 80)
    assert_each_key_counts_once(cupy, way, dtype, width)
    assert_each_query_finds_its_key(cupy, way, dtype, width)


def test_those_checks_on_the_reference():
    for each in (assert_right, assert_each_key_counts_once, assert_each_query_finds_its_key):
        each(np, WAYS["a_few_tokens"], BFLOAT16, 64)


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize("target", [*OLDER.values(), TARGETS[80]], ids=[*OLDER, "sm_80"])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_the_plans_for_other_gpus(cupy, plan_for, target, way, width):
    plan_for(op._OP, target)
    assert_right(cupy, way, FLOAT16, width)


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
def test_huge_scores_do_not_overflow(cupy, way, dtype):
    q, k, v, lengths = inputs(way, dtype, 64)
    q[:], k[:] = 50_000, np.where(np.isnan(k), k, -40_000)  # all equal, and about -1e11
    exact = in_float64(0 * q, k, v, lengths)
    assert_close(run(cupy, q, k, v, lengths), exact, atol=error_bound(0 * q, k, v, lengths))


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize(
    "layout", ["heads", "broadcast_rows", "reversed_rows", "offset", "outside"]
)
def test_the_bits_do_not_depend_on_the_layout(cupy, way, layout):
    *arrays, lengths = inputs(way, BFLOAT16, 64)
    if layout == "broadcast_rows":
        arrays = [np.broadcast_to(each[:1], each.shape) for each in arrays]
    if layout == "outside":  # (batch, heads, tokens, width), as PyTorch has them
        placed = [put(cupy, each.swapaxes(1, 2).copy()).swapaxes(1, 2) for each in arrays]
    else:
        placed = [Guarded(cupy, each, layout).array for each in arrays]
    result = cukern.attention(*placed, put(cupy, lengths))
    assert_same_bits(result, run(cupy, *(each.copy() for each in arrays), lengths))


@pytest.mark.parametrize("way", [(8, 1, 4, 2, 300), (8, 150, 4, 2, 130)], ids=["decode", "prompt"])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_a_length_outside_the_cache_gives_nan_and_none_zeros(xp, way, dtype):
    q, k, v, _ = inputs(way, dtype, 64)
    slots = k.shape[1]
    lengths = np.array([slots, 0, -1, slots + 1, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)])
    result = run(xp, q, k, v, lengths)
    assert np.isfinite(result[0]).all()
    assert not result[1].any()
    assert np.isnan(result[2:]).all()


@pytest.mark.parametrize("way", [WAYS["a_few_tokens"], WAYS["a_prompt"]], ids=["decode", "prompt"])
def test_a_nan_stays_with_its_query_or_its_kv_head(xp, way):
    q, k, v, lengths = inputs(way, BFLOAT16, 64)
    expected, group = run(xp, q, k, v, lengths), q.shape[2] // 2
    q[0, 3, 0, 5] = k[0, 0, 1, 7] = np.nan
    expected[0, 3, 0] = expected[0, :, group:] = np.nan
    assert_same_bits(run(xp, q, k, v, lengths), expected)


@pytest.mark.parametrize("tokens", [5, 400])
def test_prompts_that_are_padded_on_the_left(xp, tokens):
    q, k, v = (random_floats((3, tokens, n, 64), FLOAT16, n) for n in (8, 2, 2))
    lengths, tables = (
        np.array([tokens, 2, tokens // 2 + 1]),
        random_floats((2, tokens, 32), FLOAT32),
    )
    positions = np.arange(-tokens, 0) + lengths[:, None]

    def attend(xp, q, k, v, positions, lengths):
        caches = put(xp, np.full((2, len(q), tokens, 2, 64), np.nan, FLOAT16))
        arrays = [put(xp, each) for each in (q, k, v, *tables / 2, positions)]
        q = cukern.rotary_append(*arrays, *caches)
        return get(cukern.attention(q, *caches, put(xp, lengths)))

    together = attend(xp, q, k, v, positions, lengths)
    assert not together[positions < 0].any()
    for b, n in enumerate(lengths):
        alone = attend(np, *(x[b : b + 1, -n:] for x in (q, k, v, positions)), lengths[b : b + 1])
        assert_close(together[b, -n:], alone[0], atol=abs(v).max() / 1024)


def plan(target, way, width=128):
    batch, tokens, heads, kv_heads, slots = way
    q = Layout.dense((batch, tokens, heads, width), BFLOAT16)
    k = Layout.dense((batch, slots, kv_heads, width), BFLOAT16)
    return plan_of(op._OP, target, [q, k, k], True, None)


def test_the_ways_are_those_that_their_names_say():
    found = {name: plan(H100, way)[0] for name, way in WAYS.items()}
    assert [len(found[name]) for name in WAYS] == [1, 1, 2, 1, 1, 1, 1]
    assert found["one_block"][0].grid[1] == 1
    assert found["a_cluster"][0].cluster[1] > 1
    for name in ("a_prompt", "a_later_chunk"):
        assert found[name][0].variant.kernel.name == "attention_hopper"


@pytest.mark.parametrize(("arch", "jobs"), [(86, 2), (120, 2), (80, 1), (90, 1)])
def test_eight_rows_of_256_share_a_block_where_its_shared_memory_allows(arch, jobs):
    assert plan(TARGETS[arch], (1, 1, 8, 1, 100), width=256)[0][0].grid[0] == jobs


@given(
    st.sampled_from([H100, *OLDER.values()]),
    st.tuples(*(testing.sizes(1, most) for most in (200, 5000, 40, 8, 200_000))),
    st.sampled_from([64, 128, 256]),
)
def test_any_plan_fits_its_gpu_and_needs_little_memory(target, sizes, width):
    batch, tokens, group, kv_heads, slots = sizes
    launches, scratch = plan(target, (batch, tokens, group * kv_heads, kv_heads, slots), width)
    assert launches[0].shared_bytes + 5 * 1024 <= (227 if target.has_wgmma else 99) * 1024
    assert target.cluster_blocks > 1 or launches[0].cluster == (1, 1, 1)
    assert sum(scratch) <= 16 * 2**20


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((3, 4, 8), FLOAT16)}, ValueError, r"q: .*\(batch, tokens, heads, width\)"),
        ({"q": np.ones((2, 3, 4, 520), FLOAT16)}, ValueError, "q: .*1 to 512 columns"),
        ({"q": np.ones((2, 3, 4, 8))}, TypeError, "q: .*float64"),
        ({"q": np.ones((2, 3, 3, 8), FLOAT16)}, ValueError, "k: .*divides q's 3, got 2"),
        ({"k": np.ones((1, 5, 2, 8), FLOAT16)}, ValueError, r"k: .*\(2, 5, 2, 8\)"),
        ({"v": np.ones((2, 6, 2, 8), FLOAT16)}, ValueError, r"v: .*\(2, 5, 2, 8\)"),
        ({"v": np.ones((2, 5, 2, 8), BFLOAT16)}, TypeError, "v: .*bfloat16"),
        ({"lengths": np.ones(3, int)}, ValueError, r"lengths: .*\(2,\)"),
        ({"lengths": np.ones(2)}, TypeError, "lengths: .*int32 or int64"),
        ({"lengths": [5, 5]}, TypeError, "lengths: .*list"),
        ({"scale": 0}, ValueError, "scale: "),
        ({"scale": math.nan}, ValueError, "scale: "),
        ({"causal": 1}, TypeError, "causal: "),
    ],
)
def test_bad_arguments(xp, change, error, message):
    cache = np.ones((2, 5, 2, 8), FLOAT16)
    call = {"q": np.ones((2, 3, 4, 8), FLOAT16), "k": cache, "v": cache} | change
    call = {n: put(xp, each) if isinstance(each, np.ndarray) else each for n, each in call.items()}
    with pytest.raises(error, match=f"^{message}"):
        cukern.attention(**call)


def test_the_reference_needs_memory_for_a_few_queries_scores_only():
    q, k, v = random_floats((3, 1, 4096, 1, 8), FLOAT32)
    tracemalloc.start()
    try:
        result = cukern.reference.attention(q, k, v)
        assert tracemalloc.get_traced_memory()[1] < 4096**2 * 8 / 3
    finally:
        tracemalloc.stop()
    for token in (0, 255, 256, 4095):
        alone = cukern.reference.attention(q[:, token : token + 1], k, v, np.array([token + 1]))
        assert_close(result[:, token : token + 1], alone, ulps=1)
