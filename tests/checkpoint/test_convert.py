"""`cukern convert` and `cukern inspect`."""

import io
import json
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from cukern import QuantizedArray, dequantize, load_checkpoint, quantize, save_checkpoint
from cukern.checkpoint import convert as conversion
from cukern.checkpoint import layers
from cukern.checkpoint.families import Family
from cukern.cli import main
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT16, FLOAT32
from tests.support import FIXTURES, ROOT, assert_same_array, stored_tensors

LINEAR = ["model.layers.0.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj.weight"]
SHAPES = {
    "lm_head.weight": (50, 96),
    "model.embed_tokens.weight": (50, 96),
    "model.layers.0.input_layernorm.weight": (96,),
    LINEAR[0]: (130, 96),
    "model.layers.0.self_attn.q_proj.bias": (96,),
    LINEAR[1]: (96, 96),
}
TENSORS = {name: random_floats(shape, seed=i) for i, (name, shape) in enumerate(SHAPES.items())}
CONFIG = {"model_type": "llama", "dtype": "bfloat16", "name": "é"}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "source"
    save_checkpoint(folder, TENSORS, max_shard_size=30_000)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "0").write_text("{}")
    (folder / "tokenizer.json").symlink_to("../blobs/0")
    for name in ("LICENSE", "tokenizer.model", "pytorch_model.bin", "pytorch_model.bin.index.json"):
        (folder / name).write_text(name)
    return folder


def convert(source, destination, *options, device="cpu"):
    return main(["convert", str(source), str(destination), "--device", device, "--to", *options])


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def quantized_in(path):
    return [name for name, q in load_checkpoint(path).items() if isinstance(q, QuantizedArray)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["nf4"], {}),
        (["nf4", "--nested", "--block-size", "128"], {"nested": True, "block_size": 128}),
        (["fp4"], {}),
        (["int8"], {}),
    ],
)
def test_linear_layers_are_quantized_and_the_rest_goes_along(
    model, tmp_path, capsys, device, options, expected
):
    new = tmp_path / "new"
    assert convert(model, new, *options, device=device) == 0
    wanted = TENSORS | {name: quantize(TENSORS[name], options[0], **expected) for name in LINEAR}
    save_checkpoint(tmp_path / "wanted", wanted)
    assert stored_tensors(new) == stored_tensors(tmp_path / "wanted")
    carried = ["LICENSE", "config.json", "model.safetensors", "tokenizer.json", "tokenizer.model"]
    assert sorted(path.name for path in new.iterdir()) == carried
    assert not (new / "tokenizer.json").is_symlink()

    config = config_in(new)
    settings = config.pop("quantization_config")
    assert config == CONFIG
    assert (settings["load_in_8bit"], settings["load_in_4bit"]) == (
        "int8" in options,
        "int8" not in options,
    )
    assert settings["bnb_4bit_use_double_quant"] == ("--nested" in options)
    assert "lm_head" in settings["llm_int8_skip_modules"]
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert f"Converted 2 of 6 tensors on {device}" in printed.out


@pytest.mark.parametrize("to", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_back_to_floats(model, tmp_path, device, format, to):
    convert(model, tmp_path / "q", format)
    assert convert(tmp_path / "q", tmp_path / "back", to, device=device) == 0
    quantized, back = load_checkpoint(tmp_path / "q"), load_checkpoint(tmp_path / "back")
    for name, array in TENSORS.items():
        if name in LINEAR:
            array = dequantize(quantized[name], dtype=to)
        assert_same_array(back[name], array.astype(to) if "bias" in name else array)
    assert config_in(tmp_path / "back") == CONFIG | {"dtype": to}


def test_from_one_format_to_another(model, tmp_path, device):
    convert(model, tmp_path / "int8", "int8")
    assert convert(tmp_path / "int8", tmp_path / "nf4", "nf4", "--nested", device=device) == 0
    before, after = (load_checkpoint(tmp_path / each)[LINEAR[0]] for each in ("int8", "nf4"))
    assert_same_array(after.codes, quantize(dequantize(before)).codes)
    assert after.dtype == BFLOAT16
    assert convert(tmp_path / "nf4", tmp_path / "same", "nf4", "--nested", device=device) == 0
    assert stored_tensors(tmp_path / "same") == stored_tensors(tmp_path / "nf4")


def test_every_kind_of_layer_that_bitsandbytes_writes(tmp_path, device):
    source, new = FIXTURES / "bitsandbytes_layers.safetensors", tmp_path / "new.safetensors"
    assert convert(source, new, "float16", device=device) == 0
    assert list(tmp_path.iterdir()) == [new]
    for name in quantized_in(source):
        expected = dequantize(load_checkpoint(source)[name], dtype=FLOAT16)
        assert_same_array(load_checkpoint(new)[name], expected)


def test_include_and_keep(model, tmp_path, capsys):
    assert convert(model, tmp_path / "a", "nf4", "--include", "lm_head", "--keep", "*.q_proj") == 0
    assert quantized_in(tmp_path / "a") == ["lm_head.weight", LINEAR[0]]
    skipped = config_in(tmp_path / "a")["quantization_config"]["llm_int8_skip_modules"]
    assert "model.layers.0.self_attn.q_proj" in skipped
    assert "lm_head" not in skipped
    assert "transformers cannot" not in capsys.readouterr().err
    assert convert(model, tmp_path / "b", "nf4", "--include", "*embed*") == 0
    assert "transformers cannot load model.embed_tokens" in capsys.readouterr().err
    assert convert(model, tmp_path / "c", "float16", "--include", "*") == 0
    assert {each.dtype for each in load_checkpoint(tmp_path / "c").values()} == {FLOAT16}
    assert convert(tmp_path / "a", tmp_path / "d", "int8", "--keep", "lm_head") == 1
    assert "--keep: expected layers that are not quantized" in capsys.readouterr().err


def test_which_layers_are_linear():
    linear = [
        "model.layers.1.mlp.gate_proj",
        "model.layers.1.mlp.shared_expert.up_proj",
        "model.layers.1.mlp.experts.0.w1",
        "bert.encoder.layer.0.output.dense",
        "transformer_blocks.0.norm1.linear",
        "single_transformer_blocks.0.proj_out",
    ]
    kept = [
        *("wte", "transformer.wpe", "shared", "tok_embeddings", "embed_out", "pos_emb"),
        *("lm_head", "language_model.lm_head", "output", "proj_out", "score", "classifier.dense"),
        *(
            "model.layers.1.mlp.gate",
            "model.layers.1.mlp.router",
            "model.layers.1.self_attn.q_norm",
        ),
    ]
    outlines = {f"{name}.weight": np.ones((2, 2), FLOAT32) for name in linear + kept}
    outlines |= {"conv.weight": np.ones((2, 2, 3), FLOAT32), "ids.weight": np.ones((2, 2), int)}
    assert layers.choose(outlines, Family(None), "nf4", (), ()).chosen == {
        f"{name}.weight" for name in linear
    }


def test_gpt2_is_transposed_both_ways(tmp_path, device):
    x = random_floats((64, 192))
    save_checkpoint(tmp_path / "a", {"h.0.attn.c_attn.weight": x})
    (tmp_path / "a" / "config.json").write_text('{"model_type": "gpt2"}')
    convert(tmp_path / "a", tmp_path / "b", "nf4", device=device)
    convert(tmp_path / "b", tmp_path / "c", "bfloat16", device=device)
    assert_same_array(*load_checkpoint(tmp_path / "b").values(), quantize(x.T))
    assert_same_array(*load_checkpoint(tmp_path / "c").values(), dequantize(quantize(x.T)).T)


def test_a_diffusers_model_keeps_its_file_name_and_is_sharded_when_told(tmp_path):
    save_checkpoint(tmp_path / "a" / "diffusion_pytorch_model.safetensors", TENSORS)
    assert convert(tmp_path / "a", tmp_path / "b", "nf4", "--max-shard-size", "20kB") == 0
    assert (tmp_path / "b" / "diffusion_pytorch_model.safetensors.index.json").exists()
    assert quantized_in(tmp_path / "b") == LINEAR


def test_it_overwrites_only_when_asked_and_never_its_source(model, tmp_path, capsys):
    (new := tmp_path / "new").mkdir()
    assert convert(model, new, "nf4") == 0
    (new / "notes.txt").write_text("mine")
    before = stored_tensors(new)
    for destination in (new, new / "model.safetensors", new / "notes.txt", tmp_path):
        assert convert(model, destination, "int8") == 1
        assert "add --overwrite" in capsys.readouterr().err
    (tmp_path / "link").symlink_to(model)
    shard = next(model.glob("*.safetensors"))
    for destination in (model, tmp_path / "link", model / "model.safetensors", shard):
        assert convert(model, destination, "int8", "--overwrite") == 1
        assert "this is the source" in capsys.readouterr().err
    assert convert(shard, model, "int8", "--overwrite", "--include", "*") == 1
    assert "this is the source" in capsys.readouterr().err
    assert stored_tensors(new) == before

    assert convert(model, new, "int8", "--overwrite") == 0
    assert load_checkpoint(new)[LINEAR[0]].format == "int8"
    assert config_in(new)["quantization_config"]["load_in_8bit"]
    assert (new / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["vocab.txt", "config.json"])
def test_a_link_to_a_private_file_is_not_copied(model, tmp_path, capsys, name):
    (tmp_path / "key").write_text('{"token": "private"}')
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to(tmp_path / "key")
    assert convert(model, tmp_path / "new", "nf4", "-q") == 0
    assert f"{name} is left out" in capsys.readouterr().err
    assert not (tmp_path / "new" / name).exists()


def test_an_empty_tensor_cannot_ask_for_scales(tmp_path):
    save_checkpoint(tmp_path / "a", TENSORS | {"x.weight": np.empty((2**40, 0), FLOAT32)})
    assert convert(tmp_path / "a", tmp_path / "b", "int8") == 0
    assert quantized_in(tmp_path / "b") == LINEAR


def test_a_destination_that_appears_meanwhile_is_left_alone(model, tmp_path, monkeypatch):
    def intrude(*arguments, **options):
        (tmp_path / "new.safetensors").write_text("mine")
        return quantize(*arguments, **options)

    monkeypatch.setattr(conversion, "quantize", intrude)
    assert convert(model, tmp_path / "new.safetensors", "nf4") == 1
    assert (tmp_path / "new.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    ("value", "options"),
    [(np.nan, ["nf4"]), (np.inf, ["nf4", "--nested"]), (np.inf, ["int8"]), (1e5, ["float16"])],
)
def test_a_weight_that_would_not_be_finite_stops_it(tmp_path, capsys, device, value, options):
    spoilt = TENSORS[LINEAR[1]].copy()
    spoilt[-1, -1] = value
    save_checkpoint(tmp_path / "a", TENSORS | {LINEAR[1]: spoilt})
    assert convert(tmp_path / "a", tmp_path / "b", *options, device=device) == 1
    assert f"{LINEAR[1]}: it has NaN" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["int8", "--nested"], "--nested: "),
        (["float16", "--block-size", "64"], "--block-size: "),
        (["nf4", "--block-size", "48"], "block_size: "),
        (["nf4", "--keep", "absent"], "--keep: "),
        (["nf4", "--keep", "*"], "no linear layer"),
        (["nf4", "--device", "gpu"], "device: "),
    ],
)
def test_bad_options(model, tmp_path, capsys, options, message):
    assert convert(model, tmp_path / "new", *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_killed_run_leaves_no_result(model, tmp_path, name):
    code = f"""
import os, signal, sys, time
from cukern.checkpoint import convert
from cukern.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
convert.quantize = lambda *_, **__: (os.kill(os.getpid(), signal.{name}), time.sleep(9))
sys.exit(main(["convert", *sys.argv[1:], "--to", "nf4", "--device", "cpu"]))
"""
    new = tmp_path / "out" / "new"
    done = subprocess.run([sys.executable, "-c", code, model, new], cwd=ROOT, capture_output=True)
    assert abs(done.returncode) % 128 == getattr(signal, name)
    assert [path.suffix for path in new.parent.iterdir()] == [".partial"] * (name == "SIGKILL")
    assert convert(model, new, "nf4") == 0


def test_memory_does_not_grow_with_the_model(tmp_path):
    def peak(count):
        x = random_floats((512, 512))
        save_checkpoint(tmp_path / f"{count}", {f"{n}.weight": x for n in range(count)})
        tracemalloc.start()
        try:
            assert convert(tmp_path / f"{count}", tmp_path / f"{count}.safetensors", "int8") == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2) * 1.5 > peak(60)


def test_inspect(model, tmp_path, capsys):
    convert(model, tmp_path / "q", "nf4", "-q")
    assert capsys.readouterr() == ("", "")
    assert main(["inspect", str(tmp_path / "q"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [each["name"] for each in summary["tensors"]] == list(SHAPES)
    nbytes = 96 * 96 // 2 + 4 * 144 + 4 * 16
    assert summary["tensors"][-1] == {
        "name": LINEAR[1],
        "format": "nf4",
        "shape": [96, 96],
        "dtype": "bfloat16",
        "block_size": 64,
        "nested": False,
        "weights": 96 * 96,
        "bytes": nbytes,
        "bits_per_weight": 8 * nbytes / (96 * 96),
    }
    assert summary["formats"]["bfloat16"]["bits_per_weight"] == 16
    assert summary["total"]["weights"] == sum(each.size for each in TENSORS.values())
    assert main(["inspect", str(tmp_path / "q")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"{LINEAR[1]} nf4 (96, 96) 64 5.2 kB 4.56" in lines


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    save_checkpoint(tmp_path, {"\x1b[2J\n": np.ones(0, np.uint8)})
    assert main(["inspect", str(tmp_path)]) == 0
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "\\u001b[2J"}}')
    assert main(["inspect", str(tmp_path)]) == 0
    assert convert(tmp_path, tmp_path / "new", "nf4") == 1
    for printed in capsys.readouterr():
        assert "\\x1b[2J" in printed
        assert "\x1b" not in printed


def test_a_scalar_cannot_become_int8(tmp_path, capsys):
    save_checkpoint(tmp_path / "old", {"gain.weight": np.ones((), np.float32)})
    command = ["convert", str(tmp_path / "old"), str(tmp_path / "new"), "--to", "int8"]
    assert main([*command, "--include", "gain"]) == 1
    assert "at least one axis for int8" in capsys.readouterr().err


def test_names_that_the_terminal_cannot_encode(tmp_path, monkeypatch):
    save_checkpoint(tmp_path / "层", {"层.weight": np.ones((2, 64), FLOAT32)})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["inspect", str(tmp_path / "层")]) == 0
    assert convert(tmp_path / "层", tmp_path / "层4", "nf4") == 0
    assert b"\\u5c42.weight" in printed.getvalue()
    assert b"\\u5c424" in printed.getvalue()
