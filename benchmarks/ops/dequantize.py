from collections.abc import Iterator
from typing import Any

import bitsandbytes.functional as bnb
import torch

import cukern
from benchmarks.measure import Call, Workload, random
from benchmarks.ops.quantize import KINDS, as_quantized_array, by_bitsandbytes, title


def workloads() -> Iterator[Workload]:
    for shape in [(14336, 4096), (28672, 8192)]:
        for format, nested in KINDS:
            yield _workload(shape, format, nested)


def _workload(shape: tuple[int, int], format: str, nested: bool) -> Workload:
    def contenders() -> dict[str, Call]:
        q, peer = _quantize(random(*shape), format, nested)
        return {"cukern": lambda: cukern.dequantize(q), "bitsandbytes": peer}

    nbytes = _quantize(random(*shape), format, nested)[0].nbytes + 2 * shape[0] * shape[1]
    return Workload(title(shape, format, nested), nbytes, contenders)


def _quantize(weight: Any, format: str, nested: bool) -> tuple[cukern.QuantizedArray, Call]:
    """bitsandbytes' own quantization, as cukern takes it, and its own way back to bfloat16."""
    if format == "int8":
        codes, scales = by_bitsandbytes(weight.half(), format, nested)
        q = as_quantized_array(weight, format, codes, scales)
        return q, lambda: bnb.int8_vectorwise_dequant(codes, scales).to(torch.bfloat16)
    codes, state = by_bitsandbytes(weight, format, nested)
    back = bnb.dequantize_blockwise if format == "dynamic8" else bnb.dequantize_4bit
    return as_quantized_array(weight, format, codes, state), lambda: back(codes, state)
