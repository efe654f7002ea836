"""vLLM's compiled ops, which need none of its Python."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch


@functools.cache
def ops(namespace: str, library: str) -> Any:
    spec = importlib.util.find_spec("vllm")
    if not (spec and spec.submodule_search_locations):
        raise SystemExit(
            "Marlin, Machete and FlashAttention-3 are vLLM's: pip install vllm==0.26.0"
        )
    torch.ops.load_library(Path(spec.submodule_search_locations[0], library))
    return getattr(torch.ops, namespace)


def main_ops() -> Any:
    return ops("_C", "_C_stable_libtorch.abi3.so")


def moe_ops() -> Any:
    return ops("_moe_C", "_moe_C_stable_libtorch.abi3.so")
