"""The harness catches each planted fault, names it, and passes its correct twin."""

import re

import pytest

from cukern import testing
from tests.support import planted, run_python

gpu = pytest.mark.gpu

# For each: the kind of failure, and a pattern for its message, which has the shrunk case too. How a
# fault in shared memory shows depends on timing, and on whether another process clears it.
CAUGHT = {
    planted.dropped_tail: ("unwritten", r"never wrote 1 of the 1 .*Sample\(\(1,\)"),
    planted.write_past_the_end: ("bounds", r"outside out: 2 bytes .* past its end.*\(\(1,\)"),
    planted.ignored_stride: ("poison|values", r"Sample\(\([2-9], [12]\), 'bfloat16', layout="),
    planted.unwritten_output: ("unwritten", r"never wrote \d+ of the \d+ elements of out"),
    planted.narrow_accumulation: ("values", r"more than 0.51 ulp off.*Sample\(\(\d, \d\d\d?\)"),
    planted.truncating_cast: ("values", r"as from a cast that truncates"),
    planted.missing_barrier: ("poison|repeat|values", r"a race|a missing barrier|disagrees"),
    planted.uncleared_shared_memory: ("poison|repeat", r"reads shared memory|a race"),
    planted.wrong_stream: ("stream", r"not in order on CuPy's current stream"),
    planted.ignored_stream_argument: ("stream", r"not in order on the stream that it is given"),
    planted.host_synchronization: ("graph", r"cannot be captured"),
    planted.changed_input: ("input", r"changed its input x"),
    planted.read_past_the_end: ("poison", r"reads outside its inputs"),
    planted.dropped_tail_of_its_own_allocation: ("unwritten", r"elements of result"),
    planted.write_past_its_own_allocation: ("bounds", r"the 2 bytes that it allocated: 2 bytes"),
    planted.unordered_sum: ("repeat", r"two runs differ, within the tolerance"),
    planted.sum_that_is_not_cleared: ("poison", r"reads an output or an allocation before"),
}
RACES = (planted.missing_barrier, planted.uncleared_shared_memory, planted.unordered_sum)
OF_STREAMS = (planted.wrong_stream, planted.ignored_stream_argument, planted.host_synchronization)
# The emulator stops at a stray access, where a GPU shows only what comes of it.
EMULATED = {test: caught for test, caught in CAUGHT.items() if test not in OF_STREAMS} | {
    planted.write_past_the_end: ("bounds", r"thread \(1, 0, 0\) \w+ 2 bytes outside.*\(\(1,\)"),
    planted.ignored_stride: ("bounds|poison|values", CAUGHT[planted.ignored_stride][1]),
    planted.read_past_the_end: ("bounds", r"at byte 2 of x, which spans 2\n  at .*planted.cu:\d+"),
    planted.write_past_its_own_allocation: ("bounds", r"outside its arrays"),
    planted.sum_that_is_not_cleared: ("unwritten", r"of result"),  # the CPU keeps a NaN's payload
    planted.misaligned_vector: ("crash", r"16 bytes at a misaligned address.*layout='offset'"),
    planted.reused_shared_buffer: ("repeat|values", r"a race|disagrees"),
}


@pytest.mark.parametrize("kernel", planted.KERNELS, ids=lambda kernel: kernel.name)
def test_it_compiles(kernel):
    assert kernel.resources("sm_90")


@gpu
@pytest.mark.parametrize("test", CAUGHT, ids=lambda test: test.__name__)
def test_the_fault_is_caught(test):
    fault, pattern = CAUGHT[test]
    parts = test(planted=True)
    with pytest.raises(testing.CheckFailure, match=f"(?s){pattern}") as caught:
        testing.check(**parts)
    assert re.fullmatch(fault, caught.value.fault)
    if test not in RACES:
        with pytest.raises(testing.CheckFailure) as again:
            exec(caught.value.snippet, parts)
        assert again.value.fault == caught.value.fault


@pytest.mark.parametrize("test", EMULATED, ids=lambda test: test.__name__)
def test_the_emulator_catches_the_fault_and_passes_its_twin(test):
    (fault, pattern), parts = EMULATED[test], test(planted=True)
    with pytest.raises(testing.CheckFailure, match=f"(?s){pattern}") as caught:
        testing.check(**parts, device="emulator", seed=0)
    assert re.fullmatch(fault, caught.value.fault)
    with pytest.raises(testing.CheckFailure) as again:
        exec(caught.value.snippet, parts)
    assert again.value.fault == caught.value.fault
    assert testing.check(**test(planted=False), device="emulator", examples=10).cases >= 9


@gpu
@pytest.mark.parametrize("test", CAUGHT | EMULATED, ids=lambda test: test.__name__)
def test_its_twin_passes(test):
    passed = testing.check(**test(planted=False), examples=100)
    assert passed.cases >= 99
    assert passed.checks[-2:] == ("stream", "graph")


@gpu
@pytest.mark.parametrize(
    ("test", "skip"), [(planted.unordered_sum, "repeat"), (planted.host_synchronization, "graph")]
)
def test_a_check_can_be_skipped(test, skip):
    assert skip not in testing.check(**test(planted=True), skip=skip).checks


@gpu
def test_a_wrong_stream_also_fails_in_a_graph():
    with pytest.raises(testing.CheckFailure, match="replay 1 of its graph is wrong"):
        testing.check(**planted.wrong_stream(planted=True), skip=["stream", "repeat"])


@gpu
def test_a_crash_is_reported_with_the_case_that_caused_it():
    code = """
from cukern import testing
from tests.support import planted
try:
    testing.check(**planted.misaligned_vector(True), seed=0)
except testing.CheckFailure as failure:
    print(failure.fault, failure)
"""
    assert re.match(r"(?s)crash .*misaligned.*can no longer use.*layout='offset'", run_python(code))


@gpu
def test_measure_counts_each_byte_once():
    x = testing.Sample((8, 4096), "float16", layout="broadcast_rows")
    function = planted.ignored_stride(planted=False)["function"]
    speed = testing.measure(function, {"x": x, "out": testing.Output(x.shape, x.dtype)})
    assert speed.nbytes == 9 * 4096 * 2
    assert speed.share_of_copy == speed.copy_microseconds / speed.microseconds
    assert re.fullmatch(r"<[\d.]+ µs, \d+ GB/s, \d+% of copy speed>", repr(speed))
    x = testing.Sample(4096, "float32", in_place=True)
    assert testing.measure(lambda x: x.__imul__(-1), {"x": x}).nbytes == 2 * 4096 * 4
    assert testing.measure(lambda x: -x, {"x": x.make()}).nbytes == 2 * 4096 * 4
    assert testing.measure(lambda x: -x, {"x": x.make()}, nbytes=64).nbytes == 64


@gpu
def test_measure_refuses_work_that_it_would_not_time():
    arguments = {"x": testing.Sample(64, "float32"), "out": testing.Output(64, "float32")}
    with pytest.raises(ValueError, match=r"^function: .*an empty graph"):
        testing.measure(planted.wrong_stream(planted=True)["function"], arguments)
    with pytest.raises(RuntimeError):
        testing.measure(planted.host_synchronization(planted=True)["function"], arguments)
    assert testing.measure(planted.dropped_tail(planted=False)["function"], arguments).nbytes == 512
