"""Turn a statement's varying constants into parameters, where that keeps their meaning."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice

from weproxy.executor.texts import QueryText
from weproxy.operators.values import UNKNOWN_TYPE
from weproxy.protocol.messages import FIRST_USER_OID, INT4
from weproxy.sql.lexer import Kind, Token
from weproxy.sql.statement import Statement

ReadConstant = Callable[[str], str | None]
"""From a constant as it is written to a parameter's text. None if the constant is of another kind."""

_INT8, _NUMERIC, _INT4_ARRAY, _TEXT_ARRAY = 20, 1700, 1007, 1009  # type OIDs
# After any other word, a constant may be part of the syntax, as in INTERVAL '1 day' or ORDER BY 2.
_BEFORE_A_VALUE = frozenset({"and", "or", "not", "between", "like", "ilike", "when", "then", "else", "where"}) | {
    *("select", "limit", "offset", "first", "next")
}
_BEFORE_POSITIONS = frozenset({"by", "on", "rollup", "cube", "sets"})
_STRING = r"'[^']*+(?:''[^']*+)*+'"
_STRINGS, _STRING_ARRAY = re.compile(_STRING), re.compile(rf"\s*\[\s*{_STRING}(?:\s*,\s*{_STRING})*+\s*\]", re.ASCII)
_INTEGER_ARRAY = re.compile(r"\s*\[(\s*-?[0-9]{1,9}(?:\s*,\s*-?[0-9]{1,9})*+\s*)\]", re.ASCII)
_ARRAY = len("array")


@dataclass(frozen=True)
class Lifted:
    slot: int  # among the text's constants
    position: int  # of its token
    type: int
    read: ReadConstant


@dataclass
class Lifting:
    lifted: list[Lifted] = field(default_factory=list)
    fixed: list[tuple[int, str]] = field(default_factory=list)  # slots, and what must stand there
    comments: list[int] = field(default_factory=list)  # the slots that may hold any comment
    replacements: dict[int, str] = field(default_factory=dict)  # by token position


def lift(
    statement: Statement, text: QueryText, types: Sequence[int], varying: Collection[int], arguments: Collection[int]
) -> Lifting:
    """`varying` are slots, and `arguments` are token positions. `types` are those of the client's own parameters.

    The other constants stay in the text, where Postgres can match them with indexes and partitions.
    """
    tokens, lifting = statement.query, Lifting()
    positions = {(token.start, token.end): position for position, token in enumerate(tokens)}
    for slot, (constant, span) in enumerate(zip(text.constants, _spans(text), strict=True)):
        at, number = positions.get(span), len(types) + len(lifting.lifted) + 1
        if at is not None and (slot in varying or at in arguments) and (found := _parameter_for(tokens, at)):
            lifting.lifted.append(Lifted(slot, at, *found))
            vector = _vector_cast(tokens, at) if found[1] is _vector else None
            lifting.replacements[at] = f'(SELECT ${number}::{vector} AS "array")' if vector else f" ${number} "
        elif slot in varying and constant[0] == "/" and _is_comment(statement, *span):
            lifting.comments.append(slot)
        else:
            lifting.fixed.append((slot, constant))
    for at, token in enumerate(tokens):  # a kept plan would cast an array or a text anew for each row
        is_built_in = token.kind is Kind.PARAMETER and types[int(token.text[1:]) - 1] < FIRST_USER_OID
        if is_built_in and (vector := _vector_cast(tokens, at)):
            lifting.replacements[at] = f"(SELECT {token.text}::{vector})"
    return lifting


def _spans(text: QueryText) -> Iterator[tuple[int, int]]:
    ends = list(accumulate(map(len, chain.from_iterable(zip(text.pieces, text.constants, strict=False)))))
    return zip(ends[::2], ends[1::2], strict=True)


def _is_comment(statement: Statement, start: int, end: int) -> bool:
    """Whether the span is a comment of its own, which is so if there is nothing else between two tokens."""
    before = max((token.end for token in statement.tokens if token.start < start), default=0)
    return before <= start and not statement.text[before:start].strip("; \t\r\n")


def _parameter_for(tokens: Sequence[Token], at: int) -> tuple[int, ReadConstant] | None:
    """Its type is the one that Postgres gives the constant."""
    token, before = tokens[at], tokens[at - 1]
    is_argument = before.text in ("(", ",") and _is_in_arguments(tokens, at)
    if token.text[0] in "aA":
        if _vector_cast(tokens, at) and "'" not in token.text:
            return UNKNOWN_TYPE, _vector
        return next(((oid, read) for oid, read in _ARRAYS if is_argument and read(token.text)), None)
    sign = tokens[at - 2] if before.text == ")" else before  # as in OPERATOR(public.<=>)
    follows_a_sign = sign.kind is Kind.OPERATOR or before.text in _BEFORE_A_VALUE
    if token.kind is Kind.STRING:
        is_value = follows_a_sign or before.text in ("(", ",")
        return (UNKNOWN_TYPE, _string) if is_value and not _is_cast_to_interval(tokens, at) else None
    fitting = ((oid, read) for oid, read in _NUMBERS if read(token.text))
    return next(fitting, None) if follows_a_sign or is_argument else None


def _is_in_arguments(tokens: Sequence[Token], at: int) -> bool:
    """Whether the innermost bracket around a position is that of a call or of IN."""
    depth = 0
    for position in range(at - 1, 0, -1):
        word = tokens[position].text
        depth += (word in (")", "]")) - (word in ("(", "["))
        if depth == 0 and word in ("select", "by"):
            return False
        if depth < 0:
            return tokens[position - 1].name not in (None, *_BEFORE_POSITIONS)
    return False


def _is_cast_to_interval(tokens: Sequence[Token], at: int) -> bool:
    """Postgres reads a constant by the type's fields, as in '3'::interval day, and a parameter without them."""
    words = (tokens[later].name or tokens[later].text for later in range(at + 1, len(tokens)))
    return [*islice((word for word in words if word not in (")", ".", "pg_catalog")), 2)] in (
        ["::", "interval"],
        ["as", "interval"],
    )


def _vector_cast(tokens: Sequence[Token], at: int) -> str | None:
    """The type's name, if the token is cast straight to a type called vector."""
    match [token.text for token in tokens[at + 1 : at + 6]]:
        case ["::" | "as", "vector", *rest] if rest[:1] not in (["["], ["."]):
            name = "vector"
        case ["::" | "as", schema, ".", "vector", *rest] if rest != ["["]:
            name = f"{schema}.vector"
        case _:
            return None
    is_alias = tokens[at + 1].text == "as" and [token.text for token in tokens[max(at - 2, 0) : at]] != ["cast", "("]
    return None if is_alias else name


def _string(constant: str) -> str | None:
    return constant[1:-1].replace("''", "'") if constant[0] == "'" else None


def _vector(constant: str) -> str | None:
    """Postgres itself rejects what is not a list of numbers, and the client's own statement then runs."""
    return constant[_ARRAY:] if constant[0] in "aA" else None


def _text_array(constant: str) -> str | None:
    if constant[0] not in "aA" or not _STRING_ARRAY.fullmatch(constant, _ARRAY):
        return None
    elements = (one[1:-1].replace("''", "'") for one in _STRINGS.findall(constant))
    return "{" + ",".join('"' + one.replace("\\", "\\\\").replace('"', '\\"') + '"' for one in elements) + "}"


def _integer_array(constant: str) -> str | None:
    found = constant[0] in "aA" and _INTEGER_ARRAY.fullmatch(constant, _ARRAY)
    return "{" + found[1] + "}" if found else None


def _whole_number(least: int, most: int) -> ReadConstant:
    return lambda constant: (
        constant if len(constant) < 20 and constant.isdigit() and least <= int(constant) <= most else None
    )


def _fraction(constant: str) -> str | None:
    return constant if constant[0].isdigit() and not constant.isdigit() else None


_ARRAYS = ((_TEXT_ARRAY, _text_array), (_INT4_ARRAY, _integer_array))
# 2**31 is left out, as a minus sign before it makes it an int4.
_NUMBERS = ((INT4, _whole_number(0, 2**31 - 1)), (_INT8, _whole_number(2**31 + 1, 2**63 - 1)), (_NUMERIC, _fraction))
