"""notebooks/llama.py against transformers with bitsandbytes, on the same random NF4 weights."""

import functools
import sys
import time
from typing import Any

import bitsandbytes
import cupy
import torch
import transformers

from benchmarks.measure import Call, near, time_by_events
from benchmarks.quantize import as_quantized_array
from benchmarks.read import time_read
from notebooks.llama import Llama

SLOTS, PROMPT = 512, 448
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}


def rows() -> list[list[str]]:
    print("measuring Llama-3-8B", file=sys.stderr)
    theirs, tensors = _random_model()
    ours = Llama(theirs.config.to_dict(), tensors, SLOTS)
    ids = torch.randint(len(ours.embedding), (1, PROMPT), device="cuda")
    cache = transformers.StaticCache(theirs.config, max_cache_len=SLOTS)
    logits = theirs(ids, past_key_values=cache).logits[0]
    near(0.1)(logits, ours.head(ours.read(prompt := ids[0].tolist())))  # 32 layers of roundings

    token = ids[:, -1:].clone()

    def their_step() -> Any:
        return token.copy_(theirs(token, past_key_values=cache).logits.argmax(-1))

    weights = sum(each.nbytes for name, each in tensors.items() if "embed" not in name)
    times = {
        "reading the weights": time_read(weights),
        "cukern, graph": time_by_events([ours.stepper(cupy.asarray([0]), cupy.asarray([PROMPT]))]),
        "cukern, `generate`": _wall_time(functools.partial(next, ours.generate(prompt))),
        "transformers, eager": _wall_time(lambda: their_step().item()),
        "transformers, graph": time_by_events([_captured(their_step)]),
    }
    peer = times["transformers, graph"]
    return [["Decoder", "A token", "Tokens/s", "Against transformers in a graph"]] + [
        [name, f"{taken:,.0f}", f"{1e6 / taken:.0f}", f"{peer / taken:.2f}×"]
        for name, taken in times.items()
    ]


def _random_model() -> tuple[Any, dict[str, Any]]:
    """Theirs, and its tensors as load_checkpoint would give them."""
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    quantized = {}
    for name, plain in list(model.model.layers.named_modules(prefix="model.layers")):
        if isinstance(plain, torch.nn.Linear):
            options = {"quant_type": "nf4", "compress_statistics": False}
            layer = bitsandbytes.nn.Linear4bit(
                *plain.weight.shape[::-1], False, torch.bfloat16, device="meta", **options
            )
            layer.weight = bitsandbytes.nn.Params4bit(
                plain.weight.data, False, module=layer, **options
            )
            model.set_submodule(name, layer.to("cuda"))
            stored = layer.weight.data, layer.weight.quant_state
            quantized[f"{name}.weight"] = as_quantized_array(plain.weight, "nf4", *stored)
    tensors = {name: cupy.from_dlpack(each.data) for name, each in model.named_parameters()}
    return model, tensors | quantized


def _captured(step: Call) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _wall_time(step: Call, warm_ups: int = 3, steps: int = 32) -> float:
    """Microseconds for a step that waits for its token."""
    marks = [(step(), time.perf_counter())[1] for _ in range(warm_ups + steps)]
    return 1e6 * (marks[-1] - marks[warm_ups - 1]) / steps
