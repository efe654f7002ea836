import json
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cukern import QuantizedArray, load_checkpoint
from cukern.errors import CheckpointError
from cukern.values import BFLOAT16, FLOAT32
from tests.support import FIXTURES, get

LAYERS = FIXTURES / "bitsandbytes_layers.safetensors"
WEIGHT = "experts.weight"
STATE = f"{WEIGHT}.quant_state.bitsandbytes__nf4"


def test_a_layer_becomes_one_array_and_plain_tensors_stay(xp):
    loaded = load_checkpoint(str(LAYERS), device="cpu" if xp is np else "cuda:0")
    assert {name.rpartition(".")[2] for name in loaded} == {"weight", "bias"}
    q = loaded[WEIGHT]
    assert isinstance(q, QuantizedArray)
    assert (q.format, q.shape, q.dtype, q.block_size) == ("nf4", (2, 33, 128), FLOAT32, 32)
    assert isinstance(q.codes, xp.ndarray)
    assert isinstance(loaded["int8.bias"], xp.ndarray)
    assert loaded["norm.weight"].dtype == BFLOAT16
    assert get(loaded["norm.weight"]).tolist() == [0, 1, 2, 3]


def state(**change):
    fields = json.loads(load_file(LAYERS)[STATE].tobytes()) | change
    text = json.dumps({name: value for name, value in fields.items() if value is not None})
    return {STATE: np.frombuffer(text.encode(), np.uint8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"int8.SCB": None}, "int8.weight: .*int8.SCB is missing"),
        ({"int8.SCB": np.ones(5, FLOAT32)}, r"int8.weight: scales: .*\(4,\).*\(5,\)"),
        ({"int8.weight": None}, r"int8\.(SCB|weight_format): .*missing"),
        ({"int8.weight_format": np.array(2, np.uint8)}, "int8.weight: weight_format: .*col_turing"),
        ({WEIGHT: None}, f"{WEIGHT}: .*missing"),
        ({WEIGHT: np.ones((10, 1), np.uint8)}, rf"{WEIGHT}: codes: .*\(10,\)"),
        ({f"{WEIGHT}.nested_absmax": None}, f"{WEIGHT}: .*nested_absmax is missing"),
        ({f"{WEIGHT}.quant_map": np.ones(8, FLOAT32)}, f"{WEIGHT}: table: "),
        ({STATE: None}, f"{WEIGHT}.*quant_state is missing"),
        ({STATE: np.frombuffer(b"{\xff", np.uint8)}, f"{WEIGHT}: .*not JSON"),
        ({STATE: np.frombuffer(b"[1]", np.uint8)}, f"{WEIGHT}: quant_state: .*object"),
        (state(shape=[3, 33, 128]), f"{WEIGHT}: codes: "),
        (state(shape=[2**62, 2**62]), f"{WEIGHT}: product"),
        (state(shape=None), f"{WEIGHT}: quant_state: .*shape"),
        (state(blocksize=48), f"{WEIGHT}: block_size: .*48"),
        (state(dtype="float64"), f"{WEIGHT}: dtype: .*float64"),
        (state(quant_type="fp4"), f"{WEIGHT}: quant_type: .*nf4.*fp4"),
        (state(nested_offset=None), f"{WEIGHT}: nested_offset: "),
        (state(nested_blocksize=128), f"{WEIGHT}: nested_scales: "),
        (state(nested_blocksize=None), f"{WEIGHT}: nested_block_size: .*None"),
    ],
)
def test_a_broken_layer_names_the_file_and_the_tensor(tmp_path, change, message):
    tensors = {k: v for k, v in (load_file(LAYERS) | change).items() if v is not None}
    save_file(tensors, tmp_path / "broken.safetensors")
    with pytest.raises(CheckpointError, match=f"broken.safetensors: {message}"):
        load_checkpoint(tmp_path / "broken.safetensors")


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_cut_off_file(tmp_path, kept):
    (tmp_path / "cut.safetensors").write_bytes(LAYERS.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"cut\.safetensors: not a whole"):
        load_checkpoint(tmp_path / "cut.safetensors")


def test_a_dtype_that_numpy_lacks(tmp_path):
    header = json.dumps({"w": {"dtype": "F8_E8M0", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "f8.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with pytest.raises(CheckpointError, match=r"f8\.safetensors: w: .*F8_E8M0"):
        load_checkpoint(tmp_path / "f8.safetensors")


def test_bad_arguments(tmp_path):
    with pytest.raises(CheckpointError, match=r"absent: .*no such file"):
        load_checkpoint(tmp_path / "absent")
    with pytest.raises(CheckpointError, match="a folder"):
        load_checkpoint(tmp_path)
    with pytest.raises(TypeError, match=r"^path: "):
        load_checkpoint(None)
    for device in ("gpu", "cuda:", "cuda:-1", 0):
        with pytest.raises(ValueError, match=r"^device: "):
            load_checkpoint(LAYERS, device=device)
