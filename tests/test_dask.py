"""Pickles, and a real cluster of two worker processes."""

import copy
import pickle

import numpy as np
import pytest

import cukern
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16
from tests.support import (
    FIXTURES,
    assert_same_array,
    assert_same_bits,
    kernel_code,
    planted,
    producers,
    put,
)
from tests.support.linear import assert_exact, exact_weight, layer_in, whole_numbers

OPS = ("rms_norm", "add_rms_norm", "patch_layout", "patchify", "quantize", "dequantize")
OPS += ("rotary", "rotary_append", "gated_activation", "attention", "linear", "join_rows")


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    import cukern.dask

    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        cukern.dask.register(client)
        cluster.scale(2)  # one that joins later
        client.wait_for_workers(2)
        yield client


@pytest.mark.parametrize("name", OPS)
def test_an_op_pickles_by_name(name):
    assert pickle.loads(pickle.dumps(getattr(cukern, name))) is getattr(cukern, name)


def test_a_kernel_pickles_and_is_made_once_a_process(project):
    path = project.write("k.cu")
    for source in (path, kernel_code()):
        kernel = cukern.Kernel(source, "fill", {"out": "int*"}, optional="out")
        first, second = (pickle.loads(pickle.dumps(kernel)) for _ in range(2))
        assert first is second
        assert (first.source, first._repr_html_()) == (kernel.source, kernel._repr_html_())
    bundle = project.build(kernel).bundle
    shipped = copy.deepcopy(cukern.Kernel(kernel_code(), "fill", {"out": "int*"}, bundle=bundle))
    assert shipped.resources("sm_80") == kernel.resources("sm_80")


@pytest.mark.gpu
def test_a_loaded_kernel_and_its_bundle_pickle(cupy, project):
    declaration = kernel_code(value="42"), "fill", {"out": "int*"}
    bundle = project.build(cukern.Kernel(*declaration), arch=None).bundle
    kernel, outs = cukern.Kernel(*declaration, bundle=bundle), cupy.zeros(2, "int32")
    kernel(outs[:1], grid=1, block=1)
    pickle.loads(pickle.dumps(kernel))(outs[1:], grid=1, block=1)
    assert outs.get().tolist() == [42, 42]


def test_map_blocks(xp, client):
    import dask.array as da

    values, weight = random_floats((1000, 192)), put(xp, random_floats((192,), seed=1))
    x = da.from_array(values, chunks=(128, -1)).map_blocks(xp.asarray)
    normed = x.map_blocks(cukern.rms_norm, weight, eps=1e-5, meta=x._meta)
    shuffled = normed.rechunk((300, -1))  # which moves chunks between the workers
    result = shuffled.map_blocks(cukern.rms_norm, meta=x._meta).compute()
    assert isinstance(result, xp.ndarray)
    assert_same_bits(result, cukern.rms_norm(cukern.rms_norm(put(xp, values), weight, eps=1e-5)))


def test_a_layer_maps_over_blocks(xp, client):
    import dask.array as da

    weight, values = exact_weight((64, 512)), whole_numbers((300, 512), BFLOAT16)
    layer, x = layer_in(xp, weight), da.from_array(values, chunks=(128, -1)).map_blocks(xp.asarray)
    y = x.map_blocks(layer, chunks=(x.chunks[0], 64), meta=x._meta)
    assert_exact(y.compute(), weight, None, values)
    sent = client.scatter(layer)
    assert client.nbytes([sent.key], summary=False)[sent.key] == layer.nbytes


def test_arrays_keep_their_bits_from_worker_to_worker(xp, client):
    first, second = client.scheduler_info()["workers"]
    values = random_floats((64, 128))
    x = client.scatter(put(xp, values), workers=[first])
    views = client.submit(lambda x: [x.T, x[::2, 1::3], x[0, 0, ...], x[:0]], x, workers=[first])
    moved = client.submit(lambda views: views, views, workers=[second]).result()
    for view, expected in zip(
        moved, [values.T, values[::2, 1::3], values[0, 0], values[:0]], strict=True
    ):
        assert isinstance(view, xp.ndarray)
        assert_same_bits(view, expected)

    q = client.submit(cukern.quantize, x, nested=True, workers=[second])
    restored = client.submit(cukern.dequantize, q, workers=[first]).result()
    assert (type(restored), restored.dtype) == (xp.ndarray, BFLOAT16)
    assert client.nbytes([q.key], summary=False)[q.key] == q.result().nbytes
    assert_same_array(q.result(), cukern.quantize(values, nested=True))
    assert_same_bits(restored, cukern.dequantize(cukern.quantize(values, nested=True)))


def test_quantized_arrays_and_checkpoints_as_arguments(xp, device, client):
    import dask.array as da

    layers = cukern.load_checkpoint(FIXTURES / "bitsandbytes_layers.safetensors", device=device)
    q = layers["experts.weight"]
    expected = cukern.dequantize(q)

    def expert(index, q):
        return cukern.dequantize(q[int(index[0])])[None]

    options = {"chunks": (1, *q.shape[1:]), "new_axis": (1, 2), "meta": expected[:0]}
    indexes = da.arange(q.shape[0], chunks=1)
    assert_same_bits(indexes.map_blocks(expert, q, **options).compute(), expected)
    assert_same_bits(indexes.map_blocks(expert, q=q, **options).compute(), expected)
    loaded = client.submit(lambda layers: cukern.dequantize(layers["experts.weight"]), layers)
    assert_same_bits(loaded.result(), expected)


@pytest.mark.parametrize("case", ["gptq v2, shuffled", "compressed nvfp4", "block fp8"])
def test_other_formats_go_from_worker_to_worker(tmp_path, device, client, case):
    stored, (first, second) = producers.CASES[case](), client.scheduler_info()["workers"]
    layers = cukern.load_checkpoint(stored.write(tmp_path), device=device)
    q = client.submit(lambda layers: layers[producers.WEIGHT], layers, workers=[first])
    values = client.submit(cukern.dequantize, q, dtype="float32", workers=[second])
    assert_same_bits(values.result(), stored.values)


def test_an_error_arrives_as_it_was_raised(client):
    with pytest.raises(cukern.CukernError, match=r"^x: .*float64"):
        client.submit(cukern.rms_norm, np.ones(4)).result()
    with pytest.raises(TypeError, match=r"^client: "):
        cukern.dask.register(client.cluster)


@pytest.mark.gpu
def test_a_kernel_of_ones_own(cupy, client):
    kernel, values = planted.DROPPED_TAIL, random_floats((1001,))

    def negate(x):
        out = cupy.empty_like(x)
        kernel(x, out, x.size, grid=1, block=256, kPlanted=False)
        return out

    assert_same_bits(client.submit(negate, put(cupy, values)).result(), -values)


@pytest.mark.gpu
def test_transports_from_gpu_to_gpu(cupy, client):
    pytest.importorskip("distributed.protocol.cupy", exc_type=ImportError)
    from distributed.protocol import deserialize, serialize

    x = put(cupy, random_floats((4, 8)))
    assert_same_bits(deserialize(*serialize(x, ["cuda"], on_error="raise")), x)
