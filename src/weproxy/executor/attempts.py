"""Stand-ins that are under way, and what happens if one fails.

A stand-in is sent before anything is known about the connection, so it can fail where the client's statement would not:
a right on our schema is gone, a column has another name, or the prepared statement itself is missing. Its replies are
therefore held back until it is complete. If it fails, they are dropped, and the client's request is read again, this
time by the checked path.

After an error Postgres skips all up to Sync, so later messages of the same batch can go out at once, and are read again
too. Messages after that Sync have to wait. Inside a transaction block, a savepoint undoes the error.

The implicit transaction of a pipeline takes no savepoint. If it has anything to lose, a BEGIN makes it a block, and a
COMMIT before the client's Sync ends it as that Sync would have.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from weproxy.executor.exchange import Exchange, command
from weproxy.executor.requests import end_of
from weproxy.protocol import messages
from weproxy.protocol.messages import FLUSH, SYNC
from weproxy.protocol.session import Listener

_ERROR, _NOTICE, _READY = b"ENZ"
_MOST_HELD_BACK = 1 << 20  # bytes of one result
# Running the statement again would not help: a cancel, a timeout, a shutdown, a full disk, a conflict on a standby.
_FINAL_ERRORS = (b"57", b"53", b"55P03", b"40001", b"25P03", b"25P04", b"08")
_ERRORS_OF_WRITES = (b"23", b"27", b"40", b"44", b"P0")  # from constraints and triggers, which must not run twice


class Messages(NamedTuple):
    """Messages, with the tag of each."""

    data: bytes = b""
    tags: bytes = b""

    @classmethod
    def of(cls, *sent: bytes) -> "Messages":
        return cls(b"".join(sent), bytes(data[0] for data in sent))

    def then(self, other: "Messages") -> "Messages":
        return Messages(self.data + other.data, self.tags + other.tags)


NOTHING = Messages()
# These are prepared anew each time, as nothing would undo the error if they were missing.
BEGIN, SAVEPOINT, RELEASE = (Messages.of(*command(sql)) for sql in (b"BEGIN", b"SAVEPOINT weproxy", b"RELEASE weproxy"))


@dataclass(slots=True)
class Script:
    """The messages of one attempt. The client sees the replies to `shown`, and to the Sync."""

    before: Messages
    shown: Messages
    after: Messages
    has_sync: bool
    to_savepoint: int  # the messages at the start of `before` that make one
    follows_others: bool  # in its batch
    opening: bytes  # the replies to those of the client's messages that were not sent
    retries: bool  # on a miss, the stand-in skips its search, and its rows are void
    writes: bool
    first_own: int  # the number of its first parameter that is not the client's


class Observer:
    """Is told how an attempt ends."""

    def note_completion(self, is_success: bool) -> None:
        """The client has its result, or an error."""

    def note_miss(self, cause: str) -> None:
        """The hint was void, and Postgres searches for itself."""

    def note_void(self, sqlstate: bytes | None, is_too_large: bool) -> None:
        """The client has seen nothing. The code is that of the attempt's own error, if it had one."""


class Attempt(Listener):
    wants_rows = True

    def __init__(self, script: Script, observer: Observer, attempts: "Attempts") -> None:
        self.script, self.observer, self._attempts = script, observer, attempts
        self.has_savepoint = False  # that is in force
        self._held = bytearray(script.opening)
        self._finished = 0  # messages
        self._is_open = True  # it has neither completed nor failed
        self._is_void = self._is_streaming = False

    def receive_all(self, data: bytes) -> bytes:
        script, start, end = self.script, 0, len(data) - 6
        if script.before.tags or script.after.tags:
            for _ in range(len(script.before.tags) + script.before.tags.count(b"D")):  # which has two replies
                start = end_of(data, start)
            ends = [start]
            while script.after.tags and ends[-1] < end:
                ends.append(end_of(data, ends[-1]))
            data = data[start : ends[-1 - len(script.after.tags)] if script.after.tags else end] + data[end:]
        self._complete(True)
        return script.opening + data

    def receive(self, tag: int, data: bytes) -> bytes:
        script = self.script
        if tag == _READY:
            return self._attempts.receive(tag, data)
        if self._is_void:
            return b""
        if tag == _ERROR:
            return self._on_error(data)
        if not 0 <= self._finished - len(script.before.tags) < len(script.shown.tags):
            return b""
        shown = _without_own_parameters(data, script.first_own) if tag == _NOTICE else data
        if self._is_streaming:
            return shown
        self._held += shown
        if len(self._held) <= _MOST_HELD_BACK:
            return b""
        if script.retries:  # a miss may yet come
            self._fail(None, is_too_large=True)
            return b""
        self._is_streaming, self.wants_rows = True, False
        return self._take_held()

    def finish(self, is_answered: bool) -> None:
        script = self.script
        self._finished += 1
        if not is_answered:
            if self._is_open:  # an earlier message has failed
                self._is_open, self._is_void = False, True
                self.observer.note_void(None, False)
                self._attempts.note_end(self)
        elif self._finished == script.to_savepoint:
            self.has_savepoint = True
        elif self._is_open and self._finished == len(script.before.tags) + len(script.shown.tags):
            self._attempts.session.to_client.append(self._take_held())
            self._complete(True)

    def note_miss(self, cause: str) -> None:
        if not self.script.retries:
            self.observer.note_miss(cause)
        elif self._is_open:
            self._fail(None)

    def _on_error(self, data: bytes) -> bytes:
        fields = messages.fields(data)
        is_final = fields[b"C"].startswith(_FINAL_ERRORS) or fields.get(b"V") != b"ERROR"
        is_final |= self.script.writes and fields[b"C"].startswith(_ERRORS_OF_WRITES)
        if self.script.follows_others and self._finished < self.script.to_savepoint:
            is_final = True  # it has undone statements that the client has seen succeed
        if self._is_open and not self._is_streaming and not is_final:
            self._fail(fields[b"C"])
            return b""
        if self._is_open:
            self._complete(False)
        return self._take_held() + _without_own_parameters(data, self.script.first_own)

    def _take_held(self) -> bytes:
        held, self._held = bytes(self._held), bytearray()
        return held

    def _complete(self, is_success: bool) -> None:
        self._is_open = False
        self._attempts.note_end(self)
        self.observer.note_completion(is_success)

    def _fail(self, sqlstate: bytes | None, is_too_large: bool = False) -> None:
        self._is_open, self._is_void = False, True
        self.observer.note_void(sqlstate, is_too_large)
        self._attempts.note_failure(self)


class Attempts(Listener):
    """Those of one session. As a listener, it is for the Sync of a batch that has any."""

    def __init__(self, exchange: Exchange, on_failure: Callable[[], None]) -> None:
        self.session = exchange.session
        self.failed: Attempt | None = None  # until it has been recovered from
        self.owes_commit = False  # for a block that the client has not asked for
        self.is_synced = False  # the Sync after the open attempts has gone out
        self.needs_recovery = False
        self._exchange, self._on_failure = exchange, on_failure
        self._open: deque[tuple[Attempt, int]] = deque()  # each with its request's place in the journal
        self._journal: list[bytes] = []
        self._changed = asyncio.Event()

    def __bool__(self) -> bool:
        """Whether the client's messages may yet be read again, or its transaction has yet to be ended."""
        return bool(self._open) or self.is_synced

    def start(self, script: Script, observer: Observer, request: bytes) -> None:
        attempt, before, shown, after = Attempt(script, observer, self), script.before, script.shown, script.after
        self._open.append((attempt, len(self._journal)))
        self._journal.append(request)
        data, tags = before.data + shown.data + after.data, before.tags + shown.tags + after.tags
        if script.has_sync and not self.owes_commit:
            self.is_synced = True
            self.session.send_request(data + SYNC, tags + b"S", attempt)
        else:
            self.session.send_request(data, tags, attempt)
            if script.has_sync:
                self.sync()
                self.session.is_in_pipeline = False

    def note_sent(self, data: bytes) -> None:
        """A message of the client's follows an open attempt in its batch."""
        self._journal.append(data)

    def sync(self) -> None:
        """Send the client's Sync."""
        if self.owes_commit:
            self._exchange.start(*command(b"COMMIT")).shows_notices = True
        self.is_synced = True
        self.session.send(SYNC, self)

    def receive(self, tag: int, data: bytes) -> bytes:
        if tag != _READY:
            return data
        if self.owes_commit and not self.failed and self.is_synced:
            if data.endswith(b"E"):  # a statement of the client's has failed
                self._start_recovery()
            else:
                self.owes_commit = False
                self._note_settled()
        return b"" if self.needs_recovery else data

    def note_end(self, attempt: Attempt) -> None:
        if not self.failed:
            self._open.popleft()
            if not self._open:
                self._journal.clear()
                if not self.owes_commit:
                    self._note_settled()
                self._changed.set()

    def note_failure(self, attempt: Attempt) -> None:
        self.failed = attempt
        self._start_recovery()

    def _note_settled(self) -> None:
        self.is_synced = False
        self._changed.set()

    def _start_recovery(self) -> None:
        self.needs_recovery = True
        self._changed.set()
        self._on_failure()

    async def settled(self) -> None:
        """Wait until all have completed, or one has failed."""
        if self._open and not self.is_synced:
            self.session.send(FLUSH)
        while self and not self.needs_recovery:
            self._changed.clear()
            self._exchange.flush()
            await self._changed.wait()

    async def recover(self) -> None:
        """Undo the failure, and have the session read the client's messages again from that request on."""
        session, exchange = self.session, self._exchange
        if not self.is_synced:
            session.send(SYNC, self)
        await exchange.await_ready()
        if not self.failed:
            exchange.start(*command(b"ROLLBACK"))
            session.send(SYNC)
            await exchange.await_ready()
        else:
            if self.failed.has_savepoint and session.status == b"E":
                await roll_back_to_savepoint(exchange)
            session.unread(b"".join(self._journal[self._open[0][1] :]))
        self._open.clear()
        self._journal.clear()
        self.owes_commit &= session.status != b"I"
        self.failed, self.needs_recovery, self.is_synced, session.is_in_pipeline = None, False, False, False


async def roll_back_to_savepoint(exchange: Exchange) -> None:
    exchange.start(*command(b"ROLLBACK TO weproxy"), *command(b"RELEASE weproxy"))
    await exchange.settle(SYNC)


def is_server_logging(fields: Mapping[bytes, bytes]) -> bool:
    """Whether a notice is a copy of the server's log, which any role can ask for with client_min_messages."""
    return fields.get(b"V") == b"LOG" or fields.get(b"F") == b"auto_explain.c"


def _without_own_parameters(data: bytes, first_own: int) -> bytes:
    """A hint is sent before Postgres has checked the role's rights, so no setting may show it to the client.

    Errors can quote parameters in their context, and the server's own logging quotes them or the plan that has them.
    """
    fields = messages.fields(data)
    if is_server_logging(fields):
        return b""
    own = b"$%d = " % first_own
    kept = {code: text.partition(own)[0] for code, text in fields.items() if code != b"P"}
    return messages.notice(data[:1], kept)
