"""A struct is declared once. Python packs it from that, and the compiler proves it."""

import struct

import numpy as np
import pytest

from cukern.errors import CompileError
from cukern.runtime.declaration import Declaration
from cukern.runtime.layout import Layout
from cukern.runtime.structs import Scalar, declare_struct
from cukern.toolchain.architectures import Arch
from cukern.toolchain.nvcc import Nvcc
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.source import Inline, Source
from cukern.values import FLOAT16, FLOAT32

SOURCE = """
template <class T> struct Term { const T* x; bool negated; };
template <class T> struct Terms { int first, count; float scale; Term<T> terms[3]; bool last; };
template <class T> __global__ void add_up(char tag, Terms<T> sum) {}
"""
declare_struct("Term<T>", "const T* x; bool negated")
declare_struct("Terms<T>", "int first, count; float scale; Term<T> terms[3]; bool last")


def variant(text=SOURCE):
    source = Source(Inline(text, "add_up", "<add_up>", 1))
    parameters = {"tag": "char", "sum": "Terms<T>"}
    return Declaration(source, "add_up", parameters, variants=[{"T": FLOAT32}]).variant(T=FLOAT32)


def term(slot, dtype=FLOAT32):
    return {"x": Layout.dense((4,), dtype).rows(0, slot), "negated": True}


def launch(**changed):
    members = {"first": 1, "count": 2, "scale": 0.5, "terms": [term(7), term(4)], "last": True}
    return variant().launch(grid=1, block=1, tag=9, sum=members | changed)


def test_members_are_packed_with_the_padding_of_c():
    terms = struct.pack("8x?7x", True) * 2 + bytes(16)
    assert launch().arguments == struct.pack("b7x2if4x", 9, 1, 2, 0.5) + terms + struct.pack(
        "?7x", 1
    )


def test_a_struct_holds_any_number_of_arrays_and_scalars():
    planned = launch(scale=Scalar(5, FLOAT32))
    assert planned.slots == ((3, 7), (5, 4))  # in words of 8 bytes, after the tag's
    assert planned.scalars == ((16, Scalar(5, FLOAT32)),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 2**31}, "sum.count: .*2147483647"),
        ({"last": 1}, "sum.last: .*True or False"),
        ({"scale": Scalar(0, np.dtype("i4"))}, "sum.scale: .*float32, got int32"),
        ({"terms": [term(0, FLOAT16)]}, "sum.terms.x: .*float32, got float16"),
        ({"terms": [term(0)] * 4}, "the length of sum.terms: .*to 3, got 4"),
        ({"colour": 1}, "sum: .*the members .*colour"),
    ],
)
def test_bad_members_are_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        launch(**change)


def test_a_name_has_one_declaration():
    with pytest.raises(ValueError, match="no other struct"):
        declare_struct("Term<T>", "const T* x")


def build(compiler, text):
    own = variant(text)
    if compiler == "nvcc":
        return Nvcc().compile(own.kernel.snapshot, Arch(80))
    return compile_program(own.program(), Arch(80))


def test_a_true_declaration_compiles(compiler):
    assert not build(compiler, SOURCE).warnings


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("int first,", "int inserted, first,"),
        ("first, count", "count, first"),
        ("float scale", "int scale"),
        ("bool last;", "bool last, in_the_padding;"),
        ("bool last;", ""),
        ("terms[3]", "terms[2]"),
        ("const T* x", "T* x"),
        ("struct Terms", "struct alignas(64) Terms"),
    ],
)
def test_any_other_struct_does_not(compiler, old, new):
    with pytest.raises(CompileError, match=r"the Python declaration of Terms?<float>"):
        build(compiler, SOURCE.replace(old, new))
