"""Every op on tensors: eagerly, through the dispatcher, compiled and captured."""

import dataclasses
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cukern
from cukern.testing.data import random_floats, random_quantized
from cukern.values import FLOAT16, FLOAT32
from tests.support import assert_same_array, put, run_python
from tests.support.images import QWEN2, noise
from tests.support.tensors import array_of, assert_same_tensors, compiled, ours, tensor, torch


def floats(seed, *shapes):
    return [random_floats(shape, seed=seed + i) for i, shape in enumerate(shapes)]


def angles(n, seed):
    return [*random_floats((2, 40, 8), FLOAT32, seed), np.arange(n)]


CALLS = {  # from a size and a seed, the arguments by position and by name
    "rms_norm": lambda n, s: (floats(s, (n, 64), (64,)), {"eps": 1e-3}),
    "add_rms_norm": lambda n, s: (floats(s, (n, 64), (n, 64)), {"cast_before_weight": True}),
    "attention": lambda n, s: (floats(s, (2, 3, 4, 64), *[(2, n, 2, 64)] * 2), {"scale": 0.5}),
    "attention masked": lambda n, s: (
        floats(s, (1, n, 4, 64), (5, 4, 2, 64), (5, 4, 2, 32)),
        {"window": 4, "softcap": 2.0, "sinks": floats(s, (4,))[0], "starts": np.array([0, 9, 16])}
        | {"mask": floats(s, (n, 16))[0] > 0, "pages": np.array([[3, 0, 4, 1]])},
    ),
    "gated_activation": lambda n, s: (floats(s, (n, 64), (n, 64)), {"activation": "gelu"}),
    "linear": lambda n, s: (floats(s, (4 * n, 64), (24, 64), (24,)), {}),
    "linear fused": lambda n, s: (
        floats(s, (n, 64), (24, 64)),
        {"norm": cukern.RMSNorm(floats(s, (64,))[0], 0.5), "residual": floats(s, (n, 12))[0]}
        | {"lora": cukern.LoRA(*floats(s, (4, 64), (24, 4))), "activation": "gelu", "gated": True},
    ),
    "rotary normed": lambda n, s: (
        [*floats(s, (2, n, 2, 16)), *angles(n, s)],
        {"norm": cukern.RMSNorm()},
    ),
    "patch_layout": lambda n, s: (floats(s, (n, 3, 2, 8)), {"dtype": FLOAT16}),
    "rotary": lambda n, s: ([*floats(s, (2, n, 2, 16)), *angles(n, s)], {"interleaved": True}),
    "rotary_append": lambda n, s: (
        [*floats(s, *[(2, n, 2, 16)] * 3), *angles(n, s), *floats(s, *[(2, 40, 2, 16)] * 2)],
        {},
    ),
    "rotary with axes": lambda n, s: (
        [*floats(s, (2, n, 2, 16)), *angles(n, s)[:2], np.arange(2 * n).reshape(n, 2)],
        {"axes": [0, 1] * 4},
    ),
    "scale_add": lambda n, s: (floats(s, (2, n, 64), (2, 1, 64), (2, n, 64)), {}),
    "segment_mean": lambda n, s: ([*floats(s, (n, 64)), np.array([0, 1, n])], {"dtype": FLOAT32}),
    "layer_norm": lambda n, s: (floats(s, (2, n, 64), (2, 1, 64), (64,)), {"weight_shift": 1.0}),
    "add_layer_norm": lambda n, s: (floats(s, (n, 64), (n, 64)), {"eps": 1e-3}),
    "softmax": lambda n, s: (floats(s, (n, 64)), {"log": True, "dtype": FLOAT32}),
    "activate": lambda n, s: ([*floats(s, (n, 64)), "relu"], {}),
    "top_k": lambda n, s: ([*floats(s, (n, 64)), 7], {}),
    "route": lambda n, s: ([*floats(s, (n, 64)), 4], {"scoring": "sigmoid"}),
    "sample": lambda n, s: (
        [*floats(s, (n, 64)), np.arange(n) + s],
        {"top_k": 9, "top_p": np.linspace(0, 1, n)},
    ),
    "embedding": lambda n, s: ([*floats(s, (9, 64)), np.arange(n)], {}),
    "embedding quantized": lambda n, s: (
        [random_quantized((9, 256), "q4_k", seed=s), np.arange(n)],
        {"dtype": FLOAT16},
    ),
    "quantize": lambda n, s: ([*floats(s, (n, 64)), "fp4"], {"nested": True}),
    "dequantize": lambda n, s: ([random_quantized((n, 256), "nf4", nested=True, seed=s)], {}),
    "join_rows": lambda n, s: ([[random_quantized((i, 256), "q4_k", seed=s) for i in (n, 2)]], {}),
    "patchify": lambda n, s: ([noise(9 * n, 50, 3, seed=s)], {**QWEN2, "size": (28, 56)}),
    "patchify list": lambda n, s: ([[noise(28, 28 * i, 3, seed=s) for i in (n, 1)]], QWEN2),
}
WITH_SYMBOLIC_SIZES = list(CALLS)[:19]
every_op = pytest.mark.parametrize("name", CALLS)


def converted(value, plain, quantized, dtype=lambda each: each):
    if isinstance(value, cukern.RMSNorm | cukern.LoRA):
        return value._make(converted(tuple(value), plain, quantized, dtype))
    if isinstance(value, list | tuple):
        return type(value)(converted(each, plain, quantized, dtype) for each in value)
    if isinstance(value, dict):
        return {name: converted(each, plain, quantized, dtype) for name, each in value.items()}
    if isinstance(value, cukern.QuantizedArray):
        return quantized(value)
    if isinstance(value, np.dtype):
        return dtype(value)
    return plain(value) if hasattr(value, "dtype") else value


def for_torch(value, device):
    return converted(
        value,
        lambda array: tensor(cukern.devices.download(array), device),
        lambda q: ours.QuantizedTensor.from_array(q.to_host()).to(device),
        lambda dtype: getattr(torch, dtype.name),
    )


def arguments(name, device, size=5, seed=0):
    return for_torch(CALLS[name](size, seed), device)


def outcome(function, given):
    """The result, and the arguments as the call has left them."""
    return function(*given[0], **given[1]), given[0]


def op(name, module=ours):
    return getattr(module, name.split()[0])


def test_it_has_every_op():
    defined = (each for each in cukern.__all__ if hasattr(cukern.reference, each))
    functions = {name for name in defined if inspect.isfunction(getattr(cukern, name))}
    assert functions == {name.split()[0] for name in CALLS}
    for name in functions:
        expected = list(inspect.signature(op(name, cukern)).parameters)[:-1]  # but `stream`
        assert list(inspect.signature(op(name)).parameters) == expected
        assert pickle.loads(pickle.dumps(op(name))) is op(name)


def test_nothing_else_imports_torch():
    assert run_python("import sys, cukern, cukern.cli; print('torch' in sys.modules)") == "False"


@every_op
def test_the_bits_are_those_of_arrays(xp, device, name):
    place = (lambda q: q) if xp is np else cukern.QuantizedArray.to_device
    native = converted(CALLS[name](5, 0), lambda array: put(xp, array), place)
    expected = for_torch(outcome(op(name, cukern), native), device)
    assert_same_tensors(outcome(op(name), arguments(name, device)), expected)


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "cukern":
            self.calls.append((function, args, kwargs))
        return function(*args, **kwargs)


@every_op
def test_a_mode_sees_the_registered_op_which_passes_opcheck(device, name):
    expected, given = outcome(op(name), arguments(name, device)), arguments(name, device)
    with Recorder() as recorder:
        actual = outcome(op(name), given)
    assert_same_tensors(actual, expected)
    (call,) = recorder.calls
    torch.library.opcheck(*call)


@every_op
def test_compiled_at_several_sizes(device, name):
    function = compiled(lambda given: outcome(op(name), given)[0], device)
    for size in (3, 5, 6):
        given, expected = arguments(name, device, size), arguments(name, device, size)
        settled = size == 6 and name in WITH_SYMBOLIC_SIZES
        with torch.compiler.set_stance("fail_on_recompile" if settled else "default"):
            assert_same_tensors((function(given), given[0]), outcome(op(name), expected))


@every_op
def test_shapes_on_the_meta_device(name):
    expected = op(name)(*(given := arguments(name, "cpu"))[0], **given[1])
    actual = op(name)(*(given := arguments(name, "meta"))[0], **given[1])
    assert repr(ours.nested.split(actual, [])) == repr(ours.nested.split(expected, []))


@pytest.mark.gpu
@every_op
def test_reduce_overhead(name):
    counters = torch._dynamo.utils.counters
    counters.clear()
    function = torch.compile(
        lambda given: outcome(op(name), given)[0], mode="reduce-overhead", fullgraph=True
    )
    for seed in range(4):
        given = arguments(name, "cuda", seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_tensors(
            function(given), outcome(op(name), arguments(name, "cuda", seed=seed))[0]
        )
    assert counters["inductor"]["cudagraph_skips"] == (name == "rotary_append")  # its inputs move


@pytest.mark.gpu
@every_op
def test_a_first_call_in_a_graph(name):
    given, fresh = arguments(name, "cuda", size=7), arguments(name, "cuda", size=7, seed=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = outcome(op(name), given)
    for old, new in zip(*(tensors_of(each) for each in (given, fresh)), strict=True):
        old.copy_(new)
    graph.replay()
    assert_same_tensors(actual, outcome(op(name), fresh))


def tensors_of(value):
    ours.nested.split(value, found := [])
    return found


@pytest.mark.gpu
@every_op
def test_on_torchs_stream_and_from_its_allocator(cupy, name):
    given, fresh = arguments(name, "cuda"), arguments(name, "cuda", seed=1)
    expected = outcome(op(name), arguments(name, "cuda", seed=1))
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    torch.cuda.synchronize()
    before = pool.total_bytes()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for old, new in zip(tensors_of(given), tensors_of(fresh), strict=True):
            old.copy_(new)
        assert_same_tensors(outcome(op(name), given), expected)
    assert pool.total_bytes() <= before
    assert cupy.cuda.get_allocator() == pool.malloc


@pytest.mark.gpu
def test_threads():
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [outcome(op(name), arguments(name, "cuda", seed=seed)) for name in CALLS]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        assert_same_tensors(list(pool.map(work, range(4))), list(map(work, range(4))))


WAYS = {"eager": lambda function, device: function, "compiled": compiled}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@every_way
def test_outs(device, way):
    (x, residual), _ = arguments("add_rms_norm", device)
    expected = ours.add_rms_norm(x, residual)
    function = way(lambda a, b: ours.add_rms_norm(a, b, out=a, residual_out=b), device)
    normed, summed = function(x, residual)
    assert normed is x
    assert summed is residual
    assert_same_tensors((x, residual), expected)

    (q,), _ = arguments("dequantize", device)
    out = torch.empty(q.shape, dtype=torch.float16, device=device)
    way(lambda q, out: ours.dequantize(q, out=out), device)(q, out)
    assert_same_tensors(out, ours.dequantize(q, dtype=torch.float16))
    with pytest.raises(Exception, match=r"out: expected shape"):
        way(lambda x, out: ours.rms_norm(x[:1], out=out), device)(x, residual)


@every_way
@pytest.mark.parametrize("function", [ours.rms_norm, ours.quantize])
def test_a_gradient_is_never_dropped(device, way, function):
    x = torch.nn.Parameter(torch.ones(4, 64, device=device))
    with pytest.raises(Exception, match="needs no gradient"):
        way(lambda x: function(2 * x), device)(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_tensors(way(lambda x: function(x), device)(x), function(x.detach()))


def test_a_tangent_is_never_dropped(device):
    x, ad = torch.ones(4, 64, device=device), torch.autograd.forward_ad
    with ad.dual_level(), pytest.raises(TypeError, match=r"^x: .*forward-mode"):
        ours.rms_norm(ad.make_dual(x, x))


@every_way
@pytest.mark.parametrize("place", [6, 7, "out"])
def test_autograd_notices_a_write(device, way, place):
    given, _ = arguments("rotary_append", device)
    out = torch.ones_like(given[0])
    saved = out if place == "out" else given[place]
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    way(lambda given, out: ours.rotary_append(*given, out=out), device)(given, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_op
def test_no_tensor_is_left_for_the_garbage_collector(device, request, name):
    outcome(op(name), arguments(name, device))
    gc.disable()
    request.addfinalizer(gc.enable)
    every = tensors_of(outcome(op(name), arguments(name, device)))
    memories = [weakref.ref(each.untyped_storage()) for each in every]
    del every
    assert not any(each() is not None for each in memories)


def test_lazy_negation_and_strides(device):
    z = torch.randn(64, 8, dtype=torch.complex64, device=device).T
    assert_same_tensors(ours.rms_norm(z.conj().imag), ours.rms_norm((-z.imag).contiguous()))


def test_jit_trace_and_export_record_the_op(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ours.rms_norm(x, eps=0.5)

    x, other = torch.randn(2, 4, 64, device=device)
    rows = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(Model(), (x,), dynamic_shapes=rows).module()
    assert torch.equal(exported(other[:3]), Model()(other[:3]))
    assert torch.equal(torch.jit.trace(Model(), x)(other), Model()(other))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.rms_norm(x, x[0, 1:]), r"weight: expected shape \(64,\), got \(63,\)"),
        (lambda x: ours.rms_norm(x.double()), "x: expected dtype .*got float64"),
        (lambda x: ours.rms_norm(np.ones(4, FLOAT32)), "x: expected a torch.Tensor, got numpy"),
        (lambda x: ours.rms_norm(None), "x: expected an array"),
        (lambda x: ours.rms_norm(x, eps=[1]), "eps: expected a number"),
        (lambda x: ours.rms_norm(x, x[0].to("meta")), "weight: expected a tensor on .*like x"),
        (lambda x: ours.rms_norm(x[:-1], out=x[1:]), "out: .*overlap"),
        (lambda x: ours.quantize(x, "nf5"), "format: expected one of"),
        (lambda x: ours.dequantize(x), "q: expected a Quantized"),
        (
            lambda x: ours.dequantize(dataclasses.replace(ours.quantize(x), shape=(9, 64))),
            "codes: ",
        ),
    ],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(cukern.CukernError, match=f"^{message}"):
        call(torch.ones(4, 64, device=device))


def test_empty_tensors(device):
    x = torch.ones(0, 64, device=device)
    assert ours.rms_norm(x).shape == ours.dequantize(ours.quantize(x)).shape == (0, 64)


@pytest.mark.parametrize("format", ["nf4", "int8", "fp8", "mxfp4", "int4_grouped", "q6_k"])
def test_quantized_arrays_cross_both_ways(xp, device, format):
    host = random_quantized((8, 256), format)
    q = host if xp is np else host.to_device()
    crossed = ours.QuantizedTensor.from_array(q)
    assert (crossed.device.type, crossed.nbytes) == (device, q.nbytes)
    assert_same_array(crossed.to_array(), host)
    assert_same_array(array_of(ours.dequantize(q)), cukern.dequantize(host))
