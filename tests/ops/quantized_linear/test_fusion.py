"""The fused forms of `linear` and QuantizedLinear, against the separate ops and the reference."""

import functools
import pickle

import numpy as np
import pytest

import cukern
from cukern import CukernError, LoRA, RMSNorm, reference
from cukern.ops.gated_activation import ACTIVATIONS, GATED_ACTIVATIONS
from cukern.testing import Guarded, assert_close, gpu
from cukern.testing.data import random_floats, random_quantized
from cukern.testing.layouts import WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_array, assert_same_bits, get, put
from tests.support.fusion import WEIGHTS, fused_call, layer_of, lora_of, separate_ops
from tests.support.linear import MOST_ERROR, exact_weight, whole_numbers
from tests.support.weights import TILED_KINDS

# A single token; each width of job, and of the epilogue's chunks; cuBLAS.
TOKENS = (1, 3, 13, 24, 41, 64, 90, 300)
every_weight = pytest.mark.parametrize("kind", WEIGHTS)
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def assert_nearly_the_same(actual, expected):
    most = MOST_ERROR[expected.dtype] / 2
    actual, expected = (get(y).astype(np.float64) for y in (actual, expected))
    assert np.linalg.norm(actual - expected) <= most * np.linalg.norm(expected)


def assert_as_separate_ops(xp, weight, tokens, dtype, **forms):
    """For a weight whose sums with whole numbers are exact, and so have no order."""
    rows, columns = weight.shape
    x = put(xp, whole_numbers((tokens, columns), dtype))
    make = functools.partial(layer_of, xp, weight, put(xp, random_floats((rows,), dtype)))
    forms = {"activation": "silu", "gated": True} | forms
    shape = (tokens, rows // 2 if forms["gated"] else rows)
    forms = {"residual": put(xp, random_floats(shape, dtype, seed=2))} | forms
    small = random_floats((columns,), dtype, seed=1) / dtype.type(16)  # so that float16 holds all
    llamas = RMSNorm(put(xp, small), cast_before_weight=True)
    norm = forms.pop("norm", llamas)

    assert_same_bits(get(fused_call(make, x, **forms)), get(separate_ops(make, x, **forms)))
    if norm:  # its results are not whole, so another order of the sums may change a last bit
        expected = fused_call(make, cukern.rms_norm(x, **norm._asdict()), **forms)
        assert_nearly_the_same(fused_call(make, x, norm=norm, **forms), expected)


@every_weight
@every_dtype
def test_all_forms_at_once_have_the_bits_of_the_separate_ops(xp, kind, dtype):
    for tokens in TOKENS:
        assert_as_separate_ops(xp, WEIGHTS[kind](dtype), tokens, dtype)


@pytest.mark.parametrize("kind", TILED_KINDS)
def test_each_format(xp, kind):
    for tokens in (1, 20):
        assert_as_separate_ops(xp, TILED_KINDS[kind].exact((170, 1280)), tokens, BFLOAT16)


@pytest.mark.parametrize(
    "shape", [(6144, 4096), (4096, 4096), (4096, 14336), (28672, 4096), (64, 40_000)]
)
@pytest.mark.gpu
def test_layers_that_fill_the_gpu_or_split_k(cupy, kernel, shape):
    weight = exact_weight(shape)
    for tokens in (1, 8, 700):
        assert_as_separate_ops(cupy, weight, tokens, BFLOAT16)


@pytest.mark.parametrize("kind", ["plain", "nf4", "dynamic8"])
def test_each_form_alone(xp, kind):
    nothing = {"norm": None, "activation": None, "gated": False, "residual": None}
    choices = [{"activation": name, "gated": False} for name in ACTIVATIONS]
    choices += [{"activation": name, "gated": True} for name in GATED_ACTIVATIONS]
    weight = WEIGHTS[kind](FLOAT16)
    float32_weight = put(xp, random_floats(weight.shape[1:], FLOAT32))
    choices += [{"norm": each} for each in (RMSNorm(eps=1e4), RMSNorm(float32_weight, 1e4, 1.0))]
    for tokens in (1, 5, 100):
        residual = put(xp, random_floats((tokens, weight.shape[0]), FLOAT16))
        for forms in [*choices, {"residual": residual}]:
            assert_as_separate_ops(xp, weight, tokens, FLOAT16, **nothing | forms)


@every_weight
@every_dtype
@pytest.mark.parametrize("rank", [3, 16, 36])
def test_an_adapter_on_sums_that_are_exact(xp, kind, dtype, rank):
    weight = WEIGHTS[kind](dtype)
    lora, bias = lora_of(weight.shape, rank, dtype), whole_numbers(weight.shape[:1], dtype)
    there = LoRA(put(xp, lora.a), put(xp, lora.b), lora.scale)
    for tokens in TOKENS:
        x = whole_numbers((tokens, weight.shape[1]), dtype)
        for forms in ({}, {"activation": "relu", "gated": True}):
            actual = layer_of(xp, weight, put(xp, bias), **forms)(put(xp, x), lora=there)
            expected = layer_of(np, weight, bias, **forms)(x, lora=lora)
            assert_close(get(actual) + dtype.type(0), expected + dtype.type(0))


@every_weight
def test_an_adapter_takes_the_normalised_input(xp, kind):
    weight = WEIGHTS[kind](BFLOAT16)
    a, b, scale = lora_of(weight.shape, 16, BFLOAT16)
    layer = functools.partial(layer_of(xp, weight), lora=LoRA(put(xp, a), put(xp, b), scale))
    norm = RMSNorm(put(xp, random_floats(weight.shape[1:])))
    for tokens in (1, 7, 200):
        x = put(xp, whole_numbers((tokens, weight.shape[1]), BFLOAT16))
        assert_nearly_the_same(layer(x, norm=norm), layer(cukern.rms_norm(x, norm.weight)))


def test_the_reference_is_the_adapter_merged_into_the_weight():
    x, weight, a, b = (
        random_floats(s, FLOAT32, seed=i) for i, s in enumerate([(5, 64), (9, 64), (4, 64), (9, 4)])
    )
    actual = reference.linear(x, weight, lora=LoRA(a, b, 0.3))
    assert_close(actual, reference.linear(x, weight + np.float32(0.3) * b @ a), atol=1e-4)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("columns", [72, 1088, 4096, 9000])
def test_a_single_token_is_normalised_to_the_bits_of_rms_norm(xp, dtype, columns):
    """Each output picks one column, so no sum has an order; nor has that of whole squares."""
    picked = np.linspace(0, columns - 1, 512).astype(int)
    layer = layer_of(xp, cukern.quantize(np.equal.outer(picked, range(columns)).astype(dtype)))
    x = put(xp, whole_numbers((1, columns), dtype))
    own, wide = (put(xp, random_floats((columns,), each)) for each in (dtype, FLOAT32))
    for norm in (RMSNorm(), RMSNorm(own, 1e-5, 0, True), RMSNorm(wide, 3, 1), RMSNorm(own)):
        expected = layer(cukern.rms_norm(x, **norm._asdict()))
        assert_same_bits(get(layer(x, norm=norm)), get(expected))


@pytest.mark.parametrize("size", [1e-37, 1e-20, 1, 1e19, 1e37])
def test_a_token_of_any_size_is_normalised(xp, size):
    layer, norm = layer_of(xp, WEIGHTS["nf4"](BFLOAT16)), RMSNorm(eps=0)
    x = put(xp, (random_floats((1, layer.shape[1]), FLOAT32) * np.float32(size)).astype(BFLOAT16))
    assert_nearly_the_same(layer(x, norm=norm), layer(cukern.rms_norm(x, eps=0)))


@pytest.mark.parametrize(("value", "result"), [(0, 0), (np.nan, np.nan), (np.inf, np.nan)])
def test_a_token_with_no_norm_to_speak_of(xp, value, result):
    layer = layer_of(xp, WEIGHTS["nf4"](BFLOAT16))
    x = np.zeros((1, layer.shape[1]), BFLOAT16)
    x[0, 77] = value
    np.testing.assert_equal(abs(get(layer(put(xp, x), norm=RMSNorm())).astype(FLOAT32)), result)


@pytest.mark.parametrize("kind", ["plain", "nf4", "dynamic8"])
@pytest.mark.parametrize("tokens", [1, 6, 70])
def test_any_layout_gives_the_same_bits(xp, kind, tokens):
    weight = WEIGHTS[kind](BFLOAT16)
    rows, columns = weight.shape
    shapes = {"x": (tokens, 1, columns), "norm": (columns,), "a": (8, columns), "b": (rows, 8)}
    for gated in (False, True):
        layer = layer_of(xp, weight, activation="gelu", gated=gated)
        shapes["residual"] = (tokens, 1, rows // (1 + gated))
        arrays = {n: random_floats(s, seed=i) for i, (n, s) in enumerate(shapes.items())}

        def call(x, norm, a, b, residual, out=None, layer=layer):
            return get(layer(x, norm=RMSNorm(norm), lora=LoRA(a, b), residual=residual, out=out))

        expected = call(**{name: put(xp, each) for name, each in arrays.items()})
        for layout in WRITABLE:
            placed = {name: Guarded(xp, each, layout) for name, each in arrays.items()}
            views = {name: each.array for name, each in placed.items()}
            assert_same_bits(call(**views), expected)
            assert_same_bits(call(**views, out=views["residual"]), expected)
            placed["residual"].read()  # checks the bytes around it


def test_a_residual_may_be_a_broadcast_or_x_itself(xp):
    layer = layer_of(xp, random_quantized((128, 128), "nf4"))
    x = put(xp, random_floats((5, 128)))
    for residual in (x, xp.broadcast_to(x[0], x.shape)):
        expected = reference.add_rms_norm(get(layer(x)), get(residual))[1]
        assert_same_bits(get(layer(x, residual=residual)), expected)


@pytest.mark.parametrize("kind", ["nf4", "ragged", "shuffled", "dynamic8"])
def test_a_gated_layer_gives_back_its_weight_and_pickles(xp, kind):
    weight = WEIGHTS[kind](BFLOAT16)
    bias = random_floats(weight.shape[:1], FLOAT32)
    layer = layer_of(xp, weight, put(xp, bias), activation="gelu", gated=True)
    assert_same_array(layer.weight, weight)
    assert_same_bits(get(layer.bias), bias)
    assert "activation='gelu', gated=True" in repr(layer)
    x = put(xp, random_floats((2, weight.shape[1])))
    assert_same_bits(get(pickle.loads(pickle.dumps(layer))(x)), get(layer(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_graph_of_blocks_in_a_chain(cupy, kernel, tokens):
    """Each kernel starts while the one before it runs, and that one writes its every input."""
    shapes = [(2048, 1024), (1024, 1024)]
    gate_up, down = (cukern.quantize(put(cupy, random_floats(each))) for each in shapes)
    gate_up = cukern.QuantizedLinear(gate_up, activation="silu", gated=True)
    down, lora = cukern.QuantizedLinear(down), lora_of(shapes[1], 8, BFLOAT16)
    lora, first = (
        LoRA(put(cupy, lora.a), put(cupy, lora.b)),
        put(cupy, random_floats((tokens, 1024))),
    )
    x, inner = cupy.empty_like(first), cupy.empty_like(first)

    def blocks(wait=lambda: None):
        cukern.rms_norm(first, out=x)
        for _ in range(6):
            gate_up(x, norm=RMSNorm(x[0]), out=inner), wait()
            down(inner, norm=RMSNorm(), lora=lora, residual=x, out=x), wait()
            cukern.rms_norm(x, out=x), wait()

    with cupy.cuda.Stream(non_blocking=True) as stream:
        blocks(stream.synchronize)
        expected, (graph, _) = get(x), gpu.capture(stream, blocks)
        assert np.isfinite(expected).all()
        for _ in range(20):
            graph.launch(stream)
            stream.synchronize()
            assert_same_bits(get(x), expected)


def zeros(*shape, dtype=BFLOAT16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("forms", "message"),
    [
        ({"norm": zeros(64)}, "norm: expected an RMSNorm"),
        ({"norm": RMSNorm(zeros(63))}, r"norm.weight: expected shape \(64,\)"),
        ({"norm": RMSNorm(zeros(64, dtype=FLOAT16))}, "norm.weight: expected dtype"),
        ({"norm": RMSNorm(eps=-1)}, "norm.eps"),
        ({"norm": RMSNorm(eps=None)}, "norm.eps"),
        ({"norm": RMSNorm(weight_shift=1)}, "norm.weight_shift"),
        ({"norm": RMSNorm(cast_before_weight=1)}, "norm.cast_before_weight"),
        ({"lora": (zeros(4, 64), zeros(6, 4))}, "lora: expected a LoRA"),
        ({"lora": LoRA(None, zeros(6, 4))}, "lora.a: expected an array"),
        ({"lora": LoRA(zeros(64, 4), zeros(6, 4))}, "lora.a: expected shape"),
        ({"lora": LoRA(zeros(4, 64), zeros(4, 6))}, r"lora.b: expected shape \(6, 4\)"),
        ({"lora": LoRA(zeros(4, 64, dtype=FLOAT32), zeros(6, 4))}, "lora.a: expected dtype"),
        ({"lora": LoRA(zeros(4, 64), zeros(6, 4), np.inf)}, "lora.scale"),
        ({"activation": "clamped_swiglu"}, "activation: expected one of"),
        ({"gated": True}, "activation: expected one of"),
        ({"activation": "silu", "gated": 1}, "gated: expected True or False"),
        ({"activation": "silu", "gated": True, "residual": zeros(2, 6)}, r"residual.*\(2, 3\)"),
        ({"residual": zeros(2, 6, dtype=FLOAT32)}, "residual: expected dtype"),
    ],
)
@pytest.mark.parametrize(
    "weight", [zeros(6, 64), random_quantized((6, 64), "nf4")], ids=["plain", "nf4"]
)
def test_bad_arguments(weight, forms, message):
    with pytest.raises(CukernError, match=message):
        fused_call(functools.partial(layer_of, np, weight), zeros(2, 64), **forms)


@pytest.mark.parametrize(
    "weight", [zeros(5, 64), random_quantized((5, 64), "nf4")], ids=["plain", "nf4"]
)
def test_a_gate_needs_as_many_up_rows(weight):
    with pytest.raises(CukernError, match="as many up rows as gate rows"):
        layer_of(np, weight, activation="silu", gated=True)(zeros(2, 64))


def test_out_may_not_overlap_part_of_the_residual():
    both = zeros(3, 6)
    with pytest.raises(CukernError, match="apart from residual, or exactly residual"):
        cukern.linear(zeros(2, 64), zeros(6, 64), residual=both[:2], out=both[1:])
