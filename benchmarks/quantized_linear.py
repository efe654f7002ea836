"""QuantizedLinear against cuBLAS on the unquantized weight, bitsandbytes and Humming."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import bitsandbytes
import cupy
import torch
from humming.layer import HummingLayer

import cukern
from benchmarks.measure import PAUSE, in_torch, random
from benchmarks.quantize import BLOCK_SIZE, as_quantized_array, by_bitsandbytes
from benchmarks.read import time_read
from cukern.testing import timing

Shape = tuple[int, int]

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]
TOKENS = (1, 8, 16, 32, 64, 256, 4096)
MODELS = {
    "Qwen2.5-7B": [(3584, 3584), (512, 3584), (18944, 3584), (3584, 18944)],
    "SmolLM2-135M": [(576, 576), (192, 576), (1536, 576), (576, 1536)],
}
UNTILED = (4096, 4304)
MODEL_TOKENS = (1, 12, 48, 200, 1500)


@dataclass(frozen=True)
class Result:
    shape: Shape
    tokens: int
    times: Mapping[str, float]
    """Microseconds a call, for each contender."""
    reads: Mapping[str, float]
    """Microseconds to read the checkpoint's bytes, for each of cukern's."""


@dataclass(frozen=True)
class Contender:
    layer: Callable[[Any], Any]
    weight: Callable[[], Any]
    """What its result is checked against, in float32."""
    most_error: float = 4e-3
    checkpoint_bytes: int = 0
    """Only for cukern's, which take CuPy arrays."""


def contenders(weight: Any, names: Sequence[str]) -> dict[str, Contender]:
    linear = functools.partial(torch.nn.functional.linear, weight=weight)
    found = {"cuBLAS": Contender(linear, weight.float)}
    for suffix in ("", " nested"):
        codes, state = by_bitsandbytes(weight, "nf4", bool(suffix))
        found[f"cukern{suffix}"] = ours = _ours(as_quantized_array(weight, "nf4", codes, state))
        theirs = functools.partial(bitsandbytes.matmul_4bit, B=codes, quant_state=state)
        found[f"bitsandbytes{suffix}"] = Contender(theirs, ours.weight)
    if "cukern int8" in names:
        found["cukern int8"] = _ours(cukern.quantize(weight, "int8"))
    if "Humming" in names:
        found["Humming"] = Contender(_humming(weight), weight.float, most_error=0.15)
    return {name: found[name] for name in names}


def _ours(q: cukern.QuantizedArray) -> Contender:
    return Contender(
        cukern.QuantizedLinear(q),
        lambda: torch.from_dlpack(cukern.dequantize(q, dtype="float32")),
        checkpoint_bytes=q.nbytes,
    )


def _humming(weight: Any) -> Any:
    """It quantizes for itself, to int4, so its error is that of the quantization."""
    rows, columns = weight.shape
    config = {"dtype": "int4", "group_size": BLOCK_SIZE}
    layer = HummingLayer(rows, columns, weight_config=config, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def measure(shape: Shape, batches: Sequence[int], names: Sequence[str]) -> Iterator[Result]:
    print(f"measuring QuantizedLinear, {shape}", file=sys.stderr)
    rows, columns = shape
    sets = timing.buffer_sets(rows * columns // 2)
    layers = [contenders(random(*shape), names) for _ in range(sets)]
    torch.cuda.synchronize()
    sizes = {name: each.checkpoint_bytes for name, each in layers[0].items()}
    reads = {name: time_read(size) for name, size in sizes.items() if size}
    for tokens in batches:
        used = timing.buffer_sets(rows * columns // 2 + 2 * tokens * (rows + columns))
        inputs = [random(tokens, columns) for _ in range(used)]
        times = {name: _time(name, [each[name] for each in layers], inputs) for name in names}
        yield Result(shape, tokens, times, reads)
    del layers
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def _time(name: str, sets: Sequence[Contender], inputs: Sequence[Any]) -> float:
    def call(each: Contender, x: Any) -> Callable[[], Any]:
        if each.checkpoint_bytes:
            return functools.partial(each.layer, cupy.from_dlpack(x))
        return functools.partial(in_torch, functools.partial(each.layer, x))

    calls = list(map(call, sets, inputs))
    actual, exact = torch.from_dlpack(calls[0]()), inputs[0].float() @ sets[0].weight().T
    error = float((actual - exact).norm() / exact.norm())
    assert error < sets[0].most_error, f"{name} is off by {error}"
    time.sleep(PAUSE)
    return timing.time_calls(calls)


def results() -> dict[str, list[Result]]:
    def suite(shapes: Sequence[Shape], batches: Sequence[int], *names: str) -> list[Result]:
        return [result for shape in shapes for result in measure(shape, batches, names)]

    plain = ("cuBLAS", "bitsandbytes", "cukern")
    return {
        "NF4": suite(SHAPES, TOKENS, "Humming", *plain, "bitsandbytes nested", "cukern nested"),
        "int8": suite(SHAPES, (1, 16, 64), "cuBLAS", "cukern int8"),
        **{model: suite(shapes, MODEL_TOKENS, *plain) for model, shapes in MODELS.items()},
        "NF4 that does not go into tiles": suite([UNTILED], (1, 16, 64, 256), "cuBLAS", "cukern"),
    }
