import os
import re
import subprocess
import sys

import pytest

import cukern
from cukern.cli import doctor, main
from tests.support import ROOT


def diagnose(*arguments, **variables):
    command = [sys.executable, "-m", "cukern", "doctor", *arguments]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.stderr == ""
    return done.returncode, done.stdout


def test_with_no_gpu_it_says_why_and_checks_the_rest(project):
    project.write("k.cu")
    project.build()
    status, printed = diagnose("--bundle", project.out, CUDA_VISIBLE_DEVICES="", NVCC="absent")
    assert status == 1
    assert re.search(r"PROBLEM +(driver .*Install one|GPU .*CUDA_VISIBLE_DEVICES)", printed)
    assert re.search(r"ok +NVRTC +NVRTC 1\d\.\d", printed)
    assert re.search(r"unneeded +nvcc +NVCC is 'absent'", printed)
    assert "k: has sm_80, compute_80" in printed
    assert re.search(r"skipped +launch", printed)


def test_a_wrong_bundle_and_a_cache_that_cannot_be_written(project):
    cache = project.write("k.cu") / "cache"
    project.build()
    printed = diagnose(CUKERN_BUNDLE=project.out)[1]
    assert re.search(r"PROBLEM +code +CUKERN_BUNDLE is .*does not have .*cukern build", printed)
    assert re.search(r"PROBLEM +cache .*Set CUPY_CACHE_DIR", diagnose(CUPY_CACHE_DIR=cache)[1])


def test_without_cupy_or_nvrtc(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert len(re.findall(r"PROBLEM +(CuPy|NVRTC) .*pip install '\.\[cuda13\]'", printed)) == 2


def test_a_driver_older_than_cupy(monkeypatch, capsys):
    runtime = pytest.importorskip("cupy").cuda.runtime
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 11080)
    assert main(["doctor"]) == 1
    assert re.search(r"PROBLEM +driver .*CUDA 11\.8.*Update it", capsys.readouterr().out)


@pytest.mark.gpu
def test_on_a_gpu_it_launches(project, monkeypatch, capsys):
    project.write("k.cu")
    project.build(arch="none", ptx=75)
    assert main(["doctor", "--bundle", str(project.out)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"k: loads k\.compute_75\.\w+\.ptx", printed)
    assert re.search(r"ok +launch +rms_norm ran", printed)

    monkeypatch.setattr(doctor, "upload", lambda x, device: cukern.quantized.upload(-x, device))
    assert main(["doctor"]) == 1
    assert re.search(r"PROBLEM +launch .*WRONG", capsys.readouterr().out)


def test_without_cublas_or_the_crt_headers(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(doctor.cublas, "library", lambda: None)
    monkeypatch.setattr(doctor.nvrtc, "include_folders", lambda: [tmp_path])
    main(["doctor"])
    printed = capsys.readouterr().out
    assert re.search(r"WARNING +cuBLAS .*ten times.*pip install 'cuda-toolkit\[cublas\]", printed)
    assert re.search(r"WARNING +NVRTC .*\n.*<mma\.h> will fail.*pip install", printed)
    assert "All is well" not in printed
