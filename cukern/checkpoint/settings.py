"""How a model says that it was quantized: its `quantization_config`, or a file in place of that."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from cukern.checkpoint.files import read_object

OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""Those in which older tools keep the settings, each with the method that it stands for."""
METADATA_PREFIX = "cukern.quantization_config."
"""With a weight's name, the key under which a file that cukern wrote has that weight's settings."""

_KEYS = ("quantization_config", "compression_config")
_TEXT = "text_config"
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Settings:
    method: str | None = None
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    _derived: dict[object, Any] = dataclasses.field(default_factory=dict)

    def once(self, derive: Callable[[dict[str, Any]], _T]) -> _T:
        """What `derive` makes of the values. They may be many, and so may the layers that ask."""
        if derive not in self._derived:
            self._derived[derive] = derive(self.values)
        return cast(_T, self._derived[derive])

    @property
    def is_bitsandbytes_or_none(self) -> bool:
        return self.method in (None, "bitsandbytes")

    @classmethod
    def of(cls, values: dict[str, Any], method: str | None = None) -> "Settings":
        """`method` is for values that name none. Without it, their keys tell."""
        by_keys = {"quant_algo": "modelopt", "bits": "MLX"}
        method = method or next((m for key, m in by_keys.items() if key in values), "bitsandbytes")
        return cls(f"{values.get('quant_method', method)!s:.40}", values)


def read_settings(config: dict[str, Any] | None, folder: Path | None = None) -> Settings:
    """Those in a model's `config`, or else in one of OWN_FILES in `folder`."""
    holders = [each for each in (config, (config or {}).get(_TEXT)) if isinstance(each, dict)]
    for values in (holder.get(key) for holder in holders for key in _KEYS):
        if isinstance(values, dict):
            return Settings.of(values)
    for name, method in OWN_FILES.items():
        if folder and os.path.lexists(folder / name):
            return Settings.of(read_object(folder / name), method)
    return Settings()


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    def without(holder: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in holder.items() if key not in _KEYS}

    text = config.get(_TEXT)
    return without(config) | ({_TEXT: without(text)} if isinstance(text, dict) else {})
