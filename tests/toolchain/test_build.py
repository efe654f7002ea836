"""What a build takes, what it writes, and what it does again. The compilers are the real ones."""

import json
import os
import re
import runpy
import shutil

import pytest

import cukern
from cukern.cli import main
from cukern.errors import BuildError
from cukern.toolchain import nvrtc
from cukern.toolchain.files import sha256
from tests.support import kernel_code

TEMPLATE = "template <class T> __global__ void twice(T* x) { *x += *x; }\n"


def test_a_bundle_has_cubins_ptx_and_a_manifest(project, compiler):
    project.write("k.cu", kernel_code() + "__global__ void plain(float*) {}\n")
    built = project.build(arch="sm_80,sm_90a", ptx="compute_75", compiler=compiler, options="-DA=1")
    assert (built.warnings, built.link_flags) == ([], [])
    manifest = json.loads((project.out / "manifest.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("cukern-bundle", 1)
    assert manifest["compiler"].lower().startswith(f"{compiler} 1")
    listing = manifest["kernels"]["k"]
    assert {"-std=c++17", "--use_fast_math", "-DA=1"} <= set(listing["options"])
    assert [each["arch"] for each in listing["artifacts"]] == ["compute_75", "sm_80", "sm_90a"]
    for each in listing["artifacts"]:
        data = (project.out / each["file"]).read_bytes()
        assert sha256(data) == each["sha256"]
        assert b".target sm_75" in data if each["arch"] == "compute_75" else data[:4] == b"\x7fELF"
        lowered = {name: symbol["lowered"] for name, symbol in each["symbols"].items()}
        assert lowered == {"fill": "fill", "plain": "_Z5plainPf"}
    assert len(list(project.out.iterdir())) == 5
    assert "é[1]" not in json.dumps(manifest, ensure_ascii=False)


def test_declared_kernels_are_instantiated_and_proved(project, compiler):
    path = project.write("k.cu", f"namespace mine {{ {TEMPLATE} }}" + kernel_code())
    twice = cukern.Kernel(path, "mine::twice", {"x": "T*"}, variants={"T": ["bfloat16", "int"]})
    fill = cukern.Kernel(path, "fill", {"out": "int*"})
    inline = cukern.Kernel(kernel_code("inline_"), "inline_", {"out": "int*"})
    bundle = project.build([project.src, twice, fill, inline], compiler=compiler).bundle
    assert list(bundle) == ["inline_", "k"]
    assert {name: each.lowered for name, each in bundle.select("k", 80).symbols.items()} == {
        "fill": "fill",
        "mine::twice<__nv_bfloat16>": "_ZN4mine5twiceI13__nv_bfloat16EEvPT_",
        "mine::twice<int>": "_ZN4mine5twiceIiEEvPT_",
    }
    with pytest.raises(cukern.CukernError, match="the Python declaration of fill"):
        project.build(cukern.Kernel(path, "fill", {"out": "float*"}), compiler=compiler)


def test_exactly_the_affected_files_are_rebuilt(project, compiler):
    inner = project.write("deep/inner.h", "#define VALUE 1111\n")
    project.write("deep/outer.h", '#include "inner.h"\n')
    project.write("uses.cu", kernel_code("a", "VALUE", "deep/outer.h"))
    other = project.write("other.cu")
    assert project.rebuilt(compiler=compiler) == ["other", "uses"]
    times = {path: path.stat().st_mtime_ns for path in project.out.glob("[!.]*")}
    other.touch()
    assert project.rebuilt(compiler=compiler) == []
    assert times == {path: path.stat().st_mtime_ns for path in project.out.glob("[!.]*")}

    old = inner.stat()
    inner.write_text("#define VALUE 2222\n")
    os.utime(inner, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert project.rebuilt(compiler=compiler) == ["uses"]
    assert " 2222;" in project.ptx("uses")

    other.unlink()
    assert project.rebuilt(compiler=compiler) == []
    assert list(cukern.Bundle(project.out)) == ["uses"]
    assert not list(project.out.glob("other*"))


def test_what_else_causes_a_rebuild(project, monkeypatch):
    project.write("k.cu", kernel_code("k", "VALUE", "toolkit.h"))
    toolkit = project.write("../toolkit/toolkit.h", "")
    folders = [toolkit.parent, *nvrtc.include_folders()]
    monkeypatch.setattr(nvrtc, "include_folders", lambda: folders)
    settings = {"options": "-DVALUE=1111", "watch": project.write("../data/table.txt", "1").parent}

    def compiled(**changed):
        settings.update(changed)
        built = project.build(**settings)
        assert project.rebuilt(**settings) == []
        return [target for _, target in built.compiled]

    everything = ["sm_80, compute_80"]
    assert compiled() == everything
    assert compiled(options="-DVALUE=2222") == everything
    assert " 2222;" in project.ptx("k")
    assert compiled(fast_math=False) == everything
    project.write("../data/table.txt", "2")
    assert compiled() == everything
    toolkit.write_text("// a new release")
    assert compiled() == everything
    monkeypatch.setattr(nvrtc, "version", lambda: "NVRTC 99")
    assert compiled() == everything
    assert compiled(arch="sm_80,sm_90") == ["sm_90"]
    assert compiled(arch="sm_80") == []
    assert not list(project.out.glob("*sm_90*"))


def test_a_moved_project_is_up_to_date_and_jobs_do_not_change_the_bytes(project):
    project.write("inc/a.h", "#define VALUE 1\n")
    path = project.write("k.cu", TEMPLATE.replace("class T", "class T, int N"))
    project.write("plain.cu", kernel_code("k", "VALUE", "a.h"))
    many = {"T": ["int"], "N": range(20)}
    sources = [project.src, cukern.Kernel(path, "twice", {"x": "T*"}, variants=many)]
    project.build(sources, include=project.src / "inc", jobs=1)
    first = project.contents()
    shutil.rmtree(project.out)
    project.build(sources, include=project.src / "inc", jobs=3)
    assert project.contents() == first
    moved = project.root.rename(project.root.with_name("moved"))
    built = cukern.build(
        moved / "src/plain.cu", out=moved / "out", arch=80, include=moved / "src/inc"
    )
    assert built.compiled == []


def test_watching_a_folder_that_holds_the_outputs(project):
    project.write("k.cu")
    settings = {"watch": project.root, "python_module": project.root / "kernels.py"}
    assert project.rebuilt(**settings) == ["k"]
    assert project.rebuilt(**settings) == []


@pytest.mark.parametrize(
    ("sources", "exclude", "names"),
    [
        (["."], [], ["a/k", "b/k", "old_test", "top"]),
        (["top.cu", "a", "./top.cu", "b/../top.cu"], [], ["k", "top"]),
        (["a/k.cu", "b/k.cu"], [], ["a/k", "b/k"]),
        (["**/k.cu"], [], ["a/k", "b/k"]),
        (["*"], ["b"], ["k", "old_test", "top"]),
        (["."], ["*_test.cu", "a/*"], ["k", "top"]),
        (["."], ["**/b/**", "top"], ["k", "old_test"]),
        (["."], ["./src/a", "src/**/top.cu"], ["k", "old_test"]),
        (["."], ["{src}/a/k.cu", "{src}/*.cu"], ["k"]),
        (["."], ["s*", "a b", "*é*"], ["a/k", "b/k", "old_test", "top"]),
    ],
)
def test_sources_and_their_names(project, monkeypatch, sources, exclude, names):
    monkeypatch.chdir(project.root)
    for name in ("top.cu", "old_test.cu", "a/k.cu", "b/k.cu", "a/notes.txt", ".hidden/k.cu"):
        project.write(name, kernel_code(value=ord(name[0]) * 100))
    exclude = [each.format(src=project.src) for each in exclude]
    bundle = project.build([f"{project.src}/{each}" for each in sources], exclude=exclude).bundle
    assert list(bundle) == names
    if "a/k" in names:
        assert " 9700;" in project.ptx("a/k")
        assert " 9800;" in project.ptx("b/k.cu")


def test_architectures_for_single_files(project):
    hopper = '__global__ void k() { asm("wgmma.fence.sync.aligned;"); }'
    project.write("hopper_k.cu", hopper)
    declared = cukern.Kernel(project.write("declared.cu", hopper), "k", {}, arch="sm_90a")
    project.write("any.cu")
    project.build([project.src, declared], ptx="compute_75", arch_for={"hopper_*": "sm_90a"})
    assert project.archs("any") == ["compute_75", "sm_80"]
    assert project.archs("hopper_k") == project.archs("declared") == ["sm_90a", "compute_90a"]


@pytest.mark.parametrize("folder", ["a,b", "$HOME `id`", "it's"])
def test_awkward_paths_and_macros(project, compiler, folder):
    project.write(f"{folder}/include/value.h", "#define VALUE (MAX(1111, 2) + sizeof TEXT)\n")
    path = project.write(f"{folder}/{folder}.cu", kernel_code("k", "VALUE", "value.h"))
    options = ["-DMAX(a,b)=(a>b?a:b)", '-DTEXT="$a, b"']
    project.build(path, include=path.parent / "include", options=options, compiler=compiler)
    assert " 1117;" in project.ptx(folder)
    header = project.write(f"{folder}/include/value.h", "#error here")
    with pytest.raises(cukern.CukernError, match=re.escape(str(header))):
        project.build(path, include=header.parent, compiler=compiler)


def test_files_as_editors_save_them(project, compiler):
    project.write("k.cu", b"\xef\xbb\xbf// caf\xe9\r\n" + kernel_code().encode()[:-1] + b" // \\")
    assert list(project.build(compiler=compiler).bundle.select("k", 80).symbols) == ["fill"]
    project.write("k.cu", kernel_code("wide").encode("utf-16"))
    assert list(project.build().bundle.select("k", 80).symbols) == ["wide"]
    project.write("k.cu", kernel_code().encode("utf-16-le"))
    with pytest.raises(ValueError, match=r"k\.cu \(is it UTF-16"):
        project.build(compiler=compiler)


def test_warnings_are_passed_on(project):
    project.write("k.cu", "__global__ void k() { int unused; }")
    project.write("template.cu", TEMPLATE)
    unused, empty = project.build(arch="80,90").warnings
    assert "k.cu(1): warning" in unused
    assert "ptxas" not in unused
    assert "template.cu has no kernel" in empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sources": "absent.cu"}, "sources: .*absent.cu"),
        ({"sources": "*.absent"}, r"sources: .*\*.absent"),
        ({"sources": __file__}, "sources: expected .cu files"),
        ({"sources": [3]}, "sources: expected a path, got int"),
        ({"sources": []}, "sources: expected something to build"),
        ({"exclude": "*"}, "sources: expected something to build"),
        ({"include": "absent"}, "include: .*absent"),
        ({"watch": "absent"}, "watch: .*absent"),
        ({"arch": "sm_52"}, "arch: .*supports"),
        ({"arch_for": {"absent": 90}}, "arch_for: .*absent"),
        ({"compiler": "gcc"}, "compiler: .*gcc"),
        ({"compiler": "nvrtc", "static_library": "k.a"}, "compiler: "),
        ({"jobs": 0}, "jobs: "),
        ({"python_module": "kernels"}, "python_module: "),
    ],
    ids=str,
)
def test_bad_arguments(project, arguments, message):
    project.write("k.cu")
    with pytest.raises(cukern.CukernError, match=f"^{message}"):
        cukern.build(**{"sources": project.src, "out": project.out, "arch": 80} | arguments)
    assert not list(project.out.glob("[!.]*"))


def test_declarations_of_one_file_must_agree(project):
    path = project.write("k.cu")
    kernels = [cukern.Kernel(path, "fill", {"out": "int*"}, options=o) for o in ("-DA", "-DB")]
    with pytest.raises(ValueError, match="the same options"):
        project.build(kernels)


def test_the_generated_module(project):
    for name in ("rms-norm.cu", "a/k.cu", "b/k.cu", "2d.cu"):
        project.write(name)
    path = project.root / "package" / "kernels.py"
    project.build(python_module=path)
    names = runpy.run_path(str(path))
    constants = {"RMS_NORM": "rms-norm", "A_K": "a/k", "B_K": "b/k", "KERNEL_2D": "2d"}
    assert {constant: names[constant].name for constant in constants} == constants
    assert names["A_K"].select("sm_86").arch == "sm_80"

    written = path.stat().st_mtime_ns
    project.write("2d.cu", kernel_code(value=2))
    assert project.rebuilt(python_module=path) == ["2d"]
    assert path.stat().st_mtime_ns == written
    (project.src / "2d.cu").unlink()
    project.build(python_module=path)
    assert "KERNEL_2D" not in path.read_text()
    project.write("rms_norm.cu")
    with pytest.raises(ValueError, match="RMS_NORM for rms-norm and for rms_norm"):
        project.build(python_module=path)


def test_files_that_are_not_the_builds_own_are_kept(project):
    project.write("k.cu")
    mine = project.write("../out/manifest.json", '{"name": "my web app"}')
    with pytest.raises(BuildError, match="not a bundle's manifest"):
        project.build()
    mine = mine.rename(project.out / "mine.py")
    with pytest.raises(BuildError, match="did not generate it"):
        project.build(python_module=mine)
    project.write("../out/k.sm_80.cubin", "mine too")
    project.build()
    assert {"mine.py", "k.sm_80.cubin"} < project.contents().keys()
    assert mine.read_text() == '{"name": "my web app"}'


def test_the_command(project, capsys, monkeypatch):
    project.write("inc/a.h", "")
    project.write("k.cu", kernel_code("k", "A + B", "a.h"))
    project.write("skipped.cu", "nonsense")
    declaring = f"import cukern\nk = cukern.Kernel({TEMPLATE!r}, 'twice', {{'x': 'T*'}}, "
    project.write("declared.py", declaring + "variants={'T': ['float']})")
    monkeypatch.chdir(project.src)
    command = (
        "build . declared.py --out ../out --arch sm_80,sm_90 --ptx compute_75 --exclude skip* "
    )
    command += "--arch-for twice=86 -I inc -DA=1000 --option=-DB=111 --watch inc -j 2"
    assert main([*command.split(), "-v"]) == 0
    printed = capsys.readouterr().out
    assert "k      compute_75, sm_80, sm_90" in printed
    assert "0 B spilled  twice<float>" in printed
    assert project.archs("twice") == ["sm_86", "compute_86"]
    assert " 1111;" in project.ptx("k")
    assert main(command.replace("declared.py", "--import declared").split()) == 0
    assert "Nothing to compile" in capsys.readouterr().out
    assert main(["build", "skipped.cu", "--out", "../out", "--arch", "80"]) == 1
    assert "skipped.cu(1): error" in capsys.readouterr().err


def test_the_progress_bar(project, capsys):
    project.write("k.cu")
    project.build(arch="80,90", progress=True)
    assert "2/2" in capsys.readouterr().err
