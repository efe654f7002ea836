"""Every kernel but Hopper's, in the emulator: against its reference, and against a GPU."""

import dataclasses
import functools
import sys
from collections.abc import Callable

import numpy as np
import pytest

import cukern
from cukern import emulator, testing
from cukern.ops.repack import split_rows
from cukern.runtime import emulated
from cukern.testing import assert_close
from cukern.testing.case import flatten, map_arrays
from cukern.testing.data import random_floats, random_quantized, random_values
from cukern.toolchain.source import BUILT_IN
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, INT32
from tests.ops.test_layer_norm import error_bound as layer_norm_error
from tests.ops.test_route import BOUND as ROUTE_BOUND
from tests.ops.test_top_k import hard_rows
from tests.quantized.test_formats import integers
from tests.support import KINDS, READ_ONLY, assert_same_bits, get, put
from tests.support.attention import assert_each_key_counts_once, call_of, error_bound, inputs
from tests.support.experts import exact_layer, random_routing, small_tokens
from tests.support.fusion import WEIGHTS, lora_of
from tests.support.images import CLIP, noise
from tests.support.linear import exact_weight, slack, whole_numbers
from tests.support.weights import TILED_KINDS

NOT_EMULATED = {"attention_hopper", "quantized_linear_hopper", "copy", "stall", "poison_shared"}
NOT_EMULATED |= {"prefetch"}  # which runs only in a graph, and has no result


@dataclasses.dataclass
class Call:
    kernels: str
    """Those that it must launch."""
    label: object
    function: Callable
    make: Callable
    """Gives the arguments, on the host."""
    bound: Callable = lambda *arguments: {}
    """From them to the keywords of `assert_close`, or to none if the op promises exact bits."""
    arch: str = "sm_80"

    def results(self, arguments):
        return [get(each) for each in flatten("result", self.function(*arguments)).values()]

    def assert_emulates(self, arguments, expected):
        with cukern.emulate(self.arch):
            actual = self.results(arguments)
        for pair in zip(actual, expected, strict=True):
            bound = self.bound(*arguments)
            assert_close(*pair, **bound) if bound else assert_same_bits(*pair)


def one_ulp(*arguments):
    return {"ulps": 1}


def norm(width, dtype):
    def make():
        return *random_floats((2, 3, width), dtype), random_floats((width,), dtype, 1)

    def both(x, residual, weight):
        return cukern.add_rms_norm(x, residual, weight), cukern.rms_norm(x)

    return Call("rms_norm", (width, dtype), both, make, one_ulp)


def layer_norm(width, dtype):
    """Two rows take one pass, one lies far from zero, and in bfloat16 one has to go to float64."""

    def make():
        scales, means = [[1], [1], [1], [1e30 if dtype == BFLOAT16 else 1]], [[0], [0], [300], [0]]
        x = (random_floats((4, width), FLOAT32) * scales + means).astype(dtype)
        return x, *random_floats((2, width), dtype, 1)

    def bound(*arrays):
        return {"ulps": 1, "atol": layer_norm_error(*arrays)}

    return Call("layer_norm", (width, dtype), cukern.layer_norm, make, bound)


def softmax(width, dtype):
    def function(x):
        return cukern.softmax(x, dtype=BFLOAT16)

    return Call(
        "softmax", (width, dtype), function, lambda: [random_floats((3, width), dtype)], one_ulp
    )


def top_k(width, k):
    return Call(
        "top_k", (width, k), lambda x: cukern.top_k(x, k), lambda: [hard_rows(width, BFLOAT16)]
    )


def sample(width):
    def function(logits, seeds, top_k):
        return cukern.sample(logits, seeds, top_k=top_k, top_p=0.5, min_p=0.01)

    def make():
        return random_floats((4, width)), np.arange(4), np.array([0, 0, 40, 900])

    return Call("sample", width, function, make)


def embedding(kernel, make_table):
    return Call(kernel, "", cukern.embedding, lambda: [make_table((9, 576)), np.array([8, 9, 0])])


def quantize(kernels, format, nested, shape):
    def function(x):
        return cukern.quantize(x, format, nested=nested)

    return Call(kernels, (format, nested, shape), function, lambda: [random_floats(shape)])


def dequantize(format, nested):
    def make():
        return [random_quantized((37, 203), format, nested=nested)]

    return Call("dequantize", (format, nested), cukern.dequantize, make)


def loaded(kernels, label, make):
    """The parts of a format that cukern only reads, joined and decoded."""

    def function(q):
        return cukern.dequantize(cukern.join_rows([q[3:], q[:3]]))

    return Call(f"restride {kernels}", label, function, lambda: [make()])


def identity_layer(label, make):
    """Each sum has one term, which the tensor cores take as TF32."""

    def function(q, x):
        return cukern.QuantizedLinear(q)(x)

    def arguments():
        return (q := make()), np.eye(9, q.shape[1], 150, BFLOAT16)

    return Call("quantized_linear_general", label, function, arguments, one_ulp)


def split(order, addend, paired):
    def function(words):
        return split_rows(words.T, 3 * len(order) - 1, order, addend, paired)

    return Call("split_rows", order, function, lambda: [random_values("bits", (90, 3), INT32, 0)])


def join(format, columns):
    def make():
        return [cukern.quantize(random_floats((n, columns), seed=n), format) for n in (64, 37)]

    return Call("join_rows", (format, columns), lambda *q: cukern.join_rows(q), make)


def layer(kernels, format, shape, tokens, dtype=BFLOAT16, arch="sm_80", **options):
    def make():
        x = whole_numbers((tokens, shape[1]), dtype)
        return exact_weight(shape, format, **options), whole_numbers(shape[:1]), x

    def function(weight, bias, x):
        return cukern.QuantizedLinear(weight, bias)(x)

    def bound(weight, bias, x):
        return {"ulps": 0} | slack(weight, x)

    return Call(kernels, (format, shape, tokens, dtype), function, make, bound, arch)


def loaded_layer(kernels, name, columns, dtype, arch="sm_80"):
    def make():
        return TILED_KINDS[name].exact((95, columns)), whole_numbers((5, columns), dtype)

    def function(weight, x):
        return cukern.QuantizedLinear(weight)(x)

    return Call(kernels, (name, dtype), function, make, lambda *_: {"ulps": 0}, arch)


def linear(kernel, tokens, columns, dtype, arch="sm_80"):
    def make():
        return [whole_numbers(s, dtype) for s in ((tokens, columns), (37, columns), (37,))]

    return Call(kernel, (tokens, columns, dtype), cukern.linear, make, lambda *_: {"ulps": 0}, arch)


def fused(kernels, kind, tokens, dtype=BFLOAT16, arch="sm_80"):
    """Every form at once. x is 4 or -4 throughout, so that its norm leaves the sums exact."""

    def make():
        rows, columns = (weight := WEIGHTS[kind](dtype)).shape
        x = np.where(whole_numbers((tokens, columns)) < 0, -4, 4).astype(dtype)
        others = (whole_numbers(shape, dtype) for shape in [(columns,), (tokens, rows // 2)])
        return weight, x, *others, *lora_of(weight.shape, 6, dtype)[:2]

    def function(weight, x, norm_weight, residual, a, b):
        forms = {"norm": cukern.RMSNorm(norm_weight, cast_before_weight=True), "residual": residual}
        forms["lora"], gate = cukern.LoRA(a, b, 0.25), {"activation": "relu", "gated": True}
        if isinstance(weight, cukern.QuantizedArray):
            return cukern.QuantizedLinear(weight, **gate)(x, **forms)
        return cukern.linear(x, weight, **gate, **forms)

    return Call(kernels, ("fused", kind, tokens), function, make, lambda *_: {"ulps": 0}, arch)


def attention(kernels, way, dtype, width, arch="sm_80"):
    def make():
        return inputs(way, dtype, width)

    def bound(*arrays):
        return {"ulps": 0.5, "atol": error_bound(*arrays)}

    return Call(kernels, (way, dtype, width), cukern.attention, make, bound, arch)


def packed_attention():
    def function(q, k, v, starts):
        return cukern.attention(q, k, v, starts=starts)

    def make():
        return *random_floats((3, 1, 90, 2, 64), BFLOAT16), np.array([0, 1, 50, 90])

    def bound(q, k, v, starts):
        return {"ulps": 0.5, "atol": error_bound(q, k, v, starts=starts)}

    return Call("attention_segments", "packed", function, make, bound)


def patchify(kernels, shape, patch_size, size=None):
    def function(frames):
        rgb = frames[..., :3]
        return cukern.patchify(rgb, patch_size=patch_size, size=size, pillow="13", **CLIP)[0]

    return Call(kernels, (shape, size), function, lambda: [noise(*shape)])


def rotary(dtype, width):
    def make():
        cos, sin = random_floats((2, 9, width // 2), FLOAT32)
        return random_floats((2, 3, 5, width), dtype), cos, sin, np.array([8, 0, 3], np.int32)

    return Call("rotary", (dtype, width), cukern.rotary, make)


def normed_rotary(width):
    def function(x, cos, sin, positions):
        return cukern.rotary(x, cos, sin, positions, norm=cukern.RMSNorm(x[0, 0, 0]))

    def make():
        x, *others = rotary(BFLOAT16, width).make()
        return whole_numbers(x.shape, BFLOAT16), *others

    return Call("rotary", ("normed", width), function, make, lambda *_: {"ulps": 1, "atol": 0.1})


def multi_axis_rotary(dtype, width, interleaved):
    axes = ([2] * 15 + [0] + [1] * 9 + [0, 1, 2] * 5)[: width // 2]

    def make():
        *others, _ = rotary(dtype, width).make()
        return *others, np.array(
            [[[8, 0, 3], [1, 9, 1], [2, 5, 7]], [[0, 0, -1], *[[6, 4, 2]] * 2]]
        )

    function = functools.partial(cukern.rotary, axes=axes, interleaved=interleaved)
    return Call("rotary", ("axes", dtype, width), function, make)


def scale_add(width, dtype, scale_dtype):
    def make():
        x, residual = random_floats((2, 2, 5, width), dtype)
        return x, random_floats((2, 1, width), scale_dtype, 1), residual

    return Call("scale_add", width, cukern.scale_add, make)


def segment_mean(width, dtype):
    def make():
        return abs(random_floats((110, width), dtype)), np.array([1, 4, 4, 105, 111, 2])

    function = functools.partial(cukern.segment_mean, dtype=BFLOAT16)
    return Call("segment_mean", width, function, make, one_ulp)


def gated(shape, dtype):
    def make():
        return random_floats((2, *shape), dtype)

    return Call("activate", (shape, dtype), cukern.gated_activation, make, one_ulp)


def experts(kernels, kind, tokens, dtype=BFLOAT16, arch="sm_80"):
    def function(x, *routing):
        xp = np if isinstance(x, np.ndarray) else sys.modules["cupy"]
        return exact_layer(xp, kind, (5, 128, 128), dtype)[0](x, *routing)

    def make():
        weights, experts = random_routing(tokens, 2, 5)
        experts[-1, 0] = 5
        return small_tokens((tokens, 128), dtype), weights, experts

    return Call(kernels, (kind, tokens), function, make, lambda *_: {"atol": 1e-9}, arch)


def route(experts):
    def make():
        return [hard_rows(experts, BFLOAT16)]

    return Call("route", experts, lambda x: cukern.route(x, 6), make, lambda x: ROUTE_BOUND)


def patch_layout(kernel, shape, transposed=False):
    def function(x):
        return cukern.patch_layout(x.T if transposed else x)

    return Call(kernel, shape, function, lambda: [random_values("bits", shape, FLOAT32, 0)])


CALLS = [
    norm(4096, BFLOAT16),
    norm(576, FLOAT16),
    norm(203, FLOAT16),
    norm(140_000, BFLOAT16),
    layer_norm(384, FLOAT16),
    layer_norm(46, BFLOAT16),
    layer_norm(4099, BFLOAT16),
    softmax(4096, BFLOAT16),
    softmax(2051, FLOAT32),
    top_k(5001, 50),
    sample(5000),
    embedding("embedding", random_floats),
    embedding("quantized_embedding", lambda shape: random_quantized(shape, "nf4")),
    *(quantize("quantize_blockwise", each, False, (37, 203)) for each in ("nf4", "fp4")),
    quantize("quantize_blockwise sum_tiles quantize_scales", "dynamic8", True, (300, 256)),
    *(quantize("quantize_rowwise", "int8", False, (5, width)) for width in (203, 4096)),
    *(dequantize(*kind) for kind in KINDS),
    *(
        loaded("dequantize", each, functools.partial(random_quantized, (9, 256), each))
        for each in READ_ONLY
        if "grouped" not in each
    ),
    loaded("dequantize", "8 bits", lambda: integers((5, 256), bits=8)),
    loaded("dequantize", "4 bits", lambda: integers((5, 256))),
    loaded("dequantize", "ragged", lambda: integers((5, 203))),
    loaded(
        "join_groups dequantize_shuffled", "shuffled", lambda: integers((5, 2112), shuffled=True)
    ),
    identity_layer("q3_k", lambda: random_quantized((20, 512), "q3_k")),
    identity_layer("shuffled", lambda: integers((20, 256), shuffled=True)),
    split((0, 2, 4, 6, 1, 3, 5, 7), 0, paired=True),
    split((0, 1, 2, 3), 0x01010101, paired=False),
    join("nf4", 128),
    join("int8", 203),
    layer("tile_codes tile_terms quantized_linear_mma", "nf4", (95, 576), 1),
    layer("quantized_linear_mma", "nf4", (95, 1088), 19, FLOAT16, "sm_86", nested=True),
    layer("quantized_linear_mma pad_rows", "nf4", (95, 637), 5),
    layer("quantized_linear_general", "dynamic8", (40, 637), 5),
    layer("quantized_linear_mma", "int8", (95, 576), 64),
    layer("quantized_linear_mma", "nf4", (95, 576), 9, BFLOAT16, "sm_75"),
    layer("quantized_linear_general", "nf4", (37, 203), 20),
    layer("untile dequantize", "nf4", (95, 576), 70, FLOAT32),
    layer("dequantize finish_sums", "dynamic8", (40, 637), 70),
    loaded_layer("permute_codes pad_rows quantized_linear_mma", "gptq-shuffled", 1021, BFLOAT16),
    loaded_layer("pad_rows untile quantized_linear_general", "gptq-shuffled", 1021, FLOAT32),
    loaded_layer("quantized_linear_mma", "q5_1", 1056, BFLOAT16, "sm_75"),
    loaded_layer("quantized_linear_mma", "q6_k", 1024, FLOAT16),
    fused("shrink pad_rows quantized_linear_mma", "nf4", 1),
    fused("rms_norm quantized_linear_mma", "ragged", 21),
    fused("rms_norm quantized_linear_mma", "nf4", 1, arch="sm_75"),
    fused("shrink linear", "plain", 3),
    fused("finish_sums", "plain", 400),
    route(130),
    experts("quantized_linear_mma combine_choices", "table", 2),
    experts("sort_choices gather_choices quantized_linear_mma", "plain", 170),
    experts("gather_choices quantized_linear_mma", "int4", 2, arch="sm_75"),
    experts("untile quantized_linear_general", "int4", 3, FLOAT32),
    experts("grouped_linear", "plain", 3, FLOAT32),
    linear("linear", 3, 1056, BFLOAT16),
    linear("linear", 11, 203, FLOAT32),
    linear("linear", 11, 576, FLOAT16, "sm_75"),
    linear("restride", 300, 40, BFLOAT16),
    linear("pad_rows", 300, 43, BFLOAT16),
    attention("attention", (3, 1, 4, 2, 30), BFLOAT16, 64),
    attention("attention attention_merge", (2, 2, 6, 2, 1500), FLOAT16, 80, "sm_86"),
    attention("attention_prompt", (2, 150, 4, 2, 170), BFLOAT16, 64),
    attention("attention_general", (2, 3, 4, 2, 70), FLOAT32, 70),
    attention("attention_ffma attention_merge", (1, 9, 4, 2, 900), FLOAT16, 72, "sm_75"),
    packed_attention(),
    patchify("patchify", (2, 56, 84, 3), 14),
    patchify("patchify", (1, 56, 84, 4), 14),
    patchify("bicubic_weights resize_across", (45, 70, 3), 14, (28, 56)),
    patchify("resize_down", (3000, 20, 3), 14, (28, 28)),
    patchify("patchify_elements", (2, 6, 10, 3), 1),
    rotary(BFLOAT16, 64),
    rotary(FLOAT32, 6),
    normed_rotary(96),
    multi_axis_rotary(BFLOAT16, 80, interleaved=False),
    multi_axis_rotary(FLOAT32, 72, interleaved=True),
    multi_axis_rotary(FLOAT32, 38, interleaved=False),
    scale_add(576, BFLOAT16, FLOAT32),
    scale_add(203, FLOAT16, FLOAT16),
    segment_mean(203, FLOAT16),
    segment_mean(40, FLOAT32),
    gated((5, 576), BFLOAT16),
    gated((3, 203), FLOAT16),
    patch_layout("patch_layout", (21, 3, 2, 14, 14)),
    patch_layout("restride", (7, 5, 2, 3, 4), transposed=True),
]
every_call = pytest.mark.parametrize(
    "call", CALLS, ids=lambda call: f"{call.kernels.split()[-1]}-{call.label}-{call.arch}"
)


def test_the_calls_cover_every_kernel():
    covered = {name for call in CALLS for name in call.kernels.split()}
    assert covered == {kernel.name for kernel in BUILT_IN} - NOT_EMULATED


@every_call
def test_against_the_reference(call, monkeypatch):
    launched, launch = set(), emulated._launch

    def recording(emulation, step, *rest):
        launched.add(step.variant.kernel.name)
        launch(emulation, step, *rest)

    monkeypatch.setattr(emulated, "_launch", recording)
    arguments = call.make()
    expected = call.results(arguments)
    assert not launched
    call.assert_emulates(arguments, expected)
    assert launched >= set(call.kernels.split())


@pytest.mark.gpu
@every_call
def test_against_the_gpu(call, cupy):
    arguments = call.make()
    on_gpu = [map_arrays("", each, lambda _, part: put(cupy, part)) for each in arguments]
    call.assert_emulates(arguments, call.results(on_gpu))


@pytest.mark.parametrize(("way", "width"), [((2, 2, 6, 2, 700), 64), ((2, 150, 4, 2, 170), 64)])
def test_attention_counts_each_key_once(way, width):
    with cukern.emulate():
        assert_each_key_counts_once(np, call_of(way, BFLOAT16, width))


def test_the_harness_emulates_the_function_and_not_the_reference():
    archs = []

    def norm(x):
        archs.append(getattr(emulator.CURRENT.get(), "arch", None))
        return cukern.rms_norm(x)

    x = testing.Sample((3, 4096), BFLOAT16)
    with cukern.emulate("sm_86"):
        testing.check_case(norm, norm, {"x": x}, ulps=1, device="emulator")
    assert archs == [None, 86, 86, 86]
