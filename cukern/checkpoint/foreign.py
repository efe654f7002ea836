"""The files and the layers that cukern does not read, so that it can refuse them by name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from cukern.checkpoint.settings import Settings
from cukern.values import FLOAT8S

if TYPE_CHECKING:
    from cukern.checkpoint.shard import Stored

_PICKLE = "a PyTorch pickle, which can run code when it is loaded. Use the model's safetensors"
_BY_SUFFIX = dict.fromkeys((".bin", ".pt", ".pth", ".ckpt", ".pkl"), _PICKLE)
_BY_START = {
    rb"PK\x03\x04|\x80[\x02-\x05][^\x00]": _PICKLE,
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run git lfs pull",
    rb"(?i)\s*<(!doctype|html)": "a web page, not the weights",
}
_BY_TENSOR = {
    **dict.fromkeys(("qweight", "qzeros", "g_idx"), "GPTQ or AWQ"),
    **dict.fromkeys(("weight_packed", "weight_zero_point"), "compressed-tensors"),
    "weight_scale": "compressed-tensors or ModelOpt",
    "weight_scale_inv": "block FP8",
    "q_weight": "EXL2",
    "W_q": "HQQ",
    "_data": "quanto",
}
_SCALE_ENDINGS = ("_scale", "_scale_inv")


def by_suffix(path: Path) -> str | None:
    return _BY_SUFFIX.get(path.suffix.lower())


def by_start(start: bytes) -> str | None:
    return next((kind for mark, kind in _BY_START.items() if re.match(mark, start)), None)


def by_tensors(layer: Mapping[str, "Stored"], settings: Settings) -> str | None:
    """Why a layer that no scheme has taken is not plain. `layer` has its tensors, by the last parts
    of their names.
    """
    kinds = [kind for suffix, kind in _BY_TENSOR.items() if suffix in layer]
    scales = [suffix for suffix in layer if "scale" in suffix]
    for suffix in (suffix for suffix, each in layer.items() if each.dtype in FLOAT8S.values()):
        if (scales and suffix == "weight") or any(suffix + end in layer for end in _SCALE_ENDINGS):
            kinds.append("scaled FP8")
    if not settings.is_bitsandbytes_or_none and "weight" in layer and is_narrow(layer["weight"]):
        kinds.append("codes without their scales")
    if not kinds:
        return None
    tensors = ", ".join(f"{suffix:.40} ({layer[suffix].dtype})" for suffix in sorted(layer)[:8])
    config = f"the quant_method {settings.method}" if settings.method else "no quantization_config"
    return f"it looks like {kinds[0]}, and cukern cannot decode the tensors {tensors} with {config}"


def is_narrow(tensor: "Stored") -> bool:
    """Whether it could hold codes: it is of 8-bit floats, or of integers of up to 32 bits."""
    dtype = tensor.dtype
    return dtype in FLOAT8S.values() or (dtype.kind in "iu" and dtype.itemsize <= 4)
