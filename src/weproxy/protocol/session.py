"""One client's conversation with its backend, as a state machine without sockets.

Postgres answers messages in order, so a queue of the replies that are due says whose each server message is: the
client's, or that of a `Listener`, which may hide or alter it. Two things break that order, and are mirrored here:
after an error in the extended protocol Postgres ignores all up to Sync, and during COPY IN it ignores Sync.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat

from weproxy.protocol.authentication import OK, SASL_FINAL, code_of
from weproxy.protocol.framing import HEAD, Framer
from weproxy.protocol.messages import HEADER, SYNC, ProtocolError

_QUERY, _PARSE, _SYNC, _EXECUTE, _PASSWORD, _COPY_DONE, _COPY_FAIL = b"QPSEpcf"
_READY, _ERROR, _NOTICE, _KEY, _SETTING, _NOTIFICATION, _COMPLETE, _COPY_IN, _AUTHENTICATION = b"ZENKSACGR"
_ENDS_OF_REPLY = {
    ord(tag): ends
    for tag, ends in {"P": b"1", "B": b"2", "C": b"3", "D": b"Tn", "E": b"CIs", "S": b"Z", "Q": b"Z", "F": b"Z"}.items()
}
_PIPELINE_MARKS, _ANSWERED_BY_READY = b"BES", b"QSF"
_RESULTS, _COPY_DATA = b"DdV", b"d"
_READY_HEADER = b"Z\0\0\0\5"
_PLAIN_QUERY, _PLAIN_BATCH = (_QUERY, None), (_SYNC, None)  # all replies up to ReadyForQuery are the client's


class Filter:
    """Sees each client message before it is sent."""

    @property
    def may_resend(self) -> bool:
        """Whether it may yet have the session read again what the client has sent."""
        return False

    def claims(self, data: bytes, position: int) -> int:
        """It may take the Query, Parse or Bind there together with the next messages, and then returns their end."""
        return 0

    def takes(self, tag: int, data: bytes) -> bool:
        """If so, it sends what it likes in the message's place, and may `hold` the client meanwhile."""
        return False

    def ignores(self, data: bytes) -> bool:
        """Whether it need not see any of these messages."""
        return False

    def needs_whole(self, tag: int, head: bytes) -> bool:
        """If not, a long message is streamed, and its head is all that the filter sees."""
        return False

    def consumes(self, notice: bytes) -> bool:
        """Whether a NoticeResponse is meant for the proxy."""
        return False

    def holds_again(self) -> bool:
        """It is asked whenever a hold ends."""
        return False

    def forget_statements(self) -> None:
        """Postgres has dropped all named statements."""


class Listener:
    """Watches the replies to messages that were sent with it."""

    wants_rows = False

    def receive(self, tag: int, data: bytes) -> bytes:
        """Return what the client gets in place of this message."""
        return data

    def receive_all(self, data: bytes) -> bytes:
        """The same for all the replies to a `send_request`, if they come at once and hold only results.

        Neither `receive` nor `finish` is then called.
        """
        return data

    def finish(self, is_answered: bool) -> None:
        """One sent message is over. It is not answered if it failed, or was ignored after an earlier error."""


class Session:
    def __init__(self) -> None:
        self.to_client: list[bytes] = []
        self.to_server: list[bytes] = []
        self.settings: dict[bytes, bytes] = {}
        self.key = b""  # for cancel requests
        self.status = b""  # of the last ReadyForQuery; empty during login
        self.is_in_pipeline = False  # the client has sent a Bind or an Execute since its last Sync
        self.is_in_batch = False  # Postgres has been sent a message that awaits a Sync
        self.is_held = False
        self.filter = Filter()
        self.on_reply_while_held: Callable[[], None] = lambda: None
        self.check_authentication: Callable[[bytes], None] = lambda request: None  # it may raise a Refusal
        self._due: deque[tuple[int, Listener | None]] = deque()
        self._sole: tuple[int, Listener | None] = 0, None  # the size of `_due` while that is one unanswered request
        self._is_skipping = self._is_copying = self._owes_password = False
        self._early: tuple[int, bytes] | None = None  # a message that came before login ended, or during a hold
        self._client = Framer(self._from_client, self.to_server.append, self._streams, self._claim)
        self._server = Framer(self._from_server, self.to_client.append)

    @property
    def backlog(self) -> int:
        """Bytes from the client that wait for a hold to end."""
        return self._client.backlog if self._client.is_paused else 0

    @property
    def queued(self) -> bytes:
        """What the client sent after the message that is held."""
        return (self._early[1] if self._early else b"") + self._client.unhandled

    @property
    def has_sent_all(self) -> bool:
        """Whether nothing more will go to the server unless the client sends more."""
        if self.filter.may_resend:
            return False
        return self._owes_password or (not self._client.is_paused and (self._is_copying or not self.is_held))

    @property
    def is_awaiting(self) -> bool:
        return bool(self._due)

    @property
    def awaits_ready(self) -> bool:
        return any(sent in _ANSWERED_BY_READY for sent, _ in self._due)

    @property
    def listener(self) -> Listener | None:
        """That of the message on which Postgres works now."""
        return self._due[0][1] if self._due else None

    @property
    def listeners(self) -> Iterator[Listener | None]:
        """One for each reply that is due."""
        return (listener for _, listener in self._due)

    @property
    def is_mid_reply(self) -> bool:
        return self._server.is_streaming

    @property
    def is_settled(self) -> bool:
        """Whether `status` and `settings` are current. Postgres reports both only with ReadyForQuery."""
        return not self._due and not self.is_in_pipeline

    @property
    def is_idle(self) -> bool:
        is_quiet = not (self._due or self.is_held or self.is_in_pipeline or self._is_skipping or self._client.backlog)
        return is_quiet and self.status == b"I"

    def client_sent(self, data: bytes) -> None:
        if self._is_plain_request(data):
            self.to_server.append(data)
            self._due.append(_PLAIN_QUERY if data[0] == _QUERY else _PLAIN_BATCH)
            self._sole = 1, None
            self.is_in_pipeline &= data[0] == _QUERY
            self.is_in_batch = False
        else:
            self._client.feed(data)

    def server_sent(self, data: bytes) -> None:
        (size, listener), self._sole = self._sole, (0, None)
        if size and size == len(self._due) and not self.is_held and self._is_plain_reply(data):
            self._due.clear()
            self._server.streamed = _RESULTS
            self.status = data[-1:]
            self.to_client.append(listener.receive_all(data) if listener else data)
        else:
            self._server.feed(data)

    def _is_plain_request(self, data: bytes) -> bool:
        """Most reads are one whole Query, or one batch with its Sync. Such a one need not be taken apart."""
        if self._due or self._is_skipping or not self.status or not HEADER < len(data) < HEAD:
            return False
        if not self.filter.ignores(data):
            return False
        first_end = 1 + int.from_bytes(data[1:HEADER])
        if data[0] == _QUERY:
            return first_end == len(data) and self._client.is_between_messages
        start = first_end if data[0] == _PARSE and data[HEADER] == 0 else 0  # the filter sees every named Parse
        return data.endswith(SYNC) and self._client.is_whole(data, b"BDEC", start, tail=len(SYNC))

    def _is_plain_reply(self, data: bytes) -> bool:
        """Whether it is a whole reply, with nothing in it to take note of."""
        is_whole = data[-6:-1] == _READY_HEADER and self._server.is_whole(data, b"123tTnDCs", tail=6)
        return is_whole and b" ALL\0" not in data

    def hold(self) -> None:
        self.is_held = self._client.is_paused = True
        self._client.streamed = b""  # or the proxy's own messages could land in the middle of a script's COPY data

    def release(self) -> None:
        if not self.filter.holds_again():
            self.is_held, self._client.streamed = False, _COPY_DATA
            self._resume()

    def unread(self, data: bytes) -> None:
        """During a hold, put whole messages before those that the client has sent since."""
        self._client.unread(data)

    def send_request(self, data: bytes, tags: bytes, listener: Listener) -> None:
        """Send several messages, which run a statement, and have these tags."""
        self.to_server.append(data)
        if tags[-1] in _ANSWERED_BY_READY and not (self._due or self._is_skipping):
            self._due.extend(zip(tags, repeat(listener)))
            self._sole, self.is_in_batch = (len(tags), listener), False
            self._watch()
        else:
            for tag in tags:
                self._expect(tag, listener)
        self.is_in_pipeline = self.is_in_pipeline if tags[-1] == _QUERY else tags[-1] != _SYNC

    def send(self, data: bytes, listener: Listener | None = None) -> None:
        """Send one message to the server, and note the reply that is due."""
        if data[0] != _SYNC or not self._is_copying:  # Postgres would answer it only if the COPY had just failed
            self.to_server.append(data)
            self._expect(data[0], listener)

    def _expect(self, tag: int, listener: Listener | None) -> None:
        if tag in (_COPY_DONE, _COPY_FAIL):
            self._end_copy()
        elif tag in _ENDS_OF_REPLY:
            self._is_skipping &= tag != _SYNC
            self.is_in_batch = tag not in _ANSWERED_BY_READY
            if not self._is_skipping:
                self._due.append((tag, listener))
                if len(self._due) == 1:
                    self._watch()
            elif listener:
                listener.finish(False)

    def _from_client(self, tag: int, data: bytes) -> None:
        was_held = self.is_held
        if self.is_held and self._is_copying:  # a COPY among the statements of the message that is held
            self.send(data)
            self._client.is_paused = not self._is_copying
        elif self.is_held or (not self.status and tag != _PASSWORD):
            self._early, self._client.is_paused = (tag, data), True
        elif not self.status:
            self._owes_password = False
            self.send(data)
        elif not self.filter.takes(tag, data):
            self.send(data)
        if tag in _PIPELINE_MARKS and not was_held:  # only now, as the filter asks what came before the message
            self.is_in_pipeline = tag != _SYNC

    def _claim(self, data: bytes, position: int) -> int:
        return 0 if self.is_held or self._is_copying or self._is_skipping else self.filter.claims(data, position)

    def _streams(self, tag: int, head: bytes) -> bool:
        """Whether a long message may pass as it comes. If so, it is now under way."""
        if not self.status:
            raise ProtocolError("a message is too long for a login")
        if self.is_held or self.filter.needs_whole(tag, head):
            return False
        if tag in _PIPELINE_MARKS:
            self.is_in_pipeline = tag != _SYNC
        self._expect(tag, None)
        return True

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
            self.filter.forget_statements()
        elif tag == _NOTICE and self.filter.consumes(data):
            return None
        if not self._due or tag in (_SETTING, _NOTIFICATION):
            return self.to_client.append(data)
        sent, listener = self._due[0]
        if tag == _READY and sent not in _ANSWERED_BY_READY:  # a COPY failed before it read a Sync that we forgot
            return self.to_client.append(data)
        self.to_client.append(listener.receive(tag, data) if listener else data)
        if tag in _ENDS_OF_REPLY[sent]:
            self._finish(True)
        elif tag == _ERROR:
            self._is_copying = False
            if sent not in _ANSWERED_BY_READY:
                self._skip_to_sync()
        elif tag == _COPY_IN:
            self._start_copy()
        return None

    def _during_login(self, tag: int, data: bytes) -> None:
        if tag == _KEY:
            self.key = data[HEADER:]
        elif tag == _AUTHENTICATION:
            self.check_authentication(data)
            self._owes_password = code_of(data) not in (OK, SASL_FINAL)
        self.to_client.append(data)
        if tag == _READY:
            self.status = data[HEADER:]
            self._client.streamed, self._client.claimed = _COPY_DATA, b"QPB"
            self._watch()
            self._resume()

    def _finish(self, is_answered: bool) -> None:
        _, listener = self._due.popleft()
        if listener:
            listener.finish(is_answered)
        while self._due and self._due[0][0] == _COPY_DONE:
            self._due.popleft()
        self._watch()
        if self.is_held:
            self.on_reply_while_held()

    def _watch(self) -> None:
        listener = self.listener
        self._server.streamed = _COPY_DATA if listener and listener.wants_rows else _RESULTS

    def _skip_to_sync(self) -> None:
        while self._due and self._due[0][0] != _SYNC:
            self._finish(False)
        self._is_skipping = not self._due

    def _start_copy(self) -> None:
        """Forget the Syncs that the client sent before it knew of the COPY, up to where it ended its data."""
        command = (_EXECUTE, None) if self._due[0] == _PLAIN_BATCH else self._due.popleft()
        while self._due and self._due[0][0] == _SYNC:
            self._due.popleft()
        self._is_copying = not self._due
        if self._due and self._due[0][0] == _COPY_DONE:
            self._due.popleft()
        self._due.appendleft(command)
        if self.is_held and self._is_copying:
            self._resume()

    def _end_copy(self) -> None:
        if self._due and not self._is_copying:  # the client did not wait for CopyInResponse
            self._due.append((_COPY_DONE, None))
        self._is_copying = False
