"""Other libraries' int4 layers, with a 16-bit scale for every 64 weights."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from humming.tune.sm8x import Sm80Heuristics

from benchmarks.quantize import BLOCK_SIZE

_U4B8 = 1125899907892224  # vLLM's id for 4-bit integers with a bias of 8
_SCALE = 0.375  # of every block, which spares Marlin's reordering of the scales


@dataclass(frozen=True)
class Contender:
    settings: Sequence[Callable[[Any], Any]]
    """The layer, with each setting that may be its quickest."""
    weight: Callable[[], Any]
    """What its result is checked against, in float32."""
    most_error: float = 4e-3
    checkpoint_bytes: int = 0
    """Only for cukern's, which take CuPy arrays."""


def humming(weight: Any) -> Contender:
    """By default, and with dependent launch."""
    layer = _humming_layer(weight)

    def overlapped(x: Any) -> Any:
        config = get_heuristics_config(layer.humming_config, len(x))
        return layer(x, tuning_config={**config, "use_pdl": True})

    return Contender([layer, overlapped], weight.float, most_error=0.15)


def humming_for_ampere(weight: Any) -> Contender:
    layer = _humming_layer(weight)

    def by_mma(x: Any) -> Any:
        config = Sm80Heuristics.get_config(layer.humming_config, len(x))
        return layer(x, tuning_config={**config, "mma_type": "mma", "use_pdl": False})

    return Contender([by_mma], weight.float, most_error=0.15)


def _humming_layer(weight: Any) -> Any:
    """It quantizes for itself, so its error is that of the quantization."""
    config = {"dtype": "int4", "group_size": BLOCK_SIZE}
    layer = HummingLayer(*weight.shape, weight_config=config, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def marlin(weight: Any) -> Contender:
    """With its split-K reduced in float32, which is vLLM's default, and in 16 bits."""
    rows, columns = weight.shape
    packed, scales = _as_gptq(weight)
    packed = _vllm().gptq_marlin_repack(packed, packed.new_empty(0), columns, rows, 4, False)
    locks = packed.new_zeros(torch.cuda.get_device_properties().multi_processor_count)

    def layer(in_float32: bool, x: Any) -> Any:
        arrays = (x, None, packed, None, scales, *[None] * 5, locks)
        sizes = (len(x), rows, columns)
        return _vllm().marlin_gemm(*arrays, _U4B8, *sizes, True, False, in_float32, False)

    settings = [functools.partial(layer, in_float32) for in_float32 in (True, False)]
    return Contender(settings, lambda: _SCALE * _integers(weight), most_error=6e-3)


def machete(weight: Any) -> Contender:
    packed, scales = _as_gptq(weight)
    packed = _vllm().machete_prepack_B(packed.T.contiguous().T, weight.dtype, _U4B8, weight.dtype)

    def layer(x: Any) -> Any:
        return _vllm().machete_mm(x, packed, _U4B8, None, scales, None, BLOCK_SIZE, *[None] * 3)

    return Contender([layer], lambda: _SCALE * _integers(weight))


def _integers(weight: Any) -> Any:
    return (weight.float() / _SCALE).round().clamp(-8, 7)


def _as_gptq(weight: Any) -> tuple[Any, Any]:
    """Words of eight codes, (K / 8, N), and their scales."""
    rows, columns = weight.shape
    codes = (_integers(weight) + 8).to(torch.uint8)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T.contiguous()
    return packed, weight.new_full((columns // BLOCK_SIZE, rows), _SCALE)


@functools.cache
def _vllm() -> Any:
    """Its compiled ops, which need none of its Python."""
    spec = importlib.util.find_spec("vllm")
    if not (spec and spec.submodule_search_locations):
        raise SystemExit("Marlin and Machete are vLLM's: pip install vllm==0.26.0")
    torch.ops.load_library(Path(spec.submodule_search_locations[0], "_C_stable_libtorch.abi3.so"))
    return torch.ops._C
