"""notebooks/llama.py: the ops together, on a small random model and on a real one."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import cukern
from cukern.cli import main
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT32
from tests.checkpoint.test_interop import MODEL, TEXT
from tests.support import ROOT, get, put, with_the_checkout
from tests.support.producers import write_gguf

for module in ("huggingface_hub", "jinja2", "transformers"):
    pytest.importorskip(module)
from notebooks import llama  # noqa: E402

SMALL = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}
PROMPT = [5, 299, 17, 17, 0, 140]
# Of the real model on TEXT, in float32 on bitsandbytes' NF4 weights. transformers agrees.
PERPLEXITY = 23.586


def small_weights(xp, dtype):
    shapes = {"self_attn.q": (256, 256), "self_attn.o": (256, 256), "mlp.down": (256, 384)}
    shapes |= dict.fromkeys(("self_attn.k", "self_attn.v"), (128, 256))
    shapes |= dict.fromkeys(("mlp.gate", "mlp.up"), (384, 256))
    shapes = {f"{name}_proj": shape for name, shape in shapes.items()}
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (256,))
    shapes = {f"model.layers.{i}.{name}": each for i in range(2) for name, each in shapes.items()}
    shapes |= {"model.embed_tokens": (300, 256), "model.norm": (256,), "lm_head": (300, 256)}
    return {
        f"{name}.weight": put(
            xp, (random_floats(shape, FLOAT32, seed) / 16 ** (len(shape) - 1)).astype(dtype)
        )
        for seed, (name, shape) in enumerate(shapes.items())
    }


def logits_of(model, ids):
    return get(model.head(model.read(ids))).astype(float)


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("to", [None, "nf4"])
def test_token_by_token_chooses_what_a_whole_prompt_would(xp, to):
    model = llama.Llama(SMALL, small_weights(xp, FLOAT32), slots=20, to=to)
    generated = list(model.generate(PROMPT))
    assert len(generated) == 20 - len(PROMPT) + 1, "the last needs no slot"
    logits = logits_of(model, PROMPT + generated[:-1])
    assert logits[len(PROMPT) - 1 :].argmax(axis=1).tolist() == generated


def test_a_seed_repeats_its_tokens_which_stay_within_top_p(xp):
    model = llama.Llama(SMALL, small_weights(xp, FLOAT32), slots=30)
    first, other, again = (list(model.generate(PROMPT, 2, 0.5, seed)) for seed in (0, 1, 0))
    assert first == again != other
    weights = np.exp(logits_of(model, PROMPT + first[:-1])[len(PROMPT) - 1 :] / 2)
    chosen = weights[np.arange(len(first)), first, None]
    before = np.sum(weights * (weights > chosen), axis=1) / weights.sum(axis=1)
    assert 0.3 < before.max() < 0.501


def test_logits_that_are_nan_are_an_error(xp):
    weights = small_weights(xp, FLOAT32)
    weights["model.norm.weight"][0] = np.nan
    with pytest.raises(ValueError, match="logits are NaN"):
        next(llama.Llama(SMALL, weights, slots=12).generate(PROMPT))


@pytest.mark.gpu
@pytest.mark.parametrize("to", [None, "nf4", "int8"])
def test_the_graph_on_tensor_cores_follows_the_references(cupy, to):
    ours, exact = (llama.Llama(SMALL, small_weights(xp, BFLOAT16), 300, to) for xp in (cupy, np))
    ids = PROMPT + list(ours.generate(PROMPT))
    expected = logits_of(exact, ids[:-1])
    assert distance(logits_of(ours, ids[:-1]), expected) < 0.03
    chosen = expected[np.arange(300), ids[1:]] - expected.max(axis=1)
    assert chosen[len(PROMPT) - 1 :].min() > -0.15, "more than a near tie"


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma'"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"sliding_window": 4096}, "sliding_window = 4096"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type = 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type = 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"num_hidden_layers": 1}, "the tensor model.layers.1.input_layernorm.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, name):
    with pytest.raises(NotImplementedError, match=f"^{name} is not implemented"):
        llama.Llama(SMALL | change, small_weights(np, FLOAT32))


@pytest.mark.parametrize("ids", [[], [1] * 9, [300], [-1]])
def test_a_prompt_that_does_not_fit_is_refused(ids):
    with pytest.raises(ValueError, match="1 to 8 ids below 300"):
        llama.Llama(SMALL, small_weights(np, FLOAT32), slots=8).read(ids)


@pytest.fixture
def small_folder(tmp_path):
    """With a tokenizer of numbers, which remembers that it once cut and padded its input."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path / "small"
    cukern.save_checkpoint(folder, small_weights(np, BFLOAT16))
    (folder / "config.json").write_text(json.dumps(SMALL | {"dtype": "bfloat16"}))
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(300)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


@pytest.mark.parametrize("count", [3, 42])
def test_a_prompt_is_neither_cut_nor_padded(small_folder, count):
    prompt = " ".join(map(str, range(count)))
    assert llama.Chat(str(small_folder), device="cpu").encode(prompt) == list(range(count))


def test_a_chat_template_with_a_date_and_a_generation_block(small_folder):
    (small_folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%C') }} {% generation %}{{ messages[0].content }}{% endgeneration %} 9"
    )
    assert llama.Chat(str(small_folder), device="cpu").encode("5 6") == [20, 5, 6, 9]


@pytest.mark.parametrize(
    "options",
    [
        ["nf4", "--keep", "*.v_proj", "--keep", "*.0.mlp.gate_proj"],
        ["int8", "--include", "lm_head"],
        ["float16"],
    ],
    ids=" ".join,
)
def test_what_convert_writes(small_folder, tmp_path, device, options):
    assert main(["convert", str(small_folder), str(tmp_path / "new"), "-q", "--to", *options]) == 0
    decoded = {
        name: cukern.dequantize(each) if isinstance(each, cukern.QuantizedArray) else each
        for name, each in cukern.load_checkpoint(tmp_path / "new").items()
    }
    model = llama.Chat(str(tmp_path / "new"), slots=12, device=device).model
    ids = PROMPT + list(model.generate(PROMPT))
    expected = logits_of(llama.Llama(SMALL | {"dtype": "float32"}, decoded), ids[:-1])
    assert distance(logits_of(model, ids[:-1]), expected) < 0.03
    chosen = expected[np.arange(12), ids[1:]] - expected.max(axis=1)
    assert chosen[len(PROMPT) - 1 :].min() > -0.15, "more than a near tie"


@pytest.mark.parametrize("tied", [False, True])
def test_a_gguf_with_the_config_of_its_original(small_folder, tmp_path, device, tied):
    gguf = pytest.importorskip("gguf")
    names, stored, decoded = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}, {}
    for name, weight in small_weights(np, FLOAT32).items():
        if tied and name == "lm_head.weight":
            continue
        kind = gguf.GGMLQuantizationType["Q8_0" if "v_proj" in name else "Q5_0"]
        blocks = gguf.quantize(weight, kind) if weight.ndim == 2 else None
        decoded[name] = weight if blocks is None else gguf.dequantize(blocks, kind)
        if "q_proj" in name or "k_proj" in name:  # row 2i + j of a head is its row 32j + i
            blocks = blocks.reshape(-1, 2, 32, blocks.shape[1]).swapaxes(1, 2).reshape(blocks.shape)
        stored[names.get_name(name, [".weight"])] = (
            weight if blocks is None else (kind.name, blocks)
        )
    config = SMALL | {"dtype": "float32", "tie_word_embeddings": tied}
    (small_folder / "config.json").write_text(json.dumps(config))
    file = str(write_gguf(tmp_path / "small.gguf", stored))
    model = llama.Chat(file, slots=12, device=device, original=str(small_folder)).model
    ids = PROMPT + list(model.generate(PROMPT))[:-1]
    assert distance(logits_of(model, ids), logits_of(llama.Llama(config, decoded), ids)) < 1e-4
    with pytest.raises(ValueError, match="--original"):
        llama.Chat(file)


@pytest.mark.parametrize("saved_as", ["embed_tokens.weight", "lm_head.weight"])
def test_a_bare_model_whose_tied_weight_has_either_name(saved_as):
    config, tensors = SMALL | {"tie_word_embeddings": True}, small_weights(np, FLOAT32)
    del tensors["lm_head.weight"]
    bare = {name.removeprefix("model."): each for name, each in tensors.items()}
    bare[saved_as] = bare.pop("embed_tokens.weight")
    expected = logits_of(llama.Llama(config, tensors), PROMPT)
    assert (logits_of(llama.Llama(config, bare), PROMPT) == expected).all()


@pytest.mark.gpu
def test_a_stream_that_use_has_set_stays_current(cupy, used_stream):
    next(llama.Llama(SMALL, small_weights(cupy, BFLOAT16), 20).generate(PROMPT))
    assert cupy.cuda.get_current_stream() is used_stream


@pytest.fixture(scope="module")
def smol_nf4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol") / "nf4"
    assert main(["convert", str(llama.folder_of(MODEL)), str(folder), "-q", "--to", "nf4"]) == 0
    return folder


def test_a_real_model_in_nf4(smol_nf4, device, capsys):
    chat = llama.Chat(str(smol_nf4), device=device)
    perplexity = np.exp(get(chat.model.surprises(chat.tokenizer.encode(TEXT))).mean())
    answer = "".join(chat.answer("What is the capital of France?", 6))
    with capsys.disabled():
        print(f"\nOn {device}: perplexity {perplexity:.3f}, and {answer!r}")
    assert perplexity == pytest.approx(PERPLEXITY, rel=0.01)
    assert answer == "The capital of France is Paris"


def command(*arguments):
    script = ROOT / "notebooks" / "llama.py"
    call = [sys.executable, script, *arguments]
    return subprocess.run(call, capture_output=True, text=True, env=with_the_checkout())


def test_the_commands_sampling_flags(small_folder):
    flags = [small_folder, "5 6", "--tokens", "6", "--top-p", "0.9", "--seed", "3"]
    expected = llama.Chat(str(small_folder)).answer("5 6", 6, temperature=1, top_p=0.9, seed=3)
    assert command(*flags).stdout == "".join(expected) + "\n"


def test_the_command(tmp_path):
    done = command(MODEL, "What is the capital of France?", "--tokens", "2")
    assert done.stdout == "The capital\n", done.stderr
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    refused = command(tmp_path, "Hello")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.endswith(f"{tmp_path}: model_type = 'gpt2' is not implemented\n")


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.interop
@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": LLAMA_3_ROPE, "head_dim": 32},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2"},
    ],
    ids=["llama3", "biases", "mistral", "qwen2"],
)
def test_each_family_against_transformers(tmp_path, device, change):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SMALL | change)
    theirs = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for each in theirs.parameters():
        each.normal_(0, 1 / 16 if each.ndim > 1 else 1)
    theirs.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_bytes())
    ours = llama.Llama(config, cukern.load_checkpoint(tmp_path, device=device))
    ids = list(itertools.islice(itertools.cycle(range(0, 300, 7)), 100))
    assert distance(logits_of(ours, ids), theirs(torch.tensor([ids])).logits[0].numpy()) < 1e-4
