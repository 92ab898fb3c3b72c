"""Accept clients, read their startup messages, and give each a relay to Postgres."""

import asyncio
import hmac
import ipaddress
import socket
import time
from contextlib import suppress

from weproxy.settings import Settings
from weproxy.store.follower import Mirrors
from weproxy.store.upstream import Upstream
from weproxy.wire import messages
from weproxy.wire.messages import ProtocolError
from weproxy.wire.relay import Relay
from weproxy.wire.session import read_startup

_CANCEL, _TLS, _GSS = (80877102).to_bytes(4), (80877103).to_bytes(4), (80877104).to_bytes(4)
_LONGEST_STARTUP = 10_000
_STARTUP_SECONDS = 60
_QUIET_SECONDS = 1.0


class Greeting(asyncio.Protocol):
    """A new connection, up to its StartupMessage or CancelRequest."""

    def __init__(self, proxy: "Proxy") -> None:
        self._proxy = proxy
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._deadline = asyncio.get_running_loop().call_later(_STARTUP_SECONDS, transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        self._received += data
        while len(self._received) >= 4:
            if not 8 <= (length := int.from_bytes(self._received[:4])) <= _LONGEST_STARTUP:
                return self._transport.close()
            if len(self._received) < length:
                break
            packet, self._received = self._received[:length], self._received[length:]
            if packet[4:] not in (_TLS, _GSS):
                self._deadline.cancel()
                self._transport.pause_reading()
                return self._proxy.admit(self._transport, packet, self._received)
            self._transport.write(b"N")
        return None


class Proxy:
    def __init__(self, settings: Settings, upstream: Upstream, mirrors: Mirrors) -> None:
        self._settings, self._upstream, self._mirrors = settings, upstream, mirrors
        self._relays: set[Relay] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(
            lambda: Greeting(self), *self._settings.address, backlog=1024
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def admit(self, client: asyncio.Transport, packet: bytes, rest: bytes) -> None:
        task = asyncio.create_task(
            self._cancel(packet) if packet[4:8] == _CANCEL else self._serve(client, packet, rest)
        )
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: client.close())

    async def _serve(self, client: asyncio.Transport, packet: bytes, rest: bytes) -> None:
        try:
            startup = read_startup(packet)
        except ProtocolError as error:
            return client.write(messages.report(b"E", b"FATAL", b"08P01", str(error).encode()))
        is_ours = (startup.get(b"database") or startup[b"user"]) == self._upstream.database.encode()
        is_replication = startup.get(b"replication", b"off").lower() not in (b"off", b"false", b"no", b"0")
        relay = Relay(
            self._allows_passwordless(client), self._mirrors if is_ours and not is_replication else None, self._threads
        )
        try:
            server = await self._connect(relay.server)
        except OSError as error:
            reason = f"weproxy cannot reach Postgres: {error.strerror or error}"
            return client.write(messages.report(b"E", b"FATAL", b"08006", reason.encode()))
        self._relays.add(relay)
        try:
            if not client.is_closing():
                for transport in (client, server):
                    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                client.set_protocol(relay.client)
                relay.client.connection_made(client)
                client.resume_reading()
                server.write(packet)
                relay.client.data_received(rest)
                await asyncio.shield(relay.closed)
        finally:
            self._relays.discard(relay)
            relay.close()
        return None

    async def _cancel(self, packet: bytes) -> None:
        """The client's socket stays open until Postgres has acted, or the request could hit its next statement."""
        for relay in self._relays:
            if hmac.compare_digest(relay.session.key, packet[8:]):
                relay.cancel_search()
        reader = asyncio.StreamReader()
        with suppress(OSError):
            server = await self._connect(asyncio.StreamReaderProtocol(reader))
            try:
                server.write(packet)
                await reader.read()
            finally:
                server.close()

    async def _connect(self, protocol: asyncio.Protocol) -> asyncio.Transport:
        loop, upstream = asyncio.get_running_loop(), self._upstream
        if upstream.socket_path:
            return (await loop.create_unix_connection(lambda: protocol, upstream.socket_path))[0]
        return (await loop.create_connection(lambda: protocol, upstream.host, upstream.port))[0]

    def _allows_passwordless(self, client: asyncio.Transport) -> bool:
        """Postgres sees the proxy's address and user. That gives a client nothing only if both use loopback TCP."""
        peer = client.get_extra_info("peername")
        return self._settings.trust_clients or (
            bool(peer) and _is_loopback(peer[0]) and _is_loopback(self._upstream.host)
        )

    def _threads(self, searching: Relay) -> int:
        """All of them, but for one core that is left to the relay while other clients are active."""
        since = time.monotonic() - _QUIET_SECONDS
        is_shared = any(relay.active_at > since and relay is not searching for relay in tuple(self._relays))
        return max(1, self._settings.threads - is_shared)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
