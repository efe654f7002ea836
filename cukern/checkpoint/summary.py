"""What a checkpoint holds, from its headers alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cukern.checkpoint.load import Checkpoint
from cukern.quantized import QuantizedArray


def summarize(checkpoint: Checkpoint) -> dict[str, Any]:
    """Plain values: docs/checkpoints.md describes them."""
    tensors = [_describe(name, outline) for name, outline in checkpoint.outlines.items()]
    formats = sorted({each["format"] for each in tensors})
    return {
        "path": str(checkpoint.path),
        "files": [file.name for file in checkpoint.contents.files],
        "tensors": tensors,
        "formats": {f: _total([t for t in tensors if t["format"] == f]) for f in formats},
        "total": _total(tensors),
    }


def _describe(name: str, value: np.ndarray | QuantizedArray) -> dict[str, Any]:
    q = value if isinstance(value, QuantizedArray) else None
    return {
        "name": name,
        "format": q.format if q else value.dtype.name,
        "shape": list(value.shape),
        "dtype": value.dtype.name,
        "block_size": q.block_size if q else None,
        "nested": q.nested if q else False,
        **_size(math.prod(value.shape), value.nbytes),
    }


def _total(tensors: Sequence[dict[str, Any]]) -> dict[str, Any]:
    weights, nbytes = (sum(each[key] for each in tensors) for key in ("weights", "bytes"))
    return {"tensors": len(tensors), **_size(weights, nbytes)}


def _size(weights: int, nbytes: int) -> dict[str, Any]:
    bits = 8 * nbytes / weights if weights else None
    return {"weights": weights, "bytes": nbytes, "bits_per_weight": bits}
