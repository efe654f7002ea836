"""replace_linears, on small random models of transformers, PEFT and diffusers."""

import copy
import gc
import weakref

import pytest

import cukern
from tests.support.tensors import compiled, ours, torch

nn = torch.nn
SCHEMES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 96}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def qwen(transformers, **more):
    """It has biases in some layers."""
    config = transformers.Qwen2Config(**SIZES, num_attention_heads=4, num_key_value_heads=2, **more)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, each in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(each, std=0.1)
    return model.eval()


def in_bitsandbytes(library, model, folder, device, scheme):
    pytest.importorskip("bitsandbytes")
    model.save_pretrained(folder)
    config = library.BitsAndBytesConfig(**SCHEMES[scheme], bnb_4bit_compute_dtype=torch.bfloat16)
    options = {"quantization_config": config, "device_map": device, "torch_dtype": torch.bfloat16}
    return type(model).from_pretrained(folder, **options)


def with_dense_layers(model):
    """A copy in which each of our layers is an nn.Linear with the same values."""
    dense = copy.deepcopy(model)
    for name, layer in list(dense.named_modules()):
        if isinstance(layer, ours.Linear):
            plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
            plain.weight, plain.bias = nn.Parameter(layer.weight.clone(), False), layer.bias
            dense.set_submodule(name, plain)
    return dense


def assert_near(actual, expected, most=0.03):
    """Through a few layers of roundings to bfloat16."""
    assert (actual.float() - expected.float()).norm() < most * expected.float().norm()


def ids(device):
    return torch.arange(24, device=device).view(2, 12)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_language_model_from_bitsandbytes(transformers, tmp_path, device, scheme):
    model = in_bitsandbytes(transformers, qwen(transformers), tmp_path / "plain", device, scheme)
    state = {name: each.clone() for name, each in model.state_dict().items()}
    theirs = copy.deepcopy(model) if scheme != "int8" else None
    with torch.no_grad():
        expected = (theirs or model).train()(ids(device)).logits
    report = ours.replace_linears(model.eval())
    assert (len(report.swapped), report.left) == (14, {"lm_head": "it is not quantized"})
    with torch.no_grad():
        assert_near(logits := model(ids(device)).logits, expected)
    assert model.generate(ids(device), max_new_tokens=3, do_sample=False).shape == (2, 15)

    assert state.keys() == model.state_dict().keys()
    assert all(torch.equal(each.cpu(), state[n].cpu()) for n, each in model.state_dict().items())
    model.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", device_map=device)
    ours.replace_linears(again)
    with torch.no_grad():
        assert torch.equal(again(ids(device)).logits, logits)


def test_quantizing_a_language_model_and_compiling_it(transformers, device):
    model = qwen(transformers, tie_word_embeddings=True).to(device)
    expected = ours.quantize(model.model.layers[0].mlp.up_proj.weight.detach(), "fp4")
    report = ours.replace_linears(model, quantize="fp4")
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, ours.dequantize(expected))
    assert repr(report).splitlines() == [
        "Swapped 14 linear layers, and left 1.",
        "  lm_head (1): its weight is tied to another module's",
    ]
    with torch.no_grad():
        logits = with_dense_layers(model)(ids(device)).logits
        assert_near(model(ids(device)).logits, logits)
        assert_near(compiled(model, device)(ids(device), use_cache=False).logits, logits)
    assert ours.replace_linears(model, quantize="nf4").swapped == []


@pytest.mark.parametrize("order", ["adapter first", "swap first", "adapter on plain layers"])
def test_lora_trains_as_on_dense_layers(transformers, tmp_path, device, order):
    peft = pytest.importorskip("peft")
    model, plain = qwen(transformers).to(device), order == "adapter on plain layers"
    if not plain:
        model = in_bitsandbytes(transformers, model, tmp_path, device, "nf4")
    if order == "swap first":
        ours.replace_linears(model)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    report = ours.replace_linears(model, quantize="nf4" if plain else None)
    assert sum(isinstance(each, ours.Linear) for each in model.modules()) == 14 + plain
    assert list(report.left.values()).count("it is part of an adapter") == 8

    def gradients(model):
        model(ids(device), labels=ids(device)).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    expected = gradients(with_dense_layers(model))
    assert_near(gradients(model), expected)
    with pytest.raises((cukern.CukernError, AttributeError)):  # never a merge that is lost
        model.merge_and_unload()


@pytest.mark.parametrize("scheme", ["nf4", None])
def test_a_diffusion_transformer(tmp_path, device, scheme):
    diffusers = pytest.importorskip("diffusers")
    if scheme and device == "cpu":
        pytest.skip("diffusers takes bitsandbytes only on a GPU")
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "in_channels": 64}
    sizes |= {"attention_head_dim": 64, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    model = diffusers.FluxTransformer2DModel(**sizes, axes_dims_rope=(16, 24, 24)).bfloat16()
    model = (
        in_bitsandbytes(diffusers, model, tmp_path, device, scheme) if scheme else model.to(device)
    )
    image, text, pooled = torch.randn(3, 1, 16, 64, device=device, dtype=torch.bfloat16)
    places, time = torch.zeros(16, 3, device=device), torch.ones(1, device=device)

    def predict(model):
        with torch.no_grad():
            return model(image, text, pooled[:, 0], time, places, places).sample

    theirs = predict(copy.deepcopy(model).train())
    report = ours.replace_linears(model, quantize=None if scheme else "int8")
    assert (len(report.swapped), report.left, model.dtype) == (28, {}, torch.bfloat16)
    assert_near(predict(model), theirs)


@pytest.mark.parametrize("kind", ["plain", "hooked", "bitsandbytes"])
def test_an_old_weight_is_freed_without_the_garbage_collector(device, request, kind):
    make = pytest.importorskip("bitsandbytes.nn").LinearNF4 if kind == "bitsandbytes" else nn.Linear
    model = nn.Sequential(make(256, 64)).to(device)
    if kind == "hooked":
        hooks = pytest.importorskip("accelerate.hooks")
        hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook(device))
    memory = weakref.ref(model[0].weight.untyped_storage())
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    assert memory() is not None
    assert ours.replace_linears(model, quantize="nf4").swapped == ["0"]
    assert memory() is None


def test_what_is_left_and_why(device):
    shared, hooked = nn.Linear(64, 64), nn.Linear(64, 64)
    hooked.register_forward_hook(lambda *_: None)
    layers = {"a": shared, "b": shared, "hooked": hooked, "attention": nn.MultiheadAttention(64, 2)}
    model = nn.ModuleDict(layers | {"wide": nn.Linear(64, 64).double()}).to(device)
    model["meta"] = nn.Linear(64, 64, device="meta")
    report = ours.replace_linears(model, quantize="nf4")
    assert report.swapped == ["a", "b"]
    assert model["a"] is model["b"]
    reasons = {
        "hooked": "hooks",
        "attention.out_proj": "may do more",
        "wide": "float64",
        "meta": "meta",
    }
    assert report.left.keys() == reasons.keys()
    assert all(word in report.left[name] for name, word in reasons.items())
    assert "model itself" in ours.replace_linears(shared, quantize="nf4").left[""]
    with pytest.raises(ValueError, match=r"^quantize: expected one of"):
        ours.replace_linears(model, quantize="q4_k")


def test_a_model_that_reads_its_layers_weights(device):
    """In inference, PyTorch's encoder layer passes them to a fused kernel of its own."""
    model = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).to(device).eval()
    assert ours.replace_linears(model, quantize="nf4").swapped == ["linear1", "linear2"]
    x = torch.randn(2, 5, 64, device=device)
    with torch.no_grad():
        assert_near(model(x), with_dense_layers(model)(x), 1e-3)


def test_accelerates_hook_goes_to_the_new_layer(device):
    hooks = pytest.importorskip("accelerate.hooks")
    model = nn.Sequential(nn.Linear(64, 8).to(device))
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook(device))
    assert ours.replace_linears(model, quantize="nf4").swapped == ["0"]
    assert model(torch.ones(64)).device.type == device
