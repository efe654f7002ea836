"""The #include and #define lines of one file, from every branch of every #if."""

import codecs
import os
import re
from typing import NamedTuple

_LITERAL_OR_COMMENT = re.compile(
    r"""( R"([^\s(]*)\( .*? \)\2"        # a raw string
        | " (?: \\. | [^"\\\n] )* "
        | ' (?: \\. | [^'\\\n] ) '
        )
        | //[^\n]* | /\* .*? \*/""",
    re.DOTALL | re.VERBOSE,
)
_HASH = r"(?:\#|%:|\?\?=)"  # with its digraph and its trigraph
_START = rf"^[^\S\n]*{_HASH}[^\S\n]*"
_INCLUDE = re.compile(rf"{_START}(?:include(?:_next)?|import|embed)\b(.*)", re.MULTILINE)
_HAS_INCLUDE = re.compile(r"__has_include(?:_next)?\s*\(((?:[^()\n]|\([^()\n]*\))*)\)")
_DEFINE = re.compile(rf"{_START}define[^\S\n]+(.*)", re.MULTILINE)
# A directive at the start of a line or after a */, even one that lies inside a comment.
_ANY_DIRECTIVE = re.compile(
    rf"(?:^|(?<=\*/))(?=[^\S\n]*({_HASH}(?:/\*(?s:.*?)\*/|.)*))", re.MULTILINE
)
_LOOSE_SPLICE = re.compile(r"\\[^\S\n]+\n")  # a backslash, then spaces: some compilers join lines


class Directives(NamedTuple):
    includes: list[str]
    """What follows each #include: a name in quotes or angle brackets, or else macros."""
    defines: list[str]
    """What follows each #define."""


def normalize(text: bytes) -> bytes:
    """Source text as a compiler sees it: with no byte order mark, and plain line endings."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def directives_of(normalized: bytes) -> Directives:
    """Directives in comments are left out, unless compilers may differ on where a comment lies."""
    text = os.fsdecode(normalized).replace("\\\n", "")
    code = _without_comments(text)
    if _has_doubtful_comments(text):
        lines = _ANY_DIRECTIVE.findall(_LOOSE_SPLICE.sub("", text))
        code = "\n".join([code, *map(_without_comments, lines)])
    defines = _DEFINE.findall(code)
    # As the x of `#define HAS(x) __has_include(x)`, which names no file.
    parameters = {each for each in _HAS_INCLUDE.findall("\n".join(defines)) if each.isidentifier()}
    probed = [each for each in _HAS_INCLUDE.findall(code) if each not in parameters]
    return Directives([each.strip() for each in _INCLUDE.findall(code) + probed], defines)


def _without_comments(text: str) -> str:
    return _LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", text)


def _has_doubtful_comments(text: str) -> bool:
    """A /* may be no comment after a stray quote, or in a directive such as #error or #include."""
    for match in _LITERAL_OR_COMMENT.finditer(text):
        if not match[1] and "\n" in match[0]:
            line_start = text.rfind("\n", 0, match.start()) + 1
            if re.search(rf"""['"]|{_HASH}""", text[line_start : match.start()]):
                return True
    return bool(_LOOSE_SPLICE.search(text))
