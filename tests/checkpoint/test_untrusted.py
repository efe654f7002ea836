"""Any file either loads whole and decodes, or is refused; and takes memory only as its size allows.

Under compute-sanitizer with --exact-allocations, this also shows that no kernel reads astray.
"""

import contextlib
import json
import re
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st
from safetensors import deserialize

import cukern
from cukern.checkpoint.shard import DTYPES
from cukern.errors import CheckpointError
from cukern.quantized import parts_of
from cukern.testing.data import random_bits, random_floats, random_quantized
from tests.support import assert_same_bits, put_quantized
from tests.support.producers import CASES

TENSORS = {
    "a.weight": random_quantized((4, 64), "nf4", nested=True),
    "b.weight": random_quantized((3, 37), "fp4", block_size=32),
    "c.weight": random_quantized((4, 16), "int8"),
    "d.weight": random_quantized((100,), "dynamic8"),
    "d.bias": random_floats((5,)),
}
sizes = st.one_of(
    st.integers(-1, 260),
    st.sampled_from([2**n + d for n in (12, 31, 32, 61, 63, 64) for d in (-1, 0)]),
)
shapes = st.one_of(
    st.lists(sizes, max_size=4),
    st.lists(st.sampled_from([0, 1, 2, 4, 16, 64, 2**40]), max_size=4),
    st.just([1] * 70),
)
anything = st.recursive(
    st.one_of(st.none(), st.booleans(), sizes, st.floats(), st.text(max_size=8), shapes),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3), st.dictionaries(st.text(max_size=3), inner)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    file = tmp_path_factory.mktemp("sound") / "model.safetensors"
    cukern.save_checkpoint(file, TENSORS)
    return file.read_bytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("untrusted")


def header_of(tensors):
    header, end = {}, 0
    for name, each in tensors.items():
        offsets = [end, end := end + len(each["data"])]
        header[name] = {"dtype": each["dtype"], "shape": each["shape"], "data_offsets": offsets}
    return header


def file_of(header, tensors):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(t["data"] for t in tensors.values())


def load_or_refuse(xp, device, path, nbytes, growth=1):
    tracemalloc.start()
    try:
        try:
            loaded = cukern.load_checkpoint(path)
        except CheckpointError as error:
            event("refused")
            message = str(error)
            loaded = {}
        else:
            event("loaded")
            message = str(path.parent)
        values = {}
        for name in loaded:
            with contextlib.suppress(CheckpointError):
                values[name] = loaded[name]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert str(path.parent) in message
    assert peak < 2**18 + 32 * nbytes
    assert sum(value.nbytes for value in values.values()) <= growth * nbytes
    for name, q in values.items():
        if isinstance(q, cukern.QuantizedArray):
            expected = cukern.dequantize(q)
            assert expected.size * q.spec.format.bits <= 8 * parts_of(q)["codes"].size
            assert_same_bits(cukern.dequantize(put_quantized(xp, q)), expected)
            placed = cukern.load_checkpoint(path, device=device)[name]
            assert_same_bits(cukern.dequantize(placed), expected)


def check(xp, device, folder, content):
    (folder / "x.safetensors").write_bytes(content)
    load_or_refuse(xp, device, folder / "x.safetensors", len(content))


@given(st.data())
def test_a_state_that_lies(xp, device, folder, sound, data):
    tensors = dict(sorted(deserialize(sound)))
    tensor = tensors[data.draw(st.sampled_from([name for name in tensors if "state" in name]))]
    state = json.loads(bytes(tensor["data"]))
    likely = {"shape": shapes, "blocksize": st.sampled_from([2**n for n in range(14)])}
    for field in data.draw(st.lists(st.sampled_from([*state, "nested_offset"]), max_size=2)):
        state[field] = data.draw(st.one_of(likely.get(field, sizes), anything))
    tensor["data"] = json.dumps(state).encode()
    tensor["shape"] = [len(tensor["data"])]
    check(xp, device, folder, file_of(header_of(tensors), tensors))


@given(st.data())
def test_tensors_of_other_sizes_dtypes_or_names(xp, device, folder, sound, data):
    tensors = dict(sorted(deserialize(sound)))
    names = st.sampled_from(list(tensors))
    for name in data.draw(st.lists(names, min_size=1, max_size=3, unique=True)):
        old = tensors.pop(name)
        code = data.draw(st.one_of(st.just(old["dtype"]), st.sampled_from(list(DTYPES))))
        small = st.lists(st.sampled_from([0, 1, 2, 4, 16, 33]), max_size=3)
        shape = data.draw(st.one_of(st.just(old["shape"]), small, st.just([0, 2**40])))
        content = np.random.default_rng(0).bytes(int(np.prod(shape)) * DTYPES[code].itemsize)
        if data.draw(st.integers(0, 5)):
            name = data.draw(st.one_of(st.just(name), st.just(name), names))
            tensors[name] = {"dtype": code, "shape": shape, "data": content}
    check(xp, device, folder, file_of(header_of(tensors), tensors))


@given(st.data())
def test_a_header_that_lies(xp, device, folder, sound, data):
    tensors = dict(sorted(deserialize(sound)))
    header = header_of(tensors)
    entry = header[data.draw(st.sampled_from(list(header)))]
    entry[data.draw(st.sampled_from(list(entry)))] = data.draw(st.one_of(shapes, anything))
    check(xp, device, folder, file_of(header, tensors))


@given(st.data())
def test_damaged_bytes(xp, device, folder, sound, data):
    content = bytearray(sound)
    places = st.one_of(st.integers(0, 8), st.integers(0, len(sound) - 1))
    for place in data.draw(st.lists(places, min_size=1, max_size=4)):
        content[place] = data.draw(st.one_of(st.integers(0, 255), st.sampled_from(b"0123456789")))
    check(xp, device, folder, content[: data.draw(st.one_of(st.none(), places))])


@given(st.data())
def test_an_index_or_a_config_of_any_content(folder, sound, data):
    (folder / "shard").write_bytes(sound)
    shards = st.one_of(st.just("shard"), st.text(max_size=300), anything)
    homes = st.dictionaries(
        st.one_of(st.sampled_from(list(TENSORS)), st.text()), shards, max_size=3
    )
    index = data.draw(st.one_of(st.fixed_dictionaries({"weight_map": homes}), anything))
    settings = st.one_of(st.fixed_dictionaries({"quant_method": anything}), anything)
    config = {"quantization_config": data.draw(settings)}
    (path := folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    load_or_refuse(np, "cpu", path, len(sound))


LAYERS = st.sampled_from([make() for make in CASES.values()])


def check_layer(xp, device, folder, stored):
    path = stored.write(folder / "layer") / "model.safetensors"
    load_or_refuse(xp, device, path, path.stat().st_size, growth=1.15)


@given(LAYERS, st.data())
def test_a_layer_whose_tensors_have_other_sizes_or_dtypes(xp, device, folder, stored, data):
    changes = {}
    for name in data.draw(st.lists(st.sampled_from(list(stored.tensors)), min_size=1, max_size=2)):
        old = stored.tensors[name]
        dtype = data.draw(st.one_of(st.just(old.dtype), st.sampled_from(list(DTYPES.values()))))
        near = st.tuples(*(st.sampled_from([n, n + 1, n // 2, 2 * n, 1, 0]) for n in old.shape))
        shape = data.draw(st.one_of(near, st.sampled_from([(), (3,), (0, 2**40), (2, 2, 16)])))
        changes[name] = random_bits(shape, dtype) if data.draw(st.integers(0, 5)) else None
    check_layer(xp, device, folder, stored.changed(changes))


@given(LAYERS.filter(lambda stored: re.search("g_idx|shape", str([*stored.tensors]))), st.data())
def test_a_g_idx_or_a_weight_shape_that_lies(xp, device, folder, stored, data):
    name = data.draw(st.sampled_from([n for n in stored.tensors if n.endswith(("g_idx", "shape"))]))
    lying = stored.tensors[name].copy()
    number = data.draw(st.one_of(st.integers(-1, 4), sizes))
    lying[data.draw(st.integers(0, len(lying) - 1))] = np.array(number % 2**64, np.uint64).astype(
        lying.dtype
    )
    check_layer(xp, device, folder, stored.changed({name: lying}))


@given(LAYERS.filter(lambda stored: stored.settings), st.data())
def test_settings_that_lie(xp, device, folder, stored, data):
    holder = settings = json.loads(json.dumps(stored.settings))
    while isinstance(inner := holder[key := data.draw(st.sampled_from(list(holder)))], dict):
        if not inner or not data.draw(st.integers(0, 5)):
            break
        holder = inner
    holder[key] = data.draw(st.one_of(sizes, st.lists(sizes, min_size=2, max_size=2), anything))
    check_layer(xp, device, folder, stored._replace(settings=settings))
