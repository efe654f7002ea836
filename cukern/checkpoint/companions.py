"""The files beside a model's weights: its config, its tokenizer and its licence."""

import collections
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from cukern.checkpoint.files import File
from cukern.checkpoint.folder import Contents, is_index
from cukern.checkpoint.layers import Outlines, layer_of
from cukern.errors import CheckpointError
from cukern.values import DType

MAX_BYTES = 2**28
"""Of all of them together. A large tokenizer takes an eighth of it."""

_CARRIED = re.compile(
    r"[^.].*\.(json|txt|model|model\.v\d+|tiktoken|spm|codes|vocab|jinja|py|md)"
    r"|(LICEN[CS]E|NOTICE)\w*"
)
_FOLDERS = ("additional_chat_templates",)
# A tied head has no tensor, but transformers must still be told not to quantize it.
_TIED_HEADS = ("lm_head", "embed_out", "proj_out", "predictions.decoder", "vocab_projector")


def read_companions(contents: Contents) -> tuple[dict[str, bytes], list[Path]]:
    """Their contents, by their paths within the folder; and the links that were not followed.

    A link could lead to any file of the user's, who may then publish the copy. So it must stay in
    the folder, or lead to where the weights are, or to the blobs of the Hub's cache.
    """
    folder = contents.entry.parent
    beside_weights = {file.resolve().parent for file in contents.files}
    found, strays, room = {}, [], MAX_BYTES
    for path in _listed(folder):
        if not _CARRIED.fullmatch(path.name) or is_index(path.name):
            continue
        file, home = File(path), path.resolve().parent
        if not (
            home.is_relative_to(folder.resolve()) or home in beside_weights or "blobs" in home.parts
        ):
            strays.append(path)
        elif (room := room - file.size) < 0:
            cure = "Name a .safetensors file as the destination, to convert the weights alone"
            raise CheckpointError(f"{path}: the other files pass {MAX_BYTES} bytes. {cure}")
        else:
            found[path.relative_to(folder).as_posix()] = file.read(file.size)
    return found, strays


def _listed(folder: Path) -> Iterator[Path]:
    for each in (folder, *(folder / name for name in _FOLDERS)):
        yield from (path for path in sorted(each.glob("*")) if not path.is_dir())


def config_for_floats(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    dropped = ("quantization_config", "_pre_quantization_dtype")
    config = {key: value for key, value in config.items() if key not in dropped}
    return config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


def config_for_bitsandbytes(
    config: dict[str, Any],
    outlines: Outlines,
    chosen: Mapping[str, DType],
    format: str,
    nested: bool,
) -> dict[str, Any]:
    """With what BitsAndBytesConfig would have written, given the dtypes of those `chosen`."""
    dtypes = collections.Counter(sorted(dtype.name for dtype in chosen.values()))
    eight = format == "int8"
    settings = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": not eight,
        "load_in_8bit": eight,
        "bnb_4bit_quant_type": "fp4" if eight else format,
        "bnb_4bit_use_double_quant": nested,
        "bnb_4bit_compute_dtype": dtypes.most_common(1)[0][0],
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_threshold": 6.0,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_enable_fp32_cpu_offload": False,
        "llm_int8_skip_modules": _skipped(outlines, chosen, "model_type" in config),
    }
    return config | {"quantization_config": settings}


def _skipped(outlines: Outlines, chosen: Collection[str], for_transformers: bool) -> list[str]:
    """The layers that must not be taken for quantized ones. Despite its name, 4 bits use it too."""
    quantized = "".join(f"{layer_of(name)}\n" for name in chosen)
    kept = [
        layer_of(name)
        for name, each in outlines.items()
        if name not in chosen and name.endswith(".weight") and len(each.shape) == 2
    ]
    tied = [head for head in _TIED_HEADS if f"{head}\n" not in quantized]
    # transformers also skips every layer whose name ends in one of these, unless it is anchored.
    kept = [f"^{k}$" if for_transformers and f"{k}\n" in quantized else k for k in kept]
    return sorted({*kept, *tied})
