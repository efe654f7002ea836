"""`cukern convert` and `cukern inspect`, on the formats that cukern only reads."""

import json

import numpy as np
import pytest

from cukern import dequantize, load_checkpoint, quantize, save_checkpoint
from cukern.cli import main
from cukern.testing.data import random_floats, random_quantized
from cukern.values import BFLOAT16, E4M3, FLOAT16, FLOAT32
from tests.checkpoint.test_convert import config_in, convert
from tests.support import assert_same_array, assert_same_bits, producers
from tests.support.producers import CASES, WEIGHT


def assert_is_nf4_of(q, values):
    assert_same_bits(dequantize(q, dtype=FLOAT32), dequantize(quantize(values)))


@pytest.mark.parametrize("case", CASES)
def test_to_floats_and_to_nf4_with_a_true_config(tmp_path, capsys, device, case):
    source = (stored := CASES[case]()).write(tmp_path / "source", dtype="float16")
    assert main(["inspect", str(source), "--json"]) == 0
    listed = {each["name"]: each for each in json.loads(capsys.readouterr().out)["tensors"]}
    assert listed[WEIGHT]["shape"] == list(stored.values.shape)

    assert convert(source, tmp_path / "floats", "bfloat16", device=device) == 0
    assert ("scales of activations" in capsys.readouterr().err) == (
        ".input_scale" in stored.tensors
    )
    floats = load_checkpoint(tmp_path / "floats")
    assert list(floats) == [WEIGHT, "model.norm.weight"]
    assert_same_bits(floats[WEIGHT], stored.values.astype(BFLOAT16))
    assert config_in(tmp_path / "floats") == {"model_type": "llama", "dtype": "bfloat16"}

    assert convert(source, tmp_path / "nf4", "nf4", device=device) == 0
    assert_is_nf4_of(q := load_checkpoint(tmp_path / "nf4")[WEIGHT], stored.values)
    settings = config_in(tmp_path / "nf4")["quantization_config"]
    assert (q.dtype, settings["quant_method"]) == (FLOAT16, "bitsandbytes")


def test_no_trace_of_the_old_settings_goes_along(tmp_path):
    stored = producers.gptq()
    text = {"hidden_size": 8, "quantization_config": stored.settings}
    source = stored.write(tmp_path / "source", text_config=text, compression_config={})
    for name in ("quantize_config.json", "hf_quant_config.json", "tokenizer.json"):
        (source / name).write_text("{}")
    new = tmp_path / "new"
    assert convert(source, new, "float16") == 0
    assert sorted(p.name for p in new.iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    assert config_in(new) == {"model_type": "llama", "text_config": {"hidden_size": 8}}


def test_gpt_oss_experts_become_floats_as_transformers_holds_them(tmp_path):
    stored, name = producers.mxfp4(3), "model.layers.0.mlp.experts.down_proj"
    source = stored.write(tmp_path / "source", name, model_type="gpt_oss")
    assert convert(source, tmp_path / "floats", "bfloat16") == 0
    assert_same_bits(load_checkpoint(tmp_path / "floats")[name], stored.values.mT.astype(BFLOAT16))
    assert (
        convert(source, tmp_path / "nf4", "nf4")
        == convert(tmp_path / "nf4", tmp_path / "back", "float16")
        == 0
    )
    assert load_checkpoint(tmp_path / "nf4")[f"{name}.weight"].shape == stored.values.shape
    assert load_checkpoint(tmp_path / "back")[name].shape == stored.values.mT.shape


def test_plain_fp8_converts_as_any_float(tmp_path, device):
    weight = random_floats((8, 64), E4M3)
    save_checkpoint(source := tmp_path / "source", {WEIGHT: weight})
    assert convert(source, tmp_path / "floats", "float16", device=device) == 0
    assert_same_bits(load_checkpoint(tmp_path / "floats")[WEIGHT], weight.astype(FLOAT16))
    assert convert(source, tmp_path / "nf4", "nf4", device=device) == 0
    assert_same_array(load_checkpoint(tmp_path / "nf4")[WEIGHT], quantize(weight.astype(BFLOAT16)))


def test_a_gguf_keeps_its_names_and_says_so(tmp_path, capsys, device):
    pytest.importorskip("gguf")
    q, name = random_quantized((4, 256), "q6_k"), "blk.0.ffn_up.weight"
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text('{"model_type": "llama"}')
    producers.write_gguf(source / "x.gguf", {name: q}, keys=[("add_block_count", [1])])
    new = tmp_path / "new"
    assert convert(source, new, "nf4", device=device) == 0
    assert "GGUF's names" in capsys.readouterr().err
    assert [path.name for path in new.iterdir()] == ["model.safetensors"]
    assert_is_nf4_of(load_checkpoint(new)[name], dequantize(q, dtype=np.float32))
    assert convert(source, tmp_path / "y.gguf", "nf4") == 1
