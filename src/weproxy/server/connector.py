"""Open clients' connections to Postgres, choosing the host and the encryption as libpq would."""

import asyncio
import os
import pwd
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psycopg
import structlog

from weproxy.errors import Refusal
from weproxy.peers import Peer
from weproxy.postgres.upstream import Host, Upstream
from weproxy.protocol import messages
from weproxy.protocol.messages import ProtocolError
from weproxy.server.hostnames import is_for_host
from weproxy.server.options import refuse_unhonoured
from weproxy.server.startup import CANCEL, TLS_REQUEST, packet
from weproxy.server.streams import Stream, prepare_socket
from weproxy.server.tls import ALPN, PemFiles, UpstreamTls

FindHost = Callable[[], Awaitable[Host]]

_INVALID_AUTHORIZATION, _CANNOT_CONNECT_NOW = b"28000", b"57P03"

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class ServerStream:
    """An open connection to Postgres."""

    stream: Stream
    host: Host
    peer: Peer


@dataclass(frozen=True)
class StartupResponse:
    """Postgres's first reply to a StartupMessage, and the connection on which it came."""

    server: ServerStream
    negotiation: bytes
    reply: bytes

    @property
    def sqlstate(self) -> bytes | None:
        return messages.fields(self.reply).get(b"C") if self.reply.startswith(b"E") else None


class Connector:
    def __init__(self, upstream: Upstream, files: PemFiles) -> None:
        refuse_unhonoured(upstream.options)
        self.upstream = upstream
        self.tls = UpstreamTls.of(upstream.options, files)
        self._seconds = upstream.connect_seconds

    async def start(self, startup: bytes, find_host: FindHost) -> StartupResponse:
        """If every attempt fails, Postgres's own refusal is returned in preference to one of ours."""
        refused, fault = None, Exception()
        try:
            hosts = [await find_host()] if self.upstream.needs_host_search else self.upstream.candidates()
        except psycopg.Error as error:
            hosts, fault = [], error
        for host in hosts:
            try:
                response = await self._start_on(host, startup)
            except (OSError, ProtocolError) as error:
                fault = error
                continue
            if response.sqlstate != _CANNOT_CONNECT_NOW:
                return response
            refused = response
        if refused:
            return refused
        log.warning("cannot reach Postgres", reason=repr(fault))
        raise Refusal("08006", f"weproxy cannot reach Postgres: {_in_brief(fault)}")

    async def cancel(self, host: Host, key: bytes) -> None:
        """Returns once Postgres has acted, which it shows by closing the connection."""
        for wants_tls in self._attempts(host):
            with suppress(OSError):
                async with asyncio.timeout(self._seconds):
                    stream = (await self._open(host, wants_tls)).stream
                    try:
                        stream.write(packet(CANCEL + key))
                        return await stream.closed()
                    finally:
                        stream.close()
        return None

    async def _start_on(self, host: Host, startup: bytes) -> StartupResponse:
        """`allow` and `prefer` go on to their second choice if the first is turned down."""
        first, *others = self._attempts(host)
        refused = None
        try:
            refused = response = await self._send_startup(host, first, startup)
            if (
                not others
                or response.sqlstate != _INVALID_AUTHORIZATION
                or bool(response.server.stream.tls) == others[0]
            ):
                return response
        except ssl.SSLError:
            if not others:
                raise
        try:
            return await self._send_startup(host, others[0], startup)
        except OSError:
            if refused:
                return refused
            raise

    async def _send_startup(self, host: Host, wants_tls: bool, startup: bytes) -> StartupResponse:
        async with asyncio.timeout(self._seconds):
            server = await self._open(host, wants_tls)
            try:
                server.stream.write(startup)
                negotiation, reply = b"", await server.stream.read_message()
                if reply.startswith(b"v"):
                    negotiation, reply = reply, await server.stream.read_message()
            except BaseException:
                server.stream.close()
                raise
        if reply.startswith(b"E"):
            server.stream.close()
        return StartupResponse(server, negotiation, reply)

    def _attempts(self, host: Host) -> tuple[bool, ...]:
        return (False,) if host.socket_path else self.tls.attempts

    async def _open(self, host: Host, wants_tls: bool) -> ServerStream:
        loop = asyncio.get_running_loop()
        with await _connected(host) as connection:
            peer, tls = Peer.of(connection), dict[str, Any]()
            if peer.address is None and (wanted := self.upstream.options.get("requirepeer")):
                _require_user(peer, wanted)
            if wants_tls and (self.tls.is_direct or await _offers_tls(connection)):
                tls = {"ssl": self.tls.context, "server_hostname": host.name if self.tls.sends_name else ""}
            elif wants_tls and False not in self.tls.attempts:
                raise ConnectionRefusedError("it does not offer TLS, which sslmode requires")
            _, stream = await loop.create_connection(Stream, sock=socket.socket(fileno=connection.detach()), **tls)
        if tls and (fault := self._fault_of(stream.tls, host)):
            stream.transport.abort()
            raise fault
        return ServerStream(stream, host, peer)

    def _fault_of(self, tls: ssl.SSLObject | None, host: Host) -> ssl.SSLError | None:
        if tls is None or (self.tls.is_direct and tls.selected_alpn_protocol() != ALPN):
            return ssl.SSLError("the server does not speak Postgres's protocol inside TLS")
        if self.tls.checks_name and not is_for_host(tls.getpeercert() or {}, host.name):
            return ssl.SSLCertVerificationError(f"the server's certificate is not for {host.name}")
        return None


async def _offers_tls(connection: socket.socket) -> bool:
    """Read one byte only: whatever follows that in the clear must fail the handshake."""
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(connection, TLS_REQUEST)
    return await loop.sock_recv(connection, 1) == b"S"


async def _connected(host: Host) -> socket.socket:
    loop, fault = asyncio.get_running_loop(), OSError()
    targets: list[tuple[int, Any]] = [(socket.AF_UNIX, host.socket_path)]
    if not host.socket_path:
        found = await loop.getaddrinfo(host.address, host.port, type=socket.SOCK_STREAM)
        targets = [(family, address) for family, _, _, _, address in found]
    for family, address in targets:
        try:
            with socket.socket(family) as connection:
                prepare_socket(connection)
                await loop.sock_connect(connection, address)
                return connection.dup()
        except OSError as error:
            fault = error
    raise fault


def _require_user(peer: Peer, name: str) -> None:
    with suppress(KeyError):
        if pwd.getpwnam(name).pw_uid == peer.uid:
            return
    raise ConnectionRefusedError("its socket belongs to another user than requirepeer names")


def _in_brief(fault: Exception) -> str:
    """The fault without names or addresses, as it goes to a client that has not logged in."""
    if isinstance(fault, ssl.SSLError):
        is_untrusted = isinstance(fault, ssl.SSLCertVerificationError)
        return "its certificate fails the check" if is_untrusted else "the TLS handshake failed"
    if isinstance(fault, socket.gaierror):
        return "its name is unknown"
    if isinstance(fault, OSError) and fault.errno:
        return os.strerror(fault.errno)
    return (
        "no host fits target_session_attrs" if isinstance(fault, psycopg.Error) else str(fault) or "it does not answer"
    )
