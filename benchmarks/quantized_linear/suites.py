"""QuantizedLinear against other libraries' 4-bit layers, and cuBLAS on the unquantized weight."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import torch

from benchmarks.measure import PAUSE, Call, in_torch, random, release_memory
from benchmarks.quantized_linear.contenders import CONTENDERS, Contender, Maker
from benchmarks.read import time_read
from cukern.testing import timer

Shape = tuple[int, int]


@dataclass(frozen=True)
class Batch:
    tokens: int
    chained: bool = False
    """A plain kernel writes x before each call, so that no two calls overlap. It is timed too."""


@dataclass(frozen=True)
class Suite:
    title: str
    shapes: Sequence[Shape]
    batches: Sequence[Batch]
    contenders: Mapping[str, Maker]
    dtype: Any = torch.bfloat16


@dataclass(frozen=True)
class Result:
    shape: Shape
    batch: Batch
    times: Mapping[str, float]
    """Microseconds a call, for each contender."""
    reads: Mapping[str, float]
    """Microseconds to read the checkpoint's bytes, for each of cukern's."""


def _named(*names: str) -> dict[str, Maker]:
    return {name: CONTENDERS[name] for name in names}


def _batches(*tokens: int) -> list[Batch]:
    return [*map(Batch, tokens)]


SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]
_RAGGED = [(4096, 4304), (4096, 4352), (1280, 3420), (1280, 3456)]  # each, then its neighbour
_MODELS = {
    "Qwen2.5-7B": [(3584, 3584), (512, 3584), (18944, 3584), (3584, 18944)],
    "SmolLM2-135M": [(576, 576), (192, 576), (1536, 576), (576, 1536)],
}
_PLAIN = ("cuBLAS", "bitsandbytes", "cukern")
_BOTH = (*_PLAIN, "bitsandbytes nested", "cukern nested")
_DECODING = [Batch(1, chained=True), *_batches(1, 8, 16, 32, 64)]

# The first of each list is summarized.
OWN_CODE = [
    Suite(
        "NF4",
        SHAPES,
        _DECODING + _batches(256, 4096),
        _named("Humming", "Marlin", "Machete", *_BOTH),
    ),
    Suite("int8", SHAPES, _batches(1, 16, 64), _named("cuBLAS", "cukern int8")),
    *(
        Suite(name, shapes, _batches(1, 12, 48, 200, 1500), _named(*_PLAIN))
        for name, shapes in _MODELS.items()
    ),
    Suite("NF4 with ragged rows", _RAGGED, _batches(1, 16, 64, 256, 4096), _named(*_PLAIN)),
    Suite(
        "The general kernel",
        SHAPES[:1],
        _batches(1, 16, 64, 256),
        _named("cuBLAS", "cukern dynamic8"),
    ),
]
AS_SM_86 = [
    Suite(
        "NF4 as sm_86",
        SHAPES,
        _DECODING + _batches(256),
        _named("Humming for Ampere", "Marlin", *_BOTH[1:]),
    ),
    Suite("int8 as sm_86", SHAPES, _batches(1, 16), _named("cukern int8")),
    Suite("Ragged rows as sm_86", _RAGGED, _batches(1, 16, 64, 256), _named(*_PLAIN[1:])),
]
AS_SM_75 = [Suite("NF4 as sm_75", SHAPES, _DECODING[1:], _named(*_BOTH[1:]), torch.float16)]


def measure(suite: Suite) -> list[Result]:
    return [result for shape in suite.shapes for result in _measure_shape(suite, shape)]


def _measure_shape(suite: Suite, shape: Shape) -> Iterator[Result]:
    print(f"measuring {suite.title}, {shape}", file=sys.stderr)
    rows, columns = shape
    sets = timer.buffer_sets(rows * columns // 2)
    weights = [random(*shape, dtype=suite.dtype) for _ in range(sets)]
    layers = {name: [*map(make, weights)] for name, make in suite.contenders.items()}
    torch.cuda.synchronize()
    sizes = {name: each[0].checkpoint_bytes for name, each in layers.items()}
    reads = {name: time_read(size) for name, size in sizes.items() if size}
    for batch in suite.batches:
        used = timer.buffer_sets(rows * columns // 2 + 2 * batch.tokens * (rows + columns))
        inputs = [random(batch.tokens, columns, dtype=suite.dtype) for _ in range(used)]
        times = {name: _quickest(name, each, inputs, batch) for name, each in layers.items()}
        yield Result(shape, batch, times, reads)
    del weights, layers
    release_memory()


def _quickest(name: str, sets: Sequence[Contender], inputs: Sequence[Any], batch: Batch) -> float:
    """Microseconds a call, with the best of a contender's settings."""
    first, times = sets[0], []
    for layers in zip(*(each.settings for each in sets), strict=True):
        call = functools.partial(_call, by_cupy=bool(first.checkpoint_bytes), chained=batch.chained)
        calls = [*map(call, layers, inputs)]
        actual, exact = torch.from_dlpack(calls[0]()), inputs[0].float() @ first.weight().T
        error = float((actual - exact).norm() / exact.norm())
        assert error < first.most_error, f"{name} is off by {error}"
        time.sleep(PAUSE)
        times.append(timer.time_calls(calls))
    return min(times)


def _call(layer: Callable[[Any], Any], x: Any, by_cupy: bool, chained: bool) -> Call:
    if by_cupy:
        call = functools.partial(layer, cupy.from_dlpack(x))
    else:
        call = functools.partial(in_torch, functools.partial(layer, x))
    return (lambda: (in_torch(x.neg_), call())[1]) if chained else call
