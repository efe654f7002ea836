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
from tests.support import assert_same_bits, dtypes, get, put, seeds
from tests.support.attention import (
    WAYS,
    assert_each_key_counts_once,
    assert_right,
    call_of,
    error_bound,
    every_way,
    in_float64,
    inputs,
    run,
)
from tests.support.plans import H100, TARGETS, assert_fits, plan_of

OLDER = {f"sm_{arch}": TARGETS[arch] for arch in (75, 86, 120)}  # with at most 99 KB a block
every_kind = pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (BFLOAT16, 64),
        (BFLOAT16, 128),
        (FLOAT16, 128),
        (BFLOAT16, 256),
        (FLOAT16, 80),
        (BFLOAT16, 192),
        (FLOAT32, 70),
    ],
    ids=str,
)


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


FEATURES = ["softcap", "sinks", "mask", "starts", "pages"]
index_types = st.sampled_from([np.int32, np.int64])


@st.composite
def calls(draw):
    dtype, width = draw(dtypes), draw(st.sampled_from([64, 128, 256, 8, 72, 136, 1, 37, 264, 512]))
    batch, kv_heads, group = (draw(st.integers(1, most)) for most in (3, 3, 9))
    tokens = draw(st.just(1) | testing.sizes(1, 30_000 // (width + 100)))
    slots = draw(testing.sizes(0, 700))
    kinds = st.sampled_from(["dense", "heads", "spaced"]) | st.sampled_from(LAYOUTS)

    def array(*shape, dtype=dtype):
        return draw(testing.arrays(shape, dtype, values="normal", layouts=kinds))

    def indexes(shape, least, most):
        return rng.integers(least, most, shape, draw(index_types), endpoint=True)

    rng, heads, outer = np.random.default_rng(draw(seeds)), kv_heads * group, (batch, slots)
    value_width = draw(st.just(width) | st.sampled_from([width // 2 + 1, min(width, 64)]))
    features, call = draw(st.sets(st.sampled_from(FEATURES))), {}
    if "pages" in features:
        outer = draw(st.integers(0, 30)), draw(st.sampled_from([16, 1, 7, 256]))
        call["pages"] = indexes(
            (batch, slots // outer[1]), 0, outer[0] - draw(st.booleans()) * bool(outer[0])
        )
        slots -= slots % outer[1]
    if "starts" in features and batch == 1:
        starts = indexes(draw(st.integers(1, 6)), 0, slots)
        call["starts"] = starts if draw(st.integers(0, 4)) == 4 else np.sort(starts)
    if "mask" in features:
        shape = [draw(st.sampled_from([n, 1])) for n in (batch, heads, tokens, slots)]
        shape, kind = (
            shape[draw(st.integers(0, 4)) :],
            draw(st.sampled_from([bool, dtype, FLOAT32])),
        )
        call["mask"] = (
            np.array(rng.random(shape) < 0.7) if kind is bool else array(*shape, dtype=kind)
        )
    if "sinks" in features:
        call["sinks"] = array(heads, dtype=draw(st.sampled_from([dtype, FLOAT32])))
    each = st.lists(testing.sizes(0, slots + 1), min_size=batch, max_size=batch)
    return call | {
        "q": array(batch, tokens, heads, width),
        "k": array(*outer, kv_heads, width),
        "v": array(*outer, kv_heads, value_width),
        "lengths": draw(st.none() | st.builds(np.array, each, index_types)),
        "causal": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, 0.01, 2 / math.sqrt(width)])),
        "window": draw(st.none() | testing.sizes(1, 700)),
        "softcap": 3.0 if "softcap" in features else None,
        "out": draw(testing.outputs((batch, tokens, heads, value_width), dtype, layouts=WRITABLE)),
    }


@pytest.mark.against_reference
def test_matches_the_reference(check):
    check(cukern.attention, in_float64, calls(), ulps=0.5, atol=error_bound)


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
    assert_right(cupy, call_of(way, dtype, width, "not_causal" * (width == 80)))
    assert_each_key_counts_once(cupy, call_of(way, dtype, width))
    assert_each_query_finds_its_key(cupy, way, dtype, width)


def test_those_checks_on_the_reference():
    for each in (assert_right, assert_each_key_counts_once):
        each(np, call_of(WAYS["a_few_tokens"], BFLOAT16, 64))
    assert_each_query_finds_its_key(np, WAYS["a_few_tokens"], BFLOAT16, 64)


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize("target", [*OLDER.values(), TARGETS[80]], ids=[*OLDER, "sm_80"])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_the_plans_for_other_gpus(cupy, plan_for, target, way, width):
    plan_for(op._OP, target)
    assert_right(cupy, call_of(way, FLOAT16, width))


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


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(("tokens", "slots"), [(2, 4), (2, 2100), (150, 300)])
def test_a_later_turn_that_is_padded_on_the_left(anywhere, dtype, tokens, slots):
    """Its padding is in the place of earlier tokens, and so has keys to see."""
    q, (k, v) = (
        random_floats((1, tokens, 2, 64), dtype),
        random_floats((2, 1, tokens, 1, 64), dtype),
    )
    caches, tables = (
        random_floats((2, 1, slots, 1, 64), dtype, 1),
        np.full((2, slots, 32), 0.5, dtype),
    )
    positions = np.arange(slots - tokens, slots)
    positions[: tokens // 2] = -1
    arrays = [put(anywhere, each) for each in (q, k, v, *tables, positions, *caches)]
    result = get(cukern.attention(cukern.rotary_append(*arrays), *arrays[-2:]))
    assert not result[:, : tokens // 2].any()
    real = reference.rotary_append(q, k, v, *tables, positions, *caches)[:, tokens // 2 :]
    assert_close(
        result[:, tokens // 2 :], in_float64(real, *caches), atol=error_bound(real, *caches)
    )


def plan(target, way, width=128, causal=True):
    batch, tokens, heads, kv_heads, slots = way
    q = Layout.dense((batch, tokens, heads, width), BFLOAT16)
    k = Layout.dense((batch, slots, kv_heads, width), BFLOAT16)
    return plan_of(op._OP, target, [q, k, k], causal, None, None, None)


def test_the_ways_are_those_that_their_names_say():
    found = {name: plan(H100, way)[0] for name, way in WAYS.items()}
    assert [len(found[name]) for name in WAYS] == [1, 1, 2, 1, 1, 1, 1, 2]
    assert found["one_block"][0].grid[1] == 1
    assert found["a_cluster"][0].cluster[1] > 1
    for name in ("a_prompt", "a_later_chunk", "a_next_turn"):
        assert found[name][0].variant.kernel.name == "attention_hopper"
    for way in [(7, 250, 10, 10, 333), (1, 2100, 8, 8, 100)]:
        assert plan(H100, way, width=72, causal=False)[0][0].cluster == (2, 1, 1)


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
    static_bytes = 1024 * {"attention": 5, "attention_ffma": 0}.get(
        launches[0].variant.kernel.name, 1
    )
    assert_fits(launches[0], target, static_bytes)
    assert sum(scratch) <= 32 * 2**20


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
        ({"v": np.ones((2, 5, 2, 16), FLOAT16)}, ValueError, "v: .*or narrower"),
        ({"window": 0}, ValueError, "window: "),
        ({"window": 2.0}, TypeError, "window: "),
        ({"softcap": 0}, ValueError, "softcap: "),
        ({"sinks": np.ones(2, FLOAT16)}, ValueError, r"sinks: .*\(4,\)"),
        ({"sinks": np.ones(4, BFLOAT16)}, TypeError, "sinks: .*float16 or float32"),
        ({"mask": np.ones((2, 3, 5), bool)}, ValueError, r"mask: .*here \(2, 4, 3, 5\)"),
        ({"mask": np.ones((1, 2, 4, 3, 5), bool)}, ValueError, "mask: .*broadcasts"),
        ({"mask": np.ones(5, np.int64)}, TypeError, "mask: .*bool or float16 or float32"),
        ({"starts": np.arange(2)}, ValueError, "starts: .*a batch of one"),
        ({"starts": np.arange(0)}, ValueError, r"starts: .*\(sequences \+ 1,\)"),
        ({"pages": np.ones((3, 4), int)}, ValueError, r"pages: .*\(2, pages of a sequence\)"),
        ({"pages": np.ones((2, 4))}, TypeError, "pages: .*int32 or int64"),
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
