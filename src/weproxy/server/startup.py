"""A client's first packets: encryption requests, and then a StartupMessage or a CancelRequest."""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, replace

from weproxy.errors import Refusal
from weproxy.executor.modes import SessionMode
from weproxy.protocol import messages
from weproxy.protocol.messages import HEADER, ProtocolError
from weproxy.server.streams import Stream
from weproxy.server.tls import ALPN

CANCEL = (80877102).to_bytes(4)
TLS_REQUEST, _GSS_REQUEST = (bytes([0, 0, 0, 8]) + code.to_bytes(4) for code in (80877103, 80877104))
_TLS_HANDSHAKE = b"\x16"
_LONGEST_STARTUP = 10_000
_NEWEST_VERSION = 3 << 16 | 2
_EXTENSION = b"_pq_."


async def read_first_packet(connection: socket.socket, tls: ssl.SSLContext | None) -> tuple[Stream, bytes]:
    """Settle encryption. Returns the stream, and the body of the packet that came next.

    Until then the bare socket is read, and never ahead, so that no plain byte can pass for an encrypted one.
    """
    loop, unasked = asyncio.get_running_loop(), {TLS_REQUEST, _GSS_REQUEST}
    is_direct = is_encrypted = tls is not None and await _first_byte(connection) == _TLS_HANDSHAKE
    start = b""
    while not is_encrypted and (start := await _read(connection, 8)) in unasked:
        unasked.remove(start)
        is_encrypted = tls is not None and start == TLS_REQUEST
        await loop.sock_sendall(connection, b"S" if is_encrypted else b"N")
    owned = socket.socket(fileno=connection.detach())  # from here on, the stream closes it
    stream = Stream()
    await loop.connect_accepted_socket(lambda: stream, owned, ssl=tls if is_encrypted else None)
    try:
        if is_direct and stream.tls and stream.tls.selected_alpn_protocol() != ALPN:
            raise ProtocolError("a direct TLS connection needs ALPN")
        start = await stream.read(8) if is_encrypted else start
        if not 8 <= (length := int.from_bytes(start[:4])) <= _LONGEST_STARTUP:
            raise ProtocolError("invalid length of startup packet")
        return stream, start[4:] + await stream.read(length - 8)
    except BaseException:
        stream.close()
        raise


async def _first_byte(connection: socket.socket) -> bytes:
    loop, has_come = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, has_come.set)
    try:
        await has_come.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK)


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data


def packet(body: bytes) -> bytes:
    return (4 + len(body)).to_bytes(4) + body


@dataclass(frozen=True)
class Startup:
    version: int
    parameters: Mapping[bytes, bytes]

    @classmethod
    def read(cls, body: bytes) -> "Startup":
        reader, parameters = messages.Reader(body, 0), {}
        major, minor = divmod(version := int.from_bytes(reader.take(4)), 1 << 16)
        if major != 3:
            raise Refusal("0A000", f"unsupported frontend protocol {major}.{minor}: weproxy supports 3.0 to 3.2")
        while name := reader.string():
            parameters[name] = reader.string()
        if not parameters.get(b"user"):
            raise Refusal("28000", "no user name specified in the startup packet")
        return cls(version, parameters)

    @property
    def user(self) -> bytes:
        return self.parameters[b"user"]

    @property
    def database(self) -> bytes:
        return self.parameters.get(b"database") or self.user

    @property
    def is_replication(self) -> bool:
        """Postgres takes any prefix of a word for that boolean."""
        value = self.parameters.get(b"replication", b"off").lower()
        return not any(word.startswith(value) for word in (b"off", b"false", b"no", b"0"))

    def asks_for(self, mode: SessionMode) -> bool:
        return mode.encode() in self.parameters.get(b"options", b"").split()

    def without_modes(self) -> "Startup":
        """A pooler would refuse an option that it does not know."""
        if not any(map(self.asks_for, SessionMode)):
            return self
        words = (word for word in self.parameters[b"options"].split(b" ") if word not in map(str.encode, SessionMode))
        return replace(self, parameters={**self.parameters, b"options": b" ".join(words)})

    def with_client_address(self, address: str) -> "Startup":
        name = b"%s [%s]" % (self.parameters.get(b"application_name", b"")[: 60 - len(address)], address.encode())
        return replace(self, parameters={**self.parameters, b"application_name": name.strip()})

    def with_options(self, defaults: str) -> "Startup":
        """The client's own options come after `defaults`, and so win. A router may refuse a word that it gets twice."""
        own = self.parameters.get(b"options", b"")
        if not defaults or defaults.encode() in own.split():
            return self
        return replace(self, parameters={**self.parameters, b"options": b"%s %s" % (defaults.encode(), own)})

    def for_postgres(self) -> bytes:
        """The packet, without any later protocol version or extension, whose messages the proxy could not follow."""
        pairs = (b"%s\0%s\0" % pair for pair in self.parameters.items() if not pair[0].startswith(_EXTENSION))
        return packet(b"".join((min(self.version, _NEWEST_VERSION).to_bytes(4), *pairs, b"\0")))

    def negotiation(self, by_postgres: bytes) -> bytes:
        """The NegotiateProtocolVersion that tells the client what was left out, by the proxy or by Postgres."""
        declined = [name + b"\0" for name in self.parameters if name.startswith(_EXTENSION)]
        if not declined and self.version <= _NEWEST_VERSION:
            return by_postgres
        version = by_postgres[HEADER : HEADER + 4] or min(self.version, _NEWEST_VERSION).to_bytes(4)
        return messages.message(b"v", version, len(declined).to_bytes(4), *declined)
