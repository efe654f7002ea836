"""Each family of language models, with all its features on, against transformers."""

import json

import numpy as np
import pytest
from models.adapter import load_adapter
from models.decoder import Decoder
from models.generator import Generator
from models.settings import read_config

import cukern
from cukern.testing.data import random_quantized
from tests.support.models import SMALL, config_of, distances, randomized, round_to_nf4, with_adapter
from tests.support.producers import write_gguf

torch = pytest.importorskip("torch")

SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED | {"head_dim": 32, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3, "head_dim": 32, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 9, "rope_parameters": LINEAR, "tie_word_embeddings": True},
    "qwen2": MIXED | {"use_sliding_window": True, "rope_parameters": YARN},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.1}},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA
    | {"rope_parameters": {"sliding_attention": {"rope_theta": 100.0}, "full_attention": LINEAR}},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "mixtral": EXPERTS | {"sliding_window": 9},
    "gpt_oss": EXPERTS | MIXED | {"rope_parameters": YARN | {"truncate": False}},
}
IDS = list(range(3, 290, 7))
every_family = pytest.mark.parametrize("family", FAMILIES)


def saved(folder, family, change=(), **options):
    from transformers import AutoModelForCausalLM

    settings = json.loads(json.dumps(SMALL | FAMILIES[family] | dict(change, model_type=family)))
    config = config_of(settings | {"max_position_embeddings": 512})
    model = randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder, **options)
    return model


def loaded(folder, device, weights=None, dtype="float32", **options):
    tensors = cukern.load_checkpoint(weights or folder, device=device)
    return Decoder({**read_config(folder), "dtype": dtype}, tensors, device, **options)


def their_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def errors(decoder, theirs):
    logits = decoder.logits(Generator(decoder, 1, 64).read([IDS])[0])
    return distances(logits, their_logits(theirs, IDS))


@every_family
def test_logits_in_float32(tmp_path, device, family):
    theirs = saved(tmp_path, family)
    assert errors(loaded(tmp_path, device), theirs).max() < 1e-4


@every_family
def test_two_turns_of_a_ragged_batch(tmp_path, device, family):
    theirs, generator = saved(tmp_path, family), Generator(loaded(tmp_path, device), 3, 64)
    prompts, chosen = [IDS[:12], IDS[5:6], IDS[20:27]], [[], [], []]
    for more in ([[], [], []], [[5], IDS[:11], [8, 9]]):
        prompts = [each + added for each, added in zip(prompts, more, strict=True)]
        for tokens, _ in zip(generator.generate(prompts), range(4), strict=False):
            for row, token in tokens.items():
                chosen[row].append(len(prompts[row]))
                prompts[row] = [*prompts[row], token]
    for ids, places in zip(prompts, chosen, strict=True):
        assert len(places) == 8
        likeliest = their_logits(theirs, ids).argmax(axis=1)
        assert [ids[at] for at in places] == [likeliest[at - 1] for at in places]


@every_family
def test_in_nf4(tmp_path, device, family):
    theirs = saved(tmp_path, family)
    for name, each in theirs.model.layers.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            round_to_nf4(each.mT if each.ndim == 3 and family == "gpt_oss" else each)
    assert errors(loaded(tmp_path, device, to="nf4"), theirs).max() < 1e-4
    in_16_bits = errors(loaded(tmp_path, device, dtype="bfloat16", to="nf4"), theirs)
    assert np.quantile(in_16_bits, 0.8) < 0.04  # a near tie may send a token to another expert


def test_experts_in_one_tensor(tmp_path, device):
    theirs = saved(tmp_path, "mixtral", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in cukern.load_checkpoint(tmp_path)
    assert errors(loaded(tmp_path, device), theirs).max() < 1e-4


def test_gpt_oss_in_mxfp4(tmp_path, device):
    theirs, tensors = saved(tmp_path, "gpt_oss"), dict(cukern.load_checkpoint(tmp_path))
    for seed, (name, each) in enumerate(theirs.named_parameters()):
        if each.ndim == 3:
            weight = random_quantized(tuple(each.mT.shape), "mxfp4", seed=seed)
            weight.scales[...] = 121 + weight.scales % 2
            each.mT.numpy()[...] = cukern.dequantize(weight, dtype="float32")
            tensors[f"{name}.weight"] = weight
            del tensors[name]
    cukern.save_checkpoint(tmp_path, tensors)
    assert errors(loaded(tmp_path, device), theirs).max() < 1e-4


def test_gemma_3_beside_its_vision_tower(tmp_path, device):
    from transformers import AutoModelForImageTextToText

    text = SMALL | FAMILIES["gemma3_text"] | {"model_type": "gemma3_text"}
    vision = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    settings = {"text_config": text | {"final_logit_softcapping": None}, "vision_config": vision}
    config = config_of(json.loads(json.dumps({"model_type": "gemma3", **settings})))
    (theirs := randomized(AutoModelForImageTextToText.from_config(config))).save_pretrained(
        tmp_path
    )
    assert errors(loaded(tmp_path, device), theirs).max() < 1e-4


ARCHITECTURES = dict.fromkeys(("llama", "mistral", "mixtral"), "LLAMA")
ARCHITECTURES |= {"gemma3_text": "GEMMA3", "qwen3_moe": "QWEN3MOE"}


def as_llama_cpp_has_them(family, model):
    """Its parameters, under the names that the gguf package's table takes, and in its order."""
    for name, each in model.named_parameters():
        each = each.numpy()
        if family == "gpt_oss" and each.ndim == 3:
            each = each.swapaxes(1, 2)
        if "gemma" in family and "norm" in name:
            each = each + 1
        if ARCHITECTURES.get(family) == "LLAMA" and ("q_proj" in name or "k_proj" in name):
            heads = 4 if "q_proj" in name else 2
            each = each.reshape(heads, 2, -1, *each.shape[1:]).swapaxes(1, 2).reshape(each.shape)
        name = name.replace("_bias", ".bias")
        name += "" if name.endswith((".weight", ".bias")) else ".weight"
        if "gate_up" not in name:
            yield name, each
            continue
        halves = (each[:, ::2], each[:, 1::2]) if family == "gpt_oss" else np.split(each, 2, axis=1)
        yield from zip((name.replace("gate_up", n) for n in ("gate", "up")), halves, strict=True)


def write_as_gguf(folder, family, model):
    """The model's matrices are first rounded to Q8_0."""
    gguf = pytest.importorskip("gguf")
    architecture, kind = ARCHITECTURES.get(family, family.upper()), gguf.GGMLQuantizationType.Q8_0
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 2), {}
    for name, each in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            each = (each.mT if each.ndim == 3 and family == "gpt_oss" else each).numpy()
            each[...] = gguf.dequantize(gguf.quantize(each.copy(), kind), kind)
    for name, each in as_llama_cpp_has_them(family, model):
        each = np.ascontiguousarray(each)
        value = ("Q8_0", gguf.quantize(each, kind)) if name.endswith("_proj.weight") else each
        stored[names.get_name(name, [".weight", ".bias"])] = value
    return write_gguf(folder / "model.gguf", stored)


@every_family
def test_from_a_gguf_file(tmp_path, device, family):
    theirs = saved(tmp_path, family, {"mlp_only_layers": []})  # llama.cpp has no such layers
    file = write_as_gguf(tmp_path, family, theirs)
    assert errors(loaded(tmp_path, device, file), theirs).max() < 1e-4


@pytest.mark.interop
@pytest.mark.parametrize(
    ("family", "source", "options"),
    [
        ("gemma2", "plain", {"use_rslora": True}),
        ("qwen3", "nf4", {"rank_pattern": {"v_proj": 4}, "layers_to_transform": [1]}),
        ("llama", "gguf", {}),
    ],
)
def test_a_peft_adapter(tmp_path, device, family, source, options):
    theirs = saved(tmp_path, family)
    file = write_as_gguf(tmp_path, family, theirs) if source == "gguf" else None
    for name, each in theirs.named_parameters():
        if source == "nf4" and name.endswith("_proj.weight"):
            round_to_nf4(each)
    theirs = with_adapter(theirs, tmp_path / "adapter", **options)
    more = {"adapter": load_adapter(str(tmp_path / "adapter"), device)}
    more |= {"to": "nf4"} if source == "nf4" else {}
    assert errors(loaded(tmp_path, device, file, **more), theirs).max() < 1e-4
    assert errors(loaded(tmp_path, device, file, "bfloat16", **more), theirs).max() < 0.06
    assert errors(loaded(tmp_path, device, file), theirs).min() > 0.1


@pytest.mark.interop
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias = 'all'"),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, options, name):
    with_adapter(saved(tmp_path, "llama"), tmp_path / "adapter", **options)
    with pytest.raises(NotImplementedError, match=f"^{name}.* is not implemented"):
        load_adapter(str(tmp_path / "adapter"), "cpu")
