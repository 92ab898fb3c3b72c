"""Cut a byte stream into messages."""

import struct
from collections.abc import Callable, Container

from weproxy.protocol.messages import HEADER, ProtocolError

HEAD = 1 << 16  # bytes of a long message that are enough to tell whether it may be streamed

_LONGEST = (1 << 31) - 1
_header = struct.Struct("!BI").unpack_from


class Framer:
    """Hands whole messages to `handle`, except that some go to `stream` as their bytes come.

    Those are the ones with a `streamed` tag, and long ones whose head `may_stream` accepts. So data of any size
    passes without being held. `handle` may change `streamed` and `is_paused`.

    `claim` is asked first about a whole message with a `claimed` tag. It gets all the bytes at hand and the message's
    position, and may deal with several messages at once: it then returns where they end.
    """

    def __init__(
        self,
        handle: Callable[[int, bytes], None],
        stream: Callable[[bytes], None],
        may_stream: Callable[[int, bytes], bool] = lambda tag, head: False,
        claim: Callable[[bytes, int], int] = lambda data, position: 0,
    ) -> None:
        self.streamed: Container[int] = b""
        self.claimed: Container[int] = b""
        self.is_paused = False
        self._handle, self._stream, self._may_stream, self._claim = handle, stream, may_stream, claim
        self._buffer = bytearray()
        self._awaited = 0  # the buffer's size at which there is something to do
        self._unstreamed = 0  # bytes still to come of a streamed message

    @property
    def backlog(self) -> int:
        return len(self._buffer)

    @property
    def unhandled(self) -> bytes:
        return bytes(self._buffer)

    @property
    def is_streaming(self) -> bool:
        return self._unstreamed > 0

    @property
    def is_between_messages(self) -> bool:
        return not (self._buffer or self._unstreamed or self.is_paused)

    def is_whole(self, data: bytes, tags: Container[int], start: int = 0, tail: int = 0) -> bool:
        """Whether `data[start:-tail]` would be read as nothing but whole messages with those tags."""
        if not self.is_between_messages:
            return False
        position, end = start, len(data) - tail
        while position + HEADER <= end:
            tag, length = _header(data, position)
            if tag not in tags or length < 4:
                return False
            position += 1 + length
        return position == end

    def unread(self, data: bytes) -> None:
        """Put whole messages before all that is still to be handled. It must be paused."""
        self._buffer[:0] = data
        self._awaited = 0

    def feed(self, data: bytes = b"") -> None:
        if self._buffer or self.is_paused:
            self._buffer += data
            if self.is_paused or len(self._buffer) < self._awaited:
                return
            data = bytes(self._buffer)
            self._buffer.clear()
        size, start, position = len(data), 0, self._unstreamed
        self._awaited = HEADER
        while position + HEADER <= size:
            tag, length = _header(data, position)
            end = position + 1 + length
            if not 4 <= length <= _LONGEST:
                self._stream(data[start:position])
                raise ProtocolError(f"invalid message length {length}")
            if length >= HEAD and tag not in self.streamed and position + HEAD > size:
                self._awaited = HEAD
                break
            if tag in self.streamed or (length >= HEAD and self._may_stream(tag, data[position : position + HEAD])):
                position = end
                continue
            if end > size:
                self._awaited = 1 + length
                break
            if start < position:
                self._stream(data[start:position])
            if tag in self.claimed and (claimed_to := self._claim(data, position)):
                end = claimed_to
            else:
                self._handle(tag, data[position:end])
            start = position = end
            if self.is_paused:
                break
        if start < size and start < position:
            self._stream(data[start:position])
        self._unstreamed = position - size if position > size else 0
        if position < size:
            self._buffer += data[position:]
