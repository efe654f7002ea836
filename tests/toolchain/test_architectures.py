"""Spellings of architectures, what runs where, and which ones a build is for."""

from types import SimpleNamespace

import pytest

from cukern import CukernError
from cukern.toolchain import targets
from cukern.toolchain.architectures import parse, parse_list
from cukern.toolchain.targets import Targets

COMPILER = SimpleNamespace(version="NVRTC 13", archs={75, 80, 86, 89, 90, 100, 103, 120, 121})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *[(each, "sm_86") for each in ("8.6", "86", 86, 8.6, (8, 6), "SM_86", "sm86", " sm_86 ")],
        *[(each, "sm_90a") for each in ("sm_90a", "90a", "9.0a")],
        ("120f", "sm_120f"),
        ("10.0", "sm_100"),
        ("compute_75", "compute_75"),
    ],
)
def test_spellings(given, expected):
    assert str(parse("arch", given)) == expected


@pytest.mark.parametrize("given", ["", "9", "12", "hopper", "sm_90x", "8.10", "80a", "90f", None])
def test_what_is_no_architecture(given):
    with pytest.raises(ValueError, match=r"^arch: expected"):
        parse("arch", given)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("sm_80,sm_90", "sm_80 sm_90"),
        ("8.0; 9.0 9.0,", "sm_80 sm_90"),
        ((80, 90), "sm_80 sm_90"),
        ((8, 6), "sm_86"),
        (["80,86", (9, 0)], "sm_80 sm_86 sm_90"),
        ("8.6+PTX", "sm_86 compute_86"),
        ("none", ""),
    ],
)
def test_lists(given, expected):
    assert " ".join(map(str, parse_list("arch", given))) == expected


@pytest.mark.parametrize(
    ("code", "runs_on"),
    [
        ("sm_80", [80, 86, 89]),
        ("sm_86", [86, 89]),
        ("sm_90a", [90]),
        ("sm_100a", [100]),
        ("sm_100f", [100, 103]),
        ("sm_103f", [103]),
        ("compute_89", [89, 90, 100, 103, 120]),
        ("compute_90a", [90]),
        ("compute_100f", [100, 103]),
    ],
)
def test_what_runs_where(code, runs_on):
    gpus = [75, 80, 86, 89, 90, 100, 103, 120]
    assert [gpu for gpu in gpus if parse("arch", code).obstacle(gpu) is None] == runs_on


@pytest.fixture
def choose(project, monkeypatch):
    def choose(arch=None, ptx=None, gpus=(), **variables):
        listing = "".join(f"echo {gpu};" for gpu in gpus) or "exit 9"
        monkeypatch.setenv("PATH", str(project.script("bin/nvidia-smi", listing).parent))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Targets(COMPILER, arch, ptx)

    return choose


EVERYTHING = {"CUKERN_CUDA_ARCHES": "80,89", "CUDA_COMPUTE_CAP": "8.6", "gpus": ["12.0"]}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (EVERYTHING | {"arch": "90", "ptx": "75", "CUKERN_PTX_ARCH": "80"}, "compute_75 sm_90"),
        (EVERYTHING | {"CUKERN_PTX_ARCH": "compute_75"}, "compute_75 sm_80 sm_89"),
        (EVERYTHING, "sm_80 compute_80 sm_89"),
        (EVERYTHING | {"CUKERN_CUDA_ARCHES": ""}, "sm_86 compute_86"),
        ({"gpus": ["9.0", "8.6", "9.0"]}, "sm_86 compute_86 sm_90"),
        ({}, "sm_75 compute_75 sm_80 sm_90 sm_100 sm_120"),
        ({"arch": "90a,100"}, "sm_90a sm_100 compute_100"),
        ({"arch": "90a"}, "sm_90a compute_90a"),
        ({"arch": "none", "ptx": "compute_75"}, "compute_75"),
        ({"arch": "compute_75"}, "compute_75"),
        ({"arch": "90", "ptx": "none"}, "sm_90"),
    ],
)
def test_where_targets_come_from(choose, given, expected):
    assert " ".join(map(str, choose(**given).common)) == expected


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (["13.0"], "compute_121"),
        (["10.7"], "sm_103 compute_103"),
        (["7.0", "9.0"], "sm_90 compute_90"),
    ],
)
def test_gpus_that_the_compiler_does_not_know(choose, gpus, expected):
    chosen = choose(gpus=gpus)
    assert " ".join(map(str, chosen.common)) == expected
    assert f"does not know this {gpus[0]} GPU" in chosen.notes[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"arch": "sm_130"}, r"arch: .*NVRTC 13 supports \(75, .*121\), got sm_130"),
        ({"ptx": "compute_52"}, "ptx: .*got compute_52"),
        ({"CUDA_COMPUTE_CAP": "ampere"}, "CUDA_COMPUTE_CAP: .*ampere"),
        ({"arch": "none", "ptx": "none"}, "at least one architecture"),
        ({"gpus": ["6.1"]}, "does not know this 6.1 GPU.*older CUDA"),
    ],
)
def test_targets_that_cannot_be_built(choose, given, message):
    with pytest.raises(CukernError, match=message):
        choose(**given)


def test_no_nvidia_smi_means_no_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert targets.present_gpus() == []


@pytest.mark.gpu
def test_the_real_gpu_is_found(cupy):
    assert int(cupy.cuda.Device().compute_capability) in targets.present_gpus()
