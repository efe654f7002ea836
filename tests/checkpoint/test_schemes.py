"""GPTQ, AWQ, compressed-tensors, FP8, NVFP4 and MXFP4, from files and back to them."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import cukern
from cukern import dequantize, load_checkpoint, save_checkpoint
from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError
from cukern.testing.data import random_bits, random_quantized
from cukern.values import BFLOAT16, E8M0, FLOAT8S, FLOAT16, FLOAT32, INT32, UINT8
from tests.support import assert_same_array, assert_same_bits, producers, put, stored_tensors
from tests.support.producers import CASES, LAYER, WEIGHT

every_case = pytest.mark.parametrize("case", CASES)


def assert_decodes(q, values):
    assert_same_bits(dequantize(q, dtype=FLOAT32), values)


@every_case
def test_it_loads_and_saves_back(tmp_path, xp, device, case):
    stored = CASES[case]()
    loaded = load_checkpoint(source := stored.write(tmp_path / "source"), device=device)
    assert set(loaded) - {f"{LAYER}.input_scale"} == {WEIGHT, "model.norm.weight"}
    q = loaded[WEIGHT]
    assert isinstance(q.codes, xp.ndarray)
    assert_decodes(q, stored.values)
    assert q.nbytes <= 1.15 * sum(each.nbytes for each in stored.tensors.values())
    assert (q.parts.get("groups") is not None) == ("shuffled" in case)

    tensors = pickle.loads(pickle.dumps(dict(loaded)))
    save_checkpoint(copy := tmp_path / "copy", tensors, max_shard_size=100)
    assert stored_tensors(copy) == stored_tensors(source)
    assert_same_array(load_checkpoint(copy)[WEIGHT], q)  # with no config.json
    assert dict(load_checkpoint(copy).metadata) == {"format": "pt"}


def test_gptq_v1_by_hand(tmp_path):
    """Row 0's zero point is 0, so its field is 15, and it has borrowed from row 1's 3."""
    tensors = {
        ".qweight": np.full((1, 8), 0x76543210, INT32),
        ".qzeros": np.array([[0x7777771F]], INT32),
        ".scales": np.full((1, 8), 0.5, FLOAT16),
    }
    folder = producers.Stored(tensors, {"quant_method": "gptq"}, None).write(tmp_path)
    values = dequantize(load_checkpoint(folder)[WEIGHT])
    assert values.dtype == FLOAT16
    assert (2 * values[:3]).tolist() == [[*range(8)], [*range(-3, 5)], [*range(-8, 0)]]


def test_awq_by_hand(tmp_path):
    tensors = {
        ".qweight": np.full((8, 1), 0x76543210, INT32),
        ".qzeros": np.array([[0x10]], INT32),
        ".scales": np.ones((1, 8), FLOAT16),
    }
    folder = producers.Stored(tensors, {"quant_method": "awq"}, None).write(tmp_path)
    assert dequantize(load_checkpoint(folder)[WEIGHT])[:, 0].tolist() == [0, 4, 0, 5, 2, 6, 3, 7]


def test_opening_reads_no_weights(tmp_path, monkeypatch):
    read, original = [], Stored.read
    monkeypatch.setattr(
        Stored, "read", lambda tensor: read.append(tensor.nbytes) or original(tensor)
    )
    for number, make in enumerate(CASES.values()):
        repr(load_checkpoint(make().write(tmp_path / str(number))))
    assert set(read) == {16}, "each weight_shape"


@pytest.mark.parametrize(
    ("case", "file", "content"),
    [
        ("gptq v1", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("gptq v2, shuffled", "quantize_config.json", {"bits": 4, "format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("modelopt nvfp4", "config.json", {"quantization_config": {"quant_algo": "NVFP4"}}),
        ("awq", "config.json", {"text_config": {"quantization_config": producers.awq().settings}}),
        ("compressed mxfp4", "config.json", {"compression_config": producers.compressed()}),
    ],
)
def test_settings_in_other_places_and_a_file_of_any_name(tmp_path, case, file, content):
    (stored := CASES[case]())._replace(settings=None).write(tmp_path)
    (tmp_path / file).write_text(json.dumps(content), "utf-8-sig")
    assert_decodes(load_checkpoint(tmp_path)[WEIGHT], stored.values)
    renamed = (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit.safetensors")
    assert_decodes(load_checkpoint(renamed)[WEIGHT], stored.values)


def test_layers_of_every_scheme_share_a_file_whatever_the_config_beside_it(tmp_path):
    stored = {f"{number}.weight": make() for number, make in enumerate(CASES.values())}
    layers = {n: load_checkpoint(each.write(tmp_path / n))[WEIGHT] for n, each in stored.items()}
    save_checkpoint(folder := tmp_path / "0.weight", layers)
    for name, q in load_checkpoint(folder).items():
        assert_decodes(q, stored[name].values)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        settings = json.loads(file.metadata()["cukern.quantization_config.0.weight"])
    assert settings == {"quant_method": "gptq", "checkpoint_format": "gptq", "group_size": 32}


@every_case
def test_rows_save_too(tmp_path, case):
    stored = CASES[case]()
    q = load_checkpoint(stored.write(tmp_path / "source"))[WEIGHT]
    save_checkpoint(tmp_path / "rows", {WEIGHT: cukern.join_rows([q[1:], q[:1]])})
    assert_decodes(load_checkpoint(tmp_path / "rows")[WEIGHT], np.roll(stored.values, -1, axis=0))


@pytest.mark.parametrize("case", ["gptq v1", "awq", "block fp8"])
def test_a_layer_that_was_changed_saves_as_it_is_now(tmp_path, case):
    q = load_checkpoint(CASES[case]().write(tmp_path / "source"))[WEIGHT]
    q = dataclasses.replace(q, scales=q.scales[::-1] * 2, other_parts=None)
    q.scales[-1] = 5
    save_checkpoint(tmp_path / "new", {WEIGHT: q})
    assert_decodes(load_checkpoint(tmp_path / "new")[WEIGHT], dequantize(q, dtype=FLOAT32))


def test_a_layers_weight_saves_as_its_file_had_it(tmp_path, device):
    source = producers.awq().write(tmp_path / "source")
    tensors = dict(load_checkpoint(source, device=device))
    save_checkpoint(
        tmp_path / "new", tensors | {WEIGHT: cukern.QuantizedLinear(tensors[WEIGHT]).weight}
    )
    assert stored_tensors(tmp_path / "new") == stored_tensors(source)


def with_part(format, shape=(8, 64), **parts):
    q = random_quantized(shape, format)
    return q.with_parts({"codes": q.codes, "scales": q.scales} | parts)


@pytest.mark.parametrize(
    ("name", "q", "message"),
    [
        ("a.weight", random_quantized((2, 32), "q4_0"), "does not write GGUF"),
        ("a", random_quantized((2, 32), "fp8"), "name: .*weight"),
        ("a.weight", random_quantized((2, 2, 32), "fp8"), "shape: .*matrix"),
        (
            "a.weight",
            with_part("int4_grouped", zeros=np.full(8, 16, UINT8)),
            "zeros: .*4 bits, got 16",
        ),
        (
            "a.weight",
            with_part("int4_grouped", groups=np.ones(64, np.uint16)),
            "g_idx: .*0 to 0, got 1",
        ),
        (
            "a.weight",
            with_part("nvfp4", divisors=np.arange(8, dtype=FLOAT32)),
            "divisors: .*8 different",
        ),
        ("a.weight", with_part("nvfp4"), "parts: "),
    ],
)
def test_what_no_file_can_hold_is_refused(tmp_path, name, q, message):
    with pytest.raises(ValueError, match=message):
        save_checkpoint(tmp_path / "new", {name: q})
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("case", "tensors", "message"),
    [
        ("gptq v1", {".scales": None}, "tensor scales is missing"),
        ("gptq v1", {".g_idx": np.zeros(72, INT32)}, r"g_idx: .*\(80,\)"),
        ("gptq v1", {".qweight": np.zeros((10, 8), INT32)}, r"qweight: .*\(10, 16\)"),
        ("gptq v1", {".qweight": np.zeros((0, 16), INT32)}, "qweight: .*not empty"),
        ("gptq with no g_idx", {".qweight": np.zeros((5, 16), INT32)}, "group_size: .*got 32"),
        ("awq", {".qzeros": np.zeros((2, 3), INT32)}, r"qzeros: .*\(3, 3\)"),
        ("packed", {".weight_shape": np.array([13, 2**62])}, "weight_shape: "),
        ("packed", {".weight_shape": np.array([-13, 96])}, "weight_shape: "),
        ("compressed nvfp4", {".weight_global_scale": None}, "weight_global_scale is missing"),
        (
            "modelopt nvfp4",
            {".weight_scale_2": np.ones(5, FLOAT32)},
            "weight_scale_2: .*one number",
        ),
        (
            "compressed mxfp4",
            {".weight_scale": np.zeros((6, 2), UINT8)},
            r"weight_scale: .*\(6, 3\)",
        ),
        ("gpt-oss", {"_blocks": np.zeros((0, 2**30, 16), UINT8)}, "_blocks: .*not empty"),
        ("gpt-oss", {"_scales": None}, "_scales is missing"),
    ],
)
def test_a_broken_layer_names_the_file_and_the_tensor(tmp_path, case, tensors, message):
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: {WEIGHT}: .*{message}"):
        load_checkpoint(CASES[case]().changed(tensors).write(tmp_path))


@pytest.mark.parametrize("index", [-1, 3, 65536, -(2**31)])
def test_a_g_idx_out_of_range_is_refused_when_it_is_read(tmp_path, device, index):
    (stored := producers.gptq()).tensors[".g_idx"][7] = index
    loaded = load_checkpoint(stored.write(tmp_path), device=device)
    with pytest.raises(
        CheckpointError, match=f"safetensors: {WEIGHT}: g_idx: .*0 to 2, got {index}"
    ):
        loaded[WEIGHT]


def test_plain_8_bit_floats_load_beside_nf4_and_save(tmp_path, xp, device):
    dtypes = {**FLOAT8S, "E8M0": E8M0}
    tensors = {f"t5.{name}.weight": random_bits((3, 256), dtype) for name, dtype in dtypes.items()}
    tensors["flux.weight"] = random_quantized((4, 64), "nf4")
    save_checkpoint(tmp_path / "a", tensors)
    stored = stored_tensors(tmp_path / "a")
    assert [stored[f"t5.{name}.weight"]["dtype"] for name in dtypes] == [f"F8_{n}" for n in dtypes]
    loaded = load_checkpoint(tmp_path / "a", device=device)
    for name, value in tensors.items():
        assert_same_array(loaded[name], value)
    save_checkpoint(
        tmp_path / "b", {**loaded, "new": put(xp, tensors["t5.E4M3.weight"].T.copy()).T}
    )
    assert stored_tensors(tmp_path / "b") == stored | {"new": stored["t5.E4M3.weight"]}


def test_plain_tensors_whose_names_only_resemble_a_layers_stay_plain(tmp_path):
    names = [
        "a.scales",
        "b.scale_weight",
        "c.input_scale",
        "num_blocks",
        "num_scales",
        "d.pre_quant_scale",
    ]
    save_file(dict.fromkeys(names, np.ones(2, BFLOAT16)), tmp_path / "model.safetensors")
    assert list(dict(load_checkpoint(tmp_path))) == sorted(names)
    tensors = {
        "clip.projection": np.ones(2, FLOAT8S["E4M3"]),
        "clip.logit_scale": np.ones(1, FLOAT32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert list(dict(load_checkpoint(tmp_path))) == sorted(tensors)
