import re
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import cukern
from cukern.cli import demo, main
from cukern.errors import DeviceError
from cukern.runtime import emulated
from tests.support import FIXTURES

LAYERS = str(FIXTURES / "bitsandbytes_layers.safetensors")
OPS = (
    "rms_norm",
    "add_rms_norm",
    "layer_norm",
    "softmax",
    "activate",
    "scale_add",
    "segment_mean",
    "embedding",
    "top_k",
    "route",
    "sample",
    "patch_layout",
    "patchify",
    "quantize",
    "rotary",
    "gated_activation",
    "attention",
    "linear",
    "join_rows",
    "dequantize",
    "QuantizedLinear",
)


def no_gpu():
    raise DeviceError("no usable GPU")


def test_without_a_gpu_it_emulates_and_prints_no_speed(monkeypatch, capsys):
    monkeypatch.setattr(demo, "count_gpus", no_gpu)
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "run in the emulator" in printed
    assert all(re.search(rf"\n{op} .*(same bits|1 ulp|error 0.\d+%)\n", printed) for op in OPS)

    monkeypatch.setattr("cukern.runtime.emulated.run", lambda *arguments: None)
    assert main(["demo"]) == 1
    assert re.search(r"patch_layout .* WRONG", capsys.readouterr().out)


def test_without_a_host_compiler_it_compiles_and_runs_the_references(monkeypatch, capsys):
    monkeypatch.setattr(demo, "count_gpus", no_gpu)
    monkeypatch.setenv("CXX", "no-such-compiler")
    emulated._program.cache_clear()
    monkeypatch.setattr(demo, "BUILT_IN", [k for k in demo.BUILT_IN if k.name == "rms_norm"])
    assert main(["demo", LAYERS]) == 0
    printed = capsys.readouterr().out
    assert "No kernel will run on a GPU: no usable GPU" in printed
    assert "apt install g++" in printed
    assert re.search(r"rms_norm<.*> +\d+ registers", printed)
    assert "(2, 33, 128) experts.weight" in printed
    assert all(re.search(rf"  {op} .* -> ", printed) for op in OPS)


def test_without_cupy_it_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "pip install '.[cuda13]'" in printed
    assert all(re.search(rf"  {op} .* -> ", printed) for op in OPS)


def test_a_file_that_is_of_no_use(tmp_path, capsys):
    save_file({"w": np.ones(2)}, tmp_path / "plain")
    assert main(["demo", str(tmp_path / "plain")]) == 1
    assert "none of its 1 tensors is a quantized layer" in capsys.readouterr().err
    assert main(["demo", str(tmp_path / "absent")]) == 1
    assert "no such file" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_the_gpu_it_checks_and_times(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_GPU_ROWS", 256)
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert all(re.search(rf"\n{op} .*(same bits|1 ulp|error 0).* us +\d+%", printed) for op in OPS)

    right = cukern.reference.patch_layout
    monkeypatch.setattr("cukern.ops.patch_layout._OP._reference", lambda given: -right(given["x"]))
    assert main(["demo"]) == 1
    assert re.search(r"patch_layout .* WRONG", capsys.readouterr().out)
