"""Connect a Session to its two sockets."""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from weproxy.store.follower import Mirrors
from weproxy.wire import messages
from weproxy.wire.exchange import Exchange
from weproxy.wire.interceptor import Interceptor, Work
from weproxy.wire.messages import ProtocolError
from weproxy.wire.rewriter import Rewriter
from weproxy.wire.session import LoginRefused, Session

_MOST_BACKLOG = 1 << 20
_LOGIN_REFUSED = (
    b"Postgres asked for no password, so its rule may be meant for the proxy's address or user and not for you;"
    b" require a password in pg_hba.conf, or set trust_clients in weproxy's settings"
)


class Leg(asyncio.Protocol):
    """One of a relay's sockets."""

    def __init__(self, relay: "Relay", receive: Callable[[bytes], None]) -> None:
        self.transport: asyncio.Transport
        self.is_full = False  # its peer reads too slowly
        self._relay, self._receive = relay, receive
        self._is_reading = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._relay.step(self._receive, data)

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        self._relay.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._relay.close()

    def send(self, pieces: list[bytes]) -> None:
        data = b"".join(pieces)
        pieces.clear()
        if not self.transport.is_closing():
            self.transport.write(data)

    def read(self, is_wanted: bool) -> None:
        if is_wanted != self._is_reading and not self.transport.is_closing():
            self._is_reading = is_wanted
            (self.transport.resume_reading if is_wanted else self.transport.pause_reading)()


class Relay:
    def __init__(self, allows_passwordless: bool, mirrors: Mirrors | None, threads: Callable[["Relay"], int]) -> None:
        """Without `mirrors`, it only passes messages on."""
        self.session = Session(allows_passwordless)
        self.client = Leg(self, self.session.client_sent)
        self.server = Leg(self, self.session.server_sent)
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.active_at = 0.0
        self._work: asyncio.Task[None] | None = None
        self._rewriter: Rewriter | None = None
        if mirrors:
            exchange = Exchange(self.session, self.flush)
            self._rewriter = Rewriter(exchange, mirrors, lambda: threads(self))
            self.session.holds = Interceptor(exchange, self._rewriter, self._spawn).holds
            self.session.on_statements_dropped = self._rewriter.forget_named

    def step(self, receive: Callable[[bytes], None], data: bytes) -> None:
        self.active_at = time.monotonic()
        try:
            receive(data)
        except ProtocolError as error:
            self._refuse(b"08P01", str(error).encode())
        except LoginRefused:
            self._refuse(b"28000", _LOGIN_REFUSED)
        else:
            self.flush()

    def flush(self) -> None:
        session, client, server = self.session, self.client, self.server
        if session.to_server:
            server.send(session.to_server)
        if session.to_client:
            client.send(session.to_client)
        server.read(not client.is_full)
        client.read(not server.is_full and session.backlog < _MOST_BACKLOG)

    def cancel_search(self) -> None:
        """While the proxy searches, the backend is idle and would drop a cancel request."""
        if self._rewriter:
            self._rewriter.crew.cancelled.set()

    def close(self) -> None:
        if self.closed.done():
            return
        self.closed.set_result(None)
        self.cancel_search()
        if self._work:
            self._work.cancel()
        for leg in (self.client, self.server):
            if hasattr(leg, "transport"):
                leg.transport.close()

    def _refuse(self, sqlstate: bytes, reason: bytes) -> None:
        self.session.to_client.append(messages.report(b"E", b"FATAL", sqlstate, reason))
        self.client.send(self.session.to_client)
        self.close()

    def _spawn(self, work: Work) -> None:
        async def run() -> None:
            await work
            self.step(lambda _: self.session.release(), b"")

        self._work = asyncio.create_task(run())
