"""Builds that fail, collide or are killed. Whatever is in the folder must stay a whole bundle."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cukern
from cukern.errors import BuildError, BundleError, CompileError
from cukern.toolchain import bundle_writer, nvrtc
from tests.support import ROOT, kernel_code, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals and shell scripts")


def start(project, *arguments):
    command = ["-m", "cukern", "build", project.src, "--out", project.out, "--arch", "80"]
    return subprocess.Popen(
        [sys.executable, *command, *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_a_failure_shows_the_message_and_leaves_the_last_bundle(project, compiler):
    project.write("good.cu", kernel_code(value=1111) + " " * 99)  # the longest goes first
    project.write("bad.cu")
    project.build(compiler=compiler)
    before = project.contents()
    project.write("good.cu", kernel_code(value=2222) + " " * 99)
    path = project.write("bad.cu", "\n" + kernel_code(value="oops"))
    message = rf'{re.escape(str(path))}\(2\): error: identifier "oops" is undefined'
    with pytest.raises(CompileError, match=message):
        project.build(compiler=compiler, jobs=1)
    assert project.contents() == before
    project.write("bad.cu", kernel_code(value=3))
    assert project.rebuilt(compiler=compiler) == ["bad"], "good.cu was finished the last time"
    assert " 2222;" in project.ptx("good")
    assert not (project.out / ".unfinished").exists()


def test_ptx_that_no_driver_could_load_is_a_failure(project, compiler):
    project.write("k.cu", '__global__ void k() { asm("cp.async.wait_all;"); }')
    with pytest.raises(CompileError, match=r"(?s)for compute_75.*sm_80 or higher"):
        project.build(arch="none", ptx="compute_75", compiler=compiler)


def test_a_message_that_is_not_utf8(project, compiler):
    project.write("latin.h", b"#error caf\xe9 ferm\xe9\n")
    project.write("k.cu", kernel_code("k", 1, "latin.h"))
    with pytest.raises(CompileError, match=r"(?s)latin\.h.*caf.* ferm"):
        project.build(compiler=compiler)


def test_host_code_under_nvrtc_is_told_its_cure(project):
    project.write("k.cu", "#include <vector>\n")
    with pytest.raises(CompileError, match=r"(?s)vector.*build with nvcc"):
        project.build()


@pytest.mark.parametrize("damage", [b"", b"\x7fELF", None], ids=["empty", "cut off", "gone"])
def test_a_damaged_artifact_is_never_given_out_and_is_rebuilt_alone(project, damage):
    project.write("a.cu")
    project.write("b.cu")
    bundle = project.build(arch="80,90").bundle
    before, path = project.contents(), bundle.select("a", 90).path
    path.unlink() if damage is None else path.write_bytes(damage)
    with pytest.raises(BundleError, match=path.name):
        bundle.select("a", 90)
    assert project.build(arch="80,90").compiled == [("a", "sm_90")]
    assert project.contents() == before


@pytest.mark.parametrize("kept", [0, 9, 200])
def test_a_cut_off_manifest_is_rebuilt(project, kept):
    project.write("k.cu")
    project.build()
    before = project.contents()
    os.truncate(project.out / "manifest.json", kept)
    assert project.rebuilt() == ["k"]
    assert project.contents() == before


def test_eight_builds_at_once_with_a_reader(project):
    for name in "abc":
        project.write(f"{name}.cu", kernel_code(value="VALUE"))
    bundle = project.build(options="-DVALUE=1000").bundle
    builds = [start(project, f"-DVALUE={1001 + number}") for number in range(8)]
    while any(each.poll() is None for each in builds):
        assert bundle.select("a", 80).kind == "cubin"
        time.sleep(0.001)
    assert [each.communicate()[0].count("Compilations: 3") for each in builds] == [1] * 8
    assert len({re.search(r" (100\d);", project.ptx(name))[1] for name in "abc"}) == 1
    assert len(list(project.out.iterdir())) == 3 * 2 + 2


def test_threads_that_build_the_same_thing_compile_it_once(project):
    project.write("k.cu")
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: project.rebuilt(), range(8))) == [[]] * 7 + [["k"]]


@pytest.mark.parametrize("step", range(4))
def test_a_build_killed_between_any_two_writes(project, step):
    project.write("k.cu", kernel_code(value=1111))
    project.build()
    project.write("k.cu", kernel_code(value=2222))
    program = f"""
import itertools, os, pathlib, cukern
replace, count = pathlib.Path.replace, itertools.count(-1)
pathlib.Path.replace = lambda *a: os.kill(os.getpid(), 9) if next(count) == {step} else replace(*a)
cukern.build({str(project.src)!r}, out={str(project.out)!r}, arch=80)"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -9
    assert " 1111;" in project.ptx("k")
    project.build()
    assert " 2222;" in project.ptx("k")
    assert len(list(project.out.iterdir())) == 4


def test_nvrtc_killed_for_memory(project, monkeypatch):
    project.write("k.cu")
    project.build()
    before = project.contents()
    project.write("k.cu", kernel_code(value=2))
    # The worker gets the signal that the system would send, once it has a program to compile.
    killer = """import os, sys
def watch(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "fetch":
        os.kill(os.getpid(), 9)
sys.setprofile(watch)"""
    monkeypatch.syspath_prepend(project.write("../site/sitecustomize.py", killer).parent)
    with pytest.raises(CompileError, match=r"(?s)k\.cu for sm_80 .*lack of memory.*fewer jobs"):
        project.build()
    assert project.contents() == before


@pytest.mark.nvcc
def test_a_step_of_nvcc_killed_for_memory(project, monkeypatch):
    project.write("k.cu")
    dying = 'case "$*" in *k.cu*) kill -9 $$;; esac; exec g++ "$@"'
    monkeypatch.setenv("NVCC_CCBIN", str(project.script("g++", dying)))
    with pytest.raises(CompileError, match="lack of memory"):
        project.build(compiler="nvcc")


def test_an_edit_during_the_build_is_not_filed_under_the_old_text(project, monkeypatch):
    project.write("value.h", "#define VALUE 1111\n")
    project.write("k.cu", kernel_code("k", "VALUE", "value.h"))
    compile = nvrtc.Nvrtc.compile

    def edit_and_compile(*arguments):
        project.write("value.h", "#define VALUE 2222\n")
        return compile(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(nvrtc.Nvrtc, "compile", edit_and_compile)
        with pytest.raises(BuildError, match="changed while it was compiling"):
            project.build()
    project.write("value.h", "#define VALUE 1111\n")
    project.build()
    assert " 1111;" in project.ptx("k")


def test_an_output_that_cannot_be_written(project, monkeypatch):
    project.write("k.cu")
    with pytest.raises(BuildError, match=r"Not a directory.*you may write there"):
        cukern.build(project.src, out=project.src / "k.cu" / "out", arch=80)
    project.build()
    before = project.contents()
    project.write("k.cu", kernel_code(value=2))

    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(bundle_writer, "write_if_changed", full)
    with pytest.raises(BuildError, match="No space left"):
        project.build()
    assert project.contents() == before


def test_nothing_is_written_beside_the_package_the_sources_or_a_bundle_in_use(project):
    """So all of them may be read-only. Permissions would not show it, since root ignores them."""
    project.write("k.cu")
    project.build()
    elsewhere = project.root.with_name("elsewhere")
    written = run_python(f"""
import os, sys
sys.dont_write_bytecode = True
import cukern
def watch(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        print(arguments[0])
sys.addaudithook(watch)
cukern.build(out={str(elsewhere)!r}, arch=80, exclude="[!j]*.cu")
cukern.build({str(project.src)!r}, out={str(elsewhere)!r}, arch=80)
cukern.Bundle({str(project.out)!r}).select("k", 80)""").splitlines()
    assert any(path.startswith(str(elsewhere)) for path in written)
    assert [path for path in written if path.startswith((str(ROOT), str(project.root)))] == []
