"""Split a statement's text into its constants and the rest, by one regular expression and without the lexer.

The split may be wrong, as inside a quoted name. That does no harm: a stand-in serves only texts with the same rest,
whose constants are either the same as its own or stand where the lexer found one too.
"""

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from weproxy.operators.values import short_values

_CONSTANT = re.compile(
    r"""(?=['0-9aA/])(
          '[^']*+(?:''[^']*+)*+'
        | (?<![\w$.])[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?(?![\w.])
        | (?<![\w$.])(?i:array)\s*+\[[^\[\]]*+\]
        | /\*(?:[^*/]++|\*(?!/)|/(?!\*))*+\*/)""",
    re.VERBOSE,
)
_LONGEST_SPLIT = 1 << 18  # bytes; a longer text would hold up other clients
_LONGEST_REMEMBERED = 1000


class QueryText(NamedTuple):
    pieces: tuple[str, ...]  # between the constants
    types: Sequence[int]  # that the client declared for its parameters
    constants: Sequence[str]  # comments count too, as they may hold an id for each request
    filter_values: Hashable  # the constants that may decide about the plan


def split_text(sql: bytes, types: tuple[int, ...], codec: str, backslash_escapes: bool) -> QueryText | None:
    """None for a text that the plan cache does not take."""
    return (_remembered if len(sql) <= _LONGEST_REMEMBERED else _split)(sql, types, codec, backslash_escapes)


def _split(sql: bytes, types: tuple[int, ...], codec: str, backslash_escapes: bool) -> QueryText | None:
    if len(sql) > _LONGEST_SPLIT or b"\0" in sql:
        return None
    try:
        text = sql.decode(codec)
    except UnicodeDecodeError:
        return None
    parts = [text] if backslash_escapes and "\\" in text else _CONSTANT.split(text)
    constants = parts[1::2]
    return QueryText(tuple(parts[::2]), types, constants, short_values(one for one in constants if one[0] != "/"))


_remembered = lru_cache(maxsize=1024)(_split)
