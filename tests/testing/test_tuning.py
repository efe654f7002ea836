"""`cukern.tune`. Which choice is quickest is decided by a stall, not by chance."""

import json
import subprocess
import sys

import numpy as np
import pytest

import cukern
from cukern import Kernel
from cukern.errors import TuningError
from cukern.testing import Output, Sample
from cukern.testing.tuning import results, sweep
from cukern.testing.tuning.results import Result, Trial
from tests.support import ROOT, get, put, run_python
from tests.test_display import HOSTILE, SHOWN, Page

gpu = pytest.mark.gpu
SOURCE = """
template <int kStep>
__global__ void negate(const float* x, float* out, int n, long long stall) {
  static_assert(kStep != 3);
  for (const long long start = clock64(); clock64() < start + stall;) {}
  for (int i = threadIdx.x; i < n; i += blockDim.x * kStep) out[i] = -x[i];
  if (kStep == 4) out[1LL << 44] = 0;
}"""
KERNEL = Kernel(SOURCE, "negate", variants={"kStep": [1, 2, 3, 4]})
BY = {"size": lambda x: x.size}


def negate(x, out, block, step=1, kernel=KERNEL):
    """A block of 32 is quick on fewer than 1000 elements, and one of 64 on more."""
    is_quick = step != 1 or (block == 32) == (x.size < 1000)
    kernel(x, out, x.size, 0 if is_quick else 100_000, grid=1, block=block, kStep=step)
    return block


def sample(size):
    return {"x": Sample(size, "float32"), "out": Output(size, "float32")}


def tune(choices=None, sizes=(100, 5000), function=negate, **options):
    options = {"reference": lambda x: -x, "by": BY} | options
    return cukern.tune(function, choices or {"block": [32, 64]}, map(sample, sizes), **options)


def call(cupy, tuned, size):
    x, out = put(cupy, np.arange(size, dtype="f")), put(cupy, np.zeros(size, "f"))
    block = tuned(x, out=out)
    assert (get(out) == -np.arange(size)).all()
    return block


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "cache_folder", lambda: tmp_path)


@pytest.fixture
def timings(monkeypatch):
    """The choices that are timed from now on."""
    timed, time = [], sweep.Bench.time
    monkeypatch.setattr(sweep.Bench, "time", lambda self, c: (timed.append(c), time(self, c))[1])
    return timed


@gpu
def test_it_picks_by_size_and_remembers(cupy, timings):
    for _ in ("tunes", "finds the cache"):
        tuned = tune()
        assert [call(cupy, tuned, size) for size in (100, 5000, 100)] == [32, 64, 32]
        assert tuned.choice(size=5000) == {"block": 64}
        assert len(timings) == 4
    tune({"block": [32, 64, 96]})
    assert timings[4:] == [{"block": 96}] * 2


@gpu
def test_an_edited_kernel_is_tuned_again(cupy, project, timings):
    kernel = Kernel(project.write("k.cu", SOURCE), "negate", variants={"kStep": [1]})
    for edit in ("", "", "// edited"):
        project.write("k.cu", SOURCE + edit)
        tune(sizes=[100], function=lambda x, out, block: negate(x, out, block, kernel=kernel))
    assert len(timings) == 4


@gpu
def test_choices_that_are_wrong_or_fail_are_reported_and_never_win(cupy):
    choices = [{"block": 64, "step": n} for n in (1, 2, 3)] + [{"block": 2048}]
    for _ in ("tunes", "finds the cache"):
        with pytest.warns(UserWarning, match="tuning skipped") as caught:
            tuned = tune(choices, [100])
        wrong, uncompiled, unlaunched = str(caught[0].message).splitlines()[1:]
        assert "step=2, at size=100: it disagrees with the reference" in wrong
        assert "did not compile" in uncompiled
        assert "block: expected" in unlaunched
        assert tuned.choice(size=100) == choices[0]
    with pytest.raises(TuningError, match=r"(?s)no choice works.*static assertion"):
        tune(choices[1:])


@gpu
def test_a_cached_winner_is_checked_again(cupy):
    broken = set()

    def function(x, out, block):
        negate(x, out, block)
        if block in broken:
            out.fill(0)

    assert tune(sizes=[100], function=function).choice(size=100) == {"block": 32}
    broken.add(32)
    with pytest.warns(UserWarning, match="block=32"):
        assert tune(sizes=[100], function=function).choice(size=100) == {"block": 64}


@gpu
def test_a_new_size_is_tuned_on_copies(cupy):
    def double(x, block):
        x *= 2

    samples = {"x": Sample(8, "float32", in_place=True)}
    tuned = cukern.tune(double, {"block": [1, 2]}, samples, reference=lambda x: 2 * x, by=BY)
    tuned(x := put(cupy, np.ones(9, "f")))
    assert get(x).tolist() == [2] * 9
    assert [each.sizes for each in tuned.results] == [{"size": 8}, {"size": 9}]

    tuned = tune(sizes=[100])
    assert call(cupy, tuned, 2000) == 64
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(TuningError, match="cannot be captured"):
            tuned(x, x)
        stream.end_capture()


@gpu
def test_saved_results_ship_beside_a_bundle(cupy, project):
    tune().save(path := project.out / "negate.json")
    shipped = (
        f"cukern.Kernel(SOURCE, 'negate', variants={{'kStep': [1]}}, bundle={str(project.out)!r})"
    )
    project.build(Kernel(SOURCE, "negate", variants={"kStep": [1]}), arch=None)
    printed = run_python(f"""
import cukern, cupy, functools
from tests.support import forbid_compiling
from tests.testing.test_tuning import SOURCE, call, negate, sweep, tune
forbid_compiling()
sweep.Sweep = None
tuned = tune(function=functools.partial(negate, kernel={shipped}), saved={str(path)!r})
print(call(cupy, tuned, 100), call(cupy, tuned, 5000))""")
    assert printed == "32 64"

    edited = Kernel(SOURCE + "\n", "negate", variants={"kStep": [1]})
    stale = tune(function=lambda x, out, block: negate(x, out, block, kernel=edited), saved=path)
    for _ in range(2):
        with pytest.raises(TuningError, match=r"saved results are for another negate\.cu"):
            call(cupy, stale, 100)


@gpu
def test_two_processes_share_one_tuning_and_learn_from_a_crash(cupy, tmp_path):
    def start(step):
        code = f"""
import pathlib
from tests.testing.test_tuning import sweep, tune
sweep.cache_folder = lambda: pathlib.Path({str(tmp_path)!r})
tuned = tune({{"block": [32], "step": [1, {step}]}}, [32])
print(tuned.results[0].trials["block=32, step=1"].microseconds)"""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **pipes)

    crashed, went_on = sorted(each.communicate() for each in [start(4), start(4)])
    assert "TuningError: block=32, step=4 crashed" in crashed[1]
    assert "tuning skipped" in went_on[1]
    assert start(2).communicate()[0] == went_on[0]


# The rest needs no GPU.


def result(size, dtype="float32", **times):
    trials = {
        f"block={name[1:]}": Trial(each) if each else Trial(problem="wrong")
        for name, each in times.items()
    }
    return Result({"size": size, "dtype": dtype}, trials)


FOUND = [
    result(100, b32=1, b64=2, b96=3),
    result(10_000, b32=None, b64=5, b96=4),
    result(100, "float16", b32=3, b64=2, b96=1),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr("cukern.testing.tuning.tuned.gpu_name", lambda: "a GPU")
    results.save(path := tmp_path / "tuned.json", "a GPU", FOUND)
    results.save(path, "another GPU", FOUND[:1])

    def block_of(x, scale=1, *, block):
        return block

    def load(blocks=(32, 64, 96), **changed):
        by = {"size": lambda x, scale: x.size * scale, "dtype": lambda x: x.dtype}
        return cukern.tune(block_of, {"block": blocks}, **{"by": by, "saved": path} | changed)

    load.path = path
    return load


def test_a_call_goes_by_its_sizes_however_it_is_written(load):
    tuned, x = load(), np.zeros(100, "f")
    for _ in range(2):
        assert [tuned(x), tuned(x=x), tuned(x, 100), tuned(x, scale=100)] == [32, 32, 96, 96]
        assert tuned(x.astype("float16")) == 96
    assert load([64, 96])(x) == 64
    with pytest.raises(TuningError, match="not 'size=99, dtype=float32'"):
        tuned(x[1:])
    with pytest.raises(TypeError, match=r"block_of\(\) missing .*'x'"):
        tuned()


def test_the_nearest_size_takes_only_a_choice_that_passed_at_every_size(load):
    tuned = load(unseen="nearest")
    assert [tuned(np.zeros(n, "f")) for n in (0, 99, 100, 900, 1100)] == [64, 64, 32, 64, 96]
    with pytest.raises(TuningError, match="dtype=float64"):
        tuned(np.zeros(100))


def test_files_that_do_not_fit(load, monkeypatch):
    with pytest.raises(TuningError, match="other sizes"):
        load(by=BY)
    whole = json.loads(load.path.read_bytes())
    assert [*whole["gpus"]] == ["a GPU", "another GPU"]
    for changed, message in [
        ({"gpus": {"another GPU": []}}, "not for 'a GPU'"),
        ({"gpus": {"a GPU": [{}]}}, "damaged"),
        ({"gpus": 1}, "damaged"),
        ({"version": 2}, "this cukern reads"),
    ]:
        load.path.write_text(json.dumps(whole | changed))
        with pytest.raises(TuningError, match=message):
            load()
    load.path.write_text("notes")
    with pytest.raises(TuningError, match="not a file of tuning results"):
        results.save(load.path, "a GPU", FOUND)
    assert load.path.read_text() == "notes"


@pytest.mark.parametrize(
    ("changed", "name"),
    [
        ({"blocks": []}, "choices"),
        ({"blocks": [1, "1"]}, "choices"),
        ({"by": {"size": lambda y: y}}, r"by\['size'\]"),
        ({"by": {"size": lambda block: block}}, r"by\['size'\]"),
        ({"by": ["x"]}, "by"),
        ({"unseen": "tune"}, "unseen"),
        ({"saved": None}, "reference"),
    ],
)
def test_bad_arguments(load, changed, name):
    with pytest.raises(cukern.CukernError, match=f"^{name}: "):
        load(**changed)


def test_what_it_shows(load):
    tuned = load()
    tuned.add([Result({"size": 1, "dtype": HOSTILE}, {"block=32": Trial(problem=HOSTILE)})])
    assert "size=10000, dtype=float32: block=96, 4.00 µs" in repr(tuned)
    assert Page(tuned).rows[1] == ["block=32", "1.00", "skipped", "3.00", "skipped"]
    assert Page(tuned).text.endswith(SHOWN)
    pytest.importorskip("matplotlib")
    assert [bar.get_width() for bar in tuned.plot().axes[1].patches] == [0, 5, 4]
