"""The files and the layers that cukern does not read, so that it can refuse them by name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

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


def by_suffix(path: Path) -> str | None:
    return _BY_SUFFIX.get(path.suffix.lower())


def by_start(start: bytes) -> str | None:
    return next((kind for mark, kind in _BY_START.items() if re.match(mark, start)), None)


def by_dtype(layer: Mapping[str, "Stored"]) -> str | None:
    """Here and below, `layer` has a layer's tensors by the last parts of their names."""
    for code in filter(None, (tensor.packed_dtype for tensor in layer.values())):
        return f"it has the dtype {code}, which cukern does not decode"
    return None


def by_tensors(layer: Mapping[str, "Stored"], method: str | None) -> str | None:
    """Why a layer that no scheme has taken is not plain."""
    narrow = any(tensor.dtype in FLOAT8S.values() for tensor in layer.values())
    kinds = [kind for suffix, kind in _BY_TENSOR.items() if suffix in layer]
    if not kinds and not (narrow and any("scale" in suffix for suffix in layer)):
        return None
    tensors = ", ".join(f"{suffix:.40} ({layer[suffix].dtype})" for suffix in sorted(layer)[:8])
    config = f"the quant_method {method}" if method else "no quantization_config"
    kind = kinds[0] if kinds else "scaled FP8"
    return f"it looks like {kind}, but cukern cannot decode the tensors {tensors} with {config}"


def may_be_quantized(layer: Mapping[str, "Stored"]) -> bool:
    """Whether it has a tensor that could hold codes: of narrow integers, or of 8-bit floats."""
    dtypes = (tensor.dtype for tensor in layer.values())
    return any(
        each in FLOAT8S.values() or (each.kind in "iu" and each.itemsize < 8) for each in dtypes
    )
