"""A model's files, and the refusal of settings that an example does not implement."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it needs no PyTorch here

Config = Mapping[str, Any]

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
"""cukern's names, by those of transformers."""


def folder_of(name: str, weights: str | None = "model*.safetensors") -> Path:
    """A folder as it is, or the copy of a repository on the Hugging Face Hub."""
    files = ["*.json", "*.jinja", "*.model", "*.txt", *([weights] if weights else [])]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_config(folder: Path) -> Config:
    """transformers fills in the defaults, and gives older settings their present names."""
    from transformers import AutoConfig

    return dict(AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())


def require(config: Config, **implemented: Sequence[Any]) -> None:
    """Refuses a setting that has none of the values listed for it. One that is absent passes."""
    for name, values in implemented.items():
        if name in config and config[name] not in values:
            raise NotImplementedError(f"{name} = {config[name]!r} is not implemented")
