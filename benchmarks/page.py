"""The measured sections of docs/performance.md."""

import re
from collections.abc import Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def markdown(title: str, rows: Sequence[Sequence[str]]) -> str:
    head, *body = rows
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *body]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def replace_figures(section: str, text: str) -> None:
    figures = re.compile(rf"(?<=<!-- {section} -->\n).*(?=<!-- /{section} -->)", re.DOTALL)
    updated, found = figures.subn(lambda _: f"{text}\n", PAGE.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{PAGE} has no <!-- {section} --> section to fill")
    PAGE.write_text(updated, encoding="utf-8")
