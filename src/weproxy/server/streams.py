"""A connection to a client or to Postgres."""

import asyncio
import math
import select
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from weproxy.protocol.messages import HEADER, LONGEST_AT_LOGIN, ProtocolError

_LINGER_SECONDS = 30  # for a peer to take its last bytes
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class Stream(asyncio.Protocol):
    """A connection that is read by awaiting during login, and then handed over to callbacks, which cost far less."""

    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.is_full = False  # its peer reads too slowly
        self.has_ended = False  # its peer sends no more, but may still be reading
        self.is_lost = False  # nothing reaches its peer any more
        self._is_reading = self._is_writing = True
        self._unread = bytearray()
        self._changed = asyncio.Event()
        self._on_data: Callable[[bytes], None] = self._keep
        self._on_room: Callable[[], None] = self._changed.set
        self._on_end: Callable[[], None] = self._changed.set

    @property
    def tls(self) -> ssl.SSLObject | None:
        return cast(ssl.SSLObject | None, self.transport.get_extra_info("ssl_object"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        self._on_room()

    def eof_received(self) -> bool:
        """Stay open for writing, which the event loop cannot do under TLS."""
        self._note_end()
        return not self.tls

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        self._note_end()
        self.resume_writing()

    def _note_end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._on_end()

    async def read(self, size: int) -> bytes:
        while len(self._unread) < size:
            if self.has_ended:
                raise ConnectionResetError("the connection was closed")
            self._changed.clear()
            self.set_reading(True)
            await self._changed.wait()
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    async def read_message(self) -> bytes:
        header = await self.read(HEADER)
        if not 4 <= (length := int.from_bytes(header[1:])) <= LONGEST_AT_LOGIN:
            raise ProtocolError(f"invalid message length {length}")
        return header + await self.read(length - 4)

    def unread(self, data: bytes) -> None:
        self._unread[:0] = data

    def hand_over(
        self, on_data: Callable[[bytes], None], on_room: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        self._on_data, self._on_room, self._on_end = on_data, on_room, on_end
        unread, self._unread = bytes(self._unread), bytearray()
        on_data(unread)
        if self.has_ended:
            on_end()

    def write(self, data: bytes) -> None:
        if self._is_writing and not self.transport.is_closing():
            self.transport.write(data)

    async def end_writing(self) -> None:
        """The peer reads all that was written, and then finds the end. Its replies still arrive."""
        self._is_writing = False
        await self.flushed(math.inf)
        if not self.transport.is_closing():  # a TLS transport has no write_eof
            with suppress(OSError), self.transport.get_extra_info("socket").dup() as connection:
                connection.shutdown(socket.SHUT_WR)

    def set_reading(self, is_wanted: bool) -> None:
        if is_wanted != self._is_reading and not self.has_ended and not self.transport.is_closing():
            self._is_reading = is_wanted
            (self.transport.resume_reading if is_wanted else self.transport.pause_reading)()

    def close(self) -> None:
        if not self.transport.is_closing():
            if self.transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.transport.abort)
            self.transport.close()

    async def flushed(self, seconds: float = _LINGER_SECONDS) -> None:
        """Wait until the system has taken all that was written.

        A TLS transport does not tell of the buffer beneath it. But that is empty if the socket still has room after
        the event loop has had a turn.
        """
        if not self.tls and not self.transport.get_write_buffer_size():
            return
        deadline, clear_polls = time.monotonic() + seconds, 0
        while clear_polls < 2 and not self.transport.is_closing() and time.monotonic() < deadline:
            (room := select.poll()).register(self.transport.get_extra_info("socket"), select.POLLOUT)
            clear_polls = clear_polls + 1 if room.poll(0) and not self.transport.get_write_buffer_size() else 0
            await asyncio.sleep(0.01)

    async def closed(self) -> None:
        """Wait until the peer closes the connection. This works only before `hand_over`."""
        while not self.has_ended:
            self._changed.clear()
            await self._changed.wait()

    def _keep(self, data: bytes) -> None:
        self._unread += data
        self.set_reading(len(self._unread) < LONGEST_AT_LOGIN)
        self._changed.set()


def prepare_socket(connection: socket.socket) -> None:
    """Keep-alives notice a peer that died silently. There is no idle timeout, as a client may LISTEN for days."""
    connection.setblocking(False)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket).keys():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
