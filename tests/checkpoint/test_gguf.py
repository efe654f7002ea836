"""GGUF files, with the gguf package as their writer and as a second opinion."""

import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern import dequantize, load_checkpoint
from cukern.checkpoint import gguf as reader
from cukern.errors import CheckpointError
from cukern.quantized.formats.gguf import TYPES
from cukern.testing.data import random_bits, random_floats, random_quantized
from cukern.values import FLOAT16, FLOAT32, FLOATS, INT32, UINT8
from tests.checkpoint.test_untrusted import load_or_refuse, sizes
from tests.support import assert_same_array, assert_same_bits
from tests.support.producers import write_gguf

gguf = pytest.importorskip("gguf")

TENSORS = {f"{each.name}.weight": random_quantized((3, 512), each.name) for each in TYPES.values()}
TENSORS |= {str(dtype): random_floats((5, 7), dtype) for dtype in FLOATS}
TENSORS |= {"experts": random_quantized((2, 3, 256), "q4_k"), "ids": random_bits((37,), INT32)}


def assert_holds_them(loaded):
    assert list(loaded) == sorted(TENSORS)
    for name, value in loaded.items():
        expected = TENSORS[name]
        assert_same_array(
            value,
            expected
            if isinstance(expected, np.ndarray)
            else expected.assemble(expected.spec, FLOAT32, expected.parts),
        )


@pytest.mark.parametrize("number", TYPES, ids=lambda number: TYPES[number].name)
def test_any_bytes_decode_as_in_the_gguf_package(tmp_path, device, number):
    kind = gguf.GGMLQuantizationType(number)
    codes = random_bits((40, 9 * gguf.GGML_QUANT_SIZES[kind][1]), UINT8)
    codes[0, 0], codes[1, 0], codes[2, 0] = 0, 1, 255  # MXFP4's least and greatest scales
    file = write_gguf(tmp_path / "x.gguf", {"w": (kind.name, codes)})
    q = load_checkpoint(file, device=device)["w"]
    with np.errstate(all="ignore"):
        assert_same_bits(dequantize(q), gguf.dequantize(codes, kind))
    assert q.nbytes == codes.nbytes


@pytest.mark.parametrize("alignment", [32, 8, 4096])
def test_a_file_by_any_name_or_by_its_folder(tmp_path, device, alignment):
    keys = [("add_custom_alignment", [alignment])] * (alignment != 32)
    file = write_gguf(tmp_path / "é [1].gguf", TENSORS, keys=keys)
    (tmp_path / "config.json").write_text("not read")
    assert_holds_them(pickle.loads(pickle.dumps(load_checkpoint(tmp_path, device=device))))
    assert_holds_them(load_checkpoint(file.rename(tmp_path / "blob"), device=device))


def test_its_key_values(tmp_path):
    numbers = {"uint8": 255, "int8": -1, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1}
    numbers |= {"int32": -3, "uint64": 2**64 - 1, "int64": -4, "float32": 0.5, "float64": 0.1}
    lists = {"tokens": ["a", "", "é"], "scores": [0.5, 2.0], "nested": [["a"], ["b", "c"]]}
    keys = [(f"add_{kind}", [kind, value]) for kind, value in (numbers | {"bool": True}).items()]
    keys += [("add_array", pair) for pair in {**lists, "bytes": [b"\xff"]}.items()]
    metadata = dict(load_checkpoint(write_gguf(tmp_path / "x.gguf", {}, keys=keys)).metadata)
    assert metadata.pop("bytes")[0].encode(errors="surrogateescape") == b"\xff"
    assert metadata.pop("scores").tolist() == lists.pop("scores")
    assert metadata == {"general.architecture": "llama", "bool": True, **numbers, **lists}


@pytest.fixture(params=[False, True], ids=["tensors in the first", "none in the first"])
def splits(tmp_path, request):
    write_gguf(tmp_path / "m.gguf", TENSORS, split_max_tensors=7, small_first_shard=request.param)
    return sorted(tmp_path.iterdir())


def test_split_files_by_any_of_them_or_their_folder(splits, device):
    for path in (splits[0], splits[-1], splits[0].parent):
        assert_holds_them(loaded := load_checkpoint(path, device=device))
        assert loaded.metadata["general.architecture"] == "llama"


def test_split_files_that_are_mixed_up_renamed_or_missing(splits):
    first, second, *_, last = splits
    second.write_bytes(last.read_bytes())
    with pytest.raises(CheckpointError, match=rf"{second.name}: split\.no: expected 1"):
        load_checkpoint(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name}: .*no such file"):
        load_checkpoint(last)
    with pytest.raises(CheckpointError, match=r"renamed: expected a name like .*split\.count"):
        load_checkpoint(first.rename(first.with_name("renamed")))
    with pytest.raises(CheckpointError, match="first file is missing"):
        load_checkpoint(first.parent)


def test_a_folder_of_several_lists_them(tmp_path):
    for name in ("Q4.gguf", "Q8.gguf"):
        write_gguf(tmp_path / name, {})
    with pytest.raises(CheckpointError, match=r"Name one: \['Q4.gguf', 'Q8.gguf'\]"):
        load_checkpoint(tmp_path)


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(name=b"w", shape=(32,), kind=2, offset=0, rank=None):
    rank = len(shape) if rank is None else rank
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", rank, *shape, kind, offset)


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def key(kind, value, name=b"k"):
    return text(name) + struct.pack("<I", kind) + value


def file_of(keys=(), tensors=(), version=3, counts=None, data=64):
    header = b"GGUF" + struct.pack("<IQQ", version, *counts or (len(tensors), len(keys)))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (file_of(version=1), "version: expected 2 or 3"),
        (file_of(version=3 << 24), "big-endian"),
        (file_of(counts=(2**16 + 1, 0)), "count of tensors"),
        (file_of(counts=(0, 2**63)), "count of keys"),
        (file_of([key(8, struct.pack("<Q", 2**62))]), "past the end of the file"),
        (file_of([key(9, array(8, 2**61))]), "past the end of the file"),
        (file_of([key(9, array(10, 2**61))]), "past the end of the file"),
        (file_of([key(9, array(9, 2**40))]), "count of arrays in arrays"),
        (file_of([key(9, array(9, 1) * 2000)]), "depth of arrays"),
        (file_of([key(13, b"")]), "type of a value"),
        (file_of([key(0, b"\1")] * 2), "key k twice"),
        (file_of([key(4, bytes(4), b"general.alignment")]), "general.alignment"),
        (file_of(tensors=[tensor(rank=2**32 - 1)]), "rank of w"),
        (file_of(tensors=[tensor(shape=(2**40, 2**40))]), "product"),
        (file_of(tensors=[tensor(shape=(48,))]), "w: shape: .*multiple of 32"),
        (file_of(tensors=[tensor()], data=17), "w: the file is cut off 1 bytes"),
        (file_of(tensors=[tensor(offset=2**64 - 1)]), "w: the file is cut off"),
        (file_of(tensors=[tensor(), tensor(b"v")]), "overlaps"),
        (file_of(tensors=[tensor(), tensor(offset=32)]), "w: the file has it twice"),
        (b"", "not a whole, readable GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_its_fault(tmp_path, content, message):
    (tmp_path / "x.gguf").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"x\.gguf: .*{message}"):
        load_checkpoint(tmp_path / "x.gguf")


def test_a_header_above_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_HEADER_BYTES", 1000)
    (tmp_path / "x.gguf").write_bytes(file_of([key(9, array(8, 200))], data=2000))
    with pytest.raises(CheckpointError, match="limit of 1000 bytes"):
        load_checkpoint(tmp_path / "x.gguf")


def test_version_2_and_a_name_that_is_not_text(tmp_path):
    (tmp_path / "x").write_bytes(file_of(tensors=[tensor(b"\xff", (2, 3), kind=1)], version=2))
    assert_same_array(load_checkpoint(tmp_path / "x")["\\xff"], np.zeros((3, 2), FLOAT16))


counts = sizes.map(lambda size: size % 2**64)
kinds = st.one_of(st.sampled_from([8, 9]), st.integers(0, 14))
pieces = st.one_of(st.builds(array, kinds, counts), st.builds(text, st.binary(max_size=3)))
key_names = st.sampled_from([b"a", b"b", b"general.alignment", b"split.count"])
any_key = st.builds(key, kinds, st.lists(pieces, max_size=4).map(b"".join), key_names)
any_tensor = st.builds(
    tensor,
    st.binary(max_size=2),
    st.lists(st.one_of(st.sampled_from([256, 32, 1, 2, 0]), counts), max_size=3),
    st.one_of(st.sampled_from(list(TYPES)), st.integers(0, 45)),
    st.one_of(st.sampled_from([0, 512, 1024, 1]), counts),
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("untrusted") / "x.gguf"


@given(st.one_of(st.just(()), st.lists(any_key, max_size=2)), st.lists(any_tensor, max_size=3))
def test_a_header_that_lies(xp, device, scratch, keys, tensors):
    scratch.write_bytes(
        content := file_of(keys, tensors, data=0) + random_bits((2000,), UINT8).tobytes()
    )
    load_or_refuse(xp, device, scratch, len(content))


@given(st.data())
def test_damaged_bytes(xp, device, scratch, data):
    keys = [key(9, array(9, 2) + array(8, 1) + text(b"a") + array(0, 2) + b"\1\2")]
    content = bytearray(file_of(keys, [tensor(), tensor(b"v", (256, 2), 14, 32)], data=452))
    places = st.integers(0, 170)
    for place in data.draw(st.lists(places, min_size=1, max_size=3)):
        content[place] = data.draw(st.integers(0, 255))
    scratch.write_bytes(content[: data.draw(st.one_of(st.none(), places))])
    load_or_refuse(xp, device, scratch, len(content))
