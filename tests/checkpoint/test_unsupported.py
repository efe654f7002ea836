"""What cukern cannot decode is listed by name, and refused when it is looked up or converted."""

import json
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cukern import load_checkpoint, save_checkpoint
from cukern.cli import main
from cukern.errors import CheckpointError
from cukern.values import E4M3, FLOAT8S, FLOAT16, FLOAT32, INT8, INT32, UINT8
from tests.support import FIXTURES, producers
from tests.support.producers import CASES, LAYER, WEIGHT, compressed

ONE = np.ones(1, FLOAT32)
GROUPS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
THREE_BITS = {".qweight": np.zeros((3, 32), INT32), ".qzeros": np.zeros((1, 3), INT32)}
THREE_BITS |= {".scales": np.ones((1, 32), FLOAT16), ".g_idx": np.zeros(32, INT32)}
MLX = {".qweight": None, ".qzeros": None, ".weight": np.zeros((24, 12), np.uint32)}


def assert_only_lookups_fail(path, name, cause, capsys, sound="model.norm.weight", device="cpu"):
    loaded = load_checkpoint(path, device=device)
    assert name in list(loaded)
    assert loaded[sound] is not None
    for look_up in (lambda: loaded[name], lambda: save_checkpoint(path.parent / "new", loaded)):
        with pytest.raises(CheckpointError, match=rf"\.(safetensors|gguf): {name}: .*{cause}"):
            look_up()
    assert main(["inspect", str(path), "--json"]) == 0
    listed = {each["name"]: each for each in json.loads(capsys.readouterr().out)["tensors"]}
    assert listed[name]["format"] == "undecodable"
    assert main(["inspect", str(path)]) == 0
    assert listed[name]["error"] in capsys.readouterr().out
    assert "cannot be decoded" in loaded._repr_html_()
    assert main(["convert", str(path), str(path.parent / "new"), "--to", "bfloat16"]) == 1
    assert listed[name]["error"] in capsys.readouterr().err
    assert not (path.parent / "new").exists()


@pytest.mark.parametrize(
    ("case", "tensors", "settings", "cause"),
    [
        ("gptq v1", THREE_BITS, {"bits": 3}, "3-bit GPTQ"),
        ("gptq v1", {}, {"checkpoint_format": "bitblas"}, "checkpoint_format bitblas"),
        ("gptq v1", {}, {"is_marlin_format": True}, "marlin"),
        ("gptq v1", {".qweight": np.zeros((20, 16), np.int16)}, {}, "packed in int16"),
        ("gptq v1", {}, {"quant_method": "auto-round"}, "quantized by auto-round"),
        ("awq", {}, {"version": "gemv"}, "gemv packing"),
        ("awq", {}, {"format": "gemv_fast"}, "gemv_fast packing"),
        ("awq", {}, {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {}, {"bits": 8}, "8-bit AWQ"),
        ("awq", {".qweight": np.zeros((24, 12), INT32)}, {}, "not 4-bit AWQ in the GEMM packing"),
        ("awq", MLX, {"quant_method": "MLX"}, "quantized by MLX"),
        ("packed", {}, {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("packed", {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (
            "packed, 8 bits, zero points",
            {},
            compressed(GROUPS | {"num_bits": 7, "group_size": 64, "symmetric": False}),
            "7-bit",
        ),
        ("packed", {}, compressed(GROUPS, GROUPS | {"group_size": 40}), "2 of its config_groups"),
        ("packed", {}, compressed(GROUPS | {"symmetric": False}), "none of its config_groups"),
        ("packed", {".scale_packed": ONE}, {}, "marlin-24"),
        ("compressed fp8 by row", {".weight": np.zeros((40, 144), INT8)}, {}, "int-quantized"),
        ("compressed fp8 by row", {".weight_zero_point": ONE}, {}, "weight_zero_point"),
        ("block fp8", {}, {"weight_block_size": None}, "no block sizes"),
        ("block fp8", {}, {"weight_block_size": [128, 128]}, "no block sizes"),
        (
            "block fp8",
            {".weight_scale_inv": np.ones((2, 18), FLOAT32)},
            {"weight_block_size": [32, 8]},
            "fewer than 32",
        ),
        ("block fp8", {".weight": np.zeros((40, 144), FLOAT8S["E5M2"])}, {}, "float8_e5m2"),
        ("block fp8", {".weight": np.zeros((2, 40, 144), E4M3)}, {}, "3 axes"),
        ("block fp8", {".weight_scale_inv": None, ".scale_weight": ONE}, {}, "scale_weight"),
        ("block fp8", {".weight_scale_inv": None}, {}, "without their scales"),
        ("modelopt nvfp4", {".weight_scale": None}, {}, "without their scales"),
        ("modelopt nvfp4", {".pre_quant_scale": ONE}, {}, "pre_quant_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layer(tmp_path, capsys, case, tensors, settings, cause):
    folder = CASES[case]().changed(tensors, **settings).write(tmp_path / "model")
    assert_only_lookups_fail(folder, WEIGHT, cause, capsys)


@pytest.mark.parametrize("case", ["gptq v1", "awq", "packed", "modelopt nvfp4"])
def test_a_layer_that_means_nothing_without_its_config(tmp_path, capsys, device, case):
    folder = CASES[case]()._replace(settings=None).write(tmp_path / "model")
    assert_only_lookups_fail(folder, WEIGHT, "no quantization_config", capsys, device=device)


def test_the_tensors_of_another_method_keep_their_own_names(tmp_path, capsys):
    stored = producers.Stored({".W_q": np.zeros((4, 4), UINT8)}, None, None)
    assert_only_lookups_fail(stored.write(tmp_path / "model"), f"{LAYER}.W_q", "HQQ", capsys)


def test_stacked_fp8_experts(tmp_path, capsys):
    tensors = {".down": np.zeros((2, 4, 4), E4M3), ".down_scale_inv": np.ones((2, 1, 1), FLOAT32)}
    folder = producers.Stored(tensors, {"quant_method": "fp8"}, None).write(tmp_path / "model")
    assert_only_lookups_fail(folder, f"{LAYER}.down", "scaled FP8", capsys)


def test_kinds_of_bitsandbytes_that_cukern_lacks(tmp_path, capsys):
    tensors, state = (
        load_file(FIXTURES / "bitsandbytes_layers.safetensors"),
        "experts.weight.quant_state",
    )
    changes = {
        ("int8.weight", "col_turing"): tensors | {"int8.weight_format": np.array(2, UINT8)},
        ("experts.weight", "af4"): {
            n.replace(f"{state}.bitsandbytes__nf4", f"{state}.bitsandbytes__af4"): t
            for n, t in tensors.items()
        },
    }
    for (name, cause), changed in changes.items():
        save_file(changed, file := tmp_path / "x.safetensors")
        assert_only_lookups_fail(file, name, cause, capsys, sound="norm.weight")


def test_a_dtype_that_numpy_lacks(tmp_path, capsys):
    header = {
        "a": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]},
        "b.c": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]},
        "d": {"dtype": "U8", "shape": [1], "data_offsets": [4, 5]},
    }
    text = json.dumps(header).encode()
    (file := tmp_path / "x.safetensors").write_bytes(
        struct.pack("<Q", len(text)) + text + b"\0\0\0\7\6"
    )
    assert_only_lookups_fail(file, "a", "dtype F4", capsys, sound="b.c")
    assert [load_checkpoint(file)[name].tolist() for name in ("b.c", "d")] == [[7], [6]]


def test_a_gguf_type(tmp_path, capsys):
    pytest.importorskip("gguf")
    tensors = {"a.weight": ("IQ2_XS", np.zeros((3, 74), UINT8)), "b": ONE}
    file = producers.write_gguf(tmp_path / "x.gguf", tensors)
    assert_only_lookups_fail(file, "a.weight", "IQ2_XS", capsys, sound="b")


def test_floats_under_a_transform_are_not_converted(tmp_path, capsys):
    settings = compressed() | {"transform_config": {"config_groups": {}}}
    producers.Stored({".weight": np.ones((8, 64), FLOAT16)}, settings, None).write(tmp_path / "a")
    assert main(["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--to", "nf4"]) == 1
    assert "transform_config" in capsys.readouterr().err
