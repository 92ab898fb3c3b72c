"""One client's conversation with its backend, as a state machine without sockets.

Postgres answers messages in order, so a queue of the replies that are due says whose each server message is: the
client's, or that of a `Listener`, which may hide or alter it. Two things break that order, and are mirrored here:
after an error in the extended protocol Postgres ignores all up to Sync, and during COPY IN it ignores Sync.
"""

from collections import deque
from collections.abc import Callable

from weproxy.wire import messages
from weproxy.wire.framing import Framer
from weproxy.wire.messages import HEADER, ProtocolError

_QUERY, _SYNC, _FUNCTION_CALL, _PASSWORD, _COPY_DONE, _COPY_FAIL = b"QSFpcf"
_READY, _ERROR, _AUTHENTICATION, _KEY, _SETTING, _NOTIFICATION, _COMPLETE, _COPY_IN = b"ZERKSACG"
_ENDS_OF_REPLY = {
    ord(tag): ends
    for tag, ends in {"P": b"1", "B": b"2", "C": b"3", "D": b"Tn", "E": b"CIs", "S": b"Z", "Q": b"Z", "F": b"Z"}.items()
}
_PIPELINE_MARKS = b"BES"
_ROWS, _COPY_DATA = b"Dd", b"d"
_LONGEST_AT_LOGIN, _LONGEST = 1 << 16, (1 << 31) - 1


class LoginRefused(Exception):
    """Postgres would let the client in without a password, perhaps only because it sees the proxy."""


class Listener:
    """Watches the replies to messages that were sent with it."""

    wants_rows = False

    def receive(self, tag: int, data: bytes) -> bytes:
        """Return what the client gets in place of this message."""
        return data

    def finish(self, is_answered: bool) -> None:
        """One sent message is over. It is not answered if it failed, or was ignored after an earlier error."""


class Session:
    def __init__(self, allows_passwordless: bool) -> None:
        self.to_client: list[bytes] = []
        self.to_server: list[bytes] = []
        self.settings: dict[bytes, bytes] = {}
        self.key = b""  # for cancel requests
        self.status = b""  # of the last ReadyForQuery; empty during login
        self.is_in_pipeline = False  # the client has sent a Bind or an Execute since its last Sync
        self.on_statements_dropped: Callable[[], None] = lambda: None
        # Sees each client message first. If it takes one, the client is held until `release`.
        self.holds: Callable[[int, bytes], bool] = lambda tag, data: False
        self._may_enter = allows_passwordless
        self._due: deque[tuple[int, Listener | None]] = deque()
        self._is_skipping = self._is_copying = self._is_held = False
        self._early: tuple[int, bytes] | None = None  # a message that came before login ended, or during a hold
        self._client = Framer(self._from_client, self.to_server.append, _LONGEST_AT_LOGIN)
        self._server = Framer(self._from_server, self.to_client.append, _LONGEST)

    @property
    def backlog(self) -> int:
        """Bytes from the client that wait for a hold to end."""
        return self._client.backlog if self._client.is_paused else 0

    def client_sent(self, data: bytes) -> None:
        self._client.feed(data)

    def server_sent(self, data: bytes) -> None:
        self._server.feed(data)

    def release(self) -> None:
        self._is_held = False
        self._resume()

    def send(self, data: bytes, listener: Listener | None = None) -> None:
        """Send one message to the server, and note the reply that is due."""
        tag = data[0]
        self.to_server.append(data)
        if tag in (_COPY_DONE, _COPY_FAIL):
            self._end_copy()
        elif tag in _ENDS_OF_REPLY and not (tag == _SYNC and self._is_copying):
            self._is_skipping &= tag != _SYNC
            if not self._is_skipping:
                self._due.append((tag, listener))
                if len(self._due) == 1:
                    self._watch()
            elif listener:
                listener.finish(False)

    def _from_client(self, tag: int, data: bytes) -> None:
        if tag in _PIPELINE_MARKS and not self._is_held:
            self.is_in_pipeline = tag != _SYNC
        if self._is_held and self._is_copying:  # a COPY among the statements of the message that is held
            self.send(data)
            self._client.is_paused = not self._is_copying
        elif self._is_held or (not self.status and tag != _PASSWORD):
            self._early, self._client.is_paused = (tag, data), True
        elif self.status and self.holds(tag, data):
            self._is_held = self._client.is_paused = True
        else:
            self.send(data)

    def _resume(self) -> None:
        early, self._early, self._client.is_paused = self._early, None, False
        if early:
            self._from_client(*early)
        self._client.feed()

    def _from_server(self, tag: int, data: bytes) -> None:
        if tag == _SETTING:
            name, value, _ = data[HEADER:].split(b"\0")
            self.settings[name] = value
        elif not self.status:
            return self._during_login(tag, data)
        elif tag == _READY:
            self.status = data[HEADER:]
        elif tag == _COMPLETE and data.endswith((b"DEALLOCATE ALL\0", b"DISCARD ALL\0")):
            self.on_statements_dropped()
        if not self._due or tag in (_SETTING, _NOTIFICATION):
            return self.to_client.append(data)
        sent, listener = self._due[0]
        self.to_client.append(listener.receive(tag, data) if listener else data)
        if tag in _ENDS_OF_REPLY[sent]:
            self._finish(True)
        elif tag == _ERROR:
            self._is_copying = False
            if sent not in (_QUERY, _SYNC, _FUNCTION_CALL):
                self._skip_to_sync()
        elif tag == _COPY_IN:
            self._start_copy()
        return None

    def _during_login(self, tag: int, data: bytes) -> None:
        if tag == _AUTHENTICATION:
            self._may_enter |= any(data[HEADER:])  # all but AuthenticationOk are challenges
            if not self._may_enter:
                raise LoginRefused
        elif tag == _KEY:
            self.key = data[HEADER:]
        self.to_client.append(data)
        if tag == _READY:
            self.status = data[HEADER:]
            self._client.longest, self._client.streamed = _LONGEST, _COPY_DATA
            self._watch()
            self._resume()

    def _finish(self, is_answered: bool) -> None:
        _, listener = self._due.popleft()
        if listener:
            listener.finish(is_answered)
        while self._due and self._due[0][0] == _COPY_DONE:
            self._due.popleft()
        self._watch()

    def _watch(self) -> None:
        listener = self._due[0][1] if self._due else None
        self._server.streamed = _COPY_DATA if listener and listener.wants_rows else _ROWS

    def _skip_to_sync(self) -> None:
        while self._due and self._due[0][0] != _SYNC:
            self._finish(False)
        self._is_skipping = not self._due

    def _start_copy(self) -> None:
        """Forget the Syncs that the client sent before it knew of the COPY, up to where it ended its data."""
        command = self._due.popleft()
        while self._due and self._due[0][0] == _SYNC:
            self._due.popleft()
        self._is_copying = not self._due
        if self._due and self._due[0][0] == _COPY_DONE:
            self._due.popleft()
        self._due.appendleft(command)
        if self._is_held and self._is_copying:
            self._resume()

    def _end_copy(self) -> None:
        if self._due and not self._is_copying:  # the client did not wait for CopyInResponse
            self._due.append((_COPY_DONE, None))
        self._is_copying = False


def read_startup(packet: bytes) -> dict[bytes, bytes]:
    """The parameters of a StartupMessage."""
    reader, parameters = messages.Reader(packet, 8), {}
    while name := reader.string():
        parameters[name] = reader.string()
    if b"user" not in parameters:
        raise ProtocolError("the startup message names no user")
    return parameters
