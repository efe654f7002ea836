"""How much slower the tiled kernel's chosen schedule is than its quickest.

By default it times each of a decoder's four layers inside the model, with every schedule in turn.
With --alone it times runs of one layer's calls. Neither kernel's estimate was fitted on any of
these shapes. On Hopper, CUKERN_AS_GPU=sm_80 times the mma kernel.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import cupy
from models.decoder import Decoder
from transformers import LlamaConfig

import cukern
from cukern.devices import upload
from cukern.ops.quantized_linear import hopper, hopper_schedule, mma, mma_schedule, tiled_op
from cukern.testing import timer
from cukern.testing.data import random_floats

SHAPES = [(3072, 3072), (9216, 2304), (2560, 9728), (4864, 896), (13824, 5120), (1280, 8192)]
TOKENS = (1, 12, 48, 80, 170, 700)
DECODERS = [(2560, 9728, 32, 8), (5120, 13824, 40, 8)]  # hidden, inner, heads, KV heads
BLOCKS, SLOTS, WIDTH = 4, 512, 128

Calls = Sequence[Callable[[], object]]


def _losses(calls: Calls) -> Iterator[float]:
    """For each product that `calls` plan: the share of their time that its schedule loses."""
    on_hopper = tiled_op(0) is hopper.OP
    kernel, schedules = (hopper, hopper_schedule) if on_hopper else (mma, mma_schedule)
    products: dict[Any, None] = {}

    def time(changed: Any = None, schedule: Any = None) -> float:
        def choose(*product: Any) -> Any:
            products[product] = None
            return schedule if product == changed else schedules.choose(*product)

        kernel.OP.forget_plans()
        with mock.patch.object(kernel, "choose", choose):
            return timer.time_calls(calls)

    whole = time()
    for product in [*products]:
        every = (choice := schedules.choose(*product)), *schedules.candidates(*product)
        tried = {each.config: each for each in every}
        times = {config: time(product, each) for config, each in tried.items()}
        best, (tiles, tokens, *_) = min(times, key=times.__getitem__), product
        figures = (f"{tuple(config)} {times[config]:.1f} µs" for config in (choice.config, best))
        title = f"{tiles.rows} × {tiles.columns}, {tokens} tokens"
        print(f"{title}: chosen {{}}, quickest {{}}".format(*figures), flush=True)
        yield (times[choice.config] - times[best]) / whole


def _random(*shape: int) -> Any:
    return upload(random_floats(shape), 0)


def _alone() -> Iterator[float]:
    for shape in SHAPES:
        weight = cukern.quantize(_random(*shape))
        layers = [cukern.QuantizedLinear(weight) for _ in range(timer.buffer_sets(weight.nbytes))]
        for x in (_random(tokens, shape[1]) for tokens in TOKENS):
            yield from _losses([functools.partial(layer, x) for layer in layers])


def _in_a_model() -> Iterator[float]:
    for sizes in DECODERS:
        decoder, position = _decoder(*sizes), cupy.asarray([SLOTS - 64])
        for cache in (caches := decoder.caches(1, SLOTS)):
            cache.keys[...] = cache.values[...] = _random(WIDTH)
        arguments = _random(1, 1, sizes[0]), caches, position + 1
        yield sum(_losses([functools.partial(decoder.forward, *arguments, positions=position)]))


def _decoder(hidden: int, inner: int, heads: int, kv_heads: int) -> Decoder:
    rows = {"q": heads * WIDTH, "k": kv_heads * WIDTH, "v": kv_heads * WIDTH}
    shapes = {f"self_attn.{name}_proj": (count, hidden) for name, count in rows.items()}
    shapes |= {"self_attn.o_proj": (hidden, heads * WIDTH), "mlp.down_proj": (hidden, inner)}
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden))
    block: dict[str, Any] = {n: cukern.quantize(_random(*shape)) for n, shape in shapes.items()}
    block |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), _random(hidden))
    tensors = {f"layers.{i}.{n}.weight": each for i in range(BLOCKS) for n, each in block.items()}
    tensors |= {"embed_tokens.weight": _random(1, hidden), "norm.weight": _random(hidden)}
    config = {"hidden_size": hidden, "num_hidden_layers": BLOCKS, "head_dim": WIDTH}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return Decoder(LlamaConfig(**config, tie_word_embeddings=True).to_dict(), tensors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schedules", description=__doc__)
    parser.add_argument("--alone", action="store_true", help="time each layer by itself")
    losses = [*(_alone() if parser.parse_args().alone else _in_a_model())]
    print(f"{statistics.mean(losses):.1%} slower on average, and {max(losses):.0%} at worst")
