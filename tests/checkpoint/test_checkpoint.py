import json
import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cukern import QuantizedArray, load_checkpoint, save_checkpoint
from cukern.checkpoint import files, pinned
from cukern.errors import CheckpointError
from cukern.testing.data import random_floats, random_quantized
from cukern.values import BFLOAT16, FLOAT32
from tests.support import FIXTURES, assert_same_array, get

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
        (state(blocksize=16), f"{WEIGHT}: block_size: .*16"),
        (state(dtype=[["a", "f4"]]), f"{WEIGHT}: dtype: "),
        (state(padding=" " * 2**16), f"{WEIGHT}: quant_state: .*65536 bytes"),
        (state(nested_offset=float("nan")), f"{WEIGHT}: nested_offset: "),
        ({"a.weight.quant_state.other.nf4": np.ones(1, np.uint8)}, "a.weight.quant_state.other"),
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


def shard(folder, stem="model", change=None):
    """The fixture's tensors dealt out to three shards, so that no layer is whole in one."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = load_file(LAYERS)
    homes = {
        n: f"{stem}-0000{i % 3 + 1}-of-00003.safetensors" for i, n in enumerate(sorted(tensors))
    }
    for file in set(homes.values()):
        save_file({name: t for name, t in tensors.items() if homes[name] == file}, folder / file)
    index = folder / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes | (change or {})}))
    return index


def assert_is_the_fixture(loaded):
    expected = load_checkpoint(LAYERS)
    assert list(loaded) == list(expected)
    for name, value in loaded.items():
        assert_same_array(value, expected[name])


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model", "adapter"])
def test_shards_by_their_folder_index_or_name(tmp_path, device, stem):
    index = shard(tmp_path / "a b" / "é[1]", stem)
    for path in (index, index.parent, index.with_name(f"{stem}.safetensors")):
        assert_is_the_fixture(load_checkpoint(path, device=device))


@pytest.mark.parametrize("name", ["model.safetensors", "model.fp16.safetensors"])
def test_a_folder_with_one_file(tmp_path, name):
    shutil.copy(LAYERS, tmp_path / name)
    (tmp_path / "pytorch_model.bin").write_bytes(b"not opened")
    assert_is_the_fixture(load_checkpoint(tmp_path))


def test_the_links_of_the_hub_cache(tmp_path):
    snapshot = shard(tmp_path / "snapshots" / "abc").parent
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_is_the_fixture(load_checkpoint(snapshot))
    assert_is_the_fixture(load_checkpoint(snapshot / "../abc/model.safetensors.index.json"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_editors_save_it(tmp_path, encoding):
    index = shard(tmp_path)
    index.write_text(index.read_text().replace(", ", ",\r\n"), encoding)
    (tmp_path / "config.json").write_text('{"name": "é"}', encoding)
    assert_is_the_fixture(load_checkpoint(tmp_path))


@pytest.mark.parametrize(
    "name",
    ["../x.safetensors", "/x.safetensors", "a/../../x", "..\\x", "C:x", "..", "", "a\0", 7, None],
)
def test_a_shard_name_that_leaves_the_folder(tmp_path, name):
    shutil.copy(LAYERS, tmp_path / "x.safetensors")
    with pytest.raises(CheckpointError, match=rf"index\.json: {WEIGHT}: .*index's own folder"):
        load_checkpoint(shard(tmp_path / "model", change={WEIGHT: name}))


SECOND = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (SECOND, None, rf"{INDEX}: \S+: its shard {SECOND} is missing"),
        (SECOND, LAYERS.read_bytes(), rf"{SECOND}: \S+: model-00001\S+ has it too"),
        (SECOND, b"\2\0\0\0\0\0\0\0{}", rf"{SECOND}: \S+: {INDEX} puts it here, but it is missing"),
        (SECOND, b"version https://git-lfs.github.com/spec/v1", f"{SECOND}: .*git lfs pull"),
        (INDEX, None, "their index is missing"),
        (INDEX, b'{"weight_map": {', f"{INDEX}: not JSON"),
        (INDEX, b"[" * 100_000, f"{INDEX}: not JSON"),
        (INDEX, b'{"weight_map": []}', f"{INDEX}: .*weight_map"),
        ("config.json", b"{,}", "config.json: not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_folder(tmp_path, file, content, message):
    shard(tmp_path)
    (tmp_path / file).unlink(missing_ok=True)
    if content is not None:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("pytorch_model.bin", b"PK\x03\x04", "pickle"),
        ("model.pt", b"", "pickle"),
        ("model.safetensors", pickle.dumps({"w": 1}, 2), "pickle"),
    ],
)
def test_other_formats_are_named(tmp_path, name, start, message):
    (tmp_path / name).write_bytes(start + bytes(100))
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(CheckpointError, match=f"{name}: this is .*{message}"):
            load_checkpoint(path)


def test_a_folder_of_several_checkpoints_lists_them(tmp_path):
    shard(tmp_path / "transformer", "diffusion_pytorch_model")
    for name in ("model_index.json", "transformer/config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(CheckpointError, match=r"several.*'transformer'"):
        load_checkpoint(tmp_path)


def test_the_tensor_that_is_cut_off_or_misshapen_is_named(tmp_path):
    save_file({"a": np.ones(4, FLOAT32), "b": np.ones(6, FLOAT32)}, file := tmp_path / "x")
    whole = file.read_bytes()
    for content, cause in [(whole[:-3], "cut off 3 bytes"), (whole.replace(b"[6]", b"[7]"), "7")]:
        file.write_bytes(content)
        with pytest.raises(CheckpointError, match=rf"x: .*\(b: .*{cause}"):
            load_checkpoint(file)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes")
@pytest.mark.parametrize("name", [SECOND, INDEX, "config.json"])
def test_a_pipe_is_not_opened(tmp_path, name):
    shard(tmp_path)
    (tmp_path / name).unlink(missing_ok=True)
    os.mkfifo(tmp_path / name)
    with pytest.raises(CheckpointError, match=f"{name}: .*a pipe"):
        load_checkpoint(tmp_path)


def test_json_above_the_limit_is_not_read(tmp_path):
    os.truncate(shard(tmp_path), files.MAX_JSON_BYTES + 1)
    with pytest.raises(CheckpointError, match=f"{INDEX}: expected at most"):
        load_checkpoint(tmp_path)


def test_it_holds_one_tensor_at_a_time(tmp_path):
    size = 2**20
    save_checkpoint(tmp_path / "a", {str(n): np.full(size, n, np.uint8) for n in range(32)})
    tracemalloc.start()
    try:
        loaded = load_checkpoint(tmp_path / "a")
        assert "7" in loaded
        assert "32 tensors" in repr(loaded)
        assert tracemalloc.get_traced_memory()[1] < size / 4
        assert sum(int(loaded[name][-1]) for name in loaded) == sum(range(32))
        assert tracemalloc.get_traced_memory()[1] < 1.5 * size
        save_checkpoint(tmp_path / "b", loaded)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * size
    finally:
        tracemalloc.stop()


def test_values_are_the_callers_own(tmp_path):
    loaded = load_checkpoint(LAYERS)
    loaded["norm.weight"][:] = 9
    loaded[WEIGHT].nested_offset[:] = 9
    assert_is_the_fixture(loaded)
    assert_is_the_fixture(pickle.loads(pickle.dumps(loaded)))
    assert loaded.get("absent") is None


def test_it_outlives_its_files_but_notices_a_change_in_them(tmp_path, device):
    loaded = load_checkpoint(shard(tmp_path / "gone"), device=device)
    shutil.rmtree(tmp_path / "gone")
    assert_is_the_fixture(loaded)
    file = shutil.copy(LAYERS, tmp_path / "x.safetensors")
    for change in (lambda: os.utime(file, (1, 1)), lambda: os.truncate(file, 100)):
        loaded = load_checkpoint(file, device=device)
        change()
        with pytest.raises(CheckpointError, match=r"x\.safetensors: it has changed"):
            loaded[WEIGHT]


def test_without_preadv(monkeypatch):
    expected = load_checkpoint(LAYERS)[WEIGHT]
    monkeypatch.delattr(os, "preadv", raising=False)
    assert_same_array(load_checkpoint(LAYERS)[WEIGHT], expected)


@pytest.mark.parametrize("piece", [1000, 2**18])
def test_values_of_many_pieces_in_any_order_from_any_thread(tmp_path, monkeypatch, device, piece):
    monkeypatch.setattr(pinned, "PIECE_BYTES", piece)
    sizes = [0, 1, piece // 2, 0, piece // 2 + 1, 4 * piece + 3, 5]
    tensors = {f"{i}.plain": random_floats((n,), seed=i) for i, n in enumerate(sizes)}
    tensors |= {
        f"{i}.weight": random_quantized((n,), "nf4", nested=True, seed=i)
        for i, n in enumerate(sizes)
    }
    save_checkpoint(tmp_path, tensors, max_shard_size=piece)
    loaded = load_checkpoint(tmp_path, device=device)
    names = list(loaded)
    names += names[:4] + names[9:] + names[::-1]
    with ThreadPoolExecutor(4) as pool:
        for values in (map(loaded.get, names), pool.map(loaded.get, names)):
            for name, value in zip(names, values, strict=True):
                assert_same_array(value, tensors[name])


@pytest.mark.gpu
def test_a_gpu_that_is_not_there_is_refused_at_once():
    with pytest.raises(ValueError, match=r"^device: .*99"):
        load_checkpoint(LAYERS, device="cuda:99")
