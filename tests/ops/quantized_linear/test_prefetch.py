"""QuantizedLinear.prefetch."""

import ctypes
import struct

import numpy as np
import pytest

import cukern
from cukern.ops.quantized_linear import prefetch
from cukern.runtime import libcuda
from cukern.runtime.layout import Layout
from cukern.testing import gpu
from cukern.testing.data import random_floats, random_quantized
from cukern.values import FLOAT16, UINT8
from tests.support import assert_same_bits, get, put
from tests.support.plans import TARGETS, plan_of


@pytest.mark.parametrize("target", TARGETS.values(), ids=lambda target: f"sm_{target.arch}")
@pytest.mark.parametrize("cache_bytes", [2**21, 50 * 2**20])
@pytest.mark.parametrize("nbytes", [21 * 10**6 + 16, 62 * 10**6, 2**33 + 16])
def test_runs_span_the_tiles_and_leave_most_of_l2_alone(target, cache_bytes, nbytes):
    [launch], _ = plan_of(prefetch.OP, target, [Layout.dense((nbytes,), UINT8)], cache_bytes)
    _, period, runs = struct.unpack_from("QQI", launch.arguments)
    assert nbytes - 2 * period < (runs - 1) * period <= nbytes - prefetch.RUN_BYTES
    assert 0 < runs * prefetch.RUN_BYTES <= min(0.4 * cache_bytes, nbytes / 3)


def test_a_small_weight_takes_no_launch():
    assert plan_of(prefetch.OP, TARGETS[90], [Layout.dense((10**6,), UINT8)], 2**25) == ([], [])


def test_it_changes_no_result_outside_a_capture(xp):
    weight, x = random_quantized((64, 512), "nf4"), put(xp, random_floats((1, 512)))
    layer = cukern.QuantizedLinear(weight if xp is np else weight.to_device())
    before = layer(x)
    assert layer.prefetch() is None
    assert_same_bits(get(layer(x)), get(before))


def nodes_and_edges(graph):
    """Through libcuda, since cuda.bindings would fail a run under compute-sanitizer."""
    driver, handle = libcuda.load(), libcuda.as_pointer(graph.graph)
    nodes, edges = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
    assert driver.cuGraphGetEdges(handle, None, None, ctypes.byref(edges)) == 0
    return nodes.value, edges.value


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("steps", "format", "nodes", "edges"),
    [
        ("p", "nf4", 1, 0),
        ("pl", "nf4", 2, 0),  # the layer does not wait for it
        ("lp", "nf4", 2, 1),  # it waits for the layer
        ("pp", "nf4", 2, 1),  # and for the last prefetch
        ("lplpl", "nf4", 5, 5),
        ("lpl", "dynamic8", 2, 1),  # no tiles
    ],
)
def test_in_a_capture_it_is_a_branch_that_nothing_waits_for(cupy, steps, format, nodes, edges):
    width = 8192  # large enough for a prefetch on any GPU
    rows = random_floats((64, width), FLOAT16)  # on Turing, bfloat16 takes a second launch
    values = cupy.tile(put(cupy, rows / np.float16(width**0.5)), (width // 64, 1))
    layer, x = cukern.QuantizedLinear(cukern.quantize(values, format)), values[:1]
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()

    def chain():
        results = [x]
        for step in steps:
            if step == "p":
                layer.prefetch(stream=stream)
            else:
                results.append(layer(results[-1], stream=stream))
        return results

    expected = chain()
    graph, results = gpu.capture(stream, chain)
    graph.launch(stream)
    stream.synchronize()
    assert nodes_and_edges(graph) == (nodes, edges)
    assert_same_bits(get(results[-1]), get(expected[-1]))
