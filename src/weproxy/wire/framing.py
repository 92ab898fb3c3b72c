"""Cut a byte stream into messages."""

import struct
from collections.abc import Callable, Container

from weproxy.wire.messages import HEADER, ProtocolError

_header = struct.Struct("!BI").unpack_from


class Framer:
    """Hands whole messages to `handle`, except that those with a `streamed` tag go to `stream` as their bytes come.

    So a result of any size passes without being held. `handle` may change `streamed` and `is_paused`.
    """

    def __init__(self, handle: Callable[[int, bytes], None], stream: Callable[[bytes], None], longest: int) -> None:
        self.streamed: Container[int] = b""
        self.longest = longest
        self.is_paused = False
        self._handle, self._stream = handle, stream
        self._buffer = bytearray()
        self._awaited = 0  # the buffer's size at which there is something to do
        self._unstreamed = 0  # bytes still to come of a streamed message

    @property
    def backlog(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes = b"") -> None:
        if self._buffer or self.is_paused:
            self._buffer += data
            if self.is_paused or len(self._buffer) < self._awaited:
                return
            data = bytes(self._buffer)
            self._buffer.clear()
        size, start, position = len(data), 0, self._unstreamed
        self._awaited = HEADER
        while position + HEADER <= size and not self.is_paused:
            tag, length = _header(data, position)
            if not 4 <= length <= self.longest:
                raise ProtocolError(f"invalid message length {length}")
            end = position + 1 + length
            if tag not in self.streamed:
                if end > size:
                    self._awaited = 1 + length
                    break
                if start < position:
                    self._stream(data[start:position])
                self._handle(tag, data[position:end])
                start = end
            position = end
        if start < min(position, size):
            self._stream(data[start:position])
        self._unstreamed = max(position - size, 0)
        self._buffer += data[position:]
