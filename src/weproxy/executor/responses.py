"""Replies to a rewritten statement, as the client should see them."""

from collections.abc import Sequence

import orjson

from weproxy.executor.exchange import Awaited
from weproxy.protocol import messages
from weproxy.protocol.messages import Reader
from weproxy.protocol.session import Listener
from weproxy.sql.functions import FUNCTIONS
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement, Use

_ERROR, _NOTICE, _ROW, _COMPLETE, _READY = b"ENDCZ"
_UNDEFINED_FUNCTION = b"42883"
_VIEW_NOTICE = (
    b"this view keeps its word operations as calls to weproxy's plain functions; EXPLAIN of a query on it"
    b" tells whether the proxy accelerates them"
)


class Commit(Listener):
    """For the Sync after a Query of ours. As with any Query, the client hears of completion only if it commits."""

    completion = b""

    def receive(self, tag: int, data: bytes) -> bytes:
        if tag == _ERROR:
            self.completion = b""
        return self.completion + data if tag == _READY else data


class ResponseFilter(Awaited):
    """Points errors into the client's own text, and adds weproxy's plan to EXPLAIN's."""

    commit: Commit | None = None
    hides_ready = False
    hidden_codes: Sequence[bytes] = ()  # of notices

    def __init__(self, statement: Statement, spliced: Spliced, codec: str, plan: Sequence[str], obstacle: str) -> None:
        super().__init__()
        self._statement, self._spliced, self._codec = statement, spliced, codec
        self._obstacle = obstacle
        self._plan = plan if statement.explain else ()
        self._format = statement.explain.format if statement.explain else ""
        self.wants_rows = bool(self._plan) and self._format == "json"

    def receive(self, tag: int, data: bytes) -> bytes:
        if tag in (_ERROR, _NOTICE):
            self.has_failed |= tag == _ERROR
            fields = messages.fields(data)
            is_hidden = tag == _NOTICE and fields.get(b"C") in self.hidden_codes
            return b"" if is_hidden else messages.notice(data[:1], self._placed(fields))
        if tag == _ROW and self.wants_rows:
            return self._with_json_plan(data)
        if tag == _COMPLETE:
            return self._complete(data)
        return b"" if tag == _READY and self.hides_ready else data

    def _complete(self, data: bytes) -> bytes:
        if self._statement.use is Use.STORE and self._spliced.text != self._statement.text:
            data = messages.report(b"N", b"NOTICE", b"00000", _VIEW_NOTICE) + data
        if self._plan and not self.wants_rows:
            data = self._plan_lines() + data
        if self.commit is None:
            return data
        self.commit.completion = data
        return b""

    def _placed(self, fields: dict[bytes, bytes]) -> dict[bytes, bytes]:
        if b"P" not in fields:
            return fields
        position = self._spliced.source_of(int(fields[b"P"]) - 1)
        fields[b"P"] = b"%d" % (position + 1)
        name = next((token.name for token in self._statement.tokens if token.start == position), None)
        if fields.get(b"C") == _UNDEFINED_FUNCTION and (function := FUNCTIONS.get(name or "")):
            fields[b"H"] = (
                f"weproxy offers {function.usage}; cast arguments of other types. Where weproxy cannot read the"
                f" statement or it is no query, write weproxy.{function.name}(..., context => 'name')."
            ).encode()
            if self._obstacle:
                fields[b"D"] = f"weproxy left this statement as it is: {self._obstacle}.".encode(self._codec, "replace")
        return fields

    def _plan_lines(self) -> bytes:
        lines = [f"weproxy: {line}".encode(self._codec, "replace") for line in self._plan]
        if self._format == "text":
            return b"".join(map(messages.data_row, lines))
        return b"".join(messages.report(b"N", b"NOTICE", b"00000", line) for line in lines)

    def _with_json_plan(self, data: bytes) -> bytes:
        (document,) = Reader(data).values()
        plans = orjson.loads((document or b"").decode(self._codec))
        plans[0]["weproxy"] = self._plan
        return messages.data_row(
            orjson.dumps(plans, option=orjson.OPT_INDENT_2).decode().encode(self._codec, "replace")
        )
