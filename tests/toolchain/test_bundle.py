"""Reading a bundle: choosing, verifying and loading."""

import importlib
import importlib.resources
import json
import os
import shutil
import sys
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cukern
from cukern import Bundle
from cukern.errors import BundleError
from cukern.toolchain.files import sha256
from tests.support import FIXTURES, Project, kernel_code

# Each artifact writes the architecture that it was compiled for.
CODE = kernel_code(value="__CUDA_ARCH__") + "__global__ void plain(int* out) { *out = 7; }"


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("many"))
    for name in ("k", "special"):
        project.write(f"{name}.cu", CODE)
    special = {"special": "sm_100a,sm_120f,compute_90a"}
    archs = "80,86,90,90a,100f,100a,120,compute_89"
    return project.build(arch=archs, ptx=75, arch_for=special).bundle


@pytest.fixture
def copied(many, project):
    return shutil.copytree(many.path, project.out)


@pytest.mark.parametrize(
    ("gpu", "chosen"),
    [
        ("sm_80", "sm_80"),
        ("8.6", "sm_86"),
        (89, "sm_86"),
        ("sm_90", "sm_90a"),
        ("sm_100", "sm_100a"),
        ("sm_103", "sm_100f"),
        ("12.1", "sm_120"),
        ("sm_75", "compute_75"),
        ("sm_110", "compute_89"),
    ],
)
def test_the_best_artifact_is_chosen(many, gpu, chosen):
    artifact = many.select("k", gpu)
    assert (artifact.arch, artifact.kind) == (chosen, "cubin" if chosen[0] == "s" else "ptx")
    assert artifact.path.parent == many.path


def test_when_nothing_fits_each_artifact_has_its_reason(many):
    with pytest.raises(BundleError) as caught:
        many.select("special", "10.3")
    assert str(caught.value).splitlines()[1:-1] == [
        "  sm_120f: runs only on 12.0 and later 12.x",
        "  sm_100a: runs only on 10.0",
        "  compute_90a: runs only on 9.0",
    ]
    with pytest.raises(BundleError, match=r"compute_75: needs 7\.5 or later"):
        many.select("k", 70)


def test_names(many):
    assert (list(many), len(many), "k" in many) == (["k", "special"], 2, True)
    with pytest.raises(BundleError, match=r"'absent'; it has \['k', 'special'\]"):
        many["absent"]


def test_what_is_no_bundle(tmp_path):
    with pytest.raises(BundleError, match=r"there is no manifest\.json"):
        Bundle(tmp_path / "absent")
    with pytest.raises(TypeError, match=r"^path: "):
        Bundle(3)


def test_format_version_1_opens():
    """This fixture stands for bundles that users hold. It must never be rebuilt."""
    bundle = Bundle(FIXTURES / "bundle_v1")
    chosen = {gpu: bundle.select("fill", gpu) for gpu in (90, 120)}
    assert [each.arch for each in chosen.values()] == ["sm_90", "compute_75"]
    assert chosen[90].symbols["fill<float>"].lowered == "_Z4fillIfEvPT_S0_"
    assert list(fill_from(bundle).resources("sm_90")) == ["fill<float>", "fill<bf16>"]


def fill_from(bundle):
    path, parameters = FIXTURES / "bundle_v1/source/fill.cu", {"out": "T*", "value": "T"}
    variants = {"T": ["float32", "bfloat16"]}
    return cukern.Kernel(path, "fill", parameters, variants=variants, bundle=bundle)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def artifact_in(manifest, arch):
    return next(each for each in manifest["kernels"]["k"]["artifacts"] if each["arch"] == arch)


def test_a_later_format_is_refused_by_its_number(copied):
    edit_manifest(copied, lambda manifest: manifest.update(version=2, kernels=None))
    with pytest.raises(BundleError, match=r"format version 2.*Upgrade"):
        Bundle(copied)


def test_one_changed_or_added_byte_is_noticed(copied):
    bundle = Bundle(copied)
    path = bundle.select("k", 80).path
    good = path.read_bytes()
    for bad in (good[:-1] + bytes([good[-1] ^ 1]), good + b"\0"):
        path.write_bytes(bad)
        with pytest.raises(BundleError, match="does not match its hash"):
            bundle.select("k", 80)


@pytest.mark.parametrize("route", ["../{name}", "{outside}", "..\\{name}", "link", "manifest link"])
def test_nothing_outside_the_folder_is_read(copied, route):
    inside = (
        copied / "manifest.json" if "manifest" in route else Bundle(copied).select("k", 80).path
    )
    outside = inside.rename(copied.parent / inside.name)
    if "link" in route:
        inside.symlink_to(outside)
    else:
        file = route.format(name=outside.name, outside=outside)
        edit_manifest(copied, lambda manifest: artifact_in(manifest, "sm_80").update(file=file))
    with pytest.raises(BundleError, match=r"out of the bundle|inside the folder"):
        Bundle(copied).select("k", 80)


@pytest.mark.skipif(sys.platform == "win32", reason="has no named pipes in folders")
def test_a_pipe_is_not_opened(copied):
    path = Bundle(copied).select("k", 80).path
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(BundleError, match="there is no k"):
        Bundle(copied).select("k", 80)


JSON = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.just([]), st.just({}))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), value=JSON)
def test_any_damage_to_the_manifest_gives_a_named_error_or_true_code(many, copied, data, value):
    manifest = holder = json.loads((many.path / "manifest.json").read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(holder if isinstance(holder, dict) else range(len(holder))))
        )
        if not (
            isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 5))
        ):
            break
        holder = holder[key]
    holder[key] = value
    (copied / "manifest.json").write_text(json.dumps(manifest))
    try:
        artifact = Bundle(copied).select("k", 80)
    except BundleError:
        return
    assert artifact.path.read_bytes() == many.select("k", 80).path.read_bytes()


@pytest.fixture(params=["folder", "zip"])
def package(project, monkeypatch, request):
    """An installed package with a bundle and a generated module, as a user's wheel has them."""
    project.write("k.cu", CODE)
    place = project.root / "site"
    project.write(place / "mine/__init__.py", "")
    cukern.build(
        project.src, out=place / "mine/bundle", arch=80, python_module=place / "mine/kernels.py"
    )
    if request.param == "zip":
        with zipfile.ZipFile(project.root / "mine.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
            for path in place.rglob("*.*"):
                wheel.write(path, path.relative_to(place))
        shutil.rmtree(place)
        place = project.root / "mine.whl"
    monkeypatch.syspath_prepend(place)
    yield importlib.import_module("mine.kernels")
    del sys.modules["mine"], sys.modules["mine.kernels"]


def test_package_data(package):
    bundle = Bundle(importlib.resources.files("mine") / "bundle")
    assert bundle.select("k", 86).path.read_bytes()[:4] == b"\x7fELF"
    assert package.K.select(86) == bundle.select("k", 86)


def run(cupy, function):
    out = cupy.empty(1, "int32")
    function((1,), (1,), (out,))
    return int(out.get()[0])


@pytest.mark.gpu
def test_package_data_loads(cupy, package):
    assert isinstance(package.K.module(), cupy.RawModule)
    assert run(cupy, package.K.function("plain")) == 7
    with pytest.raises(BundleError, match=r"'absent'; it has \['fill', 'plain'\]"):
        package.K.function("absent")


@pytest.mark.gpu
def test_format_version_1_runs(cupy):
    out = cupy.empty(1, "float32")
    fill_from(FIXTURES / "bundle_v1")(out, 2.5, grid=1, block=1)
    assert out.get() == 2.5


@pytest.mark.gpu
def test_an_open_bundle_follows_a_rebuild(cupy, project):
    project.write("k.cu", kernel_code(value=1))
    bundle = project.build(arch=None).bundle
    old = bundle.module("k").get_function("fill")
    assert bundle.module("k") is bundle.module("k")
    project.write("k.cu", kernel_code(value=2))
    project.build(arch=None)
    assert (run(cupy, old), run(cupy, bundle.module("k").get_function("fill"))) == (1, 2)


@pytest.mark.gpu
def test_what_the_driver_refuses_gives_way_to_the_next(cupy, project):
    gpu = cupy.cuda.Device().compute_capability
    project.write("k.cu", CODE)
    bundle = project.build(arch=f"{gpu},compute_{gpu}", ptx=75).bundle
    assert bundle.load("k").artifact.arch == f"sm_{gpu}"

    def spoil(arch, change):
        """Make an artifact into one that has the right hash, and that the driver will not take."""

        def update(manifest):
            record = artifact_in(manifest, arch)
            data = change((project.out / record["file"]).read_bytes())
            file = record["file"].replace(record["sha256"][:16], sha256(data)[:16])
            (project.out / file).write_bytes(data)
            record.update(file=file, sha256=sha256(data), size=len(data))

        edit_manifest(project.out, update)

    def from_a_later_cuda(ptx):
        return ptx.replace(b".version ", b".version 9")

    spoil(f"sm_{gpu}", lambda cubin: b"\0" * len(cubin))
    assert bundle.load("k").artifact.arch == f"compute_{gpu}"
    if gpu != "75":
        spoil(f"compute_{gpu}", from_a_later_cuda)
        assert run(cupy, bundle.module("k").get_function("fill")) == 750
    spoil("compute_75", from_a_later_cuda)
    reasons = rf"(?s)sm_{gpu}: the driver refused.*compute_75: .*UNSUPPORTED_PTX.*update the driver"
    with pytest.raises(BundleError, match=reasons):
        bundle.module("k")
