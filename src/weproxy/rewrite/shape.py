"""A query with its constants taken out. Parsing and binding are cached by shape, so a new constant costs neither."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import sqlglot
from sqlglot import exp

from weproxy.rewrite.lexer import Kind, Token, quoted, tokenize

Shape = tuple[str, ...]
"""One word for each token. A constant's word holds the token's position, so that text made from a shape can be
filled in again."""

GROUPING = "weproxy_grouping"  # in trees; under its own name, sqlglot would not record where it stands

_NUMBER_BASE = 900_000_000
_OPERATORS_FOR_SQLGLOT = frozenset({*"+-*/%^<>=~@", "<=", ">=", "<>", "!=", "||", "=>", "|/", "||/"})

logging.getLogger("sqlglot").setLevel(logging.CRITICAL)  # its warnings quote users' statements


def shape_of(tokens: Sequence[Token]) -> Shape:
    words, follows_by = list[str](), False
    for position, (kind, text, _, _) in enumerate(tokens):
        follows_by |= text == "by"
        if kind is Kind.STRING:
            text = f"'#{position}'"
        elif kind is Kind.NUMBER and not (follows_by and len(text) <= 2 and words[-1] in ("by", ",")):  # not ORDER BY 2
            text = str(_NUMBER_BASE + position)
        words.append(text)
    return tuple(words)


class Parsed:
    """sqlglot's tree of some words, and the way back from its nodes to their positions."""

    def __init__(self, words: Sequence[str]) -> None:
        spelled = [_for_sqlglot(word, after) for word, after in zip(words, [*words[1:], ""], strict=True)]
        starts = accumulate((len(word) + 1 for word in spelled), initial=0)
        self._positions = {start: position for position, start in enumerate(starts)}
        self.tree = sqlglot.parse_one(" ".join(spelled), dialect="postgres")

    def position(self, node: exp.Expr) -> int:
        """The position of an identifier, a constant or a function's name."""
        return self._positions[node.meta["start"]]


def parse(words: Shape) -> Parsed | None:
    """None if sqlglot cannot read it. Trees are shared, so nobody may change them."""
    try:
        return Parsed(words)
    except Exception:  # on odd input sqlglot also raises TypeError, RecursionError and others
        return None


def _for_sqlglot(word: str, after: str) -> str:
    if word[0] in "+-*/<>=~!@#%^&|`?" and word not in _OPERATORS_FOR_SQLGLOT:
        return f"operator({word})"  # the same precedence in Postgres, and sqlglot leaves it as it is
    if word == "grouping" and after == "(":
        return GROUPING
    return quoted(word) if word.isidentifier() and after in ("=>", ":=") else word


class Gap(NamedTuple):
    """The place of a constant or a parameter in SQL that was made from a shape."""

    is_parameter: bool
    number: int  # the parameter's, or the position of the constant's token


class Template:
    """SQL that was made from a shape, waiting for the constants and parameters of one statement."""

    def __init__(self, sql: str) -> None:
        self._texts: list[str] = []
        self._gaps: list[Gap] = []
        end = 0
        for token in tokenize(sql):
            if (gap := gap_of(token)) is not None:
                self._texts.append(sql[end : token.start])
                self._gaps.append(gap)
                end = token.end
        self._texts.append(sql[end:])
        self.parameters = sorted({number for is_parameter, number in self._gaps if is_parameter and number})

    def fill(self, tokens: Sequence[Token], parameters: dict[int, str]) -> str:
        """A template for Postgres's format(). `parameters` is put in as it is; all else has its % doubled."""
        parts = [self._texts[0].replace("%", "%%")]
        for (is_parameter, number), text in zip(self._gaps, self._texts[1:], strict=True):
            parts += (
                parameters[number] if is_parameter else tokens[number].text.replace("%", "%%"),
                text.replace("%", "%%"),
            )
        return "".join(parts)


def gap_of(token: Token) -> Gap | None:
    if token.kind is Kind.PARAMETER:
        return Gap(True, int(token.text[1:]))
    if token.kind is Kind.STRING and token.text.startswith("'#") and token.text[2:-1].isdigit():
        return Gap(False, int(token.text[2:-1]))
    if token.kind is Kind.NUMBER and token.text.isdigit() and int(token.text) >= _NUMBER_BASE:
        return Gap(False, int(token.text) - _NUMBER_BASE)
    return None
