"""What every op promises about streams, graphs, threads and processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cukern
from cukern.testing import Guarded, gpu
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT32
from tests.support import assert_same_array, assert_same_bits, get, put, run_python
from tests.support.cases import CASES, every_op
from tests.support.images import QWEN2, noise

pytestmark = pytest.mark.gpu


def overwrite(targets, sources):
    for name, target in targets.items():
        target.data.copy_from_device_async(sources[name].data, target.nbytes)


@every_op
@pytest.mark.parametrize("passed", [True, False], ids=["argument", "current"])
def test_work_waits_for_a_slow_producer_on_its_stream(cupy, stall, case, passed):
    inputs, fresh = case.inputs(cupy), case.inputs(cupy, seed=1)
    expected = get(case(**fresh)[0])
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stall()
        overwrite(inputs, fresh)
        if not passed:
            result = case(**inputs)[0]
    if passed:
        result = case(**inputs, stream=stream)[0]
    assert cupy.cuda.get_current_stream() == cupy.cuda.Stream.null
    stream.synchronize()
    assert_same_bits(result, expected)


@every_op
def test_a_stream_that_use_has_set_stays_current(cupy, used_stream, case):
    for stream in (None, cupy.cuda.Stream(), cupy.cuda.Stream.null, cupy.cuda.Stream.ptds):
        case(**case.inputs(cupy), stream=stream)
        assert cupy.cuda.get_current_stream() is used_stream


def test_so_it_does_through_the_tools(cupy, used_stream, tmp_path):
    x = random_floats((4, 64))
    for use in (
        lambda: cukern.testing.check_case(cukern.rms_norm, cukern.rms_norm, {"x": x}, ulps=1),
        lambda: cukern.testing.measure(cukern.rms_norm, {"x": x}),
        lambda: cukern.save_checkpoint(tmp_path, {"w": cukern.quantize(put(cupy, x))}),
        lambda: cukern.QuantizedLinear(cukern.load_checkpoint(tmp_path, device="cuda")["w"]),
    ):
        use()
        assert cupy.cuda.get_current_stream() is used_stream


def test_the_per_thread_default_stream():
    code = """
import cupy, cukern
from cukern.testing import gpu
x = cupy.zeros((4, 64), "float32")
cukern.rms_norm(x, stream=cupy.cuda.Stream())
cupy.cuda.Device().synchronize()
assert cupy.cuda.get_current_stream() is cupy.cuda.Stream.ptds
gpu.stall(0.05)
x.fill(-4)
print(cukern.rms_norm(x, eps=0).mean())
"""
    assert run_python(code, env=os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}) == "-1.0"


@every_op
def test_the_output_is_allocated_on_the_stream(cupy, case):
    inputs, stream, seen = case.inputs(cupy), cupy.cuda.Stream(), set()

    def allocate(size):
        seen.add(cupy.cuda.get_current_stream())
        return cupy.get_default_memory_pool().malloc(size)

    with cupy.cuda.using_allocator(allocate):
        case(**inputs, stream=stream)
    assert seen == {stream}


@every_op
def test_capture_change_the_input_and_replay(cupy, case):
    inputs = case.inputs(cupy, 11)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        results = case(**inputs)
        graph = stream.end_capture()
        for seed in (1, 2):
            fresh = case.inputs(cupy, 11, seed)
            overwrite(inputs, fresh)
            graph.launch()
            for result, expected in zip(results, case(**fresh), strict=True):
                assert_same_bits(result, expected)


def test_a_chain_of_ops_in_one_graph(cupy):
    def chain(x, residual):
        normed, summed = cukern.add_rms_norm(x, residual)
        q = cukern.quantize(normed.T, nested=True)
        restored = cukern.dequantize(q)
        return [normed, summed, q, restored, cukern.patch_layout(restored.reshape(-1, 3, 2, 8))]

    def inputs(seed):
        return {
            n: put(cupy, random_floats((48, 520), seed=seed + len(n))) for n in ("x", "residual")
        }

    captured = inputs(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        graph, results = gpu.capture(stream, lambda: chain(**captured))
        for seed in (1, 2, 3):
            overwrite(captured, fresh := inputs(seed))
            expected = chain(**fresh)
            graph.launch()
            for result, values in zip(results, expected, strict=True):
                assert_same_array(result, values)


def test_a_graph_owns_its_scratch_memory(cupy):
    values = random_floats((32, 64))
    x, out = Guarded(cupy, values, "transposed"), Guarded.poisoned(cupy, values, "every_other")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cukern.rms_norm(x.array, out=out.array)
        graph = stream.end_capture()
        bystanders = [put(cupy, np.zeros_like(values)) for _ in range(4)]
        graph.launch()
        graph.launch()
        assert_same_bits(out.read(), cukern.rms_norm(put(cupy, values)))
        assert not any(get(each).any() for each in bystanders)


@pytest.mark.parametrize("shape", [(1, 4096), (64, 4096), (3000, 1024), (300, 769), (9, 65536)])
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
def test_overlapped_launches_see_their_predecessors(cupy, stall, shape, captured):
    """Each call reads what the last one wrote, as input and as weight, and overwrites its input."""

    def chain(settle):
        a, b, c = (put(cupy, random_floats(shape, FLOAT32, seed)) for seed in range(3))
        weight = put(cupy, np.ones(shape[1], FLOAT32))

        def steps():
            for _ in range(20):
                cukern.add_rms_norm(a, c, weight, out=b, residual_out=c)
                settle()
                cukern.rms_norm(b[-1], out=weight)
                settle()
                cukern.patch_layout(b[:, None, :], dtype=FLOAT32, out=a[::-1, :, None])
                settle()

        return steps, c

    with cupy.cuda.Stream(non_blocking=True) as stream:
        steps, expected = chain(stream.synchronize)
        steps()
        steps, result = chain(lambda: None)
        if captured:
            stream.begin_capture()
            steps()
            stream.end_capture().launch()
        else:
            stall()  # so that the launches queue up
            steps()
        assert np.isfinite(get(expected)).all()
        assert_same_bits(result, expected)


@pytest.mark.parametrize("pillow", ["12", "13"], ids=["across_first", "down_first"])
def test_overlapped_resizes_see_their_predecessors(cupy, stall, pillow):
    """Each reads the bytes of the last one's patches, and takes over its scratch memory."""

    def chain(xp):
        image = put(xp, noise(300, 112, 3))
        if xp is cupy:
            stall()
        for turn in range(12):
            size = (28 * (2 + turn % 3), 112 + 28 * (turn % 2))
            patches, _ = cukern.patchify(image, size=size, pillow=pillow, **QWEN2)
            image = patches.view(np.uint8).reshape(-1, 112, 3)
        return patches

    expected = chain(np)
    for _ in range(2):  # loading a kernel would wait for the stall
        assert_same_bits(chain(cupy), expected)


@pytest.mark.parametrize(("tokens", "slots"), [(1, 600), (1, 20_000), (300, 1500)])
def test_overlapped_decoder_steps_see_their_predecessors(cupy, stall, tokens, slots):
    """A step's length and cache come from the very last kernels, so a guess at them is stale."""
    steps = np.random.default_rng(0).integers(tokens, slots, (12, 1))
    lengths, positions = put(cupy, steps), put(cupy, steps + np.arange(-tokens, 0))
    tables = put(cupy, random_floats((2, slots, 32), FLOAT32) / 2)
    weight = put(cupy, random_floats((1024, 512), seed=1) / BFLOAT16.type(8))

    def chain(settle):
        x, length = put(cupy, random_floats((1, tokens, 512))), put(cupy, np.zeros(1, np.int64))
        caches = put(cupy, random_floats((2, 1, slots, 2, 64), seed=2))
        stall()
        for step in range(len(steps)):
            q, k, v = cupy.split(x.reshape(1, tokens, 8, 64), [4, 6], axis=2)
            settle(q := cukern.rotary_append(q, k, v, *tables, positions[step], *caches))
            # Without a cast, this copies the bits, and like any op it lets the next one start.
            source, target = (each.view(FLOAT32) for each in (lengths[step], length))
            settle(
                cukern.patch_layout(source[None, None], dtype=FLOAT32, out=target[None, :, None])
            )
            settle(y := cukern.attention(q, *caches, length))
            settle(y := cukern.linear(y.reshape(1, tokens, 256), weight[:, :256]))
            settle(y := cukern.gated_activation(*cupy.split(y, 2, axis=-1)))
            settle(x := cukern.rms_norm(y))
        return get(x)

    expected = chain(lambda _: gpu.synchronize())
    assert np.isfinite(expected).all()
    assert_same_bits(chain(lambda _: None), expected)


def test_eight_threads(cupy):
    inputs = [[case.inputs(cupy, seed=seed) for case in CASES] for seed in range(8)]
    expected = [[get(c(**i)[0]) for c, i in zip(CASES, each, strict=True)] for each in inputs]

    def work(thread):
        stream = cupy.cuda.Stream(non_blocking=True) if thread % 2 else None
        calls = list(zip(CASES, inputs[thread], expected[thread], strict=True)) * 100
        results = [(case(**each, stream=stream)[0], values) for case, each, values in calls]
        cupy.cuda.Device().synchronize()
        for result, values in results:
            assert_same_bits(result, values)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_new_thread_that_allocates_nothing(cupy):
    x = put(cupy, random_floats((4, 64)))
    expected = cukern.rms_norm(x)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(cukern.rms_norm, x, out=x).result(), expected)


def test_an_array_on_a_device_that_is_not_current(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    values = random_floats((4, 64))
    with cupy.cuda.Device(1):
        x = put(cupy, values)
    result = cukern.rms_norm(x)
    assert (result.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
    assert_same_bits(result, cukern.rms_norm(put(cupy, values)))
    with pytest.raises(ValueError, match=r"^weight: .*cuda:1, like x, got an array on cuda:0"):
        cukern.rms_norm(x, put(cupy, values[0]))
    with pytest.raises(ValueError, match=r"^stream: .*cuda:1.*cuda:0"):
        cukern.rms_norm(x, stream=cupy.cuda.Stream())


def test_a_bad_stream(cupy):
    with pytest.raises(TypeError, match=r"^stream: .*got 7"):
        cukern.rms_norm(put(cupy, random_floats((8,))), stream=7)


def test_import_then_fork():
    code = """
import os, numpy, cukern
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
import cupy
print(cukern.rms_norm(cupy.asarray(numpy.full(4, 3, "float16"))).get().tolist())
"""
    assert run_python(code) == "[1.0, 1.0, 1.0, 1.0]"


def test_a_new_process_with_a_warm_cache_does_not_compile(tmp_path):
    code = """
import numpy, cupy, cukern
from cupy.cuda import compiler
compiled, original = [], compiler._NVRTCProgram.compile
def spy(program, *args):
    compiled.extend(program.name_expressions or ())
    return original(program, *args)
compiler._NVRTCProgram.compile = spy
cukern.rms_norm(cupy.asarray(numpy.ones(64, "float32")))
print(len(compiled))
"""
    env = os.environ | {"CUPY_CACHE_DIR": str(tmp_path)}
    assert [run_python(code, env=env) for _ in range(2)] == ["1", "0"]


def test_a_subclass_of_cupy_ndarray(cupy):
    x = put(cupy, random_floats((4, 64)))
    subclass = type("Subclass", (cupy.ndarray,), {})
    assert_same_bits(cukern.rms_norm(x.view(type=subclass)), cukern.rms_norm(x))


def test_loading_waits_for_the_last_user_of_its_memory(cupy, stall, tmp_path):
    values = random_floats((256, 512))
    cukern.save_checkpoint(tmp_path, {"w": values})
    loaded, zeros = cukern.load_checkpoint(tmp_path, device="cuda"), put(cupy, 0 * values)
    with cupy.cuda.Stream(non_blocking=True):
        earlier = cupy.empty_like(zeros)
        stall()
        overwrite({"w": earlier}, {"w": zeros})
        address, earlier = earlier.data.ptr, None
        w = loaded["w"]
    assert w.data.ptr == address
    assert_same_bits(w, values)  # on another stream
