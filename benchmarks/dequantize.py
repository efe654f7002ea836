from collections.abc import Iterator
from typing import Any

import bitsandbytes.functional as bnb
import cupy
import torch

import cukern
from benchmarks.measure import Call, Workload, random
from benchmarks.quantize import BLOCK_SIZE, KINDS, by_bitsandbytes, title
from cukern.values import BFLOAT16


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

    def array(block_size: int, nested_block_size: int = 256, **parts: Any) -> cukern.QuantizedArray:
        flat = {name: cupy.from_dlpack(part.reshape(-1)) for name, part in parts.items()}
        return cukern.QuantizedArray(
            format=format,
            shape=tuple(weight.shape),
            dtype=BFLOAT16,
            block_size=block_size,
            nested_block_size=nested_block_size,
            **flat,
        )

    if format == "int8":
        codes, scales = by_bitsandbytes(weight.half(), format, nested)
        q = array(weight.shape[1], codes=codes, scales=scales)
        return q, lambda: bnb.int8_vectorwise_dequant(codes, scales).to(torch.bfloat16)
    codes, state = by_bitsandbytes(weight, format, nested)
    parts = {"codes": codes, "scales": state.absmax, "table": state.code}
    if nested:
        parts["nested_scales"], parts["nested_table"] = state.state2.absmax, state.state2.code
        parts["nested_offset"], parts["nested_block_size"] = state.offset, state.state2.blocksize
    back = bnb.dequantize_blockwise if format == "dynamic8" else bnb.dequantize_4bit
    return array(BLOCK_SIZE, **parts), lambda: back(codes, state)
