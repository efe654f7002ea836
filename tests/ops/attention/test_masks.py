"""Windows, soft caps, sinks, masks, packed sequences and pages: each alone, and together."""

import math

import ml_dtypes
import numpy as np
import pytest

import cukern
from cukern import reference
from cukern.ops import attention as op
from cukern.testing import assert_close
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT16, FLOAT32
from tests.support import assert_same_bits, get, put
from tests.support.attention import (
    assert_each_key_counts_once,
    assert_right,
    call_of,
    every_way,
    paged,
    run,
)
from tests.support.plans import TARGETS

EQUAL_WEIGHTS = [
    "window",
    "window not_causal",
    "bools",
    "starts",
    "starts not_causal window",
    "pages",
    "window not_causal long_pages",
    "window narrow_v odd_pages",
]
COMBINATIONS = [
    *EQUAL_WEIGHTS,
    "softcap",
    "sinks",
    "bias not_causal",
    "key_bias softcap sinks",
    "window starts softcap sinks bias narrow_v pages",
]
# Small enough to emulate: for the decoding kernel, those for prefill, and the general one.
STEP, PROMPT = (3, 1, 4, 2, 150), (2, 150, 4, 2, 170)
SMALL = [(STEP, BFLOAT16), (PROMPT, BFLOAT16), (PROMPT, FLOAT32), (STEP, FLOAT32)]
every_kernel = pytest.mark.parametrize(
    ("way", "dtype"), SMALL, ids=["decode", "prefill", "ffma", "general"]
)


@pytest.mark.parametrize("causal", [True, False])
def test_reference_key_by_key(causal):
    q, k = random_floats((2, 1, 7, 2, 5), FLOAT32)
    v, mask = random_floats((1, 7, 2, 3), FLOAT32, 1), random_floats((2, 7, 7), FLOAT32, 2)
    sinks, sequence = np.array([0.5, -1], FLOAT32), [0, 0, 1, 1, 1, 1, 1]
    options = {"window": 3, "softcap": 0.7, "sinks": sinks, "mask": mask, "causal": causal}
    result = reference.attention(q, k, v, starts=np.array([0, 2, 7]), **options)
    for t, h in np.ndindex(7, 2):
        seen = [s for s in range(t + 1 if causal else 7) if abs(t - s) < 3]
        weights = {
            s: math.exp(0.7 * math.tanh(q[0, t, h] @ k[0, s, h] / 5**0.5 / 0.7) + mask[h, t, s])
            for s in seen
            if sequence[s] == sequence[t]
        }
        total = sum(weights.values()) + math.exp(sinks[h])
        expected = sum(weight / total * v[0, s, h] for s, weight in weights.items())
        assert result[0, t, h] == pytest.approx(expected, abs=1e-6)


def assert_has_the_features(xp, way, dtype, width, features):
    assert_right(xp, call := call_of(way, dtype, width, features))
    if features in EQUAL_WEIGHTS:
        assert_each_key_counts_once(xp, call)


@every_kernel
@pytest.mark.parametrize("features", ["window not_causal bools odd_pages", COMBINATIONS[-1]])
def test_in_the_emulator(way, dtype, features):
    with cukern.emulate():
        assert_has_the_features(np, way, dtype, 64, features)


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize("features", COMBINATIONS)
@pytest.mark.parametrize(("dtype", "width"), [(BFLOAT16, 128), (FLOAT32, 40)], ids=str)
def test_each_way_of_dividing_the_work(cupy, way, dtype, width, features):
    assert_has_the_features(cupy, way, dtype, width, features)


@pytest.mark.gpu
@pytest.mark.parametrize("way", [STEP, (2, 300, 6, 2, 333), (1, 45, 8, 2, 5000)], ids=str)
@pytest.mark.parametrize("features", ["window narrow_v", "bools pages", COMBINATIONS[-1]])
@pytest.mark.parametrize("width", [64, 72, 128, 192, 256])
@pytest.mark.parametrize("arch", [None, 86, 75])
def test_each_width_and_gpu(cupy, plan_for, arch, width, way, features):
    if arch:
        plan_for(op._OP, TARGETS[arch])
    assert_has_the_features(cupy, way, FLOAT16, width, features)


def test_the_reference_reads_pages_as_a_dense_cache():
    dense = call_of(PROMPT, BFLOAT16, 64, "window")
    assert_same_bits(run(np, **dense | paged(dense["k"], dense["v"], 16)), run(np, **dense))


@pytest.mark.gpu
@pytest.mark.parametrize("features", ["not_causal", "not_causal bools narrow_v"])
@pytest.mark.parametrize("way", [(7, 250, 10, 10, 333), (1, 2100, 8, 8, 100)], ids=str)
def test_blocks_that_share_their_loads(cupy, way, features):
    """On Hopper, pairs of them do at this width. In the second way, a last pair is half idle."""
    call = call_of(way, BFLOAT16, 72, features)
    assert_right(cupy, call)
    assert_each_key_counts_once(cupy, call)


@every_kernel
@pytest.mark.parametrize("page", [-1, "count", 2**32])
def test_a_page_out_of_range_gives_nan_to_the_queries_that_see_it(anywhere, way, dtype, page):
    call = call_of((*way[:4], 400), dtype, 64, "pages")
    expected = run(anywhere, **call)
    call["pages"] = call["pages"].astype(np.int64 if page == 2**32 else np.int32)
    call["pages"][0, 19] = len(call["k"]) if page == "count" else page
    positions = np.arange(-way[1], 0) + call["lengths"][0]
    expected[0, positions >= 19 * 16] = np.nan
    assert_same_bits(run(anywhere, **call), expected)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    ("starts", "whole"),
    [
        ([0, 20, 1000, 90, 100], [(0, 20), (90, 100)]),
        ([0, 20, -(2**40), 90, 100], [(0, 20), (90, 100)]),
        ([0, 20, 70, 50, 90, 100], [(0, 20), (90, 100)]),
        ([-1, 30, 60, 2**32 + 100], [(30, 60)]),
        ([100, 50, 0], []),
    ],
    ids=str,
)
def test_a_bad_start_gives_nan_to_the_sequences_beside_it(anywhere, dtype, starts, whole):
    q, k, v = random_floats((3, 1, 100, 2, 64), dtype)
    expected = np.full(q.shape, np.nan, dtype)
    for first, end in whole:
        expected[:, first:end] = run(anywhere, q, k, v, starts=np.array([first, end]))[:, first:end]
    assert_same_bits(run(anywhere, q, k, v, starts=np.array(starts)), expected)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_packed_sequences_are_apart_and_padding_gives_zeros(anywhere, dtype):
    q, k, v = arrays = random_floats((3, 1, 200, 2, 64), dtype)
    arrays[:, :, :7] = arrays[:, :, 40:45] = arrays[:, :, 190:] = np.nan
    result = run(anywhere, q, k, v, causal=False, starts=np.array([7, 40, 45, 190], np.int32))
    assert not result[:, :7].any()
    assert not result[:, 190:].any()
    assert np.isnan(result[:, 40:45]).all()
    for first, end in [(7, 40), (45, 190)]:
        alone = reference.attention(*arrays[:, :, first:end], causal=False)
        assert_close(result[:, first:end], alone, atol=2**-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sequences", "longest", "causal"),
    [(140, 300, False), (701, 130, True), (701, 300, False), (701, 800, False)],
)
def test_many_short_sequences_of_which_a_block_claims_several(cupy, sequences, longest, causal):
    """Keys of zeros weigh all that a query sees alike, and each sequence has a value of its own."""
    lengths = np.random.default_rng(0).choice([0, 1, 17, 64, 128, 129, longest], sequences)
    starts = np.cumsum([0, *lengths])
    values = (np.repeat(np.arange(sequences), lengths)[:, None] + 7 * np.arange(6)) % 251
    v = put(cupy, np.repeat(values[None, ..., None], 32, axis=-1).astype(BFLOAT16))
    zeros, out = cupy.zeros_like(v), put(cupy, np.full(v.shape, np.nan, BFLOAT16))
    cukern.attention(zeros, zeros, v, causal=causal, starts=put(cupy, starts), out=out)
    assert (get(out) == get(v)).all()


def test_more_sequences_than_the_threads_that_check_their_starts(anywhere):
    q, k, v = random_floats((3, 1, 300, 1, 64), BFLOAT16)
    starts = np.arange(301)
    starts[[200, 203]] = 203, 200
    expected = v.copy()
    expected[:, 199:204] = np.nan
    assert_same_bits(run(anywhere, q, k, v, starts=starts), expected)


@every_kernel
def test_a_row_that_is_wholly_masked_gives_zeros(anywhere, way, dtype):
    call = call_of(way, dtype, 64, "sinks")
    call["k"][0, 3] = np.nan
    for mask in (np.array(False), np.full((way[1], 1), -np.inf, dtype)):
        assert not run(anywhere, **call, mask=mask).any()


@every_kernel
def test_the_least_float_hides_a_key_unless_it_hides_all(anywhere, way, dtype):
    """That is how transformers writes its masks."""
    call = call_of(way, dtype, 64, "not_causal bools")
    call["mask"] = np.where(call["mask"], 0, ml_dtypes.finfo(FLOAT32).min).astype(FLOAT32)
    assert_right(anywhere, call)


@every_kernel
def test_sinks_far_from_the_scores(anywhere, way, dtype):
    call = call_of(way, dtype, 64)
    result = run(anywhere, **call, sinks=np.array([-np.inf, -1e30, 1e30, 200], FLOAT32))
    assert_same_bits(result[:, :, :2], run(anywhere, **call)[:, :, :2])
    assert not result[:, :, 2:].any()


@pytest.mark.gpu
def test_one_graph_serves_every_step(cupy):
    """New lengths, starts and pages, in the same arrays."""
    first = call_of((1, 200, 4, 2, 400), BFLOAT16, 64, "starts pages")
    second = first | {"lengths": first["lengths"] - 30, "starts": first["starts"] - 50}
    second["pages"] = first["pages"][:, ::-1]
    arrays = {name: put(cupy, each) for name, each in first.items() if each is not None}
    out = cukern.attention(**arrays)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cukern.attention(**arrays, out=out)
        graph = stream.end_capture()
    for call in (second, first):
        for name in ("lengths", "starts", "pages"):
            arrays[name].set(np.ascontiguousarray(call[name]))
        graph.launch()
        assert_same_bits(get(out), run(cupy, **call))
