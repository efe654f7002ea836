"""The header scanner must see every file that a real preprocessor reads."""

import os

import pytest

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
    text = '// #include "unused.h"\n#define H "a.h"\n#include H\n'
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
