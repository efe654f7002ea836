"""Names, sizes and tables as text."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """With control characters spelt out: a name from a file must not drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size_text(nbytes: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"


def bits_text(nbytes: int, weights: int) -> str:
    return f"{8 * nbytes / weights:.2f}" if weights else ""


def print_table(rows: Sequence[Sequence[str]], left: int) -> None:
    """The first `left` columns are aligned to the left, and the rest to the right."""
    widths = [min(max(map(len, column)), 100) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in cells).rstrip())
