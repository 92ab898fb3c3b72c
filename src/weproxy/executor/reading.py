"""Turn a client's SQL into statements, and find those that are the proxy's business."""

import asyncio
import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from weproxy.errors import NotAccelerated
from weproxy.metric import has_distance, may_measure
from weproxy.mirror.definitions import Definitions
from weproxy.monitoring.reports import may_ask_for_report, report_in
from weproxy.sql.functions import FUNCTIONS, may_call
from weproxy.sql.lexer import TooLong, Unterminated, called_names
from weproxy.sql.query import ParsedQuery, is_parsed, parse_query
from weproxy.sql.shape import Shape, shape_of
from weproxy.sql.statement import Statement, Use, read_statements

LONGEST_READ = 16 << 20  # bytes of SQL; a longer text is forwarded as it is
LEXICAL_SETTINGS = (b"client_encoding", b"standard_conforming_strings")

_LONGEST_ON_THE_LOOP = 4096
_PYTHON_CODECS = {"SQL_ASCII": "utf-8", "KOI8R": "koi8-r", "KOI8U": "koi8-u", "SJIS": "cp932", "EUC_CN": "gb2312"}


@dataclass(frozen=True)
class ClientStatement:
    statement: Statement
    query: ParsedQuery | None = None  # None unless it seems to have word operations
    report: str | None = None  # that it asks to be shown
    obstacle: str = ""  # why its word operations cannot be read
    measuring: Shape | None = None  # its shape, if it has distances like pgvector's and no word operation


def may_be_ours(lower_case: bytes) -> bool:
    """A cheap test for a word operation or a SHOW of ours."""
    return may_call(lower_case) or may_ask_for_report(lower_case)


def may_need_a_look(data: bytes, definitions: Definitions) -> bool:
    """For a session that has had no search yet. The two settings decide about its first one."""
    lower = data.lower()
    may_search = may_be_ours(lower) or may_measure(lower) or definitions.may_name_a_searcher(lower)
    return may_search or b"enable_indexscan" in lower or b"serializable" in lower


async def read(
    sql: bytes, settings: Mapping[bytes, bytes], searchers: frozenset[str] = frozenset()
) -> list[ClientStatement]:
    """Empty if it is too long, or for Postgres to say what is wrong with the text.

    `searchers` are the names of the views and functions that have a distance inside.
    """
    arguments = sql, codec_of(settings), settings.get(b"standard_conforming_strings") == b"off"
    if len(sql) > _LONGEST_ON_THE_LOOP:  # what takes time goes to a thread, or other clients would wait
        return await asyncio.to_thread(lambda: _readings(_shaped(*arguments), searchers))
    shaped = _shaped(*arguments)
    is_cached = all(shape is None or is_parsed(shape) for _, shape in shaped)
    return _readings(shaped, searchers) if is_cached else await asyncio.to_thread(_readings, shaped, searchers)


def codec_of(settings: Mapping[bytes, bytes]) -> str:
    return _codec(settings.get(b"client_encoding", b"UTF8"))


def _shaped(sql: bytes, codec: str, backslash_escapes: bool) -> list[tuple[Statement, Shape | None]]:
    """Each statement, with its shape if it seems to have word operations."""
    try:
        statements = read_statements(sql.decode(codec), backslash_escapes)
    except (UnicodeDecodeError, Unterminated, TooLong):
        return []
    return [(one, shape_of(one.query) if called_names(one.query) & FUNCTIONS.keys() else None) for one in statements]


def _readings(shaped: list[tuple[Statement, Shape | None]], searchers: frozenset[str]) -> list[ClientStatement]:
    return [_reading(statement, shape, searchers) for statement, shape in shaped]


def _reading(statement: Statement, shape: Shape | None, searchers: frozenset[str]) -> ClientStatement:
    if shape is None:
        return ClientStatement(statement, report=report_in(statement), measuring=_measuring(statement, searchers))
    try:
        query = parse_query(shape)
    except NotAccelerated as decline:
        return ClientStatement(statement, obstacle=decline.reason)
    if not query.calls:
        return ClientStatement(statement, measuring=_measuring(statement, searchers))
    is_bound_already = statement.use is Use.STORE and all(call.is_qualified for call in query.calls)
    return ClientStatement(statement, None if is_bound_already else query)


def _measuring(statement: Statement, searchers: frozenset[str]) -> Shape | None:
    words = [token.name or token.text for token in statement.query] if statement.use in (Use.RUN, Use.PREPARE) else []
    is_measuring = has_distance(words) or not searchers.isdisjoint(words)
    return shape_of(statement.query) if is_measuring else None


@lru_cache
def _codec(encoding: bytes) -> str:
    name = encoding.decode()
    try:
        return codecs.lookup(_PYTHON_CODECS.get(name, name.replace("WIN", "cp"))).name
    except LookupError:
        return "ascii"
