"""What `cukern convert` makes of other families' folders. test_interop.py loads such results."""

import json

import numpy as np
import pytest

from cukern import load_checkpoint, quantize, save_checkpoint
from cukern.testing.data import random_floats
from cukern.values import FLOAT16
from tests.checkpoint.test_convert import config_in, convert, quantized_in

LLAMA = {"model_type": "llama"}
PROJECTION = "model.layers.0.self_attn.q_proj"


def model_of(folder, config, layers=(PROJECTION,), file="model.safetensors", others=(), files=()):
    tensors = {f"{layer}.weight": random_floats((8, 64)) for layer in layers} | dict(others)
    save_checkpoint(folder / file, tensors)
    for name, content in {"config.json": config, **dict(files)}.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def skipped_in(folder):
    return config_in(folder)["quantization_config"]["llm_int8_skip_modules"]


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        ({"_class_name": "FluxTransformer2DModel"}, ["proj_out", "single_blocks.0.proj_out"]),
        ({"model_type": "modernbert"}, ["decoder"]),
        ({"model_type": "blip-2"}, ["qformer.encoder.layer.0.attention.query"]),
        ({"model_type": "deepseek_v32"}, ["model.layers.0.self_attn.indexer.weights_proj"]),
        (LLAMA, [f"{PROJECTION}.lora_A", f"{PROJECTION}.lora_B.default", "unet.to_q.lora_down"]),
    ],
    ids=lambda each: next(iter(each.values())) if isinstance(each, dict) else "",
)
def test_layers_that_their_library_loads_only_as_floats(tmp_path, capsys, config, kept):
    source = model_of(tmp_path / "a", config, [*kept, *(f"b.{n}.fc" for n in range(12))])
    assert convert(source, tmp_path / "b", "nf4", "-q") == 0
    assert capsys.readouterr().err == ""
    assert set(quantized_in(tmp_path / "b")) == {f"b.{n}.fc.weight" for n in range(12)}
    assert set(kept) <= set(skipped_in(tmp_path / "b"))


@pytest.mark.parametrize(
    ("config", "head"),
    [
        ({"model_type": "modernbert"}, "decoder"),
        ({"model_type": "biogpt"}, "output_projection"),
        (
            {"model_type": "vision-encoder-decoder", "decoder": {"model_type": "trocr"}},
            "output_projection",
        ),
    ],
)
def test_a_tied_head_that_has_no_tensor_is_skipped(tmp_path, config, head):
    assert convert(model_of(tmp_path / "a", config), tmp_path / "b", "nf4") == 0
    assert head in skipped_in(tmp_path / "b")


def test_gpt2_as_a_decoder_is_transposed(tmp_path):
    config = {"model_type": "vision-encoder-decoder", "decoder": {"model_type": "gpt2"}}
    convert(model_of(tmp_path / "a", config, ["decoder.h.0.attn.c_attn"]), tmp_path / "b", "nf4")
    assert [each.shape for each in load_checkpoint(tmp_path / "b").values()] == [(64, 8)]


def test_the_output_of_pytorchs_own_attention_stays(tmp_path):
    fused = {"attn.in_proj_weight": random_floats((24, 64))}
    source = model_of(tmp_path / "a", LLAMA, ["attn.out_proj", "self_attn.out_proj"], others=fused)
    assert convert(source, tmp_path / "b", "nf4") == 0
    assert quantized_in(tmp_path / "b") == ["self_attn.out_proj.weight"]


EXPERTS = [PROJECTION, *(f"model.layers.0.mlp.experts.{n}.w1" for n in range(3))]
STACKED = {"model.layers.0.mlp.experts.down_proj": random_floats((3, 8, 64))}


@pytest.mark.parametrize(
    ("model", "options", "warning"),
    [
        ({"config": {"model_type": "falcon"}}, [], "not plain nn.Linear. For transformers, pass"),
        (
            {"layers": EXPERTS},
            [],
            "5 cannot load quantized experts. For it, add --keep '*.experts.*'",
        ),
        ({"others": STACKED}, [], "75% of the layers' weights stay as they are"),
        ({"others": STACKED}, [], "add --include 'model.layers.*.mlp.experts.down_proj'"),
        (
            {"config": {"model_type": "vit"}, "layers": "ab"},
            ["--keep", "a"],
            "miss those of --keep",
        ),
        (
            {"config": {"model_type": "blip-2"}, "layers": ["qformer.a"]},
            ["--include", "*"],
            "qformer.a",
        ),
        (
            {"files": {"onnx/model.onnx": 0, "aux_model.pt": 0}},
            [],
            "aux_model.pt, onnx. Copy those that",
        ),
    ],
)
def test_it_says_what_is_wrong_and_the_cure(tmp_path, capsys, model, options, warning):
    source = model_of(tmp_path / "a", **{"config": LLAMA} | model)
    assert convert(source, tmp_path / "b", "nf4", "-q", *options) == 0
    assert warning in capsys.readouterr().err


def test_the_cures_work(tmp_path, capsys):
    source = model_of(tmp_path / "a", LLAMA, EXPERTS)
    assert convert(source, tmp_path / "b", "nf4", "-q", "--keep", "*.experts.*") == 0
    assert capsys.readouterr().err == ""
    assert [each for each in skipped_in(tmp_path / "b") if each.startswith("model.")] == [
        "model.layers.0.mlp.experts"
    ]
    source, pattern = model_of(tmp_path / "c", LLAMA, others=STACKED), "*.experts.down_proj"
    assert convert(source, tmp_path / "d", "nf4", "--include", pattern) == 0
    assert quantized_in(tmp_path / "d") == [*STACKED, f"{PROJECTION}.weight"]


def test_names_are_not_taken_for_regular_expressions(tmp_path):
    source = model_of(tmp_path / "a", LLAMA, ["a(.norm", "b[.fc"])
    assert convert(source, tmp_path / "b", "nf4") == 0
    assert quantized_in(tmp_path / "b") == ["b[.fc.weight"]


def test_whatever_a_copied_file_names_goes_along(tmp_path, capsys):
    carried = {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
        "1_Pooling/config.json": {},
        "2_Dense/model.safetensors": 0,
        "qformer_tokenizer/vocab.txt": 0,
        "voices.json": {"first": {"prompt": "voices/first.npy"}, "up": "../key", "dot": ".env"},
        "voices/first.npy": 0,
        "adapter_config.json": {},
        "adapter_model.safetensors": 0,
    }
    others = {".env": 0, "../key": 0, "model.fp16.safetensors": 0, "tf_model.h5": 0}
    config = LLAMA | {"transformers_weights": "model.safetensors"}
    source = model_of(tmp_path / "a", config, files=carried | others)
    (source / "3_Normalize").mkdir()
    for _ in ("new", "again"):
        assert convert(source, tmp_path / "b", "nf4", "-q", "--overwrite") == 0
        assert (tmp_path / "b" / "3_Normalize").is_dir()
    assert capsys.readouterr().err == ""
    assert files_in(tmp_path / "b") == {*carried, "config.json", "model.safetensors"}
    assert "transformers_weights" not in config_in(tmp_path / "b")


def test_a_folder_that_is_a_link_out_of_the_model_is_not_copied(tmp_path, capsys):
    source = model_of(tmp_path / "a", LLAMA, files={"../private/keys.json": 0})
    (source / "notes").symlink_to(tmp_path / "private")
    assert convert(source, tmp_path / "b", "nf4", "-q") == 0
    assert "notes is left out: it is a link out of the model" in capsys.readouterr().err
    assert files_in(tmp_path / "b") == {"config.json", "model.safetensors"}


def test_a_variant_keeps_its_config_and_any_other_file_says_that_it_does_not(tmp_path, capsys):
    for name in ("model.fp16.safetensors", "other.safetensors"):
        source = model_of(tmp_path / "a", LLAMA, file=name, files={"tokenizer.json": {}})
        assert convert(source / name, tmp_path / name[:5], "nf4", "-q") == 0
    assert files_in(tmp_path / "model") == {"config.json", "model.safetensors", "tokenizer.json"}
    assert "lm_head" in skipped_in(tmp_path / "model")
    assert capsys.readouterr().err.count("config.json and the tokenizer are left out") == 1


def test_an_adapter_may_be_cast_but_not_quantized(tmp_path, capsys):
    files, name = {"adapter_config.json": {}}, "adapter_model.safetensors"
    source = model_of(tmp_path / "a", None, [f"{PROJECTION}.lora_A"], name, files=files)
    (source / "adapter_model.bin").write_text("the same")
    assert convert(source, tmp_path / "b", "nf4") == 1
    assert "Convert its base model" in capsys.readouterr().err
    assert convert(source, tmp_path / "b", "float16") == 0
    assert files_in(tmp_path / "b") == {name, *files}
    assert [each.dtype for each in load_checkpoint(tmp_path / "b").values()] == [FLOAT16]


@pytest.mark.parametrize("to", ["nf4", "bfloat16"])
def test_codes_that_have_lost_their_state_are_refused(tmp_path, capsys, to):
    tensors = {"a.weight": quantize(random_floats((8, 64))), "b.weight": np.ones((256, 1), "uint8")}
    assert convert(model_of(tmp_path / "a", LLAMA, [], others=tensors), tmp_path / "b", to) == 1
    assert "b.weight: these are 4-bit codes whose scales" in capsys.readouterr().err
