"""Checkpoints to and from real transformers, diffusers and bitsandbytes, on the CPU."""

import functools

import numpy as np
import pytest

import cukern
from cukern.cli import main
from tests.support import assert_same_bits, stored_tensors

pytestmark = pytest.mark.interop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Written by a model.
TEXT = (
    "The river runs through the middle of the town, and most of the old houses stand on its "
    "northern bank. In spring, when the snow melts in the mountains, the water rises quickly and "
    "sometimes covers the lower streets. The people who live there have learned to keep their "
    "furniture upstairs until the end of April. A stone bridge, built more than two hundred years"
    " ago, connects the market square with the railway station. Every Saturday, farmers bring "
    "vegetables, cheese and bread to sell, and the square is full of noise until the early "
    "afternoon."
)
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nf4 --nested": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(autouse=True)
def one_matmul_on_every_cpu(monkeypatch):
    """With AVX-512's bfloat16, bitsandbytes repacks for a kernel that fails on Mamba's layers."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@pytest.fixture(scope="module")
def source():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def load(folder, kind="AutoModelForCausalLM", format=None, dtype="bfloat16"):
    """With `format`, quantized by bitsandbytes itself."""
    import transformers

    options = {}
    if format:
        settings = {"bnb_4bit_compute_dtype": dtype, **FORMATS[format]}
        options["quantization_config"] = transformers.BitsAndBytesConfig(**settings)
    model, report = getattr(transformers, kind).from_pretrained(
        folder, dtype=dtype, device_map="cpu", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def convert(source, destination, format, *more):
    assert (
        main(["convert", str(source), str(destination), "-q", "--to", *format.split(), *more]) == 0
    )
    return destination


def perplexity(model, folder):
    import torch
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return model(ids, labels=ids).loss.exp().item()


def dequantized_by_bitsandbytes(model):
    import bitsandbytes as bnb

    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            if layer.weight.quant_type == "fp4":
                # bitsandbytes' scalar CPU decoder gives -0 for code 8, where its table has +0.
                values += 0.0  # turns -0 into +0, and changes no other value
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            values = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            continue
        yield f"{name}.weight", values.float().numpy()


@pytest.mark.parametrize("format", FORMATS)
def test_a_real_model_each_way(source, tmp_path, format):
    theirs = load(source, format=format)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="40MB")
    saved = cukern.load_checkpoint(tmp_path / "theirs")
    expected = dict(dequantized_by_bitsandbytes(theirs))
    assert len(expected) == 210
    for name, values in expected.items():
        assert_same_bits(cukern.dequantize(saved[name]).astype(np.float32), values)
    cukern.save_checkpoint(tmp_path / "again", saved)
    assert stored_tensors(tmp_path / "again") == stored_tensors(tmp_path / "theirs")

    ours = convert(source, tmp_path / "ours", format, "--max-shard-size", "40MB")
    assert stored_tensors(ours).keys() == stored_tensors(tmp_path / "theirs").keys()
    if format == "nf4":
        assert stored_tensors(ours) == stored_tensors(tmp_path / "theirs")
    actual, target = perplexity(load(ours), ours), perplexity(theirs, source)
    print(f"{format}: perplexity {actual:.3f}; bitsandbytes' own {target:.3f}")
    assert actual == pytest.approx(target, rel=0.01)


SMALL = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
CAUSAL, MASKED, SEQ2SEQ = (f"AutoModelFor{each}LM" for each in ("Causal", "Masked", "Seq2Seq"))
MLP = {"intermediate_size": 128}
GROUPED = MLP | {"num_key_value_heads": 2}
EXPERTS = GROUPED | {"num_experts_per_tok": 4}  # all of them, so that no rounding changes a route
FAMILIES = {
    "gpt2": (CAUSAL, {}),
    "gpt_neox": (CAUSAL, MLP),
    "opt": (CAUSAL, {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "qwen3": (CAUSAL, GROUPED),
    "bert": (MASKED, MLP),
    "t5": (SEQ2SEQ, {"d_ff": 128, "decoder_start_token_id": 0}),
    "modernbert": (MASKED, MLP | {"pad_token_id": 0}),
    "biogpt": (CAUSAL, MLP),
    "trocr": (CAUSAL, {"decoder_ffn_dim": 128}),
    "ctrl": (CAUSAL, {"dff": 128}),
    "mamba": (CAUSAL, {}),
    "switch_transformers": (SEQ2SEQ, {"d_ff": 128, "decoder_start_token_id": 0, "num_experts": 1}),
    "mixtral": (CAUSAL, EXPERTS | {"num_local_experts": 4}),
    "qwen2_moe": (CAUSAL, EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64}),
}


def assert_computes_as_decoded(tmp_path, format, loader, run, *options):
    """The model in tmp_path / "source", quantized, against the floats that cukern decodes."""
    import torch

    quantized = convert(tmp_path / "source", tmp_path / "quantized", format, *options)
    back = convert(quantized, tmp_path / "back", "float16")
    with torch.no_grad():
        exact, ours, decoded = (
            run(loader(each)) for each in (tmp_path / "source", quantized, back)
        )
    # int8 rounds the activations too, and bitsandbytes may multiply in bfloat16.
    assert (ours - decoded).norm() < 0.03 * decoded.norm()
    assert 0 < (decoded - exact).norm() < 0.3 * exact.norm()


def in_float32(kind):
    return functools.partial(load, kind=kind, dtype="float32")


@pytest.mark.parametrize("format", ["nf4", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_compute_with_the_weights_that_cukern_reads(tmp_path, family, format):
    import torch
    import transformers

    kind, sizes = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **sizes)
    getattr(transformers, kind).from_config(config).save_pretrained(tmp_path / "source")
    ids, options = torch.randint(3, 256, (1, 16)), ["--keep", "*.experts.*"]
    options *= "num_experts_per_tok" in sizes
    assert_computes_as_decoded(
        tmp_path, format, in_float32(kind), lambda model: model(ids, labels=ids).logits, *options
    )


@pytest.mark.parametrize(
    ("family", "options"), [("blip-2", []), ("llava", ["--keep", "*.layers.0.*"])], ids=str
)
def test_models_that_see(tmp_path, family, options):
    import torch
    import transformers

    torch.manual_seed(0)
    vision = SMALL | MLP | {"image_size": 16, "patch_size": 8, "initializer_range": 0.02}
    parts = {"text_config": SMALL | GROUPED | {"model_type": "llama"}, "vision_config": vision}
    if family == "blip-2":
        parts |= {"qformer_config": SMALL | MLP, "num_query_tokens": 4}
    config = transformers.AutoConfig.for_model(family, image_token_index=1, **parts)
    kind = "AutoModelForImageTextToText"
    getattr(transformers, kind).from_config(config).save_pretrained(tmp_path / "source")
    inputs = {
        "input_ids": torch.tensor([[1] * 4 + [7, 8]]),
        "pixel_values": torch.rand(1, 3, 16, 16),
    }
    assert_computes_as_decoded(
        tmp_path, "nf4", in_float32(kind), lambda model: model(**inputs).logits, *options
    )


@pytest.mark.parametrize("name", ["FluxTransformer2DModel", "ChromaTransformer2DModel"])
def test_diffusion_transformers(tmp_path, monkeypatch, name):
    import diffusers
    import torch

    for bits in (4, 8):  # it asks for a GPU, which bitsandbytes does without
        quantizer = getattr(diffusers.quantizers.bitsandbytes, f"BnB{bits}BitDiffusersQuantizer")
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    torch.manual_seed(0)
    kind, blocks = getattr(diffusers, name), {"num_layers": 1, "num_single_layers": 1}
    sizes = {"num_attention_heads": 1, "joint_attention_dim": 64, **blocks}
    inputs = {each: torch.randn(1, 4, 64) for each in ("hidden_states", "encoder_hidden_states")}
    inputs |= {
        "img_ids": torch.zeros(4, 3),
        "txt_ids": torch.zeros(4, 3),
        "timestep": torch.ones(1),
    }
    if name.startswith("Flux"):
        inputs["pooled_projections"] = torch.randn(1, 768)
    else:
        sizes |= {"approximator_hidden_dim": 64, "approximator_layers": 1}
    kind(**sizes).save_pretrained(tmp_path / "source")
    loader = functools.partial(kind.from_pretrained, torch_dtype=torch.float32, device_map="cpu")
    assert_computes_as_decoded(tmp_path, "nf4", loader, lambda model: model(**inputs).sample)


def test_a_sentence_encoder_keeps_its_pooling(tmp_path):
    from huggingface_hub import snapshot_download
    from sentence_transformers import SentenceTransformer

    patterns = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=patterns)
    folders = source, str(convert(source, tmp_path / "nf4", "nf4"))
    exact, ours = (SentenceTransformer(each, device="cpu").encode(TEXT) for each in folders)
    assert 0.95 < exact @ ours < 0.9999


def test_an_adapter_is_cast_and_goes_on_a_quantized_model(tmp_path):
    import peft
    import transformers

    config = transformers.AutoConfig.for_model("llama", **SMALL, **GROUPED)
    (base := getattr(transformers, CAUSAL).from_config(config)).save_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    quantized = load(convert(tmp_path / "base", tmp_path / "nf4", "nf4"))
    cast = convert(tmp_path / "lora", tmp_path / "cast", "float16")
    loaded = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(quantized, cast))
    for name, matrix in peft.get_peft_model_state_dict(adapted).items():
        assert (loaded[name] - matrix).abs().max() < 1e-3
