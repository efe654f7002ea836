import dataclasses
import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from cukern import CukernError, dequantize, load_checkpoint, quantize, save_checkpoint
from cukern.checkpoint import files, shard
from cukern.checkpoint.shard import DTYPES
from cukern.errors import CheckpointError
from cukern.testing.data import random_bits, random_floats, random_quantized
from cukern.values import FLOAT16, FLOAT32
from tests.support import FIXTURES, KINDS, assert_same_array, put, put_quantized, stored_tensors

LAYERS = FIXTURES / "bitsandbytes_layers.safetensors"


def assert_holds(path, tensors):
    loaded = load_checkpoint(path)
    assert loaded.keys() == tensors.keys()
    for name, value in tensors.items():
        assert_same_array(loaded[name], value)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("max_shard_size", [1, 5000, 10**9])
def test_what_was_loaded_saves_back_byte_for_byte(tmp_path, device, max_shard_size):
    tensors = pickle.loads(pickle.dumps(dict(load_checkpoint(LAYERS, device=device))))
    save_checkpoint(tmp_path / "new", tensors, max_shard_size=max_shard_size)
    assert stored_tensors(tmp_path / "new") == stored_tensors(LAYERS)


def test_so_do_the_oddities_of_other_writers(tmp_path):
    tensors = load_file(LAYERS)
    del tensors["int8.weight_format"]
    tensors["int8_odd.weight_format"] = np.zeros(1, np.int64)
    tensors["experts.weight"] = tensors["experts.weight"].reshape(2, -1).view(FLOAT32)
    key = "experts.weight.quant_state.bitsandbytes__nf4"
    state = json.loads(tensors[key].tobytes()) | {"nested_offset": 0.1, "note": "é"}
    tensors[key] = np.frombuffer(json.dumps(state, indent=1, sort_keys=True).encode(), np.uint8)
    save_file(tensors, file := tmp_path / "odd.safetensors", {"made by": "é"})
    before = stored_tensors(file)
    save_checkpoint(file, load_checkpoint(file))  # over the file that it reads from
    assert stored_tensors(file) == before
    assert safe_open(file, "numpy").metadata() == {"format": "pt", "made by": "é"}


def test_a_changed_array_does_not_keep_its_old_state(tmp_path):
    loaded = load_checkpoint(LAYERS)
    q, shifted = loaded["experts.weight"], loaded["experts.weight"]
    shifted.nested_offset[:] = 5
    changed = dataclasses.replace(q, shape=(66, 128), dtype=FLOAT16)
    tensors = {"a.weight": changed, "b.weight": shifted, "c.weight": q[1]}
    save_checkpoint(tmp_path, tensors)
    assert_holds(tmp_path, tensors)


def test_a_new_layer_is_spelt_as_bitsandbytes_spells_it(tmp_path):
    sources, theirs = (
        load_file(FIXTURES / "bitsandbytes_sources.safetensors"),
        stored_tensors(LAYERS),
    )
    layers = {"nf4_128.weight": {"block_size": 128}, "int8.weight": {"format": "int8"}}
    layers["nf4_64_nested.weight"] = {"nested": True}
    save_checkpoint(tmp_path, {name: quantize(sources[name], **o) for name, o in layers.items()})
    ours = stored_tensors(tmp_path)
    assert len(ours) == 4 + 3 + 6
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize(("format", "nested"), KINDS)
@pytest.mark.parametrize("shape", [(2, 5, 37), (0, 8)], ids=str)
def test_each_format(xp, tmp_path, format, nested, shape):
    q = random_quantized(shape, format, nested=nested, dtype=FLOAT32)
    save_checkpoint(tmp_path / "x.safetensors", {"layer.weight": put_quantized(xp, q)})
    assert_holds(tmp_path / "x.safetensors", {"layer.weight": q})


def test_the_dynamic8_files_that_users_hold(tmp_path):
    file = FIXTURES / "dynamic8_v1.safetensors"
    expected, loaded = (
        load_file(FIXTURES / "bitsandbytes_expected.safetensors"),
        load_checkpoint(file),
    )
    for name in ("dynamic8", "dynamic8_nested"):
        assert_same_array(dequantize(loaded[f"{name}.weight"]), expected[f"{name}.values"])
    save_checkpoint(tmp_path, {name: q[:] for name, q in loaded.items()})  # spelt afresh
    assert stored_tensors(tmp_path) == stored_tensors(file)


def test_plain_arrays_of_every_dtype_are_aligned(xp, device, tmp_path):
    tensors = {
        f"{code} {shape}": random_bits(shape, dtype, 0)
        for code, dtype in DTYPES.items()
        for shape in [(), (3,), (2, 0)]
    }
    save_checkpoint(tmp_path, {name: put(xp, array) for name, array in tensors.items()})
    loaded, theirs = load_checkpoint(tmp_path, device=device), stored_tensors(tmp_path)
    for name, array in tensors.items():
        assert_same_array(loaded[name], array)
        stored = f"{theirs[name]['dtype']} {tuple(theirs[name]['shape'])}", theirs[name]["data"]
        assert stored == (name, array.tobytes())
        assert loaded.entries[name].sources["array"].offset % array.itemsize == 0


def test_any_layout_and_byte_order(tmp_path):
    x = random_floats((4, 6), FLOAT32)
    q = random_quantized((4, 64), "nf4")
    tensors = {"t": x.T, "r": x[::-1, ::2], "b": np.broadcast_to(x[0], (3, 6))}
    save_checkpoint(
        tmp_path, {**tensors, "e": x.astype(">f4"), "q": put_quantized(np, q, "every_other")}
    )
    assert_holds(tmp_path, {**tensors, "e": x, "q": q})


def layers(seed, count=4):
    return {f"{n}.weight": random_quantized((8, 64), "nf4", seed=seed + n) for n in range(count)}


def test_shards_stay_under_the_size_and_keep_a_layer_whole(tmp_path):
    save_checkpoint(tmp_path / "m", layers(0), max_shard_size=900)
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert names_in(tmp_path / "m") == [*shards, "model.safetensors.index.json"]
    index = json.loads((tmp_path / "m" / "model.safetensors.index.json").read_text())
    sizes = [sum(t.nbytes for t in load_file(tmp_path / "m" / name).values()) for name in shards]
    assert max(sizes) <= 900
    assert index["metadata"]["total_size"] == sum(sizes)
    assert [list(load_checkpoint(tmp_path / "m" / name)) for name in shards] == [
        ["0.weight", "1.weight"],
        ["2.weight", "3.weight"],
    ]


def test_no_tensors(tmp_path):
    save_checkpoint(tmp_path / "a" / "b" / "x.safetensors", {})
    assert not load_checkpoint(tmp_path / "a" / "b")


@pytest.mark.parametrize("old_size", [900, 500, 10**9])
@pytest.mark.parametrize("new_size", [900, 10**9])
@pytest.mark.parametrize("name", ["", "x.safetensors"])
def test_at_every_step_a_reader_finds_the_old_or_the_new(
    tmp_path, monkeypatch, old_size, new_size, name
):
    old, new, path, seen = layers(0), layers(10), tmp_path / name, []
    save_checkpoint(path, old, max_shard_size=old_size)
    (tmp_path / "notes.txt").write_text("mine")

    def watched(step):
        def run(*arguments, **options):
            result = step(*arguments, **options)
            is_new = np.array_equal(load_checkpoint(path)["0.weight"].codes, new["0.weight"].codes)
            assert_holds(path, new if is_new else old)
            seen.append(is_new)
            return result

        return run

    for step in ("replace", "unlink", "touch"):
        monkeypatch.setattr(Path, step, watched(getattr(Path, step)))
    save_checkpoint(path, new, max_shard_size=new_size)
    assert seen == sorted(seen)
    assert seen[-1]
    assert len(names_in(tmp_path)) == (4 if new_size == 900 else 2)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("size", [900, 10**9])
@pytest.mark.parametrize("failing", ["fsync", "replace"])
@pytest.mark.parametrize("survives", [0, 1, 2])
def test_a_full_disk_leaves_what_was_there(tmp_path, monkeypatch, size, failing, survives):
    save_checkpoint(tmp_path, layers(0), max_shard_size=size)
    before, real = names_in(tmp_path), getattr(os, failing)
    calls = iter(range(survives if size == 900 else 0))

    def fail(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, failing, fail)
    for path in (tmp_path, tmp_path / "new"):
        with pytest.raises(CheckpointError, match=r"cannot write it .*No space"):
            save_checkpoint(path, layers(10), max_shard_size=size)
    assert names_in(tmp_path) == before
    assert_holds(tmp_path, layers(0))


def test_an_old_index_cannot_have_other_files_deleted_and_a_link_is_not_written_through(tmp_path):
    precious = tmp_path / "precious.safetensors"
    precious.write_text("mine")
    (tmp_path / "model.safetensors").symlink_to(precious)
    index = {"weight_map": {"w": precious.name}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_checkpoint(tmp_path, layers(0))
    assert precious.read_text() == "mine"
    assert_holds(tmp_path, layers(0))


NF4, ONES = random_quantized((3, 37), "nf4"), np.ones(2, FLOAT32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": None}, "path: .*NoneType"),
        ({"path": "model.bin"}, r"path: .*\.safetensors"),
        ({"tensors": [ONES]}, "tensors: .*mapping"),
        ({"tensors": {1: ONES}}, "tensors: .*strings"),
        ({"tensors": {"a": ONES, "b": [1.0]}}, r"tensors\['b'\]: .*list"),
        ({"tensors": {"a": np.array(["text"])}}, r"tensors\['a'\]: .*dtype"),
        ({"tensors": {"__metadata__": ONES}}, ".*a second __metadata__"),
        ({"tensors": {"w": NF4, "w.absmax": ONES}}, r".*a second w\.absmax"),
        ({"tensors": {"w": random_quantized((2, 8), "int8")}}, r"tensors\['w'\]: name: .*weight"),
        ({"tensors": {"w": NF4[1:]}}, r"tensors\['w'\]: block_size: .*32 to 4096"),
        ({"tensors": {"a.weight": np.ones(2, np.int8)}}, r".*would not load: a\.weight: .*SCB"),
        ({"tensors": {"a.qweight": ONES}}, r".*would not load: a\.weight: .*GPTQ"),
        ({"max_shard_size": 0}, "max_shard_size: "),
        ({"max_shard_size": "5GB"}, "max_shard_size: .*integer"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CukernError, match=f"^{message}"):
        save_checkpoint(**{"path": "new", "tensors": {"a": ONES}} | change)
    assert not names_in(tmp_path)


def test_an_index_that_the_reader_would_refuse_replaces_nothing(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, layers(0), max_shard_size=900)
    before = names_in(tmp_path)
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 2000)
    with pytest.raises(CheckpointError, match="would not load: expected at most 2000 bytes"):
        save_checkpoint(tmp_path, layers(10, count=40), max_shard_size=900)
    assert names_in(tmp_path) == before
    assert_holds(tmp_path, layers(0))


def test_the_index_of_the_largest_mixtures_is_within_the_limit():
    name = "language_model.model.layers.99.mlp.experts.999.down_proj.weight.nested_quant_map"
    line = f'    "{name}": "model-00001-of-00200.9f3c01aa.safetensors",\n'
    assert 100 * 1000 * 3 * 6 * len(line) < files.MAX_JSON_BYTES  # layers, experts, weights, parts


def test_a_shard_ends_before_its_header_is_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "MAX_ENTRY_BYTES", 3000)
    tensors = {f"{'é' * 20}.{name}": q for name, q in layers(0, count=12).items()}
    save_checkpoint(tmp_path, tensors)
    lengths = [int.from_bytes(f.read_bytes()[:8], "little") for f in tmp_path.glob("*.safetensors")]
    assert len(lengths) > 1
    assert max(lengths) <= 3000
    assert_holds(tmp_path, tensors)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
def test_shards_whose_names_the_reader_would_refuse(tmp_path):
    with pytest.raises(CheckpointError, match=r"would not load: .*the name of a shard"):
        save_checkpoint(tmp_path / "model:v2.safetensors", layers(0), max_shard_size=900)
    assert not names_in(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"quantization_config": {"quant_method": "hqq"}}', "quantized by hqq"),
        ("{", "config.json: "),
    ],
)
def test_a_config_that_the_reader_would_refuse(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(CheckpointError, match=f"would not load: .*{cause}"):
        save_checkpoint(tmp_path, layers(0))
    assert names_in(tmp_path) == ["config.json"]


@pytest.mark.parametrize("size", [900, 10**9])
def test_it_loads_by_the_name_of_an_index_that_it_was_saved_to(tmp_path, size):
    save_checkpoint(index := tmp_path / "x.safetensors.index.json", layers(0), max_shard_size=size)
    assert_holds(index, layers(0))


def test_a_new_shard_may_have_the_name_of_an_old_one_that_is_missing(tmp_path):
    save_checkpoint(tmp_path, layers(0), max_shard_size=900)
    next(tmp_path.glob("*.safetensors")).unlink()
    save_checkpoint(tmp_path, layers(10), max_shard_size=900)
    assert_holds(tmp_path, layers(10))
