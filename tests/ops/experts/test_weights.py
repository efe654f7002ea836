"""Making a layer: every format, lists, memory, pickles, and what is refused."""

import dataclasses
import gc
import pickle

import numpy as np
import pytest

import cukern
from cukern import devices, reference
from cukern.testing.data import random_floats, random_quantized
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INT32, UINT16
from tests.support import KINDS, assert_same_array, assert_same_bits, get, put
from tests.support.experts import (
    MOST_ERROR,
    call,
    experts_in,
    moved,
    plain_weights,
    random_routing,
    relative_error,
)
from tests.support.linear import is_tiled, layer_in
from tests.support.weights import TILED_KINDS

EXPERTS, HIDDEN, INNER = 5, 256, 256
SHAPES = [(EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)]


def of_kind(kind, shape):
    """Shuffled groups differ between experts, so those come as a list."""
    if kind.shuffled:
        return [kind.random(shape[1:], seed) for seed in range(shape[0])]
    q = kind.random((shape[0] * shape[1], shape[2]))
    return cukern.QuantizedArray.assemble(q.spec._replace(shape=shape), q.dtype, q.parts)


def biases(shapes=SHAPES):
    names = ("gate_up_bias", "down_bias")
    return {n: random_floats(s[:2], FLOAT32) / 8 for n, s in zip(names, shapes, strict=True)}


def assert_near(xp, gate_up, down, dtypes=FLOATS, **options):
    """x is scaled for gates of about 1. Gives the layer."""
    layer = experts_in(xp, gate_up, down, **options)
    (experts, hidden, _), first = layer.shape, gate_up[0]
    first = cukern.dequantize(first) if isinstance(first, cukern.QuantizedArray) else first
    size = np.linalg.norm(first.astype(np.float64), axis=-1).max()
    for dtype in dtypes:
        for tokens in (2, 170) if xp is not np else (2,):
            x = (random_floats((tokens, hidden), FLOAT32) / size).astype(dtype)
            arrays = x, *random_routing(tokens, 2, experts)
            expected = reference.Experts(gate_up, down, **options)(*arrays)
            assert relative_error(call(xp, layer, *arrays), expected) < MOST_ERROR[dtype], dtype
    return layer


def assert_pickles(layer, gate_up, down, **options):
    """To the very arrays that it was made from."""
    arguments = layer.__reduce__()[0].keywords
    for name, given in {"gate_up": gate_up, "down": down, **options}.items():
        if isinstance(given, list):
            for pair in zip(arguments[name], given, strict=True):
                assert_same_array(*pair)
        else:
            assert_same_array(arguments[name], given)
    assert repr(pickle.loads(pickle.dumps(layer))) == repr(layer)


@pytest.mark.against_reference
@pytest.mark.parametrize("kind", TILED_KINDS.values(), ids=TILED_KINDS)
def test_each_format_in_tiles(xp, kind):
    weights = [of_kind(kind, shape) for shape in SHAPES]
    layer = assert_near(xp, *weights, **biases())
    assert is_tiled(layer) or xp is np
    assert_pickles(layer, *weights, **biases())


@pytest.mark.against_reference
@pytest.mark.parametrize("kind", ["awq", "q4_k", "mxfp4"])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_it_is_no_less_accurate_than_layers_and_an_activation(xp, kind, dtype):
    gate_up, down = (of_kind(TILED_KINDS[kind], shape) for shape in SHAPES)
    size = np.linalg.norm(cukern.dequantize(gate_up[1], dtype=FLOAT32), axis=-1).max()
    x = (random_floats((60, HIDDEN), FLOAT32) / size).astype(dtype)
    routing = np.ones((60, 1), FLOAT32), np.ones((60, 1), INT32)
    exact = reference.Experts(gate_up, down)(x.astype(np.float64), *routing)

    both = layer_in(xp, gate_up[1])(put(xp, x))
    by_layers = layer_in(xp, down[1])(cukern.gated_activation(both[:, :INNER], both[:, INNER:]))
    results = call(xp, experts_in(xp, gate_up, down), x, *routing), get(by_layers)
    own, theirs = (np.linalg.norm(each.astype(np.float64) - exact) for each in results)
    assert own < theirs


@pytest.mark.against_reference
@pytest.mark.parametrize(("format", "nested"), KINDS)
@pytest.mark.parametrize("sizes", [(HIDDEN, INNER), (288, 32), (75, 21)], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_formats_that_cukern_writes(xp, format, nested, sizes, interleaved):
    weights = [cukern.quantize(w, format, nested=nested) for w in plain_weights(EXPERTS, *sizes)]
    options = biases([each.shape for each in weights])
    layer = assert_near(xp, *weights, (BFLOAT16, FLOAT32), **options, interleaved=interleaved)
    assert_pickles(layer, *weights, **options)


@pytest.mark.against_reference
@pytest.mark.parametrize("formats", [("q4_k", "q6_k"), ("q3_k", "q4_k"), ("q8_0", "q2_k")], ids=str)
def test_the_two_weights_may_differ_in_format(xp, formats):
    assert_near(xp, *map(random_quantized, SHAPES, formats), (BFLOAT16, FLOAT32))


@pytest.mark.against_reference
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sizes", [(HIDDEN, INNER), (128, 24), (75, 21)], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_plain_weights(xp, dtype, sizes, interleaved):
    weights = plain_weights(EXPERTS, *sizes, dtype)
    assert_pickles(assert_near(xp, *weights, [dtype], interleaved=interleaved), *weights)


@pytest.mark.parametrize("format", [None, "nf4", "int8", "dynamic8"])
@pytest.mark.parametrize("sizes", [(HIDDEN, INNER), (75, 21)], ids=str)
def test_a_list_gives_what_one_array_does(xp, format, sizes):
    weights = plain_weights(EXPERTS, *sizes)
    weights = [cukern.quantize(each, format) if format else each for each in weights]
    arrays = random_floats((9, sizes[0])), *random_routing(9, 2, EXPERTS)
    expected = call(xp, experts_in(xp, *weights), *arrays)
    assert_same_bits(call(xp, experts_in(xp, *map(list, weights)), *arrays), expected)


@pytest.mark.against_reference
def test_a_list_of_nested_experts_beside_a_plain_weight(xp):
    gate_up, down = plain_weights(EXPERTS, HIDDEN, INNER)
    assert_near(xp, [cukern.quantize(each, nested=True) for each in gate_up], down, [BFLOAT16])


@pytest.mark.against_reference
def test_some_experts_may_be_shuffled_and_others_not(xp):
    gate_up, down = (of_kind(TILED_KINDS["gptq-shuffled"], shape) for shape in SHAPES)
    gate_up[0] = TILED_KINDS["awq"].random(SHAPES[0][1:])
    assert_near(xp, gate_up, down, [BFLOAT16])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_transposed_weights_as_transformers_holds_gpt_oss(xp, dtype):
    weights = plain_weights(EXPERTS, HIDDEN, INNER, dtype)
    views = [put(xp, each.transpose(0, 2, 1).copy()).transpose(0, 2, 1) for each in weights]
    arrays = random_floats((9, HIDDEN), dtype), *random_routing(9, 2, EXPERTS)
    assert_same_bits(
        call(xp, cukern.Experts(*views), *arrays), call(xp, experts_in(xp, *weights), *arrays)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["awq", "gptq-shuffled", "mxfp4"])
def test_making_a_layer_waits_no_more_often_for_more_experts(cupy, monkeypatch, kind):
    waits = []

    def counted(function):
        return lambda *arguments: waits.append(function) or function(*arguments)

    def count_waits(experts):
        shapes = [(experts, *shape[1:]) for shape in SHAPES]
        weights = [moved(cupy, [*of_kind(TILED_KINDS[kind], shape)]) for shape in shapes]
        with monkeypatch.context() as patch:
            patch.setattr(devices, "allocatable", counted(devices.allocatable))  # in each transfer
            waits.clear()
            cukern.Experts(*weights)
        return len(waits)

    assert 0 < count_waits(2) == count_waits(24)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "nf4", "q4_k"])
def test_a_layer_holds_little_more_than_its_weights(cupy, format):
    pool = cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    host = [random_quantized(s, format) if format else random_floats(s) for s in SHAPES]
    layer = experts_in(cupy, *host)
    gc.collect()
    assert 0 <= pool.used_bytes() - before - layer.nbytes < 8 * 512
    assert 1 <= layer.nbytes / sum(each.nbytes for each in host) < 1.1


@pytest.mark.gpu
def test_torch_tensors_make_a_layer_and_call_it(cupy):
    torch = pytest.importorskip("torch")
    weights = plain_weights(EXPERTS, HIDDEN, INNER, FLOAT16)
    arrays = random_floats((9, HIDDEN), FLOAT16), *random_routing(9, 2, EXPERTS)
    layer = cukern.Experts(*(torch.from_numpy(each).cuda() for each in weights))
    actual = get(layer(*(torch.from_numpy(each).cuda() for each in arrays)))
    assert_same_bits(actual, call(cupy, experts_in(cupy, *weights), *arrays))


GATE_UP, DOWN = plain_weights(2, 64, 32)
NF4, INT4 = cukern.quantize(GATE_UP[0]), TILED_KINDS["int4-32"].random((64, 64))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate_up": GATE_UP[0]}, ValueError, "gate_up: .*three axes"),
        ({"gate_up": GATE_UP[:, :62]}, ValueError, r"gate_up: .*\(2, 64, 64\)"),
        ({"gate_up": GATE_UP[:1]}, ValueError, r"gate_up: .*\(2, 64, 64\)"),
        ({"gate_up": None}, TypeError, "gate_up: "),
        ({"gate_up": []}, ValueError, "gate_up: .*at least one"),
        ({"gate_up": [GATE_UP[0]] * 1025}, ValueError, "gate_up: .*1024 experts"),
        ({"gate_up": [GATE_UP[0], NF4]}, TypeError, r"gate_up\[1\]: "),
        ({"gate_up": [[GATE_UP[0]]]}, TypeError, r"gate_up\[0\]: "),
        ({"gate_up": [NF4, NF4[:32]]}, ValueError, r"gate_up\[1\]: .*\(64, 64\)"),
        (
            {"gate_up": [NF4, cukern.quantize(GATE_UP[0], "fp4")]},
            ValueError,
            r"gate_up\[1\]: .*nf4",
        ),
        ({"down": DOWN.astype(FLOAT16)}, TypeError, "down: .*bfloat16"),
        ({"down": DOWN[:, :, :0]}, ValueError, "down: .*rows and columns"),
        ({"down_bias": DOWN[0, :, 0]}, ValueError, r"down_bias: .*\(2, 64\)"),
        ({"gate_up_bias": np.ones((2, 64), INT32)}, TypeError, "gate_up_bias: "),
        ({"gate_up_bias": [GATE_UP[0, 0]] * 2}, TypeError, "gate_up_bias: "),
        ({"activation": "swish"}, ValueError, "activation: .*silu"),
        ({"interleaved": 1}, TypeError, "interleaved: "),
    ],
)
def test_bad_weights_are_named(change, error, message):
    with pytest.raises(error, match=f"^{message}"):
        cukern.Experts(**{"gate_up": GATE_UP, "down": DOWN} | change)


@pytest.mark.parametrize(
    ("gate_up", "message"),
    [
        (
            [NF4, dataclasses.replace(NF4, table=-NF4.table)],
            r"gate_up\[1\]: .*table of gate_up\[0\]",
        ),
        (
            [INT4, INT4.with_parts({**INT4.parts, "groups": np.zeros(64, UINT16)})],
            "gate_up: .*of 32 columns",
        ),
    ],
)
def test_experts_that_cannot_share_a_kernel_are_refused(xp, gate_up, message):
    arrays = random_floats((1, 64)), *random_routing(1, 1, 2)
    with pytest.raises(ValueError, match=f"^{message}"), cukern.emulate():
        call(xp, experts_in(xp, gate_up, DOWN), *arrays)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((3, 63), BFLOAT16)}, ValueError, r"x: .*\(\.\.\., 64\)"),
        ({"x": np.ones((3, 64), FLOAT16)}, TypeError, "x: .*bfloat16"),
        ({"weights": np.ones((3, 1), FLOAT32)}, ValueError, r"weights: .*\(3, 2\)"),
        ({"weights": np.ones((3, 2), FLOAT16)}, TypeError, "weights: .*float32"),
        ({"experts": np.ones((3, 2), FLOAT32)}, TypeError, "experts: .*int32"),
        ({"experts": np.ones((4, 2), INT32)}, ValueError, r"experts: .*\(3,\)"),
        ({"experts": np.ones(3, INT32)}, ValueError, r"experts: .*\(3,\)"),
        (
            {"experts": np.ones((3, 0), INT32), "weights": np.ones((3, 0), FLOAT32)},
            ValueError,
            "the last axis of experts: ",
        ),
    ],
)
def test_bad_calls_are_named(xp, change, error, message):
    weights, experts = random_routing(3, 2, 2)
    arrays = {"x": np.ones((3, 64), BFLOAT16), "weights": weights, "experts": experts} | change
    with pytest.raises(error, match=f"^{message}"):
        call(xp, experts_in(xp, GATE_UP, DOWN), *arrays.values())
