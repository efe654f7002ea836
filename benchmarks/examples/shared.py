"""A peer's model, its tensors for the example, and the timing of both."""

import gc
import time
from collections.abc import Callable
from typing import Any

import bitsandbytes
import cupy
import torch
from models.device import captured
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure import PAUSE, Call, release_memory, time_by_events
from benchmarks.ops.quantize import as_quantized_array


def random_model(make: Callable[[], Any], dtype: Any = torch.bfloat16) -> Any:
    """With its library's own initial weights. The last model's memory is freed first."""
    gc.collect()
    release_memory()
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        model = make()
    torch.set_default_dtype(torch.float32)
    return model.eval().requires_grad_(False)


def tensors_of(model: Any) -> dict[str, Any]:
    return {name: cupy.from_dlpack(each.data) for name, each in model.named_parameters()}


def to_nf4(model: Any, prefix: str = "") -> dict[str, Any]:
    """Has bitsandbytes quantize the layers under `prefix`. Gives what load_checkpoint would."""
    quantized = {}
    for name, plain in list(model.get_submodule(prefix).named_modules(prefix=prefix)):
        if isinstance(plain, torch.nn.Linear):
            options = {"quant_type": "nf4", "compress_statistics": False}
            layer = bitsandbytes.nn.Linear4bit(
                *plain.weight.shape[::-1], False, torch.bfloat16, device="meta", **options
            )
            layer.weight = bitsandbytes.nn.Params4bit(
                plain.weight.data, False, module=layer, **options
            )
            layer.bias = plain.bias
            model.set_submodule(name, layer.to("cuda"))
            stored = layer.weight.data, layer.weight.quant_state
            quantized[f"{name}.weight"] = as_quantized_array(plain.weight, "nf4", *stored)
    return tensors_of(model) | quantized


def torch_graph(step: Call) -> Any:
    """The replay of a step that has run once."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def time_after_pause(step: Call) -> float:
    cupy.cuda.Device().synchronize()
    time.sleep(PAUSE)  # earlier work leaves the clock lowered
    return time_by_events([step])


def peer_times(name: str, step: Call) -> dict[str, float]:
    """Call by call and in a graph, each with the quicker of torch's two fused attentions."""
    eager, graph = [], []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            eager.append(time_after_pause(step))
            graph.append(time_after_pause(torch_graph(step)))
    return {f"{name}, eager": min(eager), f"{name}, graph": min(graph)}


def compared(ours: Call, peers: dict[str, float]) -> list[list[str]]:
    """A table of the example, call by call and in a graph, against its peers' times."""
    times = {
        "cukern, eager": time_after_pause(ours),
        "cukern, graph": time_after_pause(captured(ours)),
    }
    best = min(peers.values())
    rows = [
        [name, f"{taken:,.0f}", f"{best / taken:.2f}×"] for name, taken in (times | peers).items()
    ]
    return [["Library", "A call", "Against the best peer"], *rows]
