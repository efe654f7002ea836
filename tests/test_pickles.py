"""What a release has pickled loads in every later one. Pickles name private modules and members."""

import operator
import pickle

import pytest

import cukern
from cukern import testing
from tests.support import FIXTURES, assert_same_array, assert_same_bits, stored_tensors

PICKLES = pickle.loads((FIXTURES / "pickles_v1.pickle").read_bytes())
LAYERS = FIXTURES / "bitsandbytes_layers.safetensors"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # where the pickled paths start
    return lambda name: pickle.loads(PICKLES[name])


def test_functions_and_classes(load):
    names = [name for name in PICKLES if name.startswith("cukern.")]
    assert {"cukern.attention", "cukern.fit_size", "cukern.reference.quantize"} < set(names)
    for name in names:
        assert load(name) is operator.attrgetter(name.removeprefix("cukern."))(cukern)


@pytest.mark.parametrize("format", ["nf4", "fp4", "dynamic8", "int8"])
def test_quantized_arrays(load, format):
    q, values = load(f"array {format}"), load(f"values {format}")
    assert q.format == format
    assert_same_bits(cukern.dequantize(q), values)
    assert_same_bits(cukern.dequantize(q[1:]), values[1:])


def test_loaded_arrays_save_as_their_file_had_them(load, tmp_path):
    names = ("stored_as_bfloat16", "int8")
    cukern.save_checkpoint(tmp_path, {f"{name}.weight": load(f"loaded {name}") for name in names})
    saved = stored_tensors(tmp_path)
    assert {f"{name}.weight" for name in names} < saved.keys()
    assert saved == {name: each for name, each in stored_tensors(LAYERS).items() if name in saved}


@pytest.mark.parametrize("name", ["layer", "reference layer"])
def test_layers(load, name):
    layer, weight, x = load(name), load("array nf4"), load("values int8")
    assert_same_array(layer.weight, weight)
    assert_same_bits(layer(x), cukern.QuantizedLinear(weight, load("bias"))(x))


def test_checkpoints_and_bundles(load):
    assert list(load("checkpoint")) == list(cukern.load_checkpoint(LAYERS))
    assert load("bundle").select("fill", 90).arch == "sm_90"


def test_kernels(load):
    assert list(load("kernel in a file").resources("sm_90")) == ["fill<float>", "fill<bf16>"]
    assert list(load("kernel in a string").resources("sm_90")) == ["put"]


def test_samples(load):
    assert load("sample") == testing.Sample((2, 3), "f2", layout="offset", values="wide", seed=5)
    assert load("output") == testing.Output((2, 3), "float32")
    expected = testing.QuantizedSample((2, 64), "bfloat16", nested=True)
    assert_same_array(load("quantized sample").make(), expected.make())


@pytest.mark.gpu
def test_on_a_gpu(cupy, load):
    assert_same_bits(cukern.dequantize(load("gpu array")), load("values nf4"))
    out = cupy.empty(1, "int32")
    load("kernel in a string")(None, out, 21, grid=1, block=1)
    assert out.get() == 42
