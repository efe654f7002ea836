"""What the examples' commands share."""

import argparse
import contextlib
from collections.abc import Iterator

import cukern


def parser_for(description: str | None, model: str) -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=raw)
    parser.add_argument("model", help=model)
    parser.add_argument("--to", choices=["nf4", "fp4", "int8"], help="quantize it while loading")
    return parser


@contextlib.contextmanager
def errors_in_one_line(model: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise SystemExit(f"{model} has no {error}") from None
    except (NotImplementedError, OSError, ValueError, cukern.CukernError) as error:
        raise SystemExit(f"{model}: {error}") from None
