"""What stays allocated, for how long, and what happens when the GPU is full."""

import gc

import numpy as np
import pytest

import cukern
from cukern.devices import with_room
from cukern.errors import DeviceMemoryError
from cukern.testing import gpu
from cukern.testing.data import random_quantized
from cukern.values import BFLOAT16
from tests.support import put, run_python
from tests.support.linear import assert_exact, exact_weight, layer_in, whole_numbers

ROUNDING = 8 * 512  # of a layer's allocations, by CuPy's pool


@pytest.fixture
def pool(cupy):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "nested"), [("nf4", False), ("nf4", True), ("int8", False)])
def test_a_layer_from_a_checkpoint_holds_its_nbytes(tmp_path, pool, format, nested):
    weight = random_quantized((1024, 1024), format, nested=nested)
    cukern.save_checkpoint(tmp_path, {"l.weight": weight})
    loaded = cukern.load_checkpoint(tmp_path, device="cuda")
    layer = cukern.QuantizedLinear(loaded["l.weight"])
    assert 0 <= pool.used_bytes() - layer.nbytes < ROUNDING
    del layer
    scales = loaded["l.weight"].scales
    assert 0 <= pool.used_bytes() - scales.nbytes < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_a_tiled_layer_from_a_slice_lets_the_rest_go(cupy, pool, format):
    experts, x = exact_weight((8, 256, 512), format), whole_numbers((3, 512), BFLOAT16)
    layer = cukern.QuantizedLinear(experts.to_device()[3])
    assert 0 <= pool.used_bytes() - layer.nbytes < ROUNDING
    assert_exact(layer(put(cupy, x)), experts[3], None, x)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "tokens"), [((64, 512), 3), ((21, 40), 3), ((21, 40), 70)])
def test_a_graph_keeps_its_layer_for_as_long_as_it_lives(cupy, pool, shape, tokens):
    weight, bias = exact_weight(shape), whole_numbers(shape[:1])
    x = whole_numbers((tokens, shape[1]), BFLOAT16)
    placed, out = put(cupy, x), cupy.empty((tokens, shape[0]), BFLOAT16)
    without, layers = pool.used_bytes(), [layer_in(cupy, weight, bias)]
    stream = cupy.cuda.Stream(non_blocking=True)
    graph, _ = gpu.capture(stream, lambda: layers.pop()(placed, out=out, stream=stream))
    gc.collect()
    assert pool.used_bytes() > without + weight.codes.nbytes
    squatter = layer_in(cupy, exact_weight(shape, seed=1), -bias)
    graph.launch(stream)
    stream.synchronize()
    assert_exact(out, weight, bias, x)

    del graph, squatter
    assert pool.used_bytes() == without


@pytest.mark.gpu
def test_the_pools_spare_blocks_are_freed_for_the_driver(cupy):
    pool = cupy.get_default_memory_pool()
    cupy.empty(2**28, np.uint8)

    def load():
        if pool.free_bytes() >= 2**28:
            raise cupy.cuda.driver.CUDADriverError(2)
        return "loaded"

    def fail():
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    assert with_room(load) == "loaded"
    with pytest.raises(MemoryError, match="memory is full") as caught:
        with_room(fail)
    assert caught.type is DeviceMemoryError


@pytest.mark.gpu
@pytest.mark.parametrize("spare", [True, False], ids=["spare", "held"])
def test_first_calls_on_a_full_gpu(pytestconfig, spare):
    if not pytestconfig.getoption("--soak"):
        pytest.skip("needs --soak")
    code = f"""
import contextlib, cupy, cukern
from tests.support.linear import *
x, weight = (put(cupy, whole_numbers((64, 512), BFLOAT16, seed)) for seed in (0, 1))
normed, product = cupy.empty_like(x), cupy.empty((64, 64), BFLOAT16)
for call in (lambda: cukern.rms_norm(x, out=normed), lambda: cukern.linear(x, weight, out=product)):
    workspace, hoard = cupy.cuda.alloc(2**25), []
    for size in (2**30, 2**25, 2**21, 2**16, 2**9):
        with contextlib.suppress(MemoryError):
            while True:
                hoard.append(cupy.cuda.alloc(size))
    del workspace, hoard[:{8 * spare}]
    try:
        call()
        print("ran")
    except MemoryError:
        print("full")
    del hoard
    call()
    cupy.get_default_memory_pool().free_all_blocks()
assert (get(product) == cukern.linear(get(x), get(weight))).all()
assert_close(normed, cukern.rms_norm(get(x)), ulps=1)
"""
    assert set(run_python(code).split()) <= {"ran"} | ({"full"} if not spare else set())
