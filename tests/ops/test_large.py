"""Offsets past 32 bits. Each array is zeros, but for its end."""

import dataclasses

import numpy as np
import pytest
from filelock import FileLock

import cukern
from cukern import QuantizedArray, reference
from cukern.quantized import parts_of
from cukern.testing.compare import ulps
from cukern.testing.data import random_floats, random_quantized
from cukern.values import BFLOAT16, FLOAT32
from tests.support import assert_same_bits, get, put
from tests.support.experts import exact_layer, random_routing, small_tokens
from tests.support.fusion import layer_of, lora_of
from tests.support.images import QWEN2, noise
from tests.support.linear import assert_exact, exact_weight, is_tiled, layer_in, whole_numbers
from tests.support.weights import TILED_KINDS

pytestmark = pytest.mark.gpu

HUGE = 2**32 + 64


@pytest.fixture(autouse=True)
def room(cupy, shared_folder):
    """pytest-xdist's workers take turns, since a test may fill most of the GPU."""
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.Device().mem_info[1] < 30 * 2**30:
        pytest.skip("needs a GPU with 32 GB")
    with FileLock(shared_folder / "large.lock"):
        yield
        cupy.get_default_memory_pool().free_all_blocks()


def ending_in(cupy, shape, tail):
    array = cupy.zeros(shape, tail.dtype)
    array.reshape(-1)[-tail.size :].set(tail.ravel())
    return array


@pytest.mark.parametrize("shape", [(524289, 4096), (1048580, 4099), (HUGE, 1)], ids=str)
def test_rms_norm_of_many_rows(cupy, shape):
    tail = random_floats((2, shape[1]))
    x = ending_in(cupy, shape, tail)
    assert_same_bits(cukern.rms_norm(x)[-2:], cukern.rms_norm(put(cupy, tail)))
    normed, summed = cukern.add_rms_norm(x, x, residual_out=x)
    assert_same_bits(summed[-2:], tail + tail)
    assert_same_bits(normed[-2:], cukern.rms_norm(put(cupy, tail + tail)))


def test_rms_norm_of_one_huge_row(cupy):
    x = cupy.empty(HUGE, BFLOAT16)
    x.data.memset(0x3F, x.nbytes)  # every element 0.746: a float32 running sum would drift
    x[-1:].set(np.array([-0.746], BFLOAT16))
    assert get(cukern.rms_norm(x, out=x)[-2:]).tolist() == [1, -1]


@pytest.mark.parametrize("shape", [(1048580, 4096), (1048580, 4099), (HUGE // 46 + 3, 46)], ids=str)
def test_the_other_row_ops_on_many_rows(cupy, shape):
    tail = random_floats((2, shape[1]))
    x, tail = ending_in(cupy, shape, tail), put(cupy, tail)
    for op in (cukern.layer_norm, cukern.softmax, lambda x: cukern.activate(x, "gelu")):
        assert_same_bits(op(x)[-2:], op(tail))
    assert_same_bits(cukern.top_k(x, 3)[1][-2:], cukern.top_k(tail, 3)[1])
    seeds = cupy.arange(len(x))
    assert_same_bits(cukern.sample(x, seeds)[-2:], cukern.sample(tail, seeds[-2:]))
    assert_same_bits(cukern.embedding(x, seeds[-2:]), tail)
    assert_same_bits(cukern.segment_mean(x, seeds[-3:] + 1), tail)
    assert_same_bits(cukern.scale_add(x, tail[0], x)[-2:], cukern.scale_add(tail, tail[0], tail))


def test_layer_norm_and_softmax_of_one_huge_row(cupy):
    x = cupy.empty(HUGE, BFLOAT16)
    x.data.memset(0x3F, x.nbytes)
    assert get(cukern.softmax(x)[-1]) == 2.0**-32
    x[-1:].set(np.array([-0.746], BFLOAT16))
    assert get(cukern.layer_norm(x, eps=0, out=x)[-2:]).tolist() == [2.0**-16, -(2.0**16)]


def test_the_widest_row_for_top_k_and_sample(cupy):
    x = ending_in(cupy, 2**30, np.array([60, 0, 100], BFLOAT16))
    assert get(cukern.top_k(x, 3)[1]).tolist() == [2**30 - 1, 2**30 - 3, 0]
    assert get(cukern.sample(x, cupy.zeros((), int), top_k=2)) == 2**30 - 1


def test_a_row_stride_of_two_to_the_31(cupy):
    values = random_floats((3, 64))
    buffer = cupy.zeros(HUGE, BFLOAT16)
    x = cupy.ndarray((3, 64), BFLOAT16, buffer.data, (2**31 * 2, 2))
    for row in range(3):
        x[row].set(values[row])
    assert ulps(get(cukern.rms_norm(x.T)), reference.rms_norm(values.T)).max() <= 1
    cukern.rms_norm(x, out=x)
    assert_same_bits(buffer[-64:], cukern.rms_norm(put(cupy, values[-1])))


def test_a_strided_copy(cupy):
    tail = random_floats((64,))
    x = ending_in(cupy, (HUGE // 64, 64), tail)[:, ::-1]
    assert_same_bits(cukern.rms_norm(x)[-1], cukern.rms_norm(put(cupy, tail[::-1].copy())))


def test_patch_layout(cupy):
    tail = random_floats((2, 3, 2, 196))
    x = ending_in(cupy, (HUGE // 1176 + 2, 3, 2, 196), tail)
    assert_same_bits(cukern.patch_layout(x)[-2:], reference.patch_layout(tail))


@pytest.mark.parametrize("pillow", [None, "12", "13"], ids=["plain", "across_first", "down_first"])
def test_patchify(cupy, pillow):
    """The image between the passes is as large."""
    tail, options = (
        noise(2, 1092, 1932, 3),
        {"size": pillow and (1064, 1960), "pillow": pillow, **QWEN2},
    )
    patches, _ = cukern.patchify(ending_in(cupy, (700, *tail.shape[1:]), tail), **options)
    expected, _ = reference.patchify(tail, **options)
    assert_same_bits(patches[-len(expected) :], expected)


@pytest.mark.parametrize("format", ["nf4", "dynamic8", "int8"])
def test_dequantize(cupy, format):
    tail, rows = random_quantized((1, 64), format), HUGE // 64
    q = QuantizedArray(
        format=format,
        shape=(rows, 64),
        dtype=BFLOAT16,
        block_size=64,
        codes=ending_in(cupy, rows * tail.codes.size, tail.codes),
        scales=ending_in(cupy, rows, tail.scales),
        table=tail.to_device().table,
    )
    assert_same_bits(cukern.dequantize(q)[-1:], reference.dequantize(tail))
    assert_same_bits(cukern.embedding(q, cupy.array([rows - 1])), reference.dequantize(tail))


@pytest.mark.parametrize("name", ["awq", "gptq-shuffled", "fp8-128", "mxfp4", "nvfp4", "q8_0"])
def test_a_huge_weight_that_was_loaded(cupy, name):
    shape, tail = (HUGE // 4096 + 3, 4096), TILED_KINDS[name].exact((3, 4096))
    spec, parts = tail.spec._replace(shape=shape), parts_of(tail)
    sizes = {n: p.size if spec.parts[n].common else spec.parts[n].size for n, p in parts.items()}
    parts = {n: ending_in(cupy, sizes[n], np.resize(p, max(p.size, 3))) for n, p in parts.items()}
    q = QuantizedArray.assemble(spec, BFLOAT16, parts)
    assert_same_bits(cukern.dequantize(q)[-3:], cukern.dequantize(tail, dtype=BFLOAT16))
    layer = cukern.QuantizedLinear(q)
    assert is_tiled(layer)
    for dtype in (BFLOAT16, FLOAT32):
        x = whole_numbers((1, 4096), dtype)
        assert_exact(get(layer(put(cupy, x)))[:, -3:], tail, None, x)


@pytest.mark.parametrize(
    ("format", "shape"),
    [("nf4", (HUGE,)), ("dynamic8", (HUGE,)), ("int8", (HUGE // 64, 64)), ("int8", (HUGE,))],
    ids=str,
)
def test_quantize(cupy, format, shape):
    tail = random_floats((64,))
    q, expected = (
        cukern.quantize(ending_in(cupy, shape, tail), format),
        reference.quantize(tail, format),
    )
    assert_same_bits(q.codes[-expected.codes.size :], expected.codes)
    assert_same_bits(q.scales[-1:], expected.scales)


def test_nested_scales_whose_sum_takes_two_rounds(cupy):
    x = cupy.random.default_rng(0).standard_normal(2**29 + 2**20, "float32")
    plain, q = (cukern.quantize(x, block_size=32, nested=nested) for nested in (False, True))
    scales = get(plain.scales)
    assert get(q.nested_offset) == np.float32(scales.mean(dtype=np.float64))
    expected = reference.quantize(scales - get(q.nested_offset), "dynamic8", block_size=256)
    assert_same_bits(q.scales, expected.codes)
    assert_same_bits(q.nested_scales, expected.scales)


@pytest.mark.parametrize(
    ("shape", "block_size"), [((4096, 4096), 64), ((256, 4099), 64), ((4097, 4099), 32)], ids=str
)
def test_linear_of_many_tokens(cupy, shape, block_size):
    weight = exact_weight(shape, block_size=block_size)
    tail = whole_numbers((2, shape[1]), BFLOAT16)
    y = layer_in(cupy, weight)(ending_in(cupy, (1048579, shape[1]), tail))
    assert_exact(y[-2:], weight, None, tail)


def test_the_fused_forms_on_many_tokens(cupy):
    weight, tokens = exact_weight((8192, 256)), 1048579
    a, b, scale = lora_of(weight.shape, 8, BFLOAT16)
    x, residual = whole_numbers((2, 256), BFLOAT16), whole_numbers((2, 4096), BFLOAT16)
    gate = {"activation": "relu", "gated": True}
    expected = layer_of(np, weight, **gate)(x, lora=cukern.LoRA(a, b, scale), residual=residual)
    lora, y = (
        cukern.LoRA(put(cupy, a), put(cupy, b), scale),
        ending_in(cupy, (tokens, 4096), residual),
    )
    layer_of(cupy, weight, **gate)(ending_in(cupy, (tokens, 256), x), lora=lora, residual=y, out=y)
    assert (get(y[-2:]) == expected).all()


@pytest.mark.parametrize(
    ("format", "columns", "block_size"),
    [("nf4", 8192, 64), ("int8", 8192, 64), ("nf4", 8201, 64), ("nf4", 8200, 32)],
)
def test_linear_of_a_huge_weight(cupy, format, columns, block_size):
    rows, tail = 2**33 // 8192 + 64, exact_weight((64, columns), format, block_size=block_size)
    times = rows // 64
    weight = dataclasses.replace(
        tail.to_device(),
        shape=(rows, columns),
        codes=ending_in(cupy, times * tail.codes.size, tail.codes),
        scales=ending_in(cupy, times * tail.scales.size, tail.scales),
    )
    layer = cukern.QuantizedLinear(weight)
    for dtype in (BFLOAT16, FLOAT32):
        x = whole_numbers((2, columns), dtype)
        assert_exact(get(layer(put(cupy, x)))[:, -64:], tail, None, x)


def test_experts_with_more_than_two_to_the_31_values_in_their_choices(cupy):
    layer, definition = exact_layer(cupy, "int4", (4, 2048, 128))
    tokens, tail = 2**19 + 20, small_tokens((20, 2048))
    weights, experts = random_routing(tokens, 2, 3)
    experts[-20:] = 3  # so that their rows come last
    result = layer(ending_in(cupy, (tokens, 2048), tail), put(cupy, weights), put(cupy, experts))
    assert (get(result[-20:]) == definition(tail, weights[-20:], experts[-20:])).all()


def test_linear_with_row_strides_of_two_to_the_31(cupy):
    weight, values = exact_weight((256, 256)), whole_numbers((3, 256), BFLOAT16)
    buffer = cupy.zeros(HUGE + 512, BFLOAT16)
    x, out = (cupy.ndarray((3, 256), BFLOAT16, buffer.data + at, (2**32, 2)) for at in (0, 512))
    for row in range(3):
        x[row].set(values[row])
    layer_in(cupy, weight)(x, out=out)
    assert_exact(out[2], weight, None, values[2])


def test_gated_activation_of_many_rows(cupy):
    tail = random_floats((2, 8192))
    fused = ending_in(cupy, (524290, 8192), tail)
    expected = cukern.gated_activation(*cupy.split(put(cupy, tail), 2, axis=1))
    assert_same_bits(cukern.gated_activation(*cupy.split(fused, 2, axis=1))[-2:], expected)


def test_linear_with_a_huge_weight(cupy):
    tail, x = whole_numbers((20, 4096), BFLOAT16), whole_numbers((3, 4096), BFLOAT16, 1)
    result = cukern.linear(put(cupy, x), ending_in(cupy, (2**20 + 20, 4096), tail))
    assert (get(result)[:, -20:] == reference.linear(x, tail)).all()


def test_rotary_of_many_tokens(cupy):
    tail, tables = random_floats((1, 2, 32, 128)), random_floats((2, 1, 64))
    x = ending_in(cupy, (1, 2**20 + 2, 32, 128), tail)
    cukern.rotary(x, *put(cupy, tables), cupy.zeros(x.shape[1], np.int32), out=x)
    assert_same_bits(x[:, -2:], reference.rotary(tail, *tables, np.zeros(2, int)))


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("width", [128, 256, 100])
def test_a_cache_whose_slots_lie_far_apart(cupy, tokens, width):
    slots, buffer = 400, cupy.zeros(HUGE + 2**29, BFLOAT16)
    apart = (0, 2 * (HUGE // 360 // 8 * 8), 2 * width, 2)
    far = [cupy.ndarray((1, slots, 2, width), BFLOAT16, buffer.data + n, apart) for n in (0, 4096)]
    near = [cupy.zeros(each.shape, BFLOAT16) for each in far]
    q, k, v = (put(cupy, random_floats((1, tokens, n, width), seed=n)) for n in (8, 2, 2))
    angles = [*put(cupy, random_floats((2, slots, 16))), put(cupy, np.arange(slots)[-tokens:])]
    results = [
        cukern.attention(cukern.rotary_append(q, k, v, *angles, *caches), *caches)
        for caches in (far, near)
    ]
    assert get(results[0])[0, -1].any()
    assert_same_bits(*results)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("width", [128, 100])
def test_pages_and_rows_of_a_mask_that_lie_far_apart(cupy, tokens, width):
    count = HUGE // (16 * 2 * width) + 100
    far, near = (
        cupy.zeros((count, 16, 2, width), BFLOAT16),
        cupy.zeros((2, 25, 16, 2, width), BFLOAT16),
    )
    q, k, v = (put(cupy, random_floats((1, tokens, n, width), seed=n)) for n in (8, 2, 2))
    angles = [*put(cupy, random_floats((2, 400, 16))), put(cupy, np.arange(400)[-tokens:])]
    masks = cupy.zeros((8, HUGE // 7), bool)[:, None, :400], cupy.zeros((8, 1, 400), bool)

    def attend(caches, first_page, mask):
        pages = put(cupy, first_page + np.arange(25, dtype=np.int32)[None])
        mask[...] = put(cupy, random_floats(mask.shape) > -1)
        turned = cukern.rotary_append(q, k, v, *angles, *caches, pages=pages)
        return cukern.attention(turned, *caches, pages=pages, mask=mask)

    result = attend([far, cupy.zeros_like(far)], count - 25, masks[0])
    assert get(result)[0, -1].any()
    assert_same_bits(result, attend(near, 0, masks[1]))


def test_join_rows_past_two_to_the_32_bytes(cupy):
    tail = random_quantized((3, 4096), "int8")
    rows = {"shape": (2**20, 4096), "scales": cupy.zeros(2**20, np.float32)}
    head = dataclasses.replace(tail, codes=cupy.zeros(2**32, np.int8), **rows)
    joined = cukern.join_rows([cukern.join_rows([head, tail.to_device()])])
    assert_same_bits(cukern.dequantize(joined[-3:]), cukern.dequantize(tail))
