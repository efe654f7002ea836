from collections.abc import Iterator
from typing import Any

import bitsandbytes.functional as bnb
import cupy
import torch

import cukern
from benchmarks.measure import Call, Workload, random
from cukern.values import BFLOAT16

BLOCK_SIZE = 64
KINDS = [
    (format, nested)
    for format in ("nf4", "fp4", "dynamic8", "int8")
    for nested in ((False,) if format == "int8" else (False, True))
]


def workloads() -> Iterator[Workload]:
    for format, nested in KINDS:
        yield _workload((14336, 4096), format, nested)
    for format in ("nf4", "int8"):
        yield _workload((28672, 8192), format, nested=False)


def title(shape: tuple[int, int], format: str, nested: bool) -> str:
    return f"{format}{' nested' * nested}, {shape[0]} × {shape[1]}"


def by_bitsandbytes(weight: Any, format: str, nested: bool) -> tuple[Any, Any]:
    """The codes, and their state. For int8 the weight must be float16, and the state is scales."""
    if format == "int8":
        return tuple(bnb.int8_vectorwise_quant(weight)[:2])
    if format == "dynamic8":
        return tuple(bnb.quantize_blockwise(weight, blocksize=BLOCK_SIZE, nested=nested))
    options = {"blocksize": BLOCK_SIZE, "quant_type": format, "compress_statistics": nested}
    return tuple(bnb.quantize_4bit(weight, **options))


def _workload(shape: tuple[int, int], format: str, nested: bool) -> Workload:
    def contenders() -> dict[str, Call]:
        weight = random(*shape)
        x, theirs = cupy.from_dlpack(weight), weight.half() if format == "int8" else weight
        return {
            "cukern": lambda: cukern.quantize(x, format, block_size=BLOCK_SIZE, nested=nested),
            "bitsandbytes": lambda: by_bitsandbytes(theirs, format, nested),
        }

    nbytes = contenders()["cukern"]().nbytes + 2 * shape[0] * shape[1]
    return Workload(
        title(shape, format, nested), nbytes, contenders, check=_agree, peers_capture=False
    )


def _agree(theirs: tuple[Any, Any], ours: cukern.QuantizedArray) -> None:
    """Near a tie, and for the sign of fp4's zero, bitsandbytes may choose another code."""
    share = (theirs[0].flatten() == torch.from_dlpack(ours.codes)).float().mean().item()
    assert share > 0.98, f"only {share:.1%} of the bytes agree"


def as_quantized_array(weight: Any, format: str, codes: Any, state: Any) -> cukern.QuantizedArray:
    """What `by_bitsandbytes` gave, as cukern takes it."""
    parts, sizes = {"codes": codes, "scales": state}, {"block_size": weight.shape[1]}
    if format != "int8":
        parts |= {"scales": state.absmax, "table": state.code}
        sizes["block_size"] = state.blocksize
        if state.nested:
            parts["nested_scales"], parts["nested_table"] = state.state2.absmax, state.state2.code
            parts["nested_offset"], sizes["nested_block_size"] = (
                state.offset,
                state.state2.blocksize,
            )
    flat = {name: cupy.from_dlpack(part.reshape(-1)) for name, part in parts.items()}
    return cukern.QuantizedArray(
        format=format, shape=tuple(weight.shape), dtype=BFLOAT16, **sizes, **flat
    )
