"""Checkpoints to and from real transformers and bitsandbytes, on the CPU. Run with --interop."""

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
FAMILIES = {
    "gpt2": ("AutoModelForCausalLM", {}),
    "gpt_neox": ("AutoModelForCausalLM", {"intermediate_size": 128}),
    "opt": ("AutoModelForCausalLM", {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "qwen3": ("AutoModelForCausalLM", {"intermediate_size": 128, "num_key_value_heads": 2}),
    "bert": ("AutoModelForMaskedLM", {"intermediate_size": 128}),
    "t5": ("AutoModelForSeq2SeqLM", {"d_ff": 128, "decoder_start_token_id": 0}),
}


@pytest.mark.parametrize("format", ["nf4", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_compute_with_the_weights_that_cukern_reads(tmp_path, family, format):
    import torch
    import transformers

    kind, sizes = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **sizes)
    getattr(transformers, kind).from_config(config).save_pretrained(tmp_path / "source")
    quantized = convert(tmp_path / "source", tmp_path / "quantized", format)
    back = convert(quantized, tmp_path / "back", "float16")

    ids = torch.randint(3, 256, (1, 16))
    models = [load(each, kind, dtype="float32") for each in (tmp_path / "source", quantized, back)]
    with torch.no_grad():
        exact, ours, decoded = (model(ids, labels=ids).logits for model in models)
    # int8 rounds the activations too, and bitsandbytes may multiply in bfloat16.
    assert (ours - decoded).norm() < 0.03 * decoded.norm()
    assert (decoded - exact).norm() < 0.3 * exact.norm()
