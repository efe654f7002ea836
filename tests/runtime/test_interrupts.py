"""After Ctrl-C anywhere in a call, the next one is right, and the caller's state is as it was."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cukern
from cukern.interrupts import with_cleanup
from cukern.ops import linear
from cukern.testing import gpu
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16
from tests.support import assert_same_bits, get, put
from tests.support.cases import every_op
from tests.support.interrupts import at_every_place
from tests.support.linear import exact_weight, layer_in, whole_numbers


@pytest.mark.parametrize("fails", [False, True])
def test_a_cleanup_runs_to_its_end(fails):
    held = []

    def work():
        held.extend("ab")
        if fails:
            raise ValueError

    def run():
        with contextlib.suppress(ValueError):
            with_cleanup(work, held.clear)

    for interrupt in at_every_place(run):
        assert not held, interrupt


def test_a_dry_run_for_torchs_shapes_leaves_ops_computing():
    torch, ours = pytest.importorskip("torch"), pytest.importorskip("cukern.torch")
    on_meta, x = torch.empty(2, 64, device="meta"), np.full(64, 3, BFLOAT16)

    def shapes():
        ours.nested.result_outline.cache_clear()
        ours.quantize(on_meta)

    shapes()
    for interrupt in at_every_place(shapes, "line"):
        x = -x  # since an unwritten result may have the last one's memory
        assert cukern.rms_norm(x, eps=0).tolist() == np.sign(x).tolist(), interrupt


def assert_survives(cupy, interrupted, checked, event="opcode", prepare=lambda: None):
    """`checked` runs just before and just after each interrupted call, as in a notebook's loop."""
    current, expected = cupy.cuda.get_current_stream(), get(checked())
    interrupted()
    gpu.synchronize()
    checked()
    prepare()
    for interrupt in at_every_place(interrupted, event):
        assert cupy.cuda.get_current_stream() is current, interrupt
        assert get(checked()).tobytes() == expected.tobytes(), interrupt
        prepare()
    with ThreadPoolExecutor(1) as pool:  # it would wait for a lock that was left held
        assert_same_bits(pool.submit(lambda: get(checked())).result(30), expected)


@pytest.mark.gpu
@every_op
def test_every_op_on_another_stream(cupy, used_stream, case):
    inputs, others, stream = case.inputs(cupy), case.inputs(cupy, seed=1), cupy.cuda.Stream()
    interrupted = functools.partial(case, **others, stream=stream)
    assert_survives(cupy, interrupted, lambda: case(**inputs)[0], "line")


@pytest.mark.gpu
def test_two_layers_of_one_shape(cupy):
    first, second = (layer_in(cupy, exact_weight((32, 256), seed=seed)) for seed in (0, 1))
    x, y = (put(cupy, whole_numbers((3, 256), BFLOAT16, seed)) for seed in (0, 1))
    assert_survives(cupy, lambda: second(y), lambda: first(x))


@pytest.mark.gpu
def test_two_prompts_of_one_shape(cupy):
    first, second = (put(cupy, random_floats((3, 1, 256, 2, 128), seed=seed)) for seed in (0, 1))
    assert_survives(cupy, lambda: cukern.attention(*second), lambda: cukern.attention(*first))


@pytest.mark.gpu
def test_a_product_by_cublas(cupy):
    x, y, weight = (put(cupy, whole_numbers((40, 64), BFLOAT16, seed)) for seed in range(3))
    assert_survives(cupy, lambda: cukern.linear(y, weight), lambda: cukern.linear(x, weight))


@pytest.mark.gpu
def test_the_next_launch_goes_on_its_own_stream(cupy):
    x = put(cupy, random_floats((4, 64)))
    own, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    call = functools.partial(cukern.rms_norm, x, out=cupy.empty_like(x))
    call(stream=own)
    nodes = pytest.importorskip("cuda.bindings.driver").cuGraphGetNodes
    for interrupt in at_every_place(lambda: call(stream=other)):
        graph, _ = gpu.capture(own, lambda: call(stream=own))
        assert nodes(graph.graph)[2] == 1, interrupt


@pytest.mark.gpu
def test_a_call_that_is_not_yet_prepared(cupy, used_stream):
    x, stream = put(cupy, random_floats((64, 8))).T, cupy.cuda.Stream()
    call = functools.partial(cukern.linear, x, put(cupy, random_floats((16, 64))))
    assert_survives(cupy, lambda: call(stream=stream), call, "line", linear._OP.forget_plans)


@pytest.mark.gpu
def test_torch_tensors(cupy, used_stream):
    torch = pytest.importorskip("torch")
    x, y = torch.randn(2, 8, 64, device="cuda")
    stream = cupy.cuda.Stream()
    assert_survives(cupy, lambda: cukern.rms_norm(y, stream=stream), lambda: cukern.rms_norm(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "quantize"])
def test_cukern_torch(cupy, used_stream, name):
    torch, ours = pytest.importorskip("torch"), pytest.importorskip("cukern.torch")
    x, y = torch.randn(2, 8, 64, device="cuda")
    allocator = cupy.cuda.get_allocator()

    def checked():
        assert cupy.cuda.get_allocator() == allocator
        return ours.rms_norm(x).cpu().numpy()

    assert_survives(cupy, lambda: getattr(ours, name)(y), checked, "line")


@pytest.mark.gpu
def test_making_a_layer(cupy, used_stream):
    weight, x = exact_weight((32, 256)).to_device(), put(cupy, whole_numbers((3, 256), BFLOAT16))
    make = functools.partial(cukern.QuantizedLinear, weight)
    assert_survives(cupy, make, lambda: make()(x), "line")
