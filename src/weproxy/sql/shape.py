"""A query with its constants taken out. Parsing and binding are cached by shape, so a new constant costs neither."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.dialects.postgres import Postgres

from weproxy.errors import NotAccelerated, unsupported
from weproxy.sql.capacity import check_tree, check_words, most_nodes
from weproxy.sql.lexer import Kind, Token, quoted, tokenize

Shape = tuple[str, ...]
"""One word for each token. A constant's word holds the token's position, so that text made from a shape can be
filled in again."""

GROUPING = "weproxy_grouping"  # in trees; under its own name, sqlglot would not record where it stands
CANNOT_BE_PARSED = "it cannot be parsed"
MOST_PARAMETERS = 65_535

_NUMBER_BASE = 900_000_000
_CLAUSES = frozenset(
    {"select", "join", "where", "group", "having", "window", "order", "limit", "offset", "fetch", "for"}
)
_OPERATORS_FOR_SQLGLOT = frozenset({*"+-*/%^<>=~@", "<=", ">=", "<>", "!=", "||", "=>", "|/", "||/"})

logging.getLogger("sqlglot").setLevel(logging.CRITICAL)  # its warnings quote users' statements

# max_nodes skips "primitive" nodes, so sqlglot could read a long list of them again and again without reaching it.
for _leaf in (exp.Literal, exp.Identifier, exp.Boolean, exp.Var):
    _leaf.is_primitive = False


class _PlainSubscripts(Postgres):
    INDEX_OFFSET = 0  # or sqlglot would do sums on the numbers that stand for constants, in quadratic time


DIALECT = _PlainSubscripts()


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


class ParseTree:
    """sqlglot's tree of some words, and the way back from its nodes to their positions.

    Trees are shared, so nobody may change them.
    """

    def __init__(self, words: Sequence[str]) -> None:
        """Raises NotAccelerated."""
        check_words(words)
        spelled = list(map(_for_sqlglot, ["", *words], words, [*words[1:], ""]))
        for position in _conflicts_after_joins(words):
            spelled[position] = "where true on"  # or sqlglot takes it for the ON of a CROSS or NATURAL JOIN
        self._starts = list(accumulate((len(word) + 1 for word in spelled), initial=0))
        try:
            self.tree = sqlglot.parse_one(" ".join(spelled), dialect=DIALECT, max_nodes=most_nodes(len(words)))
        except Exception as error:  # on odd input sqlglot also raises TypeError and others
            is_costly = isinstance(error, RecursionError) or str(error).startswith("Maximum number of AST nodes")
            raise unsupported("it is too complex to parse" if is_costly else CANNOT_BE_PARSED) from None
        check_tree(self.tree)

    def position(self, node: exp.Expr) -> int:
        """The position of the word in which a node starts. sqlglot splits some words, such as $1 into $ and 1."""
        return bisect_right(self._starts, int(node.meta["start"])) - 1


def parse(words: Shape) -> ParseTree | None:
    try:
        return ParseTree(words)
    except NotAccelerated:
        return None


def _conflicts_after_joins(words: Sequence[str]) -> Iterator[int]:
    """The position of each ON CONFLICT that comes straight after a FROM clause with a JOIN."""
    clauses = [""]  # the latest at each open bracket
    for position, (word, after) in enumerate(pairwise(words if "conflict" in words else ())):
        if word == "(":
            clauses.append("")
        elif word == ")" and len(clauses) > 1:
            clauses.pop()
        elif word in _CLAUSES:
            clauses[-1] = word
        elif clauses[-1] == "join" and (words[position - 1], word) == ("on", "conflict") and after in ("(", "on", "do"):
            yield position - 1


def _for_sqlglot(before: str, word: str, after: str) -> str:
    if word[0] in "+-*/<>=~!@#%^&|`?" and word not in _OPERATORS_FOR_SQLGLOT and after != ")":
        return f"operator({word})"  # the same precedence in Postgres, and sqlglot leaves it as it is
    if word == "array" and after == "[":
        return quoted(word)  # sqlglot still makes an array of it, without first trying all of it as a type
    if after in ("(", "<") and (word in ("struct", "object") or (word == "union" and before in ("(", ","))):
        return quoted(word)  # as other databases' types, these take exponential time that max_nodes does not count
    if after == "(" and word.strip('"').lower() == "sort_array":
        return "weproxy_sort_array"  # sqlglot copies its arguments at each level. A probe with this name merely fails
    if word == "grouping" and after == "(":
        return GROUPING
    if not word.isascii() and word[0] != '"':
        return quoted(word)  # every other character is a letter to Postgres, even one that sqlglot takes for a blank
    return quoted(word) if word.isidentifier() and after in ("=>", ":=") else word


class Placeholder(NamedTuple):
    """The place of a constant or a parameter in SQL that was made from a shape."""

    is_parameter: bool
    number: int  # the parameter's, or the position of the constant's token


class Template:
    """SQL that was made from a shape, waiting for the constants and parameters of one statement."""

    def __init__(self, sql: str) -> None:
        self._texts: list[str] = []
        self._placeholders: list[Placeholder] = []
        end = 0
        for token in tokenize(sql):
            if (placeholder := placeholder_of(token)) is not None:
                self._texts.append(sql[end : token.start])
                self._placeholders.append(placeholder)
                end = token.end
        self._texts.append(sql[end:])
        self.parameters = sorted(
            {number for is_parameter, number in self._placeholders if is_parameter and 0 < number <= MOST_PARAMETERS}
        )

    def fill(self, tokens: Sequence[Token], parameters: Mapping[int, str]) -> str:
        """A template for Postgres's format(). `parameters` is put in as it is; all else has its % doubled."""
        parts = [self._texts[0].replace("%", "%%")]
        for (is_parameter, number), text in zip(self._placeholders, self._texts[1:], strict=True):
            parts += (
                parameters[number] if is_parameter else tokens[number].text.replace("%", "%%"),
                text.replace("%", "%%"),
            )
        return "".join(parts)

    def text(self, tokens: Sequence[Token], parameters: Mapping[int, str]) -> str:
        """The filled template as plain SQL. A parameter that `parameters` lacks stays a parameter."""
        fillings = (
            parameters.get(n, f"${n}") if is_parameter else tokens[n].text for is_parameter, n in self._placeholders
        )
        return "".join(part for pair in zip(self._texts, [*fillings, ""], strict=True) for part in pair)


def placeholder_of(token: Token) -> Placeholder | None:
    if token.kind is Kind.PARAMETER:
        return Placeholder(True, int(token.text[1:]))
    if token.kind is Kind.STRING and token.text.startswith("'#") and token.text[2:-1].isdigit():
        return Placeholder(False, int(token.text[2:-1]))
    if token.kind is Kind.NUMBER and token.text.isdigit() and int(token.text) >= _NUMBER_BASE:
        return Placeholder(False, int(token.text) - _NUMBER_BASE)
    return None


def placeholders_in(words: Shape, *spans: range) -> list[Placeholder]:
    tokens = (token for span in spans for token in tokenize(" ".join(words[span.start : span.stop])))
    return [placeholder for token in tokens if (placeholder := placeholder_of(token))]
