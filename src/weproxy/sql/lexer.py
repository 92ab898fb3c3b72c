"""Postgres's lexical rules.

sqlglot's tokenizer is not used on clients' text, because it disagrees with Postgres where that matters here:
it takes `$1,$2` for a dollar quote, splits unknown operators, and swallows all that follows PREPARE or DECLARE.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from itertools import pairwise
from typing import NamedTuple


class Kind(Enum):
    WORD = auto()  # a keyword or a plain name
    QUOTED = auto()  # a name in double quotes
    STRING = auto()  # also a whole ARRAY[...] of constants, which may be huge
    NUMBER = auto()
    PARAMETER = auto()
    OPERATOR = auto()
    SYMBOL = auto()


class Token(NamedTuple):
    kind: Kind
    text: str  # in lower case for a WORD
    start: int
    end: int

    @property
    def name(self) -> str | None:
        """The identifier that this token spells, if any."""
        if self.kind is Kind.QUOTED:
            return self.text[1:-1].replace('""', '"')
        return self.text if self.kind is Kind.WORD else None


class Unterminated(Exception):
    """A quote or comment never ends. Postgres will say so."""


class TooLong(Exception):
    """The text has more tokens than are worth their memory."""


_ASCII_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}
_COMMENT_MARK = re.compile(r"/\*|\*/")
_MOMENT = re.compile(r"\b(?:now|today|tomorrow|yesterday)\b", re.IGNORECASE)
_LONGEST_OPERATOR = 64  # Postgres refuses one of this length
_KINDS = {kind.name: kind for kind in Kind}


@cache
def _pattern(backslash_escapes: bool) -> re.Pattern[str]:
    letter = r"A-Za-z_\x80-\U0010ffff"
    escaped, plain = r"'(?:[^'\\]++|\\.|'')*+'", r"'(?:[^']++|'')*+'"
    continued = r"(?:[ \t\f]|--[^\n\r]*+)*+[\n\r](?:\s|--[^\n\r]*+)*+"
    usual = escaped if backslash_escapes else plain
    string = rf"(?:[eE]{escaped}(?:{continued}{escaped})*+|(?:[bBxXnN]|[uU]&)?{usual}(?:{continued}{usual})*+)"
    number = r"(?:0[xXoObB]\w+|(?:\d[\d_]*+(?:\.(?!\.)[\d_]*+)?|\.\d[\d_]*+)(?:[eE][-+]?\d+)?)"
    constants = rf"(?i:array)\s*+\[(?:\s*+(?:{string}|-?{number}|(?i:null))\s*+,?)++\]"
    operator = r"(?:(?!--|/\*)[-+*/<>=~!@#%^&|`?])"
    most = _LONGEST_OPERATOR  # or each sign of ++++... would scan all the rest
    return re.compile(
        rf"""(?:\s|--[^\n\r]*+)*+(?:
              (?P<COMMENT>/\*)
            | (?P<STRING>{string}|{constants}|(?P<tag>\$(?:[{letter}][{letter}\d]*+)?\$).*?(?P=tag))
            | (?P<QUOTED>"(?:[^"]++|"")*+")
            | (?P<WORD>(?![eE]')[{letter}][{letter}\d$]*+)
            | (?P<NUMBER>{number})
            | (?P<PARAMETER>\$\d{{1,{most}}})
            | (?P<OPERATOR>(?={operator}{{,{most}}}?[~!@\#%^&|`?]){operator}+|{operator}{{1,{most}}}(?<![-+])|[-+])
            | (?P<SYMBOL>::|:=|[^'"$eE])
            | (?P<END>\Z))""",
        re.VERBOSE | re.DOTALL | re.ASCII,
    )


def tokenize(text: str, backslash_escapes: bool = False, most: float = math.inf) -> list[Token]:
    """The tokens, without comments. `backslash_escapes` is the opposite of standard_conforming_strings."""
    match, tokens, position = _pattern(backslash_escapes).match, list[Token](), 0
    while found := match(text, position):
        group, position = found.lastgroup or "END", found.end()
        if group == "END":
            return tokens
        if group == "COMMENT":
            position = _comment_end(text, position)
        else:
            spelling = found[group].translate(_ASCII_LOWER) if group == "WORD" else found[group]
            tokens.append(Token(_KINDS[group], spelling, found.start(group), position))
            if len(tokens) > most:
                raise TooLong
    raise Unterminated


def _comment_end(text: str, position: int) -> int:
    depth = 1
    for mark in _COMMENT_MARK.finditer(text, position):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    raise Unterminated


def outermost(words: Sequence[str], start: int = 0) -> Iterator[int]:
    """The positions from `start` on that no later bracket encloses, up to and with the one that closes `start`'s."""
    depth = 0
    for position in range(start, len(words)):
        word = words[position]
        if depth == 0:
            yield position
        depth += (word in ("(", "[")) - (word in (")", "]"))
        if depth < 0:
            return


def bracketed(words: Sequence[str], opening: int) -> tuple[list[range], int]:
    """The comma-separated items in the bracket at `opening`, and the position that closes it."""
    items, start, position = [], opening + 1, opening
    for position in outermost(words, start):
        if words[position] in (",", ")") and position > start:
            items.append(range(start, position))
            start = position + 1
    return items, position


def array_items(token: Token) -> list[Token] | None:
    """The tokens between the commas of an ARRAY[...] of constants. None for any other token."""
    if token.kind is not Kind.STRING or token.text[:5].lower() != "array":
        return None
    return [item for item in tokenize(token.text[5:])[1:-1] if item.text != ","]


def called_names(tokens: Sequence[Token]) -> set[str]:
    """Every name that stands before a parenthesis."""
    return {name for token, after in pairwise(tokens) if after.text == "(" and (name := token.name)}


def names_a_moment(tokens: Iterable[Token]) -> bool:
    """Postgres works out a constant such as 'now' once, when it prepares the statement."""
    return any(token.kind is Kind.STRING and _MOMENT.search(token.text) for token in tokens)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def string_literal(text: str) -> str:
    """It reads the same whatever standard_conforming_strings says."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
