"""The proxy's own exchanges with a backend, hidden from the client."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from weproxy.operators.backend import Request
from weproxy.protocol import messages
from weproxy.protocol.messages import FLUSH, PORTAL, STATEMENT, SYNC, Bind, Parameter, Parse, Reader, Row
from weproxy.protocol.session import Listener, Session

# Unnamed ones would replace the client's.
_NAME = b"weproxy"
CLOSE = (messages.close(PORTAL, _NAME), messages.close(STATEMENT, _NAME))
_EXECUTE = messages.execute(_NAME)
_ERROR, _NOTICE, _ROW, _PARAMETERS, _COLUMNS = b"ENDtT"
NO_SUCH_STATEMENT = b"26000"
_FIELDS_OF_OUR_SQL = (b"P", b"p", b"q", b"W")


class Aborted(Exception):
    """Postgres now ignores all up to Sync. If the error was ours, the client has got it in place of its statement's."""

    def __init__(self, is_ours: bool) -> None:
        self.is_ours = is_ours


class Awaited(Listener):
    """A listener that can be awaited, for whether its messages were all answered without an error."""

    def __init__(self, count: int = 1) -> None:
        self.done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.has_failed = False
        self._count = count

    def finish(self, is_answered: bool) -> None:
        self._count -= 1
        if (self._count == 0 or not is_answered) and not self.done.done():
            self.done.set_result(is_answered and not self.has_failed)


class Hidden(Awaited):
    """Keeps rows and descriptions, and lets only errors through."""

    wants_rows = True
    shows_notices = False
    tolerated = b""  # the SQLSTATE of an error that is hidden too

    def __init__(self, count: int = 1) -> None:
        super().__init__(count)
        self.rows: list[Row] = []
        self.types: Sequence[int] = ()
        self.columns = b""  # the RowDescription

    def receive(self, tag: int, data: bytes) -> bytes:
        if tag == _ROW:
            self.rows.append(Reader(data).values())
        elif tag == _PARAMETERS:
            self.types = Reader(data).numbers("I")
        elif tag == _COLUMNS:
            self.columns = data
        elif tag == _ERROR:
            self.has_failed = True
            fields = {code: text for code, text in messages.fields(data).items() if code not in _FIELDS_OF_OUR_SQL}
            return b"" if fields[b"C"] == self.tolerated else messages.notice(b"E", fields)
        return data if tag == _NOTICE and self.shows_notices else b""

    async def succeeded(self) -> "Hidden":
        if not await self.done:
            raise Aborted(self.has_failed)
        return self


class Exchange:
    def __init__(self, session: Session, flush: Callable[[], None]) -> None:
        """`flush` writes out what the session has to send."""
        self.session = session
        self.flush = flush
        self._replied = asyncio.Event()
        session.on_reply_while_held = self._replied.set

    def start(self, *sent: bytes) -> Hidden:
        listener = Hidden(len(sent))
        for data in sent:
            self.session.send(data, listener)
        return listener

    async def await_ready(self) -> None:
        """Wait for every ReadyForQuery that is due."""
        while self.session.awaits_ready:
            self._replied.clear()
            self.flush()
            await self._replied.wait()

    async def run(self, *sent: bytes) -> Hidden:
        """It ends with Flush: a Sync would commit the client's implicit transaction."""
        await self.await_ready()  # on that, a pooler may take the server away, and our replies with it
        listener = self.start(*sent)
        self.session.send(FLUSH)
        self.flush()
        return await listener.succeeded()

    def send_and_commit(self, query: bytes, on_query: Listener, on_commit: Listener) -> None:
        """Postgres 18 takes a Query after hidden messages for part of their pipeline, and leaves it uncommitted.

        A Sync commits it, but only after a message that resumes the transaction. Describing an empty statement
        does that, and works in a failed transaction too.
        """
        self.start(*CLOSE, bytes(Parse(_NAME, b"", ())))
        self.session.send(query, on_query)
        resumption = self.start(messages.describe(STATEMENT, _NAME), *CLOSE)
        resumption.tolerated = NO_SUCH_STATEMENT  # if the Query did end the transaction, a pooler may change servers
        self.session.send(SYNC, on_commit)

    async def settle(self, data: bytes) -> bool:
        """Send a Query or a Sync, and wait for its ReadyForQuery. Returns whether it succeeded."""
        listener = self.start(data)
        self.flush()
        return await listener.done

    async def refresh_settings(self, names: Sequence[bytes]) -> None:
        """Wait for all earlier replies, and ask for what an unfinished pipeline may have changed unreported."""
        await self.run(*CLOSE)
        if self.session.is_in_pipeline:  # SHOW, unlike a query, takes no snapshot
            rows = (await self.run(*(data for name in names for data in command(b"SHOW " + name)))).rows
            self.session.settings |= {name: value or b"" for name, (value,) in zip(names, rows, strict=True)}

    async def describe(self, sql: bytes, types: Sequence[int]) -> Hidden:
        """A text that Postgres cannot prepare fails the client's statement."""
        return await self.run(*CLOSE, bytes(Parse(_NAME, sql, types)), messages.describe(STATEMENT, _NAME), *CLOSE)

    async def fetch(self, *requests: Request) -> list[Row]:
        return (await self.run(*encode(*requests))).rows


def encode(*requests: Request) -> list[bytes]:
    return [data for request in requests for data in command(request.sql.encode(), request.parameters)]


def command(sql: bytes, parameters: Sequence[Parameter] = ()) -> list[bytes]:
    parse = _parse(sql, *(parameter.type for parameter in parameters))
    formats, values = [p.is_binary for p in parameters], [p.value for p in parameters]
    # An error skips the closing messages, so close first as well. Closing what does not exist is harmless.
    return [*CLOSE, parse, bytes(Bind(_NAME, _NAME, formats, values, [1])), _EXECUTE, *CLOSE]


@lru_cache(maxsize=64)
def _parse(sql: bytes, *types: int) -> bytes:
    return bytes(Parse(_NAME, sql, types))


def in_place_of(bind: Bind, sql: bytes, types: Sequence[int], more: Sequence[Parameter]) -> tuple[list[bytes], bytes]:
    """What prepares another text for the Bind, and the Bind for that, with `more` parameters.

    Its portal outlives `CLOSE`. The unnamed statement is replaced, as its text may never come again.
    """
    name, formats = bind.statement and _NAME, [*bind.all_formats, *(parameter.is_binary for parameter in more)]
    parse = Parse(name, sql, [*types, *(parameter.type for parameter in more)])
    values = [*bind.values, *(parameter.value for parameter in more)]
    return [*CLOSE, bytes(parse)], bytes(Bind(bind.portal, name, formats, values, bind.result_formats))


def trial(parse: Parse) -> list[bytes]:
    """Messages that fail if `parse` would, and leave nothing behind."""
    return [*CLOSE, bytes(replace(parse, name=_NAME)), *CLOSE]
