"""The formats that cukern does not read, so that it can refuse them by name."""

import re
from pathlib import Path
from typing import Any

from cukern.errors import CheckpointError

_PICKLE = "a PyTorch pickle, which can run code when it is loaded. Use the model's safetensors"
_GGUF = "GGUF, the format of llama.cpp. Use the model's safetensors"
_BY_SUFFIX = {**dict.fromkeys((".bin", ".pt", ".pth", ".ckpt", ".pkl"), _PICKLE), ".gguf": _GGUF}
_BY_START = {
    rb"GGUF": _GGUF,
    rb"PK\x03\x04|\x80[\x02-\x05][^\x00]": _PICKLE,
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run git lfs pull",
    rb"(?i)\s*<(!doctype|html)": "a web page, not the weights",
}
_BY_TENSOR = {
    "qweight|qzeros|g_idx": "GPTQ or AWQ",
    "weight_packed|weight_scale|weight_zero_point": "compressed-tensors",
    "weight_scale_inv": "block-wise FP8",
    "q_weight": "EXL2",
    "W_q": "HQQ",
    "_data": "quanto",
}
_TENSOR = re.compile(r"(?:^|\.)(?:" + "|".join(f"({names})" for names in _BY_TENSOR) + ")$")
_ONLY = "cukern reads the quantized layers of bitsandbytes only"


def by_suffix(path: Path) -> str | None:
    return _BY_SUFFIX.get(path.suffix.lower())


def by_start(start: bytes) -> str | None:
    return next((kind for mark, kind in _BY_START.items() if re.match(mark, start)), None)


def refuse_tensor(path: Path, name: str) -> None:
    if (match := _TENSOR.search(name)) and match.lastindex:
        method = list(_BY_TENSOR.values())[match.lastindex - 1]
        raise CheckpointError(f"{path}: {name}: quantized by {method}; {_ONLY}")


def refuse_config(path: Path, config: dict[str, Any]) -> None:
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return
    method = settings.get("quant_method", "MLX" if "bits" in settings else "bitsandbytes")
    if method != "bitsandbytes":
        raise CheckpointError(f"{path}: quantized by {method!s:.40}; {_ONLY}")
