"""The `cukern` command: parse, call the library, print."""

import argparse
import sys
from collections.abc import Sequence

import cukern
from cukern.cli import build, demo, doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cukern", description="CUDA inference kernels for CuPy")
    parser.add_argument("--version", action="version", version=f"cukern {cukern.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, doctor, build):
        command.register(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except cukern.CukernError as error:
        print(f"cukern: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
