"""What a checkpoint holds, from its headers alone."""

import collections
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cukern import display
from cukern.checkpoint.entry import Entry, Undecodable
from cukern.checkpoint.layers import for_any_block
from cukern.quantized import QuantizedArray
from cukern.quantized.formats import FORMATS

if TYPE_CHECKING:
    from cukern.checkpoint.load import Checkpoint


def summarize(checkpoint: "Checkpoint") -> dict[str, Any]:
    """Plain values: docs/checkpoints.md describes them."""
    tensors = [_describe(name, entry) for name, entry in checkpoint.entries.items()]
    formats = sorted({each["format"] for each in tensors})
    return {
        "path": str(checkpoint.path),
        "files": [file.name for file in checkpoint.contents.files],
        "tensors": tensors,
        "formats": {f: _total([t for t in tensors if t["format"] == f]) for f in formats},
        "total": _total(tensors),
    }


def tensor_rows(summary: dict[str, Any]) -> list[tuple[str, ...]]:
    """A table of text, with its heading. The names are as the file has them."""
    rows: list[tuple[str, ...]] = [("tensor", "format", "shape", "block", "size", "bits a weight")]
    for each in sorted(summary["tensors"], key=_layer_2_before_10):
        format = each["format"] + " nested" * each["nested"]
        per_row = each["block_size"] and FORMATS[each["format"]].per_row
        block = "row" if per_row else str(each["block_size"] or "")
        rows.append((each["name"], format, str(tuple(each["shape"])), block, *_size_cells(each)))
    return rows


def total_rows(summary: dict[str, Any]) -> list[tuple[str, ...]]:
    totals = [*summary["formats"].items(), ("all", summary["total"])]
    rows = [(name, str(t["tensors"]), f"{t['weights']:,}", *_size_cells(t)) for name, t in totals]
    return [("format", "tensors", "weights", "size", "bits a weight"), *rows]


def error_rows(summary: dict[str, Any]) -> list[tuple[str, ...]]:
    """Each reason why tensors cannot be decoded, under a heading; or no rows at all."""
    causes = collections.Counter(each["error"] for each in summary["tensors"] if "error" in each)
    rows = [(str(count), cause) for cause, count in causes.most_common()]
    return [("tensors", "cannot be decoded, because"), *rows] if rows else []


def as_html(summary: dict[str, Any], device: str) -> str:
    """Tensors that differ only in the number of their layer share a row."""
    heading, *rows = tensor_rows(summary)
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, *rest in rows:
        alike.setdefault((for_any_block(name), *rest), []).append(name)
    merged = [
        (display.code(pattern if len(names) > 1 else names[0]), *rest, len(names))
        for (pattern, *rest), names in alike.items()
    ]
    errors = error_rows(summary)
    return display.card(
        "Checkpoint",
        [display.code(Path(summary["path"]).name), f"for {device}"],
        display.table(total_rows(summary), left=1),
        *([display.table(errors, left=2)] if errors else []),
        display.folded("Tensors", display.table([(*heading, "count"), *merged], left=3)),
    )


def _size_cells(item: dict[str, Any]) -> tuple[str, str]:
    return display.size_text(item["bytes"]), display.bits_text(item["bytes"], item["weights"])


def _layer_2_before_10(tensor: dict[str, Any]) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), tensor["name"])


def _describe(name: str, entry: Entry | Undecodable) -> dict[str, Any]:
    if isinstance(entry, Undecodable):
        kind = {"format": "undecodable", "shape": list(entry.shape), "dtype": None}
        unknown = {"block_size": None, "nested": False, **_size(0, entry.nbytes)}
        return {"name": name, **kind, **unknown, "error": entry.cause}
    value = entry.outline
    q = value if isinstance(value, QuantizedArray) else None
    return {
        "name": name,
        "format": q.format if q else value.dtype.name,
        "shape": list(value.shape),
        "dtype": value.dtype.name,
        "block_size": q.block_size if q else None,
        "nested": q.nested if q else False,
        **_size(math.prod(value.shape), entry.nbytes),
    }


def _total(tensors: Sequence[dict[str, Any]]) -> dict[str, Any]:
    weights, nbytes = (sum(each[key] for each in tensors) for key in ("weights", "bytes"))
    return {"tensors": len(tensors), **_size(weights, nbytes)}


def _size(weights: int, nbytes: int) -> dict[str, Any]:
    bits = 8 * nbytes / weights if weights else None
    return {"weights": weights, "bytes": nbytes, "bits_per_weight": bits}
