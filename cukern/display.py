"""Text for terminals, and HTML for Jupyter. Every string is escaped: names come from files."""

import html
from collections.abc import Iterable, Sequence

_MOST_ROWS, _MOST_CHARACTERS = 200, 200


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


class Html(str):
    """Markup that is safe to put in a page."""


def escaped(text: object) -> Html:
    if isinstance(text, Html):
        return text
    shown = str(text)
    shown = shown if len(shown) <= _MOST_CHARACTERS else shown[:_MOST_CHARACTERS] + "…"
    return Html(html.escape(printable(shown)))


def code(text: object) -> Html:
    """Jupyter looks for $ formulas $ everywhere but in here."""
    return Html(f"<code>{escaped(text)}</code>")


def listing(text: str) -> Html:
    lines = (html.escape(printable(line.expandtabs())) for line in text.strip("\n").splitlines())
    return Html('<pre style="font-family:monospace">' + "\n".join(lines) + "</pre>")


def joined(parts: Iterable[object], separator: str = " · ") -> Html:
    return Html(escaped(separator).join(map(escaped, parts)))


def table(rows: Sequence[Sequence[object]], left: int) -> Html:
    """The first row is the heading. The first `left` columns are aligned to the left."""

    def row(tag: str, cells: Sequence[object]) -> str:
        sides = ("left" if column < left else "right" for column in range(len(cells)))
        styled = zip(sides, map(escaped, cells), strict=True)
        inner = "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in styled)
        return f"<tr>{inner}</tr>"

    body = [*rows[1 : 1 + _MOST_ROWS]]
    if hidden := len(rows) - 1 - len(body):
        body.append([f"and {hidden:,} more"])
    head, lines = row("th", rows[0]), "".join(row("td", each) for each in body)
    return Html(f'<table style="margin-left:0"><thead>{head}</thead><tbody>{lines}</tbody></table>')


def folded(summary: object, body: Html) -> Html:
    return Html(f"<details><summary>{escaped(summary)}</summary>{escaped(body)}</details>")


def card(kind: str, facts: Iterable[object], *sections: Html) -> str:
    """A line that says what the object is, and then its sections."""
    title = f"<p><strong>{escaped(kind)}</strong> {joined(facts)}</p>"
    return f"<div>{title}{joined(sections, '')}</div>"
