"""The header scanner must see every file that a real preprocessor reads."""

import os

import pytest

from cukern import Kernel
from cukern.toolchain.architectures import Arch
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.options import compose
from cukern.toolchain.source import Source
from tests.support import kernel_code

WAYS_TO_INCLUDE = {
    "quotes": '#include "sub/value.h"',
    "angles": "#include <sub/value.h>",
    "spaces": ' #  include"sub/value.h" // a comment',
    "after a comment": '/* one\ntwo */ #include /* three */ "sub/value.h"',
    "after a string like a comment": '#define A "/*"\n#include "sub/value.h"\n#define B "*/"',
    "after a raw string": 'const char* a() { return R"x(" /* )x"; }\n#include "sub/value.h"\n/**/',
    "after a quote character": '#define A \'"\' /* " */\n#include "sub/value.h"',
    "continued line": '#inc\\\nlude \\\n "sub/value.h"',
    "windows": '\ufeff#include \\\r\n"sub/value.h"\r\n',
    "nested, beside its includer": '#include "sub/outer.h"',
    "upwards": '#include "../src/sub/value.h"',
    "conditional": '#if __CUDA_ARCH__ >= 800\n#include "sub/value.h"\n#endif',
    "macro": '#define HEADER "sub/value.h"\n#include HEADER',
    "macro from an option": "#include FROM_OPTION",
    "pasted macro": "#define STR(x) #x\n#define IN(x) STR(sub/x.h)\n#include IN(value)",
    "cycle": '#include "cycle.h"',
}


@pytest.mark.parametrize("way", WAYS_TO_INCLUDE)
def test_an_edit_that_changes_the_code_changes_the_digest(project, way):
    project.write("sub/outer.h", '#include "value.h"\n')
    project.write("cycle.h", '#pragma once\n#include "../src/cycle.h"\n#include "sub/value.h"\n')
    path = project.write("k.cu", f"{WAYS_TO_INCLUDE[way]}\n{kernel_code(value='VALUE')}")
    source, digests = Source(path, compose(['-DFROM_OPTION="sub/value.h"'])), set()
    for value in (1111, 2222):
        project.write("sub/value.h", f"#define VALUE {value}\n")
        assert f" {value};" in compile_program(source.read().program([]), Arch(80)).ptx
        digests.add(source.read().digest)
    assert len(digests) == 2


def test_a_header_that_appears_or_comes_by_an_option_counts(project):
    path = project.write("k.cu", '#if __has_include("new.h")\n#endif\n#include "a.h"\n')
    project.write("far/a.h", "")
    forced = project.write("forced.h", "")
    source = Source(path, compose([f"-I{project.src / 'far'}", "-include", str(forced)]))
    digests = {source.read().digest}
    for name in ("new.h", "a.h", "forced.h"):
        project.write(name, f"// {name}")
        digests.add(source.read().digest)
    assert len(digests) == 4


def test_which_of_two_equal_headers_exists_counts(project):
    source = Source(
        project.write("k.cu", '#if __has_include("a.h") || !__has_include("b.h")\n#endif')
    )
    header = project.write("a.h", "")
    before = source.read().digest
    header.rename(project.src / "b.h")
    assert source.read().digest != before


def test_what_does_not_change_the_digest(project):
    text = (
        '// #include "unused.h"\n/* it\'s\n#include "unused.h"\n*/\n#define H "a.h"\n#include H\n'
    )
    project.write("a.h", "int a;\n")
    before = Source(project.write("k.cu", text)).read().digest
    project.write("unused.h", "")
    project.write("a.h", "\ufeffint a;\r\n")
    project.write("k.cu", text.replace("\n", "\r\n"))
    assert Source(project.src.rename(project.root / "moved") / "k.cu").read().digest == before


def test_the_quick_test_sees_an_edit_whose_time_is_put_back(project, monkeypatch):
    header = project.write("a.h", "int a;")
    source = Source(project.write("k.cu", '#include "a.h"\n#include <b.h>'))
    assert not source.read().surely_current(), "it is too fresh for its times to be trusted"
    monkeypatch.setattr("cukern.toolchain.source._COARSEST_CLOCK_NS", -(10**9))
    snapshot, old = source.read(), header.stat()
    assert snapshot.surely_current()
    while header.stat().st_ctime_ns == old.st_ctime_ns:
        header.write_text("int b;")
        os.utime(header, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert not snapshot.surely_current()
    snapshot = source.read()
    project.write("b.h", "")
    assert not snapshot.surely_current()


STRING = "#define S(x) #x\n#define X(x) S(x)\n"
HIDDEN = '\n#include "../common/v.cuh"\n/* the end */'
WAYS_TO_HIDE = {
    "a string made by a macro": f"{STRING}#include S(../common/v.cuh)",
    "macros as parts": f"{STRING}#define UP ..\n#define IN(f) X(UP/common/f.cuh)\n#include IN(v)",
    "pasted parts": f"{STRING}#define IN(a, b) X(../a ## b/v.cuh)\n#include IN(com, mon)",
    "variadic macro": "#define S(...) #__VA_ARGS__\n#define T S\n#include T( ../common/v.cuh )",
    "a part from an option": f"{STRING}#include X(../FOLDER/v.cuh)",
    "a part from a branch": (
        f"{STRING}#if 0\n#define D other\n#else\n#define D common\n#endif\n#include X(../D/v.cuh)"
    ),
    "a macro for a macro": '#define A "../common/v.cuh"\n#define B A\n#include B',
    "another suffix": f"{STRING}#include S(../common/v.txt)",
    "an apostrophe in #if 0": f"#if 0\nit's in src/*.cu\n#endif{HIDDEN}",
    "a stray quote in #if 0": f'#if 0\n5" of src/*.cu\n#endif{HIDDEN}',
    "two characters in quotes": f"const int two = '/*';{HIDDEN}",
    "a star in a header's name": f"#if __has_include(<a/*b.h>)\n#endif{HIDDEN}",
    "a digraph": '%:include "../common/v.cuh"',
    "a form feed": '\f#include "../common/v.cuh"',
}


def edits(project, text):
    """The source, after each of two edits of a header that lies outside its folder."""
    path = project.write("k.cu", f"{text}\n{kernel_code(value='VALUE')}")
    for value in (1111, 2222):
        for name in ("v.cuh", "v.txt", "800.cuh"):
            project.write(f"../common/{name}", f"#define VALUE {value}\n")
        project.write("../other/v.cuh", "")
        yield value, Source(path, compose(["-DFOLDER=common"]))


@pytest.mark.parametrize("way", WAYS_TO_HIDE)
def test_a_header_that_a_plain_reading_would_miss(project, way):
    digests = set()
    for value, source in edits(project, WAYS_TO_HIDE[way]):
        snapshot = source.read()
        assert f" {value};" in compile_program(snapshot.program([]), Arch(80)).ptx
        assert not snapshot.headers.unresolved
        digests.add(snapshot.digest)
    assert len(digests) == 2


def test_a_name_that_only_the_compiler_knows_is_always_built_again(project):
    text = f"{STRING}#define IN(x) X(../common/x.cuh)\n#include IN(__CUDA_ARCH__)"
    for value, source in edits(project, text):
        project.build()
        assert f" {value};" in project.ptx("k")
        assert source.read().program([]).options != source.read().program([]).options
    with pytest.warns(UserWarning, match=r"which headers IN\(__CUDA_ARCH__\) brings in"):
        Kernel(source.code, "fill", {"out": "int*"})


@pytest.mark.nvcc
@pytest.mark.parametrize("route", ["CPATH", "-Xcompiler"])
def test_headers_that_only_nvccs_host_compiler_finds(project, monkeypatch, tmp_path, route):
    (tmp_path / "outer.h").write_text('#define INNER "inner.h"\n#include INNER\n')
    project.write("k.cu", kernel_code("fill", "VALUE", "outer.h"))
    monkeypatch.setenv("CPATH", str(tmp_path) if route == "CPATH" else "")
    options = [] if route == "CPATH" else [f"-Xcompiler=-I{tmp_path}"]
    for value in (1111, 2222):
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}\n")
        project.build(compiler="nvcc", options=options)
        assert f" {value};" in project.ptx("k")


@pytest.mark.parametrize("header", ["mma.h", "cupy/complex.cuh"])
def test_the_headers_that_a_raw_kernel_may_include(project, compiler, header):
    project.write("k.cu", f"#include <{header}>\n{kernel_code()}")
    assert project.rebuilt(compiler=compiler) == ["k"]
