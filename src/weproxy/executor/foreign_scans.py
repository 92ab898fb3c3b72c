"""Postpone the search for a cursor of postgres_fdw until its first FETCH, so that several shards search at once.

postgres_fdw waits for each DECLARE before it turns to the next server, and then sends all the FETCHes together. So the
DECLARE passes as it is, and the FETCH is replaced. The rows are the same, as its transactions have one snapshot.
The replacement keeps the values in parameters, out of pg_stat_activity. libpq ignores the further replies to that.
"""

import re
from collections.abc import Mapping

from weproxy.executor.exchange import command
from weproxy.protocol import messages
from weproxy.protocol.framing import HEAD
from weproxy.protocol.messages import HEADER, PORTAL, SYNC, Bind, Parse

_QUERY, _PARSE, _BIND = b"QPB"
_DECLARE = re.compile(rb"DECLARE (c\d+) CURSOR FOR\n(SELECT .*)", re.DOTALL)
_FETCH = re.compile(rb"FETCH (\d{1,10}) FROM (c\d+)\0")
_LIMIT = re.compile(rb" LIMIT (\d{1,10})::bigint(?: OFFSET \d+::bigint)?\Z")
_NO_VALUES = bytes(Bind(b"", b"", (), (), ()))


class ForeignScans:
    """The cursor that a session has just declared, if its client is postgres_fdw."""

    def __init__(self, settings: Mapping[bytes, bytes]) -> None:
        self._settings = settings
        self._declared: re.Match[bytes] | None = None
        self._bind = _NO_VALUES

    def __bool__(self) -> bool:
        """Whether a cursor awaits its first FETCH."""
        return self._declared is not None

    def note_search(self, parse: bytes) -> None:
        """For the Parse of a statement that may have a search."""
        is_ours = self._settings.get(b"application_name", b"").startswith(b"postgres_fdw") and len(parse) <= HEAD
        if is_ours and not (found := Parse.read(parse)).name:
            self._declared = _DECLARE.fullmatch(found.sql)

    def replacement(self, tag: int, data: bytes) -> bytes | None:
        """For each message after that Parse: the messages to read in its place, if it is the FETCH."""
        if tag == _BIND:
            self._bind = data
        if tag not in (_QUERY, _PARSE):
            return None
        declared, fetch, self._declared = self._declared, _FETCH.fullmatch(data, HEADER), None
        if not (declared and fetch and fetch[2] == declared[1]):
            return None
        name, query = declared.groups()
        # After fewer rows than it asked for, postgres_fdw only closes the cursor. A plain query has a cached plan.
        if (limit := _LIMIT.search(query)) and int(limit[1]) < int(fetch[1]):
            return _request_for_rows(query, self._bind)
        # This DECLARE has no line break, so that it is not postponed too.
        again = Parse(b"", b"DECLARE %s CURSOR FOR %s" % (name, query), ())
        renewal = *command(b"CLOSE " + name), bytes(again), self._bind, messages.execute(b"")
        return b"".join(renewal) + _request_for_rows(data[HEADER:-1], _NO_VALUES)


def _request_for_rows(sql: bytes, bind: bytes) -> bytes:
    return bytes(Parse(b"", sql, ())) + bind + messages.describe(PORTAL, b"") + messages.execute(b"") + SYNC
