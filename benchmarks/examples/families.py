"""A step of decoding in other families than Llama's, and for a batch."""

import sys
from typing import Any

import cupy
import torch
from models.decoder import Decoder
from models.generator import Generator

import cukern
from benchmarks.examples import decoding, shared
from benchmarks.examples.decoding import LLAMA_3_8B, PROMPT, SLOTS
from benchmarks.measure import near

QWEN3 = {"model_type": "qwen3", "num_attention_heads": 32, "head_dim": 128}
QWEN3_8B = QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_30B = QWEN3 | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48}
QWEN3_30B |= {"num_key_value_heads": 4, "norm_topk_prob": True}  # 128 experts of 768 by default
GEMMA_3_12B = {
    "model_type": "gemma3_text",
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
}


def rows() -> list[list[str]]:
    head = [
        "Model",
        "read",
        "cukern",
        "transformers",
        "Tokens/s",
        "Of read speed",
        "Against transformers",
    ]
    return [
        head,
        _row("Gemma 3 12B", 1, _dense, GEMMA_3_12B),
        _row("Qwen3 8B", 1, _dense, QWEN3_8B),
        _row("Llama-3-8B, a batch of 32 with 1024 slots", 32, _dense, LLAMA_3_8B, 32, 1024, 1007),
        _row("Qwen3-30B-A3B", 1, _mixture, QWEN3_30B),
    ]


def _row(title: str, batch: int, measure: Any, *arguments: Any) -> list[str]:
    print(f"measuring {title}", file=sys.stderr)
    read, ours, peer = times = measure(*arguments)
    shares = f"{batch * 1e6 / ours:,.0f}", f"{read / ours:.0%}", f"{peer / ours:.2f}×"
    return [title, *(f"{each:,.0f}" for each in times), *shares]


def _cached_bytes(generator: Generator) -> int:
    """Of the keys and values in the filled slots."""
    return sum(2 * each.keys[:, : len(generator.cached[0])].nbytes for each in generator.caches)


def _dense(
    settings: dict[str, Any], batch: int = 1, slots: int = SLOTS, prompt: int = PROMPT
) -> tuple[float, float, float]:
    theirs = decoding.their_model(settings)
    tensors, ids = shared.to_nf4(theirs, "model.layers"), decoding.random_ids(theirs, batch, prompt)
    expected, step = decoding.their_step(theirs, ids, slots)
    logits, ours = decoding.after_prompt(Decoder(theirs.config.to_dict(), tensors), ids, slots)
    near(0.1)(expected, logits)
    step()
    peer = shared.time_after_pause(shared.torch_graph(step))
    return decoding.read_time(tensors, _cached_bytes(ours)), decoding.step_time(ours), peer


def _mixture(settings: dict[str, Any]) -> tuple[float, float, float]:
    """bitsandbytes has no experts, so transformers gets NF4's values in bfloat16."""
    theirs = decoding.their_model(settings)
    config, ids = theirs.config, decoding.random_ids(theirs, 1, PROMPT)
    layers = {
        n: each for n, each in theirs.named_parameters() if n.endswith(("_proj", "_proj.weight"))
    }
    for each in layers.values():
        weight = cupy.from_dlpack(each.data)
        cukern.dequantize(cukern.quantize(weight), out=weight)
    expected, step = decoding.their_step(theirs, ids)
    times = []
    for way in ("grouped_mm", "batched_mm"):
        theirs.set_experts_implementation(way)
        step()
        times.append(shared.time_after_pause(shared.torch_graph(step)))

    quantized = {}
    for name, each in layers.items():  # there is no room for both whole models
        quantized[name] = cukern.quantize(cupy.from_dlpack(each.data))
        each.data = each.new_empty(0)
        torch.cuda.empty_cache()
    tensors = shared.tensors_of(theirs) | quantized
    logits, ours = decoding.after_prompt(Decoder(config.to_dict(), tensors), ids)
    near(0.1)(expected, logits)
    chosen = {n: w[: config.num_experts_per_tok] for n, w in tensors.items() if ".experts." in n}
    return (
        decoding.read_time(tensors | chosen, _cached_bytes(ours)),
        decoding.step_time(ours),
        min(times),
    )
