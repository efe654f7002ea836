"""PyTorch and JAX arrays, in and out."""

import os

import numpy as np
import pytest

import cukern
from cukern.runtime import loans, placement
from cukern.testing.data import random_floats
from cukern.values import FLOAT32, FLOATS
from tests.support import assert_same_array, assert_same_bits, get, put, run_python
from tests.support.images import QWEN2, noise
from tests.support.linear import assert_exact, exact_weight, whole_numbers

pytestmark = pytest.mark.gpu
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)

SPIN_CYCLES = 100_000_000


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


def tensor(torch, values):
    return torch.from_numpy(values.astype(FLOAT32)).to("cuda", getattr(torch, values.dtype.name))


def values_of(tensor, dtype):
    """By PyTorch alone, on its current stream."""
    return tensor.float().cpu().numpy().astype(dtype)


@every_dtype
def test_torch_in_and_out_after_its_own_stream(cupy, torch, dtype):
    values = random_floats((8, 64), dtype)
    expected = cukern.rms_norm(put(cupy, values))
    fresh = tensor(torch, values)
    x, out = torch.zeros_like(fresh), torch.zeros_like(fresh)
    torch.cuda.synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SPIN_CYCLES)
        x.copy_(fresh)
        assert cukern.rms_norm(x, out=out, stream=stream) is out
    stream.synchronize()
    assert_same_bits(values_of(out, dtype), expected)
    result = cukern.rms_norm(x.T.contiguous().T, stream=torch.cuda.current_stream())
    assert_same_bits(result, expected)


def test_a_decoder_step_on_torch_tensors_updates_their_cache(cupy, torch):
    host = [random_floats((1, 1, heads, 64), seed=seed) for seed, heads in enumerate((4, 2, 2))]
    host += [*random_floats((2, 9, 32), FLOAT32), np.array([4]), *random_floats((2, 1, 9, 2, 64))]
    ours, theirs = (
        [each(array) for array in host]
        for each in (lambda a: put(cupy, a), lambda a: tensor(torch, a))
    )
    expected = cukern.attention(cukern.rotary_append(*ours), *ours[-2:], put(cupy, np.array([5])))
    result = cukern.attention(cukern.rotary_append(*theirs), *theirs[-2:], theirs[5] + 1)
    assert_same_bits(result, expected)
    for cache, values in zip(theirs[-2:], ours[-2:], strict=True):
        assert_same_bits(values_of(cache, values.dtype), values)


def test_quantize_and_save_take_torch_tensors(cupy, torch, tmp_path):
    values = random_floats((8, 64))
    x = tensor(torch, values)
    stream = cupy.cuda.Stream(non_blocking=True)
    q = cukern.quantize(x, nested=True, stream=stream)
    stream.synchronize()
    assert_same_array(q, cukern.quantize(values, nested=True))
    cukern.save_checkpoint(tmp_path, {"x": x.T})
    assert_same_array(cukern.load_checkpoint(tmp_path)["x"], values.T)


@every_dtype
def test_a_layer_takes_torch_tensors_and_jax_arrays(cupy, torch, jax, dtype):
    weight, bias = exact_weight((64, 512)), whole_numbers((64,), dtype)
    layer = cukern.QuantizedLinear(weight.to_device(), tensor(torch, bias))
    x = whole_numbers((2, 3, 512), dtype)
    out = tensor(torch, np.zeros((2, 3, 64), dtype))
    assert layer(tensor(torch, x), out=out) is out
    assert_exact(values_of(out, dtype), weight, bias, x)
    assert_exact(layer(jax.numpy.asarray(x)), weight, bias, x)


def test_patchify_takes_channel_first_tensors_and_jax_arrays(cupy, torch, jax):
    image = noise(30, 50, 3)
    expected, grid = cukern.patchify(image, size=(28, 56), **QWEN2)
    planar = torch.from_numpy(image).cuda().permute(2, 0, 1).contiguous().permute(1, 2, 0)
    patches, found = cukern.patchify(planar, size=(28, 56), **QWEN2)
    assert repr(found) == repr(grid)
    assert_same_bits(patches, expected)
    out, mixed = tensor(torch, np.tile(0 * expected, (2, 1))), [planar, jax.numpy.asarray(image)]
    assert cukern.patchify(mixed, size=(28, 56), out=out, **QWEN2)[0] is out
    assert_same_bits(values_of(out, expected.dtype), np.tile(expected, (2, 1)))
    with pytest.raises(TypeError, match=r"^frames\[1\]: .*like frames\[0\], got a NumPy"):
        cukern.patchify([planar, image], size=(28, 56), **QWEN2)


def test_a_borrowed_temporary_outlives_its_kernel(cupy, torch, stall):
    home = torch.cuda.Stream()  # its memory goes back to this stream, which waits for nothing

    def filled(value):
        with torch.cuda.stream(home):
            made = torch.full((64,), value, device="cuda")
        home.synchronize()
        return made

    cukern.rms_norm(filled(2.0), eps=12)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stall()
        result = cukern.rms_norm(filled(2.0), eps=12)
        squatters = [filled(0.0) for _ in range(8)]
        stream.synchronize()
        assert get(result).tolist() == [0.5] * 64
        assert len(squatters) == 8


@pytest.mark.parametrize("apart", [False, True], ids=["one stream", "two streams"])
def test_a_loop_keeps_no_dead_tensors_of_torchs(cupy, torch, stall, apart):
    h = torch.ones(2048, 1024, device="cuda")
    stream = cupy.cuda.Stream(non_blocking=True) if apart else None
    cukern.rms_norm(h := 2 * h, out=h, stream=stream)
    before = torch.cuda.memory_reserved()
    stall()  # so that the host runs ahead
    for _ in range(100):
        cukern.rms_norm(h := 2 * h, eps=0, out=h, stream=stream)
    assert torch.cuda.memory_reserved() - before <= 4 * h.nbytes
    assert torch.allclose(h, torch.ones_like(h))


def test_a_loop_keeps_only_so_many_dead_arrays_of_jaxs(cupy, jax, stall, monkeypatch):
    monkeypatch.setattr(loans, "MOST_BYTES", 4 * (x := jax.numpy.ones((64, 1024))).nbytes)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cukern.rms_norm(2 * x)
        stall()
        cukern.rms_norm(2 * x)
        assert loans.pending
        for _ in range(20):
            result = cukern.rms_norm(2 * x)
            assert len(loans.pending) <= 4
        stream.synchronize()
        cukern.rms_norm(result)
    assert not loans.pending


def test_a_lazily_negated_tensor(cupy, torch):
    z = torch.randn(8, 64, dtype=torch.complex64, device="cuda")
    assert_same_bits(cukern.rms_norm(z.conj().imag), cukern.rms_norm(-z.imag))
    with pytest.raises(ValueError, match=r"^out: .*lazily negated"):
        cukern.rms_norm(z.real.clone(), out=z.conj().imag)


@pytest.mark.parametrize("listed", [False, True])
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(cupy, torch, listed):
    saved = torch.ones(1, 1176, device="cuda")
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    if listed:
        image = torch.from_numpy(noise(14, 14, 3)).cuda()
        cukern.patchify([image], **QWEN2 | {"merge_size": 1}, dtype="float32", out=saved)
    else:
        cukern.rms_norm(2 * saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_parameter_where_no_gradient_is_needed(cupy, torch, mode):
    weight = torch.nn.Parameter(torch.full((64,), 3.0, device="cuda"))
    with getattr(torch, mode)():
        x = torch.ones(64, device="cuda")
        assert cukern.rms_norm(x, weight, eps=0, out=x).tolist() == [3] * 64


def test_with_cupys_per_thread_default_stream(torch):
    code = """
import torch, cukern, cukern.torch
x = torch.zeros(64, device="cuda")
cukern.rms_norm(x), cukern.torch.quantize(x), x.fill_(1)
torch.cuda._sleep(100_000_000)
x.fill_(-2)
cukern.rms_norm(x, eps=0, out=x)
print(x.sum().item(), cukern.torch.quantize(x).parts["scales"].item())
"""
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    assert run_python(code, env=environment) == "-64.0 1.0"


def test_in_a_custom_op_under_reduce_overhead(cupy, torch):
    @torch.library.custom_op("tests::normed", mutates_args=())
    def normed(x: torch.Tensor) -> torch.Tensor:
        return cukern.rms_norm(x, out=torch.empty_like(x), stream=torch.cuda.current_stream())

    normed.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: normed(2 * x) + 1, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(8, 64, device="cuda")
        assert torch.equal(compiled(x), normed(2 * x) + 1)


def test_between_the_graphs_of_reduce_overhead(cupy, torch):
    layer = cukern.QuantizedLinear(exact_weight((72, 72)).to_device())

    def block(x):
        h = 2 * x
        cukern.rms_norm(h, out=h)
        cukern.dequantize(cukern.quantize(h), out=h)
        return layer(h, out=torch.empty_like(h)) + 1

    compiled = torch.compile(block, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(9, 72, device="cuda")
        assert torch.equal(compiled(x), block(x))


def test_torch_tensors_that_cannot_be_shared(cupy, torch):
    with pytest.raises(TypeError, match=r"^x: .*CUDA GPU, got torch\.Tensor"):
        cukern.rms_norm(torch.ones(8))
    with pytest.raises(TypeError, match=r"^x: .*detach"):
        cukern.rms_norm(torch.ones(8, device="cuda", requires_grad=True))
    with pytest.raises(TypeError, match=r"^x: .*strided tensor"):
        cukern.rms_norm(torch.ones(8, device="cuda").to_sparse())


@every_dtype
def test_torch_sees_out_and_may_overwrite_an_input_with_no_wait_of_its_own(
    cupy, torch, stall, dtype
):
    values = random_floats((8, 64), dtype)
    expected = get(cukern.rms_norm(put(cupy, values)))
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        for busy in (lambda: None, stall):  # loading PyTorch's kernels would wait for the stall
            x, out = tensor(torch, values), tensor(torch, 0 * values)
            busy()
            cukern.rms_norm(x, out=out)
            x.zero_()
            assert_same_bits(values_of(out, dtype), expected)


@every_dtype
def test_torch_takes_a_result_with_no_copy_after_its_kernel(cupy, torch, stall, dtype):
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        for seed, busy in enumerate((lambda: None, stall)):
            x = put(cupy, random_floats((8, 64), dtype, seed))
            busy()
            result = cukern.rms_norm(x)
            taken = torch.from_dlpack(result)
            assert_same_bits(values_of(taken, dtype), result)
            assert (taken.data_ptr(), str(taken.dtype)) == (result.data.ptr, f"torch.{dtype}")


def test_views_of_torch_and_jax_are_not_copied(cupy, torch, jax):
    fused, array = torch.ones((8, 3, 64), dtype=torch.bfloat16, device="cuda"), jax.numpy.ones(64)
    views = placement.with_views({"view": fused[:, 1], "array": array}, 0, None, dict)
    assert views["view"].data.ptr == fused[:, 1].data_ptr()
    assert views["array"].data.ptr == array.unsafe_buffer_pointer()
    with cupy.cuda.using_allocator(lambda size: pytest.fail("it allocated")):
        cukern.rms_norm(fused[:, 1], 3 * array, eps=0, out=fused[:, 2])
    assert fused.mean((0, 2)).tolist() == [1, 1, 3]


def test_in_a_graph_of_torchs(cupy, torch):
    x = tensor(torch, random_floats((8, 64)))
    out, graph = torch.empty_like(x), torch.cuda.CUDAGraph()
    cukern.rms_norm(2 * x, out=out)
    with torch.cuda.graph(graph):
        cukern.rms_norm(2 * x, out=out, stream=torch.cuda.current_stream())
    fresh = random_floats((8, 64), seed=1)
    x.copy_(tensor(torch, fresh))
    graph.replay()
    assert_same_bits(values_of(out, fresh.dtype), cukern.rms_norm(put(cupy, fresh + fresh)))


def test_first_calls_in_a_graph_of_torchs(torch):
    code = """
import cupy, torch, cukern
x, weight = torch.zeros(2, 64, 256, device="cuda", dtype=torch.bfloat16)
out, graph = torch.empty(2, 64, 64, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
views = [cupy.from_dlpack(each) for each in (x, weight, out[1])]
with torch.cuda.graph(graph):
    stream = torch.cuda.current_stream()
    with cupy.cuda.Stream.from_external(stream):
        cukern.linear(*views[:2], out=views[2])
    normed = cukern.rms_norm(x, eps=0, stream=stream)  # CuPy's pool has to grow for it
    cukern.linear(normed, weight, out=out[0], stream=stream)
x.fill_(2), weight.fill_(0.25)
graph.replay()
print(out.float().mean((1, 2)).tolist())
"""
    assert run_python(code) == "[64.0, 128.0]"


def test_a_stream_that_use_has_set_stays_current(cupy, torch, used_stream):
    x = tensor(torch, random_floats((8, 64)))
    cukern.QuantizedLinear(cukern.quantize(x), x[0, :8])(x)
    assert cupy.cuda.get_current_stream() is used_stream


@every_dtype
def test_jax_in_after_its_slow_producer(cupy, jax, dtype):
    @jax.jit
    def slowly_negated(x, square):
        """About 30 ms of products, in which the square stays as it is."""
        square = jax.lax.fori_loop(0, 100, lambda _, each: each @ each, square, unroll=True)
        return -x * square[0, 0].astype(x.dtype)

    square = jax.numpy.eye(4096)
    with cupy.cuda.Stream(non_blocking=True):
        for seed in range(3):
            values = random_floats((8, 64), dtype, seed)
            expected = cukern.rms_norm(put(cupy, -values))
            assert_same_bits(cukern.rms_norm(slowly_negated(values, square)), expected)


@every_dtype
def test_jax_takes_a_result_with_no_copy_after_its_kernel(cupy, jax, stall, dtype):
    with cupy.cuda.Stream(non_blocking=True):
        for seed, busy in enumerate((lambda: None, stall)):
            x = put(cupy, random_floats((8, 64), dtype, seed))
            busy()
            result = cukern.rms_norm(x)
            taken = jax.numpy.from_dlpack(result)
            assert_same_bits(np.asarray(-taken), -get(result))
            assert taken.unsafe_buffer_pointer() == result.data.ptr


@every_dtype
def test_jax_as_out(cupy, jax, dtype):
    values = random_floats((8, 64), dtype)
    out = jax.numpy.zeros(values.shape, dtype)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert cukern.rms_norm(jax.numpy.asarray(values), out=out) is out
        stream.synchronize()
    assert_same_bits(np.asarray(out), cukern.rms_norm(put(cupy, values)))
