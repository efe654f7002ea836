"""Results, for every kind of routing."""

import numpy as np
import pytest

import cukern
from cukern import reference
from cukern.ops.gated_activation import GATED_ACTIVATIONS
from cukern.ops.repack import copy
from cukern.testing import Guarded, assert_close, gpu
from cukern.testing.data import random_floats
from cukern.testing.layouts import WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INT32, INT64
from tests.support import assert_same_bits, get, put
from tests.support.experts import (
    MOST_ERROR,
    call,
    exact_layer,
    experts_in,
    plain_weights,
    random_routing,
    relative_error,
    small_tokens,
)

HIDDEN = 192
every_kind = pytest.mark.parametrize("kind", ["plain", "int4", "table", "untiled"])


def assert_exact(xp, layer, definition, x, weights, experts):
    zero = x.dtype.type(0)  # a sum's zero may have either sign
    actual, expected = call(xp, layer, x, weights, experts), definition(x, weights, experts)
    assert_close(actual + zero, expected + zero)


def test_a_token_worked_by_hand(xp):
    gate_up = np.array([[[1, 0], [0, 1]], [[1, 1], [1, -1]], [[-1, 0], [1, 0]]], FLOAT32)
    down = np.array([[[1], [2]], [[-1], [0]], [[9], [9]]], FLOAT32)
    biases = {"gate_up_bias": np.eye(3, 2, dtype=FLOAT32), "down_bias": np.eye(3, 2, -1, FLOAT32)}
    layer = experts_in(xp, gate_up, down, activation="relu", **biases)
    # Expert 0 has 4 * 2 = 8 and gives (8, 16). Expert 1 has 5 * 2, and gives (-9, 0). Expert 2's
    # gate is shut, which leaves its bias (0, 1).
    x, weights = np.array([3, 2], FLOAT32), np.array([2, 0.5, 1], FLOAT32)
    assert call(xp, layer, x, weights, np.array([1, 0, 2])).tolist() == [-14, 9]


@pytest.mark.against_reference
@every_kind
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_number_of_tokens_exactly(xp, kind, dtype):
    """These go from an unsorted routing to several token blocks an expert, at every width."""
    layer, definition = exact_layer(xp, kind, (12, HIDDEN, 128), dtype)
    for tokens in (1, 2, 7, 33, 90, 100, 140, 200, 350, 1300) if xp is not np else (1, 7):
        x = small_tokens((tokens, HIDDEN), dtype, tokens)
        assert_exact(xp, layer, definition, x, *random_routing(tokens, 3, 12, tokens))


@pytest.mark.against_reference
@pytest.mark.parametrize("kind", ["plain", "int4", "table"])
@pytest.mark.parametrize("shape", [(64, 1024, 384), (3, 2048, 1536), (1024, 128, 128)], ids=str)
def test_larger_layers_exactly(xp, kind, shape):
    """They take split-K, and several jobs for each block."""
    if xp is np:
        shape = (2, *shape[1:])
    layer, definition = exact_layer(xp, kind, shape)
    for tokens in (1, 5, 16, 70, 300, 1100) if xp is not np else (2,):
        x = small_tokens((tokens, shape[1]), seed=tokens)
        assert_exact(xp, layer, definition, x, *random_routing(tokens, 2, shape[0], tokens))


@pytest.mark.against_reference
@every_kind
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("chosen", [[0], [39], [3, 3, 3], [5, 38], [*range(40)]], ids=len)
def test_every_token_takes_the_same_experts(xp, kind, tokens, chosen):
    layer, definition = exact_layer(xp, kind, (40, HIDDEN, 128))
    weights, _ = random_routing(tokens, len(chosen), 40)
    experts = np.tile(np.array(chosen, INT32), (tokens, 1))
    assert_exact(xp, layer, definition, small_tokens((tokens, HIDDEN)), weights, experts)


@pytest.mark.against_reference
@every_kind
def test_experts_with_every_count_up_to_several_token_blocks(xp, kind):
    counts = [0, *range(1, 10), 15, 16, 17, 0, 0, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257, 0]
    layer, definition = exact_layer(xp, kind, (len(counts), HIDDEN, 128))
    experts = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    weights, _ = random_routing(len(experts), 1, 1)
    x = small_tokens((len(experts), HIDDEN))
    assert_exact(xp, layer, definition, x, weights, experts[:, None])


@every_kind
@pytest.mark.parametrize("tokens", [4, 200])
@pytest.mark.parametrize(
    ("dtype", "index"),
    [(INT32, -1), (INT32, 6), (INT32, 2**31 - 1), (INT64, 2**32), (INT64, -(2**63))],
)
def test_a_bad_index_spoils_only_its_token(xp, kind, tokens, dtype, index):
    layer, _ = exact_layer(xp, kind, (6, HIDDEN, 128))
    x, (weights, experts) = small_tokens((tokens, HIDDEN)), random_routing(tokens, 2, 6)
    expected, experts = call(xp, layer, x, weights, experts), experts.astype(dtype)
    experts[1, 0] = experts[-1] = index
    weights[1, 0], expected[[1, -1]] = 0, np.nan
    assert_close(call(xp, layer, x, weights, experts), expected)
    assert np.isnan(call(xp, layer, x, weights, np.full_like(experts, index))).all()


@pytest.mark.parametrize("tokens", [3, 200])
def test_nan_stays_with_its_token_and_its_expert(xp, tokens):
    gate_up, down = plain_weights(6, HIDDEN, 128)
    x, (weights, experts) = random_floats((tokens, HIDDEN)), random_routing(tokens, 2, 5)
    experts[0, 0], experts[1:][experts[1:] == 0] = 0, 1
    expected = call(xp, experts_in(xp, gate_up, down), x, weights, experts)
    gate_up[[0, 5]] = down[5] = x[-1, 7] = expected[[0, -1]] = np.nan
    assert_close(call(xp, experts_in(xp, gate_up, down), x, weights, experts), expected)


@pytest.mark.against_reference
@pytest.mark.parametrize("activation", GATED_ACTIVATIONS)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dtype", "inner"), [(FLOAT16, 64), (FLOAT32, 37)], ids=str)
def test_each_activation(xp, activation, interleaved, dtype, inner):
    gate_up, down = plain_weights(4, HIDDEN, inner, dtype)
    options = {"activation": activation, "interleaved": interleaved}
    options["gate_up_bias"] = (
        4 * random_floats((4, 2 * inner), FLOAT32) * (activation == "clamped_swiglu")
    )
    layer = experts_in(xp, gate_up, down, **options)
    for tokens in (2, 150):
        arrays = random_floats((tokens, HIDDEN), dtype), *random_routing(tokens, 2, 4)
        expected = reference.Experts(gate_up, down, **options)(*arrays)
        assert relative_error(call(xp, layer, *arrays), expected) < MOST_ERROR[dtype]


@pytest.mark.parametrize("activation", ["silu", "clamped_swiglu"])
def test_only_gpt_oss_has_interleaved_rows_by_default(activation):
    gate_up, down = plain_weights(2, 8, 3, FLOAT32)
    alternating = gate_up[:, [0, 3, 1, 4, 2, 5]]
    arrays = random_floats((4, 8), FLOAT32), *random_routing(4, 2, 2)
    expected = cukern.Experts(gate_up, down, activation=activation, interleaved=False)(*arrays)
    actual = cukern.Experts(alternating, down, activation=activation, interleaved=True)(*arrays)
    assert_close(actual, expected, ulps=1)
    usual = alternating if activation == "clamped_swiglu" else gate_up
    assert_close(cukern.Experts(usual, down, activation=activation)(*arrays), expected, ulps=1)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)], ids=str)
def test_any_leading_axes_and_weights_of_the_tokens_dtype(xp, leading):
    layer, definition = exact_layer(xp, "int4", (6, HIDDEN, 128))
    weights, experts = random_routing(leading, 2, 6)
    x = small_tokens((*leading, HIDDEN))
    assert_exact(xp, layer, definition, x, weights.astype(BFLOAT16), experts.astype(INT64))


@pytest.mark.parametrize("layout", ["offset", "odd_rows", "transposed", "reversed_rows"])
def test_a_sorted_call_in_other_layouts(xp, layout):
    layer, _ = exact_layer(xp, "int4", (6, HIDDEN, 128))
    arrays = small_tokens((200, HIDDEN)), *random_routing(200, 2, 6)
    expected = call(xp, layer, *arrays)
    out = Guarded.poisoned(xp, expected, layout)
    layer(*(Guarded(xp, each, layout).array for each in arrays), out=out.array)
    assert_same_bits(out.read(), expected)


@pytest.mark.parametrize("layout", WRITABLE)
def test_a_residual_is_added_to_the_rounded_sum_even_in_place(xp, layout):
    layer, definition = exact_layer(xp, "table", (4, HIDDEN, 64))
    host, addend = (small_tokens((9, HIDDEN)), *random_routing(9, 2, 4)), random_floats((9, HIDDEN))
    expected = cukern.reference.add_rms_norm(definition(*host), addend)[1]
    arrays, residual = [put(xp, each) for each in host], Guarded(xp, addend, layout)
    assert_same_bits(get(layer(*arrays, residual=residual.array)), expected)
    layer(*arrays, residual=residual.array, out=residual.array)
    assert_same_bits(residual.read(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 500])
def test_one_graph_serves_any_routing_with_the_same_bits(cupy, kernel, tokens):
    """Two layers in a chain, so that each kernel starts while the one before it runs."""
    matrices = [cukern.quantize(put(cupy, each)) for each in plain_weights(32, 512, 256)]
    layer = cukern.Experts(*matrices)
    x, logits = put(cupy, random_floats((tokens, 512))), put(cupy, random_floats((2, tokens, 32)))
    first, second = cupy.empty_like(x), cupy.empty_like(x)
    routed = []  # the graph writes to these, so they must outlive it

    def step():
        routed[:] = cukern.route(logits[0], 4), cukern.route(logits[1], 4)
        layer(layer(x, *routed[0], out=first), *routed[1], out=second)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        graph, _ = gpu.capture(stream, step)
        for seed in range(1, 9):
            values = random_floats(logits.shape, seed=seed)
            values[..., : seed % 4] += 9  # some experts take every token
            copy(put(cupy, values), out=logits)
            graph.launch(stream)
            stream.synchronize()
            expected = x
            for each in logits:
                routing = cukern.route(each, 4)
                stream.synchronize()
                expected = layer(expected, *routing)
            assert_same_bits(second, get(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 700])
def test_a_graph_has_its_scratch_to_itself(cupy, tokens):
    """Small scratch comes from the pool, which must not lend it out again."""
    layer, definition = exact_layer(cupy, "int4", (6, HIDDEN, 128))
    host = small_tokens((tokens, HIDDEN)), *random_routing(tokens, 2, 6)
    arrays, out = [put(cupy, each) for each in host], put(cupy, host[0])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        layer(*arrays, out=out)
        graph, _ = gpu.capture(stream, lambda: layer(*arrays, out=out))
        later = [cupy.zeros(512, np.uint8) for _ in range(200)]
        graph.launch(stream)
        stream.synchronize()
    assert (get(out) == definition(*host)).all()
    assert not any(get(each).any() for each in later)
