"""The `cukern` command: parse, call the library, print."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import cukern
from cukern.cli import build, convert, demo, doctor, inspect
from cukern.display import printable
from cukern.errors import CheckpointError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cukern", description="CUDA inference kernels for CuPy")
    parser.add_argument("--version", action="version", version=f"cukern {cukern.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, doctor, build, inspect, convert):
        command.register(commands)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may not encode a file's names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except CheckpointError as error:
        print(f"cukern: {printable(str(error))}", file=sys.stderr)
        return 1
    except cukern.CukernError as error:
        print(f"cukern: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `cukern inspect PATH | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
