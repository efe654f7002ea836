"""The NVFP4 of NVIDIA's ModelOpt, whose global scale multiplies. Its FP8 is that of fp8.py."""

from cukern.checkpoint.entry import Entry
from cukern.checkpoint.schemes import fp4
from cukern.checkpoint.schemes.layer import Layer, Written
from cukern.quantized import QuantizedArray
from cukern.values import E4M3, UINT8

METHOD = "modelopt"

_GLOBAL_SCALE = {"multipliers": "weight_scale_2"}


def take(layer: Layer) -> Entry | None:
    is_nvfp4 = layer.has("weight", UINT8) and layer.has("weight_scale", E4M3)
    if layer.settings.method != METHOD or not is_nvfp4:
        return None
    return fp4.take(layer, METHOD, "weight", _GLOBAL_SCALE)


def scatter(q: QuantizedArray) -> Written | None:
    if not fp4.has_only(q, _GLOBAL_SCALE):
        return None
    settings = {"quant_method": METHOD, "quant_algo": "NVFP4"}
    return Written(fp4.scatter(q, METHOD, "weight", _GLOBAL_SCALE), settings)
