"""Expanding the macros of a computed #include, without knowing which branches of #if are taken."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_DEFINITION = re.compile(r"(\w+)(?:\((.*?)\))?(.*)", re.DOTALL)
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|\.?\d[\w.]*|\w+|\s*##\s*|#\s*|\s+|.""")


class Macro(NamedTuple):
    parameters: tuple[str, ...] | None
    body: str


class _Token(NamedTuple):
    text: str
    within: frozenset[str] = frozenset()
    """The macros that it came from, which it may not call again."""


_Lookup = Callable[[str], Macro | None]


class Macros:
    """Every definition that has been seen of each name."""

    def __init__(self) -> None:
        self._definitions = collections.defaultdict[str, list[Macro]](list)

    def define(self, text: str) -> None:
        """From what follows #define."""
        if not (match := _DEFINITION.match(text)):
            return
        name, listed, body = match.groups()
        names = (each.strip() for each in (listed or "").split(",") if each.strip())
        macro = Macro(None if listed is None else tuple(names), body.strip())
        if macro not in self._definitions[name]:
            self._definitions[name].append(macro)

    def values_of(self, name: str) -> list[str]:
        """The bodies of its definitions that take no arguments."""
        return [each.body for each in self._definitions.get(name, ()) if each.parameters is None]

    def expansions(self, text: str) -> Iterator[str]:
        """One for each way to choose among the definitions of the macros that `text` calls."""
        pending: list[dict[str, Macro]] = [{}]

        def lookup(name: str) -> Macro | None:
            if name in self._definitions and name not in chosen:
                chosen[name], *others = self._definitions[name]
                pending.extend(chosen | {name: each} for each in others)
            return chosen.get(name)

        while pending:
            chosen = pending.pop()
            yield _spell(_expand(map(_Token, _TOKEN.findall(text)), lookup))


def _expand(tokens: Iterable[_Token], lookup: _Lookup) -> list[_Token]:
    done, rest = [], list(tokens)
    while rest:
        token = rest.pop(0)
        macro = None if token.text in token.within else lookup(token.text)
        arguments = macro and _take_arguments(macro, rest)
        if macro is None or arguments is None:
            done.append(token)
            continue
        within = token.within | {token.text}
        body = _substitute(macro.body, arguments, lookup)
        rest[:0] = [_Token(each.text, each.within | within) for each in body]
    return done


def _take_arguments(macro: Macro, rest: list[_Token]) -> dict[str, list[_Token]] | None:
    """By parameter, out of the tokens after the macro's name. None if those are not a call."""
    if macro.parameters is None:
        return {}
    if not _spell(rest).startswith("("):
        return None
    names = [each.removesuffix("...") or "__VA_ARGS__" for each in macro.parameters]
    values, depth = [list[_Token]()], 0
    for end, token in enumerate(rest, 1):
        depth -= token.text == ")"
        if depth == 1 and token.text == "," and len(values) < len(names):
            values.append([])
        elif depth:
            values[-1].append(token)
        elif token.text == ")":
            del rest[:end]
            return {name: [] for name in names} | dict(zip(names, map(_trim, values), strict=False))
        depth += token.text == "("
    return None


def _substitute(body: str, arguments: dict[str, list[_Token]], lookup: _Lookup) -> list[_Token]:
    """An argument is expanded first, unless # makes a string of it or ## pastes it."""
    words = [each.strip() or " " for each in _TOKEN.findall(body)]
    result: list[_Token] = []
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        tokens = arguments.get(word, [_Token(word)]) or [_Token("")]
        if before == "#":
            result.append(_Token(f'"{_spell(tokens)}"'))
        elif before == "##" and result:
            result[-1:] = [_Token(result[-1].text + tokens[0].text), *tokens[1:]]
        elif word not in ("#", "##"):
            result += _expand(tokens, lookup) if word in arguments and after != "##" else tokens
    return result


def _trim(tokens: list[_Token]) -> list[_Token]:
    solid = [at for at, each in enumerate(tokens) if each.text.strip()]
    return tokens[solid[0] : solid[-1] + 1] if solid else []


def _spell(tokens: Iterable[_Token]) -> str:
    return "".join(each.text for each in tokens).strip()
