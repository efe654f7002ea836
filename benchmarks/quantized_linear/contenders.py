"""The layers that QuantizedLinear's benchmark times, each made from a plain weight."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import bitsandbytes
import cupy
import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from humming.tune.sm8x import Sm80Heuristics

import cukern
from benchmarks import vllm
from benchmarks.ops.quantize import BLOCK_SIZE, as_quantized_array, by_bitsandbytes
from benchmarks.weights import usual_weight
from cukern.quantized.formats.integers import INT4_GROUPED

_U4, _U4B8 = 1125899906843648, 1125899907892224  # vLLM's ids for 4 bits, with a bias of 0 and of 8
_SCALE = 0.375  # Every group has this and one zero point, which spares Marlin's reordering of them.


@dataclass(frozen=True)
class Contender:
    settings: Sequence[Callable[[Any], Any]]
    """The layer, with each setting that may be its quickest."""
    weight: Callable[[], Any]
    """What its result is checked against, in float32."""
    most_error: float = 4e-3
    checkpoint_bytes: int = 0
    """Only for cukern's, which take CuPy arrays."""


Maker = Callable[[Any], Contender]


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


def loaded(format: str, shuffled: bool = False) -> Maker:
    """cukern's, for a format that it only reads. Its codes are random."""
    return lambda weight: _cukern(usual_weight(format, (*weight.shape,), shuffled).to_device())


def humming(weight: Any, config: Mapping[str, object]) -> Contender:
    """With its own choice of tiles, without dependent launch and with it."""
    layer = humming_layer(weight, config)

    def tuned(overlaps: bool, x: Any) -> Any:
        tiles = get_heuristics_config(layer.humming_config, len(x))
        return layer(x, tuning_config={**tiles, "use_pdl": overlaps})

    settings = [functools.partial(tuned, overlaps) for overlaps in (False, True)]
    return Contender(settings, weight.float, most_error=0.15)


def humming_layer(weight: Any, config: Mapping[str, object]) -> Any:
    """It quantizes for itself, so its error is that of the quantization."""
    *experts, rows, columns = weight.shape
    options = {"torch_dtype": weight.dtype, "num_experts": experts[0] if experts else None}
    layer = HummingLayer(rows, columns, weight_config={**config}, **options).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


@dataclass(frozen=True)
class Integers:
    """Each library's int4, with a 16-bit scale for each group, and perhaps a zero point."""

    group_size: int
    has_zeros: bool = False

    def cukern(self, weight: Any) -> Contender:
        return _cukern(self.quantized(weight))

    def quantized(self, weight: Any) -> Any:
        words, scales = (each.T.contiguous().flatten() for each in self.as_gptq(weight))
        parts = {"codes": words.view(torch.uint8), "scales": scales}
        if self.has_zeros:
            parts["zeros"] = torch.full_like(scales, self._zero, dtype=torch.uint8)
        spec = INT4_GROUPED.spec((*weight.shape,), self.group_size)
        arrays = {name: cupy.from_dlpack(part) for name, part in parts.items()}
        return cukern.QuantizedArray.assemble(spec, arrays["scales"].dtype, arrays)

    def rounded(self, weight: Any) -> Any:
        """The values that all but Humming hold, in float32."""
        return _SCALE * self._levels(weight)

    def humming(self, weight: Any) -> Contender:
        return humming(weight, self.humming_config)

    def humming_for_ampere(self, weight: Any) -> Contender:
        layer = humming_layer(weight, self.humming_config)

        def by_mma(x: Any) -> Any:
            tiles = Sm80Heuristics.get_config(layer.humming_config, len(x))
            return layer(x, tuning_config={**tiles, "mma_type": "mma", "use_pdl": False})

        return Contender([by_mma], weight.float, most_error=0.15)

    def marlin(self, weight: Any) -> Contender:
        """With its split-K reduced in float32, which is vLLM's default, and in 16 bits."""
        rows, columns = weight.shape
        packed, scales = self.as_gptq(weight)
        packed = vllm.main_ops().gptq_marlin_repack(
            packed, packed.new_empty(0), columns, rows, 4, False
        )
        locks = packed.new_zeros(torch.cuda.get_device_properties().multi_processor_count)
        zeros = None
        if self.has_zeros:
            zeros = packed.new_full((len(scales), rows // 8), self._zero * 0x11111111)

        def layer(in_float32: bool, x: Any) -> Any:
            arrays = (x, None, packed, None, scales, None, None, zeros, None, None, locks)
            sizes = (len(x), rows, columns)
            return vllm.main_ops().marlin_gemm(
                *arrays, self.vllm_type, *sizes, True, False, in_float32, False
            )

        settings = [functools.partial(layer, in_float32) for in_float32 in (True, False)]
        return Contender(settings, lambda: self.rounded(weight), most_error=6e-3)

    def machete(self, weight: Any) -> Contender:
        packed, scales = self.as_gptq(weight)
        dtype, offsets = weight.dtype, -self._zero * scales if self.has_zeros else None
        packed = vllm.main_ops().machete_prepack_B(
            packed.T.contiguous().T, dtype, self.vllm_type, dtype
        )

        def layer(x: Any) -> Any:
            groups = (scales, offsets, self.group_size)
            return vllm.main_ops().machete_mm(
                x, packed, self.vllm_type, None, *groups, None, None, None
            )

        return Contender([layer], lambda: self.rounded(weight))

    @property
    def _zero(self) -> int:
        return 7 if self.has_zeros else 8

    @property
    def vllm_type(self) -> int:
        return _U4 if self.has_zeros else _U4B8

    @property
    def humming_config(self) -> dict[str, object]:
        return {"dtype": "int4", "group_size": self.group_size, "has_zero_point": self.has_zeros}

    def _levels(self, weight: Any) -> Any:
        return (weight.float() / _SCALE).round().clamp(-self._zero, 15 - self._zero)

    def as_gptq(self, weight: Any) -> tuple[Any, Any]:
        """Words of eight codes, (K / 8, N), and their scales."""
        rows, columns = weight.shape
        codes = (self._levels(weight) + self._zero).to(torch.uint8)
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T.contiguous()
        return packed, weight.new_full((columns // self.group_size, rows), _SCALE)


_LIKE_NF4 = Integers(BLOCK_SIZE)
CONTENDERS: dict[str, Maker] = {
    "cuBLAS": _cublas,
    "Humming": _LIKE_NF4.humming,
    "Humming for Ampere": _LIKE_NF4.humming_for_ampere,
    "Marlin": _LIKE_NF4.marlin,
    "Machete": _LIKE_NF4.machete,
    "bitsandbytes": _bitsandbytes,
    "bitsandbytes nested": functools.partial(_bitsandbytes, nested=True),
    "cukern": _nf4,
    "cukern nested": functools.partial(_nf4, nested=True),
    "cukern int8": lambda weight: _cukern(cukern.quantize(weight, "int8")),
    "cukern dynamic8": lambda weight: _cukern(cukern.quantize(weight, "dynamic8")),
}
