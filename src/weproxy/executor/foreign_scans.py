"""Put off the search for a cursor of postgres_fdw until its first FETCH, so that several shards search at once.

postgres_fdw waits for each DECLARE before it turns to the next server, and then sends all the FETCHes together. So the
DECLARE passes as it is, and the FETCH is replaced. The rows are the same, as its transactions have one snapshot.
"""

import re
from collections.abc import Mapping

from weproxy.executor.reading import codec_of
from weproxy.protocol import messages
from weproxy.protocol.messages import HEADER, Bind, Parse, Row
from weproxy.sql.lexer import Kind, Unterminated, string_literal
from weproxy.sql.splice import Edits
from weproxy.sql.statement import read_statements

_QUERY, _PARSE, _BIND = b"QPB"
_DECLARE = re.compile(rb"DECLARE (c\d+) CURSOR FOR\n(?=SELECT )")
_FETCH = re.compile(rb"FETCH (\d{1,10}) FROM (c\d+)\0")
_LIMIT = re.compile(rb" LIMIT (\d{1,10})::bigint(?: OFFSET \d+::bigint)?\Z")


class ForeignScans:
    """Those of one session."""

    def __init__(self, settings: Mapping[bytes, bytes]) -> None:
        self._settings = settings
        self._declared: re.Match[bytes] | None = None
        self._values: Row = ()

    def __bool__(self) -> bool:
        """Whether a cursor awaits its first FETCH."""
        return self._declared is not None

    def puts_off(self, parse: bytes) -> bool:
        """For the Parse of a statement that may have a search."""
        if self._settings.get(b"application_name") == b"postgres_fdw" and not (found := Parse.read(parse)).name:
            self._declared = _DECLARE.match(found.sql)
        return bool(self)

    def replacement(self, tag: int, data: bytes) -> bytes | None:
        """For each message after that Parse: the Query to read in its place, if it is the FETCH."""
        if tag == _BIND:
            self._values = Bind.read(data).values
        if tag not in (_QUERY, _PARSE):
            return None
        declared, fetch, self._declared = self._declared, _FETCH.fullmatch(data, HEADER), None
        if not (declared and fetch and fetch[2] == declared[1]):
            return None
        try:
            query = self._with_values(declared.string[declared.end() :])
        except (UnicodeError, Unterminated, IndexError):
            return None
        # After fewer rows than it asked for, postgres_fdw only closes the cursor. A plain query has a cached plan.
        if (limit := _LIMIT.search(query)) and int(limit[1]) < int(fetch[1]):
            return messages.query(query)
        return messages.query(b"CLOSE %s; %s%s; %s" % (declared[1], declared[0], query, data[HEADER:-1]))

    def _with_values(self, query: bytes) -> bytes:
        """postgres_fdw sends its parameters as text, and writes a cast after each."""
        if not self._values:
            return query
        statement, edits = read_statements(query.decode(codec := codec_of(self._settings)))[0], Edits()
        for at, token in enumerate(statement.query):
            if token.kind is Kind.PARAMETER:
                value = self._values[int(token.text[1:]) - 1]
                edits.replace(at, "NULL" if value is None else _literal(value.decode(codec)))
        return edits.on_text(statement).text.encode(codec)


def _literal(value: str) -> str:
    """Only one without the E counts as a constant for the plan cache."""
    return string_literal(value) if "\\" in value else string_literal(value).removeprefix("E")
