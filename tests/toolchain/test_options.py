import pytest

from cukern.toolchain.options import NVCC_OPTIONS, compose, for_nvrtc, values_of, without_paths


def test_options_for_nvrtc():
    assert set(NVCC_OPTIONS) - set(for_nvrtc(NVCC_OPTIONS)) == {
        "-O3",
        "--expt-relaxed-constexpr",
        "--expt-extended-lambda",
    }
    options = "--compiler-options -fPIC -DA=1 --default-stream=per-thread --verbose -lineinfo"
    assert for_nvrtc(options.split()) == ("-DA=1", "-lineinfo")
    options = "--std c++20 -O2 -isystem /x -D B=2 -Xptxas -O1,-v -Ofc=max"
    expected = ("-std=c++20", "-I/x", "-DB=2", "-Xptxas=-O1", "-Xptxas=-v", "-Ofc=max")
    assert for_nvrtc(options.split()) == expected


def test_a_users_options_follow_the_projects():
    assert compose(()) == NVCC_OPTIONS
    options = compose("--std=c++20 '-DA=b c'", fast_math=False)
    assert options[-2:] == ("-std=c++20", "-DA=b c")
    assert set(NVCC_OPTIONS) - set(options) == {"-std=c++17", "--use_fast_math"}


def test_paths_are_fixed_when_given_and_left_out_of_a_manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = compose(["-I", "a", "--include-path=b"])
    assert values_of("-I", options) == [str(tmp_path / "a"), str(tmp_path / "b")]
    assert without_paths(options) == NVCC_OPTIONS


@pytest.mark.parametrize(
    "options",
    [
        "-arch=sm_90",
        "-gencode arch=compute_90,code=sm_90",
        "-rdc=true",
        "-optf x",
        "-I",
        "'",
        [1],
        1,
    ],
)
def test_options_that_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"^options: "):
        compose(options)
