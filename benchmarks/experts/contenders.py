"""Each library's mixture of experts, from a token and its router's logits to the result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import torch
from humming.tune import get_heuristics_config

import cukern
from benchmarks import vllm
from benchmarks.measure import random
from benchmarks.quantized_linear.contenders import Integers, humming_layer
from benchmarks.weights import GROUP_SIZE
from cukern.geometry import ceil_div
from cukern.quantized.formats.minifloats import MXFP4
from cukern.values import BFLOAT16

_INT4 = Integers(GROUP_SIZE)


class Layer(NamedTuple):
    experts: int
    k: int
    hidden: int
    inner: int
    activation: str = "silu"
    has_biases: bool = False

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        return [
            (self.experts, 2 * self.inner, self.hidden),
            (self.experts, self.hidden, self.inner),
        ]


class Contender(NamedTuple):
    settings: Sequence[Callable[[Any, Any], Any]]
    """Functions of x and the logits, one for each setting that may be its quickest."""
    weights: Callable[[], Sequence[Any]]
    """The values of gate_up and of down, which its result is checked against."""
    most_error: float = 1e-2
    biases: Sequence[Any] = (None, None)
    checkpoint_bytes: int = 0
    """Only for cukern's, which take CuPy arrays."""


Maker = Callable[[Layer], Contender]


def _cukern(layer: Layer, weights: Sequence[Any]) -> Contender:
    biases = [random(*shape[:2]) if layer.has_biases else None for shape in layer.shapes]
    experts = cukern.Experts(
        *weights, activation=layer.activation, gate_up_bias=biases[0], down_bias=biases[1]
    )

    def values() -> list[Any]:
        return [
            torch.from_dlpack(cukern.dequantize(w, dtype="float32"))
            if isinstance(w, cukern.QuantizedArray)
            else w
            for w in weights
        ]

    def call(x: Any, logits: Any) -> Any:
        return experts(x, *cukern.route(logits, layer.k))

    return Contender([call], values, biases=biases, checkpoint_bytes=sum(w.nbytes for w in weights))


def _plain_weights(layer: Layer) -> list[Any]:
    return [random(*shape) for shape in layer.shapes]


def cukern_plain(layer: Layer) -> Contender:
    return _cukern(layer, _plain_weights(layer))


def cukern_nf4(layer: Layer) -> Contender:
    return _cukern(layer, [cukern.quantize(each, "nf4") for each in _plain_weights(layer)])


def cukern_int4(layer: Layer) -> Contender:
    def quantized(weight: Any) -> cukern.QuantizedArray:
        q = _INT4.quantized(weight.flatten(0, 1))
        return cukern.QuantizedArray.assemble(
            q.spec._replace(shape=(*weight.shape,)), q.dtype, q.parts
        )

    return _cukern(layer, [*map(quantized, _plain_weights(layer))])


def cukern_mxfp4(layer: Layer) -> Contender:
    """With random codes, and scales from 1/8 to 1."""

    def quantized(shape: tuple[int, ...]) -> cukern.QuantizedArray:
        spec, ranges = MXFP4.spec(shape, 0), {"codes": (0, 256), "scales": (124, 128)}
        draw = functools.partial(torch.randint, dtype=torch.uint8, device="cuda")
        parts = {n: cupy.from_dlpack(draw(*ranges[n], (p.size,))) for n, p in spec.parts.items()}
        return cukern.QuantizedArray.assemble(spec, BFLOAT16, parts)

    return _cukern(layer, [*map(quantized, layer.shapes)])


def grouped_mm(layer: Layer) -> Contender:
    """torch's, on plain weights, with a sort that a graph can hold."""
    gate_up, down = weights = _plain_weights(layer)
    numbers = torch.arange(layer.experts, dtype=torch.int32, device="cuda")

    def call(x: Any, logits: Any) -> Any:
        scores, experts = _vllm_route(logits, layer.k)
        in_order, choices = experts.flatten().sort()
        ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
        both = torch._grouped_mm(x[choices // layer.k], gate_up.mT, ends)
        results = torch._grouped_mm(_silu_and_mul(both), down.mT, ends)
        rows = torch.empty_like(in_order).scatter_(0, choices, _numbered(len(choices)))
        return _weighted_sum(results, scores, rows)

    return Contender([call], lambda: weights)


def marlin(layer: Layer) -> Contender:
    """As vLLM runs it, with each size of token block, and each way to reduce its split-K."""
    weights = _plain_weights(layer)
    stacks = [[*map(torch.stack, zip(*map(_for_marlin, each), strict=True))] for each in weights]
    processors = torch.cuda.get_device_properties().multi_processor_count
    locks = torch.zeros(4 * processors, dtype=torch.int32, device="cuda")

    def call(block: int, in_float32: bool, x: Any, logits: Any) -> Any:
        scores, experts = _vllm_route(logits, layer.k)
        aligned = _aligned(experts, layer.experts, block)

        def product(x: Any, which: int, k: int) -> Any:
            packed, scales = stacks[which]
            arrays = (x, None, packed, None, scales, *[None] * 5, locks, *aligned, scores)
            sizes = (len(x), *layer.shapes[which][1:])
            ways = (True, False, in_float32, False, -1, -1, -1)
            return vllm.moe_ops().moe_wna16_marlin_gemm(
                *arrays, block, k, which == 1, _INT4.vllm_type, *sizes, *ways
            )

        results = product(_silu_and_mul(product(x, 0, layer.k)), 1, 1)
        vllm.moe_ops().moe_sum(results.view(len(x), layer.k, -1), out := torch.empty_like(x))
        return out

    settings = [functools.partial(call, n, f) for n in (8, 16, 32, 48, 64) for f in (True, False)]
    return Contender(settings, lambda: [*map(_INT4.rounded, weights)], most_error=1.5e-2)


def _for_marlin(weight: Any) -> tuple[Any, Any]:
    (rows, columns), (packed, scales) = weight.shape, _INT4.as_gptq(weight)
    repack = vllm.main_ops().gptq_marlin_repack
    return repack(packed, packed.new_empty(0), columns, rows, 4, False), scales


def humming(layer: Layer) -> Contender:
    """Its indexed product, with its own choice of tiles, without dependent launch and with it."""
    weights = _plain_weights(layer)
    stacks = [humming_layer(each, _INT4.humming_config) for each in weights]

    def call(overlaps: bool, x: Any, logits: Any) -> Any:
        scores, experts = _vllm_route(logits, layer.k)
        aligned = functools.cache(functools.partial(_aligned, experts, layer.experts))

        def product(x: Any, stack: Any, k: int) -> Any:
            tiles = get_heuristics_config(
                stack.humming_config, experts.numel(), gemm_type="indexed"
            )
            names = ("sorted_ids", "expert_ids", "num_tokens_padded")
            return stack(
                x,
                **dict(zip(names, aligned(tiles["block_shape"][0]), strict=True)),
                top_k=k,
                compute_config={"gemm_type": "indexed"},
                tuning_config={**tiles, "use_pdl": overlaps},
            )

        results = product(_silu_and_mul(product(x, stacks[0], layer.k)), stacks[1], 1)
        return _weighted_sum(results, scores, _numbered(experts.numel()))

    settings = [functools.partial(call, overlaps) for overlaps in (False, True)]
    return Contender(settings, lambda: weights, most_error=0.3)


def _vllm_route(logits: Any, k: int) -> tuple[Any, Any]:
    scores = logits.new_empty(len(logits), k)
    experts, unused = (torch.empty_like(scores, dtype=torch.int32) for _ in range(2))
    vllm.moe_ops().topk_softmax(scores, experts, unused, logits, True, None)
    return scores, experts


def _aligned(experts: Any, count: int, block: int) -> tuple[Any, Any, Any]:
    """The choices, sorted and padded to whole blocks; each block's expert; and their number."""
    room = experts.numel() + min(count, experts.numel()) * (block - 1)
    results = (
        experts.new_empty(room),
        experts.new_empty(ceil_div(room, block)),
        experts.new_empty(1),
    )
    vllm.moe_ops().moe_align_block_size(experts, count, block, *results, None)
    return results


def _silu_and_mul(both: Any) -> Any:
    vllm.main_ops().silu_and_mul(out := both.new_empty(len(both), both.shape[1] // 2), both)
    return out


def _weighted_sum(results: Any, scores: Any, rows: Any) -> Any:
    out = results.new_empty(len(scores), results.shape[1])
    vllm.moe_ops().moe_unpermute(results, scores, rows.view_as(scores), None, scores.shape[1], out)
    return out


@functools.cache
def _numbered(count: int) -> Any:
    return torch.arange(count, dtype=torch.int32, device="cuda")
