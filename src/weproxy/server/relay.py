"""Connect a Session to its two streams: the client's and Postgres's."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from weproxy.errors import Refusal
from weproxy.executor.exchange import Exchange, Hidden
from weproxy.executor.executor import Executor, Shared
from weproxy.executor.interceptor import Interceptor
from weproxy.executor.one_trip import HeldWork
from weproxy.monitoring.statistics import Statistics
from weproxy.protocol import messages
from weproxy.protocol.session import Session
from weproxy.server.connector import ServerStream
from weproxy.server.hang_up import finish_after_hang_up
from weproxy.server.streams import Stream

_MOST_BACKLOG = 1 << 20
_MOST_UNDELIVERED = 1 << 20  # bytes of replies to a client that is gone; Postgres alone gives up far sooner
SHUTDOWN = Refusal("57P01", "terminating connection because weproxy is shutting down")


class Relay:
    def __init__(self, client: Stream, server: ServerStream, statistics: Statistics) -> None:
        self.session = Session()
        self.host = server.host
        self.active_at = 0.0
        self.client_bytes = self.server_bytes = 0
        self._client, self._server, self._statistics = client, server.stream, statistics
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._is_draining = False
        self._cancels = 0  # cancel requests on their way to Postgres
        self._interceptor: Interceptor | None = None
        self._work: asyncio.Task[None] | None = None
        self._finishing: asyncio.Task[None] | None = None
        self._undelivered = 0

    def accelerate(self, shared: Shared, thread_count: Callable[[], int]) -> None:
        """Without this, the relay only passes messages on."""
        exchange = Exchange(self.session, self._flush)
        self.session.filter = self._interceptor = Interceptor(
            exchange, Executor(exchange, shared, thread_count), self._spawn
        )

    async def run(self) -> bool:
        """Relay until either side is done, or a fault occurs. Returns whether a query of the proxy's still runs."""
        try:
            self._server.hand_over(self._from_server, self._flush, self._end)
            self._client.hand_over(self._from_client, self._flush, self._on_hang_up)
            await self._ended
            execution = self._interceptor and self._interceptor.execution
            return bool(execution and execution.fetches and isinstance(self.session.listener, Hidden))
        finally:
            self._end()
            self._stop_execution()
            for task in filter(None, (self._work, self._finishing)):
                task.cancel()

    async def cancel(self, tell_postgres: Awaitable[None]) -> None:
        """A cancel request is for the statement that runs now, which may precede the one that the proxy works on."""
        if not self.session.is_awaiting or isinstance(self.session.listener, Hidden):
            self._stop_execution()
        self._cancels += 1
        try:
            await tell_postgres
        finally:
            self._cancels -= 1
            self._release()

    def drain(self) -> None:
        """End as soon as no transaction is open."""
        self._is_draining = True
        self._flush()

    def refuse(self, refusal: Refusal) -> None:
        if not self._ended.done():
            if not self.session.is_mid_reply:
                self.session.to_client.append(messages.fatal(refusal))
            self._is_draining = False
            self._flush()
            self._end()

    def refuse_unless_logged_in(self, refusal: Refusal) -> None:
        if not self.session.status:
            self.refuse(refusal)

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    def _on_hang_up(self) -> None:
        """The client sends no more. What it has sent still runs."""
        if self.session.has_sent_all and not self.session.is_awaiting:
            self._end()
        elif not self._ended.done():
            self._finishing = asyncio.create_task(
                finish_after_hang_up(self.session, self._client, self._server, self._is_dispensable)
            )
            self._finishing.add_done_callback(self._on_finished)

    def _on_finished(self, finishing: asyncio.Task[None]) -> None:
        if finishing.cancelled():
            return
        if fault := finishing.exception():
            self._fail(fault)
        self._give_up()

    def _give_up(self) -> None:
        """An orderly close under TLS would wait for Postgres, which goes on until it cannot reply."""
        self._end()
        self._server.transport.abort()

    def _is_dispensable(self) -> bool:
        return bool(self._interceptor and self._interceptor.is_dispensable)

    def _from_client(self, data: bytes) -> None:
        self.client_bytes += len(data)
        self.active_at = time.monotonic()
        self._step(self.session.client_sent, data)

    def _from_server(self, data: bytes) -> None:
        self.server_bytes += len(data)
        self._step(self.session.server_sent, data)

    def _step(self, receive: Callable[[bytes], None], data: bytes) -> None:
        try:
            receive(data)
        except Exception as fault:
            self._fail(fault)
        else:
            self._flush()

    def _fail(self, fault: BaseException) -> None:
        if not isinstance(fault, Refusal):
            self._statistics.note_bug("failed to relay a message", fault)
            fault = Refusal("XX000", "weproxy failed on this connection; its log says why")
        self.refuse(fault)

    def _flush(self) -> None:
        """A stream that cannot keep up stops the other from being read, so nothing piles up here."""
        session, client, server = self.session, self._client, self._server
        if self._ended.done():
            return
        if pieces := session.to_server:
            server.write(b"".join(pieces))
            pieces.clear()
        if pieces := session.to_client:
            client.write(replies := b"".join(pieces))
            pieces.clear()
            if client.is_lost:
                self._undelivered += len(replies)
                if self._undelivered > _MOST_UNDELIVERED:
                    self._give_up()
        server.set_reading(not client.is_full)
        client.set_reading(not server.is_full and session.backlog < _MOST_BACKLOG)
        if self._is_draining and session.is_idle:
            self.refuse(SHUTDOWN)

    def _stop_execution(self) -> None:
        if self._interceptor and self._interceptor.execution:
            self._interceptor.execution.stop("user request")

    def _spawn(self, work: HeldWork) -> None:
        self._work = asyncio.create_task(work)
        self._work.add_done_callback(lambda _: self._release())

    def _release(self) -> None:
        """Resume the session after held work, unless a cancel request in flight could hit the next statement."""
        if not (work := self._work) or not work.done() or work.cancelled():
            return
        if fault := work.exception():
            self._fail(fault)
        elif self._cancels:
            self._flush()
        elif not self._ended.done():
            self._work = None
            self._step(lambda _: self.session.release(), b"")
