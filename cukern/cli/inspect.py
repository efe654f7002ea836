"""`cukern inspect`: list a checkpoint's layers."""

import argparse
import json
import re
from typing import Any

from cukern.checkpoint.load import Checkpoint
from cukern.checkpoint.summary import summarize
from cukern.cli.text import print_table, printable, size_text


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="list a checkpoint's layers, formats and sizes",
        description="List a checkpoint's layers, formats and sizes. Reads only the headers.",
    )
    parser.add_argument("path", metavar="PATH", help="a safetensors file, an index or a folder")
    parser.add_argument("--json", action="store_true", help="print it all as one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    summary = summarize(Checkpoint(arguments.path))
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return 0
    rows = [("tensor", "format", "shape", "block", "size", "bits a weight")]
    for each in sorted(summary["tensors"], key=_layer_2_before_10):
        format = each["format"] + " nested" * each["nested"]
        block = "row" if each["block_size"] and format == "int8" else str(each["block_size"] or "")
        shape = str(tuple(each["shape"]))
        rows.append((printable(each["name"]), format, shape, block, *_size(each)))
    print_table(rows, left=3)
    print()
    print_totals(summary)
    return 0


def print_totals(summary: dict[str, Any]) -> None:
    totals = [*summary["formats"].items(), ("all", summary["total"])]
    rows = [(name, str(t["tensors"]), f"{t['weights']:,}", *_size(t)) for name, t in totals]
    print_table([("format", "tensors", "weights", "size", "bits a weight"), *rows], left=1)


def _size(item: dict[str, Any]) -> tuple[str, str]:
    bits = item["bits_per_weight"]
    return size_text(item["bytes"]), "" if bits is None else f"{bits:.2f}"


def _layer_2_before_10(tensor: dict[str, Any]) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), tensor["name"])
