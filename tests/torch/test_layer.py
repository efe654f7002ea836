"""cukern.torch.Linear."""

import copy
import io

import numpy as np
import pytest

import cukern
from cukern.values import BFLOAT16, FLOAT32
from tests.support import FIXTURES, assert_same_array, run_python
from tests.support.linear import assert_exact, exact_weight, layer_in, whole_numbers
from tests.support.tensors import array_of, assert_same_tensors, compiled, ours, tensor, torch
from tests.support.weights import TILED_KINDS

SHAPE = (64, 512)
WEIGHTS = {
    "nf4": exact_weight,
    "nested fp4": lambda shape, seed: exact_weight(shape, "fp4", seed, nested=True),
    "int8": lambda shape, seed: exact_weight(shape, "int8", seed),
    "dynamic8": lambda shape, seed: exact_weight(shape, "dynamic8", seed),
    **{name: TILED_KINDS[name].exact for name in ("gptq-shuffled", "fp8-128", "nvfp4", "q4_k")},
}
every_format = pytest.mark.parametrize("kind", WEIGHTS)


def made(device, kind="nf4", seed=0):
    """A layer, and its weight and bias on the host."""
    weight, bias = WEIGHTS[kind](SHAPE, seed=seed), whole_numbers(SHAPE[:1], BFLOAT16, seed)
    placed = ours.QuantizedTensor.from_array(weight).to(device)
    return ours.Linear(placed, tensor(bias, device)), weight, bias


def inputs(device, *rows, dtype=BFLOAT16, seed=0):
    return tensor(whole_numbers((*rows, SHAPE[1]), dtype, seed), device)


def assert_is(layer, weight, bias):
    x = inputs(layer.bias.device, 2, 3)
    assert_exact(array_of(layer(x)), weight, bias, array_of(x))
    kept = layer.quantized_weight.to_array().to_host()
    assert_same_array(*(cukern.dequantize(each, dtype=FLOAT32) for each in (kept, weight)))


@every_format
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_the_product(device, kind, dtype):
    layer, weight, bias = made(device, kind)
    for rows in (0, 1, 70):
        x = inputs(device, rows, dtype=dtype)
        assert_exact(array_of(layer(x)), weight, bias, array_of(x))
    assert_same_array(layer.quantized_weight.to_array(), weight)


def test_from_an_array_or_a_layer(xp, device):
    _, weight, bias = made("cpu")
    source = layer_in(xp, weight, bias)
    assert_is(ours.Linear(source), weight, bias)
    assert_is(ours.Linear(source.weight, tensor(bias, device)), weight, bias)


@every_format
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_gradients(device, kind, way):
    layer, weight, _ = made(device, kind)
    layer.bias.requires_grad_()
    x, above = inputs(device, 2, 3).requires_grad_(), inputs(device, 2, 3, seed=1)[..., :64]
    (layer if way == "eager" else compiled(layer, device))(x).backward(above)
    dense = tensor(cukern.dequantize(weight, dtype=BFLOAT16), device)
    torch.testing.assert_close(x.grad, (above.double() @ dense.double()).bfloat16())
    assert torch.equal(layer.bias.grad, above.sum((0, 1)))


@pytest.mark.parametrize("kind", ["nf4", "dynamic8", "gptq-shuffled"])
def test_opcheck(device, kind):
    layer, *_ = made(device, kind)
    held = list(layer.buffers()), layer._packing
    x, bias = inputs(device, 3).requires_grad_(), layer.bias.float().requires_grad_()
    torch.library.opcheck(torch.ops.cukern.quantized_linear, (x, bias, *held))
    torch.library.opcheck(torch.ops.cukern.dequantize_layer, (*held, torch.float16))


def test_one_compilation_serves_other_layers_and_lengths(device):
    function = compiled(lambda layer, x: layer(x.to(layer.weight.dtype)), device, dynamic=True)
    for seed, rows in enumerate((3, 9, 70)):
        layer, x = ours.Linear(ours.quantize(inputs(device, 64, seed=seed))), inputs(device, rows)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert torch.equal(function(layer, x), layer(x))


def test_export(device):
    layer, rows = made(device)[0], {0: torch.export.Dim("rows")}
    program = torch.export.export(layer, (inputs(device, 3),), dynamic_shapes=[rows])
    assert torch.equal(program.module()(x := inputs(device, 9)), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nf4", "dynamic8"])
def test_graphs_see_new_inputs_and_a_loaded_state(kind):
    layer, x = made("cuda", kind)[0], inputs("cuda", 70)
    replayed = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    for seed in range(4):
        x.copy_(inputs("cuda", 70, seed=seed))
        state = layer.state_dict()
        layer.load_state_dict(state | {"weight.absmax": -state["weight.absmax"]})
        graph.replay()
        assert torch.equal(y, layer(x))
        assert torch.equal(y, replayed(x))


@every_format
def test_a_state_through_safetensors(device, kind):
    from safetensors.torch import load, save

    (source, *given), target = made(device, kind), made(device, "nf4", seed=1)[0]
    model = torch.nn.Sequential(target)
    model.load_state_dict(load(save(torch.nn.Sequential(source).state_dict())))
    assert_is(target, *given)
    assert_same_tensors(dict(target.state_dict()), dict(source.state_dict()))


def test_loading_changes_no_other_layer(device):
    first, *given = made(device)
    second = ours.Linear(first.quantized_weight, first.bias.clone())
    state = second.state_dict()
    second.load_state_dict(state | {"weight.absmax": 2 * state["weight.absmax"]})
    assert_is(first, *given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": None}, 'Missing key.*"weight"'),
        ({"weight.absmax": None}, "weight.absmax is missing"),
        ({"weight.absmax": torch.ones(3)}, "scales: expected shape"),
        ({"colour": torch.ones(3)}, 'Unexpected key.*"colour"'),
        (torch.nn.Linear(512, 64).state_dict(), "storage|codes"),
    ],
)
def test_a_bad_state_changes_no_weight(device, change, message):
    layer, weight, _ = made(device)
    state = {n: t for n, t in (layer.state_dict() | change).items() if t is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_same_array(layer.quantized_weight.to_array(), weight)


@every_format
def test_copies_and_pickles(device, kind):
    layer, *given = made(device, kind)
    twin = copy.deepcopy(layer)
    assert not {t.data_ptr() for t in twin.buffers()} & {t.data_ptr() for t in layer.buffers()}
    assert_is(twin, *given)
    torch.save(layer, file := io.BytesIO())
    for place in {"cpu", device}:
        file.seek(0)
        assert_is(torch.load(file, map_location=place, weights_only=False), *given)


def test_layers_that_an_earlier_release_saved(device):
    """tests/fixtures/generate_torch_layers.py wrote them."""
    saved = torch.load(FIXTURES / "torch_layers_v1.pt", map_location=device, weights_only=False)
    for layer, state, dense in saved:
        assert torch.equal(layer.weight, dense)
        other = ours.Linear(ours.quantize(torch.zeros_like(dense)), torch.zeros_like(layer.bias))
        other.load_state_dict(state)
        assert torch.equal(other(dense), layer(dense))


@every_format
def test_moves_and_casts(device, kind):
    layer, *given = made("cpu", kind)
    for place in (device, "cpu", device):
        assert {each.device.type for each in layer.to(place).buffers()} == {place}
        assert_is(layer, *given)
    assert layer.half().weight.dtype == layer.bias.dtype == torch.float16
    assert_is(layer, *given)

    state = layer.state_dict()
    assert layer.to("meta")(inputs("meta", 3)).shape == (3, 64)
    layer.to_empty(device=device).load_state_dict(state)
    assert_is(layer, *given)


def test_the_weight_reads_as_its_values_and_refuses_writes(device):
    layer, weight, _ = made(device)
    dense = tensor(cukern.dequantize(weight), device)
    assert (layer.weight.shape, layer.weight.dtype) == (dense.shape, dense.dtype)
    assert torch.equal(layer.weight.T @ dense, dense.T @ dense)
    for write in (
        lambda w: w.add_(1),
        lambda w: w.data.zero_(),
        lambda w: w[0].fill_(1),
        lambda w: setattr(w, "data", dense),
        lambda w: torch.add(dense, dense, out=w),
    ):
        with pytest.raises(TypeError, match=r"^weight: .*read only"):
            write(layer.weight)


def test_autocast_and_compute_dtype(device):
    layer, x = made(device)[0], torch.randn(3, 512, device=device)
    expected = layer(x.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        assert_same_tensors(layer(x), expected)
    narrow = ours.Linear(layer.quantized_weight, layer.bias, compute_dtype=torch.bfloat16)
    assert_same_tensors(narrow(x), expected.float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: layer(x[:, 1:]), r"x: expected shape \(..., 512\)"),
        (lambda layer, x: layer(x.double()), "x: expected dtype"),
        (lambda layer, x: layer(np.ones(512)), "x: expected a torch.Tensor"),
        (lambda layer, x: layer.double(), "dtype: expected dtype"),
        (lambda layer, x: ours.Linear(x), "weight: expected a QuantizedTensor"),
        (lambda layer, x: ours.Linear(layer.quantized_weight, x[0]), "bias: expected shape"),
    ],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(cukern.CukernError, match=f"^{message}"):
        call(made(device)[0], inputs(device, 3))


@pytest.mark.gpu
def test_x_on_another_device():
    for home, other in (("cuda", "cpu"), ("cpu", "cuda")):
        with pytest.raises(ValueError, match=f"^x: expected a tensor on {home}"):
            made(home)[0](inputs(other, 3))


@pytest.mark.gpu
def test_nothing_compiles_after_warm_up():
    code = """
import torch, cukern.torch
from tests.support import forbid_compiling
x = torch.ones(300, 1024, device="cuda", dtype=torch.bfloat16)
layer = cukern.torch.Linear(cukern.torch.quantize(x), x[0, :300])
layer.warm_up(300)
forbid_compiling()
print({layer(x[:n])[-1, -1].item() for n in range(1, 301)})
"""
    assert run_python(code) == "{1024.0}"


def test_a_layers_activation_is_not_dropped():
    layer = cukern.QuantizedLinear(exact_weight((32, 64)), activation="silu")
    with pytest.raises(ValueError, match="weight: expected a layer with no activation"):
        ours.Linear(layer)
