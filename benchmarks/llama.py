"""Llama-3-8B's shape on random weights: by notebooks/llama.py, and by transformers."""

import copy
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import bitsandbytes
import cupy
import torch
import transformers

import cukern.torch
from benchmarks.measure import PAUSE, Call, near, random, time_by_events
from benchmarks.quantize import as_quantized_array
from benchmarks.read import time_read
from benchmarks.weights import usual_weight
from notebooks.llama import Llama

SLOTS, PROMPT, MANY_SLOTS = 512, 448, 8192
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
    ids = torch.randint(ours.vocabulary, (1, PROMPT), device="cuda")
    logits, their_step = _after_prompt(theirs, ids)
    near(0.1)(logits[0], ours.head(ours.read(prompt := ids[0].tolist())))  # 32 layers of roundings
    times = {
        "reading the weights": _read_time(tensors),
        "cukern, graph": _step_time(ours),
        "cukern, graph, without `prefetch`": _step_time_without_prefetch(ours),
        "cukern, `generate`": _wall_time(functools.partial(next, ours.generate(prompt))),
        "transformers, eager": _wall_time(lambda: their_step().item()),
        "transformers, graph": time_by_events([_captured(their_step)]),
    }
    peer = times["transformers, graph"]
    table = [["Decoder", "A token", "Tokens/s", "Against transformers in a graph"]]
    table += [[name, *_speed(taken), f"{peer / taken:.2f}×"] for name, taken in times.items()]

    ours, filled = Llama(theirs.config.to_dict(), tensors, MANY_SLOTS), MANY_SLOTS - SLOTS + PROMPT
    ours.read(torch.randint(ours.vocabulary, (filled,)).tolist())
    return [*table, [f"cukern, graph, {MANY_SLOTS} slots", *_speed(_step_time(ours, filled)), ""]]


def swap_rows() -> list[list[str]]:
    print("measuring Llama-3-8B after replace_linears", file=sys.stderr)
    theirs = _random_model()[0]
    cukern.torch.replace_linears(ours := copy.deepcopy(theirs))
    table = [["A step", "bitsandbytes", "cukern", "Against bitsandbytes"]]
    for batch, eager in [(1, True), (1, False), (16, False)]:
        ids = torch.randint(theirs.config.vocab_size, (batch, PROMPT), device="cuda")
        logits, steps = zip(*(_after_prompt(model, ids) for model in (theirs, ours)), strict=True)
        near(0.1)(*(each[:, -1] for each in logits))
        if eager:  # by turns, so that the host's drift hits both
            waiting = [lambda step=step: step().item() for step in steps]
            turns = [[_wall_time(step, 1, 4) for step in waiting] for _ in range(11)]
            peer, mine = map(statistics.median, zip(*turns, strict=True))
        else:
            peer, mine = (time_by_events([(step(), _captured(step))[1]]) for step in steps)
        title = f"batch {batch}, {'eager' if eager else 'in a graph'}"
        table.append([title, f"{peer:,.0f}", f"{mine:,.0f}", f"{peer / mine:.2f}×"])
    return table


def format_rows() -> list[list[str]]:
    table = [["Weights", "Reading them", "A token", "Tokens/s", "Without `prefetch`"]]
    config = transformers.LlamaConfig(**LLAMA_3_8B, dtype="bfloat16")
    for title, format_of in [("AWQ", _as_awq), ("Q4_K_M's mix of types", _as_q4_k_m)]:
        print(f"measuring Llama-3-8B in {title}", file=sys.stderr)
        tensors = _random_tensors(config, format_of)
        (model := Llama(config.to_dict(), tensors, SLOTS)).read([0] * PROMPT)
        read, taken = _read_time(tensors), _step_time(model)
        without = _speed(_step_time_without_prefetch(model))[1]
        table.append([title, f"{read:,.0f}", *_speed(taken), without])
    return table


def _as_awq(name: str) -> str | None:
    return "int4_grouped" if "layers" in name else None


def _as_q4_k_m(name: str) -> str:
    """The head has Q6_K. So have v and down in the outer quarter, and in every third between."""
    if "layers" not in name:
        return "q6_k" if "lm_head" in name else "q4_k"
    block = int(name.split(".")[2])
    finer = not 4 <= block < 28 or block % 3 == 0
    return "q6_k" if finer and ("v_proj" in name or "down_proj" in name) else "q4_k"


def _random_tensors(config: Any, format_of: Callable[[str], str | None]) -> dict[str, Any]:
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    tensors = {}
    for name, each in parameters:
        if format := each.ndim == 2 and format_of(name):
            tensors[name] = usual_weight(format, (*each.shape,)).to_device()
        else:
            tensors[name] = cupy.from_dlpack(random(*each.shape))
    return tensors


def _read_time(tensors: dict[str, Any]) -> float:
    return time_read(sum(each.nbytes for name, each in tensors.items() if "embed" not in name))


def _speed(microseconds: float) -> list[str]:
    return [f"{microseconds:,.0f}", f"{1e6 / microseconds:.0f}"]


def _step_time(model: Llama, position: int = PROMPT) -> float:
    step = model.stepper(cupy.asarray([0]), cupy.asarray([position]))
    cupy.cuda.Device().synchronize()
    time.sleep(PAUSE)  # a long prompt leaves the clock lowered
    return time_by_events([step])


def _step_time_without_prefetch(model: Llama) -> float:
    with mock.patch.object(cukern.QuantizedLinear, "prefetch"):
        return _step_time(model)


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


def _after_prompt(model: Any, ids: Any) -> tuple[Any, Call]:
    """The logits of transformers' model for a prompt, and its step from one token to the next."""
    cache, token = transformers.StaticCache(model.config, max_cache_len=SLOTS), ids[:, -1:].clone()
    logits = model(ids, past_key_values=cache).logits
    return logits, lambda: token.copy_(model(token, past_key_values=cache).logits.argmax(-1))


def _captured(step: Call) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _wall_time(step: Call, warm_ups: int = 3, steps: int = 32) -> float:
    """Microseconds for a step that waits for its token."""
    marks = [(step(), time.perf_counter())[1] for _ in range(warm_ups + steps)]
    return 1e6 * (marks[-1] - marks[warm_ups - 1]) / steps
