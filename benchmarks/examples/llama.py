"""Llama-3-8B's shape: in several formats, and in transformers after replace_linears."""

import copy
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import cupy
import torch
import transformers
from models.decoder import Decoder
from models.generator import Generator

import cukern.torch
from benchmarks.examples.decoding import (
    LLAMA_3_8B,
    PROMPT,
    SLOTS,
    after_prompt,
    random_ids,
    read_time,
    step_time,
    their_model,
    their_step,
)
from benchmarks.examples.shared import to_nf4, torch_graph
from benchmarks.measure import Call, near, random, time_by_events
from benchmarks.weights import usual_weight

MANY_SLOTS = 8192


def rows() -> list[list[str]]:
    print("measuring Llama-3-8B", file=sys.stderr)
    tensors = to_nf4(theirs := their_model(LLAMA_3_8B), "model.layers")
    decoder, ids = Decoder(theirs.config.to_dict(), tensors), random_ids(theirs, 1, PROMPT)
    (expected, step), (logits, ours) = their_step(theirs, ids), after_prompt(decoder, ids)
    near(0.1)(expected, logits)  # 32 layers of roundings
    times = {
        "reading the weights": read_time(tensors),
        "cukern, graph": step_time(ours),
        "cukern, graph, without `prefetch`": _step_time_without_prefetch(ours),
        "cukern, `generate`": _wall_time(functools.partial(next, ours.generate(ids.tolist()))),
        "transformers, eager": _wall_time(lambda: step().item()),
        "transformers, graph": time_by_events([torch_graph(step)]),
    }
    peer = times["transformers, graph"]
    table = [["Decoder", "A token", "Tokens/s", "Against transformers in a graph"]]
    table += [[name, *_speed(taken), f"{peer / taken:.2f}×"] for name, taken in times.items()]

    ours = after_prompt(decoder, random_ids(theirs, 1, MANY_SLOTS - SLOTS + PROMPT), MANY_SLOTS)[1]
    return [*table, [f"cukern, graph, {MANY_SLOTS} slots", *_speed(step_time(ours)), ""]]


def swap_rows() -> list[list[str]]:
    print("measuring Llama-3-8B after replace_linears", file=sys.stderr)
    to_nf4(theirs := their_model(LLAMA_3_8B), "model.layers")
    cukern.torch.replace_linears(ours := copy.deepcopy(theirs))
    table = [["A step", "bitsandbytes", "cukern", "Against bitsandbytes"]]
    for batch, eager in [(1, True), (1, False), (16, False)]:
        ids = random_ids(theirs, batch, PROMPT)
        logits, steps = zip(*(their_step(model, ids) for model in (theirs, ours)), strict=True)
        near(0.1)(*(each[:, -1] for each in logits))
        if eager:  # by turns, so that the host's drift hits both
            waiting = [lambda step=step: step().item() for step in steps]
            turns = [[_wall_time(step, 1, 4) for step in waiting] for _ in range(11)]
            peer, mine = map(statistics.median, zip(*turns, strict=True))
        else:
            peer, mine = (time_by_events([(step(), torch_graph(step))[1]]) for step in steps)
        title = f"batch {batch}, {'eager' if eager else 'in a graph'}"
        table.append([title, f"{peer:,.0f}", f"{mine:,.0f}", f"{peer / mine:.2f}×"])
    return table


def format_rows() -> list[list[str]]:
    table = [["Weights", "Reading them", "A token", "Tokens/s", "Without `prefetch`"]]
    config = transformers.AutoConfig.for_model(**LLAMA_3_8B, dtype="bfloat16")
    for title, format_of in [("AWQ", _as_awq), ("Q4_K_M's mix of types", _as_q4_k_m)]:
        print(f"measuring Llama-3-8B in {title}", file=sys.stderr)
        tensors = _random_tensors(config, format_of)
        (model := Generator(Decoder(config.to_dict(), tensors), 1, SLOTS)).read([[0] * PROMPT])
        read, taken = read_time(tensors), step_time(model)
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


def _speed(microseconds: float) -> list[str]:
    return [f"{microseconds:,.0f}", f"{1e6 / microseconds:.0f}"]


def _step_time_without_prefetch(generator: Generator) -> float:
    with mock.patch.object(cukern.QuantizedLinear, "prefetch"):
        return step_time(generator)


def _wall_time(step: Call, warm_ups: int = 3, steps: int = 32) -> float:
    """Microseconds for a step that waits for its token."""
    marks = [(step(), time.perf_counter())[1] for _ in range(warm_ups + steps)]
    return 1e6 * (marks[-1] - marks[warm_ups - 1]) / steps
