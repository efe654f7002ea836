"""Every op's launches, planned for every kind of GPU and held to its limits. This needs no GPU."""

import collections
import copy
import itertools

import numpy as np
import pytest

import cukern
from cukern.ops.join_rows import join_by_kernel
from cukern.ops.quantized_linear import hopper, mma, prefetch
from cukern.ops.repack import split_rows
from cukern.runtime import cublas
from cukern.runtime.op import Op
from cukern.testing import Guarded
from cukern.testing.data import random_quantized
from cukern.testing.layouts import WRITABLE
from cukern.toolchain.source import BUILT_IN
from cukern.values import FLOAT32, FLOATS, INT32, UINT8
from tests.quantized.test_formats import integers
from tests.support import KINDS, READ_ONLY
from tests.support.cases import every_op
from tests.support.experts import random_routing
from tests.support.plans import TARGETS, Planner, assert_fits
from tests.support.weights import TILED_KINDS

HOPPERS = {"attention_hopper", "quantized_linear_hopper"}
NOT_HOPPERS = {"attention_prompt", "quantized_linear_mma"}
ON_TENSOR_CORES = {"attention", "attention_prompt"}
NO_OPS = {"copy", "stall", "poison_shared"}


@pytest.fixture(params=TARGETS.values(), ids=lambda target: f"sm_{target.arch}")
def planner(request, monkeypatch):
    planner = Planner(request.param)
    monkeypatch.setattr(Op, "run", lambda op, *arguments: planner.run(op, *arguments))
    monkeypatch.setattr(cukern, "join_rows", lambda arrays: join_by_kernel(arrays, np.zeros))
    monkeypatch.setattr(cublas, "library", object)  # as if it were installed

    def as_on_the_gpu(layer, x, weights, experts, residual=None):
        layer, target = copy.copy(layer), planner.target  # its tiles will hold nothing
        stacks = layer._twin(target, hopper.OP if target.has_wgmma else mma.OP)
        return stacks.run(x, weights, experts, residual, None, None)

    monkeypatch.setattr(cukern.Experts, "__call__", as_on_the_gpu)
    return planner


@every_op
def test_each_case_in_each_layout(planner, case):
    for rows in (6, 5000):
        case(**case.make(rows, 0))
    assert planner.launches
    for layout in WRITABLE:
        case(**{name: Guarded(np, each, layout).array for name, each in case.make(6, 0).items()})


def call_row_ops(dtype):
    for width in (1, 46, 576, 1023, 4096, 4099, 131072, 300_001):
        x = np.empty((3, width), dtype)
        cukern.rms_norm(x.T)
        cukern.add_rms_norm(x, x, x[0])
        cukern.add_layer_norm(x, x, x[0], x)
        cukern.softmax(x, dtype=FLOAT32)
        cukern.gated_activation(x, x)
        cukern.scale_add(x, x[0], x)
        cukern.segment_mean(x, np.arange(3))
        cukern.top_k(x, min(width, 4096))
        cukern.sample(x, np.arange(3))
        cukern.embedding(x, np.arange(3))
        cukern.route(x[:, :1024], 1)
        cukern.patch_layout(x[None])
        for format, nested in KINDS:
            q = cukern.quantize(x, format, nested=nested)
            cukern.dequantize(cukern.join_rows([q, q]))
            cukern.embedding(q, np.arange(3))


def layer_for(target, weight, bias=None):
    layer = cukern.QuantizedLinear(weight, bias)
    layer._tile(weight, hopper.OP if target.has_wgmma else mma.OP, target)
    return layer


def call_layers(dtype, target):
    prefetch.OP.run([np.empty(2**20, UINT8)], (2**20,), None)
    shapes = [(1536, 576), (64, 1056), (64, 1021), (37, 203)]
    for (format, nested), shape in itertools.product(KINDS, shapes):
        weight = random_quantized(shape, format, nested=nested)
        layer = layer_for(target, weight, np.zeros(shape[0], dtype))
        for tokens in (1, 16, 64, 300, 20_000):
            x = np.empty((tokens, shape[1]), dtype)
            layer(x)
            cukern.linear(x, np.empty(shape, dtype), layer.bias)
            lora = cukern.LoRA(np.empty((6, shape[1]), dtype), np.empty((shape[0], 6), dtype))
            layer(x, norm=cukern.RMSNorm(x[0]), lora=lora, residual=layer(x))


def call_loaded_formats(dtype, target):
    split_rows(np.empty((3, 70), INT32), 20, range(8))
    weights = [random_quantized((37, 512), format) for format in READ_ONLY]
    for weight in (*weights, integers((37, 512), shuffled=True)):
        cukern.dequantize(cukern.join_rows([weight, weight]), dtype=dtype)
        for tokens in (1, 300):
            cukern.QuantizedLinear(weight)(np.empty((tokens, 512), dtype))
    for kind in TILED_KINDS.values():
        layer = layer_for(target, kind.random((256, 1024)))
        for tokens in (1, 64, 20_000):
            layer(np.empty((tokens, 1024), dtype))


def call_experts(dtype):
    kinds = [TILED_KINDS[name] for name in ("awq", "q5_k", "q8_0")]
    weights = [[kind.random((rows, 256)) for rows in (512, 256)] for kind in kinds]
    weights += [[random_quantized((rows, 256), "q3_k") for rows in (512, 256)]]
    weights += [[np.empty(shape, dtype) for shape in [(2 * n, 64), (64, n)]] for n in (64, 21)]
    for gate_up, down in weights:
        layer = cukern.Experts([gate_up] * 3, [down] * 3)
        for tokens in (1, 150, 20_000):
            x, routing = np.empty((tokens, down.shape[0]), dtype), random_routing(tokens, 2, 3)
            layer(x, *routing)


def call_decoder_ops(dtype):
    sizes = itertools.product((1, 7, 2000), (30, 17000), (64, 80, 128, 192, 256, 512))
    for tokens, slots, width in sizes:
        q, cache = np.empty((1, tokens, 16, width), dtype), np.empty((2, 1, slots, 2, width), dtype)
        angles, positions = np.empty((slots, width // 2), dtype), np.arange(tokens)
        cukern.rotary_append(q, q[:, :, :2], q[:, :, :2], angles, angles, positions, *cache)
        cukern.attention(q, *cache, positions[:1])
        cukern.attention(q, cache[0], cache[1, ..., :64], softcap=1, starts=positions)


def call_patchify(dtype):
    for shape, size in itertools.product([(480, 640, 3), (3000, 20, 3)], [(476, 644), (28, 28)]):
        for side in (14, 1):
            options = {"patch_size": side, "size": size, "dtype": dtype, "pillow": "13"}
            cukern.patchify(np.empty(shape, UINT8), mean=0, std=1, **options)


def kind_of(variant):
    """The mma kernel has static shared memory only for a single token."""
    name = variant.kernel.name
    return name, name == "quantized_linear_mma" and variant.template["kTokens"] == 1


def test_every_kernel_is_planned_and_fits_with_its_static_shared_memory(
    planner, ptx_only, bundled_variants
):
    target = planner.target
    for dtype in FLOATS:
        call_row_ops(dtype)
        call_layers(dtype, target)
        call_loaded_formats(dtype, target)
        call_experts(dtype)
        call_decoder_ops(dtype)
        call_patchify(dtype)

    unused = NO_OPS | (NOT_HOPPERS if target.has_wgmma else HOPPERS)
    unused |= set() if target.has_mma else ON_TENSOR_CORES
    planned = {launch.variant.kernel.name for launch in planner.launches}
    assert planned == {kernel.name for kernel in BUILT_IN} - unused

    symbols = {n: s for f in ptx_only for n, s in ptx_only.select(f, "sm_75").symbols.items()}
    static_bytes = collections.defaultdict(dict)
    for variant in bundled_variants:
        resources = symbols[variant.instance.expression].resources
        static_bytes[kind_of(variant)][variant] = resources.shared_bytes
    for launch in planner.launches:
        # A variant that was not compiled counts as the largest of its kind that was.
        known = static_bytes[kind_of(launch.variant)]
        assert_fits(launch, target, known.get(launch.variant, max(known.values())))
