"""`cukern convert`: quantize a checkpoint, or turn one back into floats."""

import argparse
import contextlib
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from cukern.checkpoint.convert import TARGETS, Conversion
from cukern.checkpoint.hub import local_path
from cukern.checkpoint.load import Checkpoint
from cukern.checkpoint.save import MAX_SHARD_SIZE
from cukern.checkpoint.summary import summarize
from cukern.cli.inspect import SOURCE_HELP, print_totals
from cukern.display import printable


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="quantize a checkpoint, or turn it back into floats",
        description="Convert a checkpoint's linear layers, one tensor at a time. Embeddings, norms "
        "and the head stay as they are. A model's config and tokenizer go along into a folder.",
    )
    add = parser.add_argument
    add("source", metavar="SRC", help=SOURCE_HELP)
    add("destination", metavar="DST", help="a folder, or a .safetensors file")
    add("--to", required=True, choices=TARGETS)
    add("--nested", action="store_true", help="nf4 and fp4: quantize the scales too")
    add("--block-size", type=int, metavar="N", help="nf4 and fp4: weights a scale (default: 64)")
    patterns: dict[str, Any] = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("--include", **patterns, help="convert these tensors too, as in lm_head or '*'")
    add("--keep", **patterns, help="leave these as they are, as in '*.layers.0.*'")
    add(
        "--max-shard-size", type=_bytes, default=MAX_SHARD_SIZE, metavar="SIZE", help="default: 5GB"
    )
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--overwrite", action="store_true", help="replace a checkpoint that is at DST")
    add("-q", "--quiet", action="store_true", help="print only warnings")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    options = ("block_size", "nested", "include", "keep", "overwrite", "device")
    conversion = Conversion(
        local_path(arguments.source),
        arguments.destination,
        arguments.to,
        **{name: getattr(arguments, name) for name in options},
    )
    for warning in conversion.warnings:
        print(f"cukern: {printable(warning)}", file=sys.stderr)
    with _unwinding_when_terminated():
        conversion.run(arguments.max_shard_size, progress=not arguments.quiet)
    if not arguments.quiet:
        summary = summarize(Checkpoint(file := conversion.destination.file))
        print_totals(summary)
        written = printable(", ".join([*summary["files"], *sorted(conversion.companions)]))
        print(f"\nWrote {written} in {printable(str(file.parent))}.")
        done = f"Converted {len(conversion.chosen)} of {len(conversion.outlines)} tensors"
        print(f"{done} on {conversion.device}, in {time.perf_counter() - start:.1f} s.")
    return 0


def _bytes(text: str) -> int:
    if not (size := re.fullmatch(r"(\d+\.?\d*) *(?:([KMG])(I)?)?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, got {text!r}")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " KMG".index(size[2] or " "))


@contextlib.contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    """So that the half-written files are removed, as they are after Ctrl-C."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
                if number and signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
                    signal.signal(number, lambda caught, _: sys.exit(128 + caught))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
