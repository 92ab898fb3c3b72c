"""Turn a client's SQL into statements, and find those that are the proxy's business."""

import asyncio
import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from weproxy.rewrite.binding import Examined, examine
from weproxy.rewrite.functions import FUNCTIONS
from weproxy.rewrite.lexer import Unterminated, called_names
from weproxy.rewrite.shape import shape_of
from weproxy.rewrite.statement import Statement, Use, read_statements
from weproxy.wire.reports import report_in

LONGEST_READ = 16 << 20  # bytes of SQL; a longer text is forwarded as it is
LONGEST_ON_THE_LOOP = 4096  # a longer one is read in a thread, so that other clients do not wait
LEXICAL_SETTINGS = (b"client_encoding", b"standard_conforming_strings")

_PYTHON_CODECS = {"SQL_ASCII": "utf-8", "KOI8R": "koi8-r", "KOI8U": "koi8-u", "SJIS": "cp932", "EUC_CN": "gb2312"}


@dataclass(frozen=True)
class Reading:
    statement: Statement
    query: Examined | None = None  # None unless it seems to have word operations
    report: str | None = None  # that it asks to be shown
    obstacle: str = ""  # why its word operations cannot be examined


async def read(sql: bytes, settings: Mapping[bytes, bytes]) -> list[Reading]:
    """Empty if it is for Postgres to say what is wrong with the text."""
    arguments = sql, codec_of(settings), settings.get(b"standard_conforming_strings") == b"off"
    return _read(*arguments) if len(sql) <= LONGEST_ON_THE_LOOP else await asyncio.to_thread(_read, *arguments)


def codec_of(settings: Mapping[bytes, bytes]) -> str:
    return _codec(settings.get(b"client_encoding", b"UTF8"))


def _read(sql: bytes, codec: str, backslash_escapes: bool) -> list[Reading]:
    try:
        statements = read_statements(sql.decode(codec), backslash_escapes)
    except (UnicodeDecodeError, Unterminated):
        return []
    return [_reading(statement) for statement in statements]


def _reading(statement: Statement) -> Reading:
    if not called_names(statement.query) & FUNCTIONS.keys():
        return Reading(statement, report=report_in(statement))
    query = examine(shape_of(statement.query))
    is_bound_already = query and statement.use is Use.STORE and all(call.is_qualified for call in query.calls)
    return Reading(statement, None if is_bound_already else query)


@lru_cache
def _codec(encoding: bytes) -> str:
    name = encoding.decode()
    try:
        return codecs.lookup(_PYTHON_CODECS.get(name, name.replace("WIN", "cp"))).name
    except LookupError:
        return "ascii"
