"""notebooks/generate.py: batches, turns, sampling, files and flags, on a small Llama."""

import itertools
import json

import numpy as np
import pytest
from models.chat import Chat
from models.decoder import Decoder
from models.generator import Generator
from models.settings import folder_of

import cukern
from cukern.cli import main
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT32
from tests.checkpoint.test_interop import MODEL, TEXT
from tests.support import get, put
from tests.support.models import SMALL, command, config_of, distances, save_tokenizer
from tests.support.producers import write_gguf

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


def small_model(xp, tensors=FLOAT32, slots=20, batch=1, to=None, **settings):
    """`tensors` may be a dtype, for those of small_weights."""
    tensors = tensors if isinstance(tensors, dict) else small_weights(xp, tensors)
    config = config_of(SMALL | settings).to_dict()
    return Generator(Decoder(config, tensors, "cpu" if xp is np else "cuda", to), batch, slots)


def logits_of(model, ids):
    model.forget()
    return get(model.decoder.logits(model.read([ids])[0])).astype(float)


def generated(model, prompt=PROMPT, **options):
    return [tokens[0] for tokens in model.generate([prompt], **options)]


def distance(actual, expected):
    return distances(actual.ravel(), expected.ravel())


@pytest.mark.parametrize("to", [None, "nf4"])
def test_token_by_token_chooses_what_a_whole_prompt_would(xp, to):
    tokens = generated(model := small_model(xp, to=to))
    assert len(tokens) == 20 - len(PROMPT) + 1, "the last needs no slot"
    logits = logits_of(model, PROMPT + tokens[:-1])
    assert logits[len(PROMPT) - 1 :].argmax(axis=1).tolist() == tokens


def test_each_sequence_of_a_batch_stops_by_itself(xp):
    prompts, alone = [PROMPT, [7], [1] * 19], small_model(xp)
    ends = {generated(alone)[3]}
    expected = [generated(alone, each, ends=ends) for each in prompts]
    assert len({len(each) for each in expected}) == 3
    steps = list((batch := small_model(xp, batch=3)).generate(prompts, ends))
    assert [[step[row] for step in steps if row in step] for row in range(3)] == expected

    prompts[0] = [*PROMPT, *expected[0], 9]  # goes on, over what it wrote after its end
    assert next(batch.generate(prompts))[0] == generated(alone, prompts[0])[0]


def test_a_later_prompt_is_read_from_where_it_leaves_the_cache(xp):
    model = small_model(xp)
    answer = [tokens[0] for tokens in itertools.islice(model.generate([PROMPT]), 5)]
    for prompt, count in [([*PROMPT, *answer, 8, 9], 3), ([*PROMPT[:4], 1, 2], 2), (PROMPT[:4], 1)]:
        logits = model.decoder.logits(model.read([prompt])[0])
        assert distances(logits, logits_of(small_model(xp), prompt)[-count:]).max() < 1e-4


def test_a_seed_repeats_its_tokens_which_stay_within_top_p(xp):
    model, sampling = small_model(xp, slots=30), {"temperature": 2, "top_p": 0.5}
    first, other, again = (generated(model, seed=seed, **sampling) for seed in (0, 1, 0))
    assert first == again != other
    weights = np.exp(logits_of(model, PROMPT + first[:-1])[len(PROMPT) - 1 :] / 2)
    chosen = weights[np.arange(len(first)), first, None]
    before = np.sum(weights * (weights > chosen), axis=1) / weights.sum(axis=1)
    assert 0.3 < before.max() < 0.501


def test_equal_prompts_in_a_batch_draw_differently(xp):
    steps = small_model(xp, batch=2).generate([PROMPT] * 2, temperature=2)
    assert any(tokens[0] != tokens[1] for tokens in steps)


def test_logits_that_are_nan_are_an_error(xp):
    weights = small_weights(xp, FLOAT32)
    weights["model.norm.weight"][0] = np.nan
    with pytest.raises(ValueError, match="logits are NaN"):
        generated(small_model(xp, weights))


@pytest.mark.gpu
@pytest.mark.parametrize("to", [None, "nf4", "int8"])
def test_the_graph_on_tensor_cores_follows_the_references(cupy, to):
    ours, exact = (small_model(xp, BFLOAT16, 300, to=to) for xp in (cupy, np))
    ids = PROMPT + generated(ours)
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
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mscale": 1.0}}, "mscale = 1.0"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit = 5.0"),
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "use_bidirectional_attention = True",
        ),
        (
            {"model_type": "qwen2", "layer_types": ["linear_attention"] * 2},
            "layer_types = 'linear_attention'",
        ),
        ({"num_hidden_layers": 1}, "the tensor layers.1.input_layernorm.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, name):
    with pytest.raises(NotImplementedError, match=f"^{name} is not implemented"):
        small_model(np, **change)


@pytest.mark.parametrize("ids", [[], [1] * 9, [300], [-1]])
def test_a_prompt_that_does_not_fit_is_refused(ids):
    with pytest.raises(ValueError, match="1 to 8 ids below 300"):
        small_model(np, slots=8).read([ids])


@pytest.fixture
def small_folder(tmp_path):
    folder = tmp_path / "small"
    cukern.save_checkpoint(folder, small_weights(np, BFLOAT16))
    (folder / "config.json").write_text(json.dumps(SMALL | {"dtype": "bfloat16"}))
    save_tokenizer(folder)
    return folder


def encoded(folder, prompt):
    return Chat(str(folder), device="cpu").encode([{"role": "user", "content": prompt}])


@pytest.mark.parametrize("count", [3, 42])
def test_a_prompt_is_neither_cut_nor_padded(small_folder, count):
    assert encoded(small_folder, " ".join(map(str, range(count)))) == list(range(count))


def test_a_chat_template_with_a_date_and_a_generation_block(small_folder):
    (small_folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%C') }} {% generation %}{{ messages[0].content }}{% endgeneration %} 9"
    )
    assert encoded(small_folder, "5 6") == [20, 5, 6, 9]


def test_a_model_without_a_tower_refuses_an_image(small_folder):
    with pytest.raises(NotImplementedError, match="an image for model_type = 'llama'"):
        Chat(str(small_folder), device="cpu").start(images=[np.zeros((56, 56, 3), np.uint8)])


def test_a_second_turn_sees_the_first(small_folder, device):
    template = "{% for turn in messages %}{{ turn.role | length }} {{ turn.content }} {% endfor %}9"
    (small_folder / "chat_template.jinja").write_text(template)
    chat = Chat(str(small_folder), device=device)
    (first,), _ = chat.answer("5 6", most=3), chat.answer("7", most=1)
    assert chat.generator.cached == [[4, 5, 6, 9, *map(int, first.split()), 4, 7, 9]]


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
    model = Chat(str(tmp_path / "new"), slots=12, device=device).generator
    ids = PROMPT + generated(model)
    expected = logits_of(small_model(np, decoded, dtype="float32"), ids[:-1])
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
    model = Chat(file, slots=12, device=device, original=str(small_folder)).generator
    ids = PROMPT + generated(model)[:-1]
    assert (
        distance(logits_of(model, ids), logits_of(small_model(np, decoded, **config), ids)) < 1e-4
    )
    with pytest.raises(ValueError, match="--original"):
        Chat(file)


@pytest.mark.parametrize("saved_as", ["embed_tokens.weight", "lm_head.weight"])
def test_a_bare_model_whose_tied_weight_has_either_name(saved_as):
    config, tensors = SMALL | {"tie_word_embeddings": True}, small_weights(np, FLOAT32)
    del tensors["lm_head.weight"]
    bare = {name.removeprefix("model."): each for name, each in tensors.items()}
    bare[saved_as] = bare.pop("embed_tokens.weight")
    expected = logits_of(small_model(np, tensors, **config), PROMPT)
    assert (logits_of(small_model(np, bare, **config), PROMPT) == expected).all()


@pytest.mark.gpu
def test_a_stream_that_use_has_set_stays_current(cupy, used_stream):
    generated(small_model(cupy, BFLOAT16))
    assert cupy.cuda.get_current_stream() is used_stream


@pytest.fixture(scope="module")
def smol_nf4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol") / "nf4"
    assert main(["convert", str(folder_of(MODEL)), str(folder), "-q", "--to", "nf4"]) == 0
    return folder


def test_a_real_model_in_nf4(smol_nf4, device, capsys):
    chat = Chat(str(smol_nf4), device=device)
    perplexity = np.exp(get(chat.generator.surprises(chat.tokenizer.encode(TEXT))).mean())
    (answer,) = chat.answer("What is the capital of France?", most=6)
    with capsys.disabled():
        print(f"\nOn {device}: perplexity {perplexity:.3f}, and {answer!r}")
    assert perplexity == pytest.approx(PERPLEXITY, rel=0.01)
    assert answer == "The capital of France is Paris"


@pytest.mark.parametrize("script", ["generate.py", "llama.py"])
def test_the_commands_sampling_flags(small_folder, script):
    flags = [small_folder, "5 6", "--tokens", "6", "--top-p", "0.9", "--seed", "3"]
    (expected,) = Chat(str(small_folder)).answer("5 6", most=6, temperature=1, top_p=0.9, seed=3)
    assert command(script, *flags).stdout == expected + "\n"


def test_the_command_with_a_batch_and_a_second_turn(small_folder):
    (chat := Chat(str(small_folder))).start(2)
    turns = [chat.answer(*prompts, most=3) for prompts in (["5 6", "7"], [" 8", " 8"])]
    done = command("generate.py", small_folder, "5 6", "7", "--then", " 8", "--tokens", "3")
    assert done.stdout == "".join(f"[1] {first}\n[2] {second}\n" for first, second in turns)


def test_the_command(tmp_path):
    done = command("generate.py", MODEL, "What is the capital of France?", "--tokens", "2")
    assert done.stdout == "The capital\n", done.stderr
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    refused = command("generate.py", tmp_path, "Hello")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.endswith(f"{tmp_path}: model_type = 'gpt2' is not implemented\n")
