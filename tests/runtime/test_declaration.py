"""The typed declaration: what reaches a kernel, and what the compiler proves."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern.errors import CompileError, CukernError
from cukern.runtime import cpp
from cukern.runtime.declaration import Declaration, combinations
from cukern.runtime.layout import Layout
from cukern.runtime.scalars import checked_scalar, scalar_encoder
from cukern.runtime.structs import OWN
from cukern.toolchain.architectures import Arch
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.source import Source
from cukern.values import FLOAT16, FLOAT32

SOURCE = """#include "types.cuh"
template <class T, bool kTwice>
__global__ void fill(T* out, u32 size, float value) {
  if (threadIdx.x < size) out[threadIdx.x] = kTwice ? 2 * value : value;
}
"""
PARAMETERS = {"out": "T*", "size": "u32", "value": "float"}
OUT = Layout.dense((4,), FLOAT32).rows(0, slot=3)
GOOD = {"grid": 1, "block": 32, "out": OUT, "size": 4, "value": 1}


@pytest.fixture
def declare(tmp_path):
    folder = tmp_path / "a b" / "é[1]"
    folder.mkdir(parents=True)
    (folder / "types.cuh").write_text("using u32 = unsigned; using i64 = long long;\n")

    def declare(source=SOURCE, **changed):
        (folder / "fill.cu").write_text(source)
        variants = combinations(T=[FLOAT32], kTwice=[False, True])
        kernel = Declaration(
            Source(folder / "fill.cu"), "fill", PARAMETERS | changed, variants=variants
        )
        return kernel.variant(T=FLOAT32, kTwice=True)

    return declare


def test_scalars_are_narrowed_to_their_declared_types(declare):
    launch = declare().launch(**GOOD | {"size": np.int64(4), "grid": (2, np.uint8(3))})
    assert launch.arguments == struct.pack("8xI4xf4x", 4, 1)
    assert (launch.grid, launch.block, launch.slots) == ((2, 3, 1), (32, 1, 1), ((0, 3),))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"size": np.int64(2**32 + 5)}, ValueError, "size: .*4294967301"),
        ({"size": -1}, ValueError, "size: .*-1"),
        ({"size": 4.0}, TypeError, "size: .*integer"),
        ({"value": 1e39}, ValueError, "value: .*float32"),
        ({"out": OUT._replace(dtype=FLOAT16)}, TypeError, "out: .*float32.*float16"),
        ({"out": OUT._replace(stride=5)}, ValueError, "out: .*dense"),
        ({"out": None}, TypeError, "out: .*None"),
        ({"out": 0x7F00}, TypeError, "out: .*array.*int"),
        ({"colour": 1}, TypeError, "fill<float, true>: .*colour"),
        ({"grid": 0}, ValueError, "grid: .*got 0"),
        ({"grid": 2**31}, ValueError, "grid: "),
        ({"grid": (1, 65536)}, ValueError, "grid: .*65535"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "grid: .*three"),
        ({"grid": 3, "cluster": 2}, ValueError, "grid: .*whole clusters"),
        ({"shared_bytes": -1}, ValueError, "shared_bytes: "),
        ({"block": (64, 32)}, ValueError, "block size: .*1024.*2048"),
    ],
)
def test_bad_launches_are_refused(declare, change, error, message):
    with pytest.raises(error, match=f"^{message}"):
        declare().launch(**GOOD | change)


def test_only_listed_variants_exist(declare):
    kernel = declare().kernel
    assert list(map(str, kernel.variants)) == ["fill<float, false>", "fill<float, true>"]
    with pytest.raises(ValueError, match="declared variants"):
        kernel.variant(T=FLOAT16, kTwice=True)


def test_a_true_declaration_compiles(declare):
    assert compile_program(declare().program(), Arch(90)).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("lie", [{"size": "i64"}, {"out": "const T*"}, {"extra": "u32"}], ids=str)
def test_a_false_declaration_does_not(declare, lie):
    with pytest.raises(CompileError, match="the Python declaration of fill"):
        compile_program(declare(**lie).program(), Arch(90))


def test_a_compile_error_names_the_file_and_line(declare):
    with pytest.raises(CompileError, match=r"fill\.cu\(4\).*undefined"):
        compile_program(declare(SOURCE.replace("2 * value", "oops")).program(), Arch(90))


def test_editing_a_header_changes_the_cache_key(declare):
    variant = declare()
    before = variant.program()
    assert variant.program() == before
    (variant.kernel.source.code.parent / "types.cuh").write_text("using u32 = unsigned int;\n")
    assert variant.program().options != before.options


@given(
    st.sampled_from(["bool", "i8", "u16", "int", "i64", "u64", "float", "double", "bf16", "f16"]),
    st.one_of(
        st.booleans(), st.integers(), st.integers(-300, 300), st.floats(), st.floats(width=32)
    ),
)
def test_the_quick_route_for_scalars_agrees_with_the_checked_one(kind, value):
    try:
        expected = checked_scalar("a", cpp.SCALARS[kind], value)
    except CukernError as error:
        with pytest.raises(type(error)):
            scalar_encoder("a", kind)(value)
    else:
        assert scalar_encoder("a", kind)(value) == expected


@pytest.mark.parametrize(
    ("kind", "fields", "bits"), [("Divisor", "qQI4x", 64), ("SmallDivisor", "3I", 32)]
)
@given(data=st.data())
def test_a_divisor_divides(kind, fields, bits, data):
    most = 2 ** (bits - 1) - 1
    divisor = data.draw(st.integers(1, 5000) | st.integers(1, most))
    value, magic, shift = struct.unpack(fields, OWN.encoder("d", kind)(divisor, 0, []))
    last = most // divisor * divisor
    assert value == divisor
    for dividend in (
        data.draw(st.integers(0, most)),
        0,
        divisor - 1,
        divisor,
        last - 1,
        last,
        most,
    ):
        assert 2 * dividend * magic >> bits >> shift == dividend // divisor
