"""The layers that QuantizedLinear's benchmark times, each made from a plain weight.

Humming, Marlin and Machete have int4, with a 16-bit scale for every 64 weights.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bitsandbytes
import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from humming.tune.sm8x import Sm80Heuristics

import cukern
from benchmarks.quantize import BLOCK_SIZE, as_quantized_array, by_bitsandbytes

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


def _cukern(q: cukern.QuantizedArray) -> Contender:
    return Contender([cukern.QuantizedLinear(q)], _dequantizer(q), checkpoint_bytes=q.nbytes)


def _dequantizer(q: cukern.QuantizedArray) -> Callable[[], Any]:
    return lambda: torch.from_dlpack(cukern.dequantize(q, dtype="float32"))


def _nf4(weight: Any, nested: bool = False) -> Contender:
    return _cukern(as_quantized_array(weight, "nf4", *by_bitsandbytes(weight, "nf4", nested)))


def _bitsandbytes(weight: Any, nested: bool = False) -> Contender:
    codes, state = by_bitsandbytes(weight, "nf4", nested)
    layer = functools.partial(bitsandbytes.matmul_4bit, B=codes, quant_state=state)
    return Contender([layer], _dequantizer(as_quantized_array(weight, "nf4", codes, state)))


def _cublas(weight: Any) -> Contender:
    return Contender([functools.partial(torch.nn.functional.linear, weight=weight)], weight.float)


def _humming(weight: Any) -> Contender:
    """With its own choice of tiles, without dependent launch and with it."""
    layer = _humming_layer(weight)

    def tuned(overlaps: bool, x: Any) -> Any:
        config = get_heuristics_config(layer.humming_config, len(x))
        return layer(x, tuning_config={**config, "use_pdl": overlaps})

    settings = [functools.partial(tuned, overlaps) for overlaps in (False, True)]
    return Contender(settings, weight.float, most_error=0.15)


def _humming_for_ampere(weight: Any) -> Contender:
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


def _marlin(weight: Any) -> Contender:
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


def _machete(weight: Any) -> Contender:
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


CONTENDERS: dict[str, Callable[[Any], Contender]] = {
    "cuBLAS": _cublas,
    "Humming": _humming,
    "Humming for Ampere": _humming_for_ampere,
    "Marlin": _marlin,
    "Machete": _machete,
    "bitsandbytes": _bitsandbytes,
    "bitsandbytes nested": functools.partial(_bitsandbytes, nested=True),
    "cukern": _nf4,
    "cukern nested": functools.partial(_nf4, nested=True),
    "cukern int8": lambda weight: _cukern(cukern.quantize(weight, "int8")),
    "cukern dynamic8": lambda weight: _cukern(cukern.quantize(weight, "dynamic8")),
}
