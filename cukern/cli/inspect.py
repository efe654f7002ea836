"""`cukern inspect`: list a checkpoint's layers."""

import argparse
import json
from typing import Any

from cukern.checkpoint.hub import local_path
from cukern.checkpoint.load import Checkpoint
from cukern.checkpoint.summary import error_rows, summarize, tensor_rows, total_rows
from cukern.display import print_table, printable

SOURCE_HELP = "a safetensors or GGUF file, an index, a folder, or a name on the Hugging Face Hub"


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="list a checkpoint's layers, formats and sizes",
        description="List a checkpoint's layers, formats and sizes. Reads only the headers.",
    )
    parser.add_argument("path", metavar="PATH", help=SOURCE_HELP)
    parser.add_argument("--json", action="store_true", help="print it all as one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    summary = summarize(Checkpoint(local_path(arguments.path)))
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return 0
    print_table([(printable(name), *rest) for name, *rest in tensor_rows(summary)], left=3)
    print()
    print_totals(summary)
    if errors := error_rows(summary):
        print()
        print_table([(count, printable(cause)) for count, cause in errors], left=2)
    return 0


def print_totals(summary: dict[str, Any]) -> None:
    print_table(total_rows(summary), left=1)
