"""Pick out the client messages with word operations or distances, and hold the client while each is seen through.

A request for which there is a cached plan goes to `OneTrip`, and any other message of ours to the `Handlers`.
"""

import asyncio
from collections.abc import Callable

from weproxy.executor.abandoning import only_finishes, terminate, writes_nothing
from weproxy.executor.attempts import Attempt, Attempts, is_server_logging
from weproxy.executor.exchange import Exchange, Hidden
from weproxy.executor.executor import Executor, Prepared
from weproxy.executor.foreign_scans import ForeignScans
from weproxy.executor.handlers import Handlers
from weproxy.executor.one_trip import HeldWork, OneTrip
from weproxy.executor.preparing import PREFIX
from weproxy.executor.reading import LONGEST_READ, may_need_a_look
from weproxy.executor.stand_in import GUARD
from weproxy.executor.tracker import TransactionState
from weproxy.operators.execution import ExecutionContext
from weproxy.protocol import messages
from weproxy.protocol.framing import HEAD
from weproxy.protocol.messages import HEADER, STATEMENT, SYNC, Reader, statement_of
from weproxy.protocol.session import Filter

_QUERY, _PARSE, _BIND, _DESCRIBE, _EXECUTE, _CLOSE, _SYNC, _FLUSH, _TERMINATE = b"QPBDECSHX"
_UNNAMED = STATEMENT + b"\0"
_NOTICES = _MISS, _STALE_GUARD, _STALE_MIRROR = b"WP001", b"WP002", b"WP003"  # the schema's SQLSTATEs for the proxy


class Interceptor(Filter):
    def __init__(self, exchange: Exchange, executor: Executor, spawn: Callable[[HeldWork], None]) -> None:
        """`spawn` runs the work for a held message, and then releases the session."""
        self.execution: ExecutionContext | None = None  # under way
        self._exchange, self._session, self._executor, self._spawn = exchange, exchange.session, executor, spawn
        self._handlers, self._attempts = Handlers(exchange, executor), Attempts(exchange, self._on_failed_attempt)
        self._one_trip = OneTrip(executor, self._attempts, self._hold)
        self._foreign_scans = ForeignScans(exchange.session.settings)
        self._prepared, self._portals, self._tracker = executor.prepared, self._handlers.portals, executor.tracker
        self._is_alone = False  # the held message is not in one transaction with earlier ones that await their Sync

    @property
    def is_dispensable(self) -> bool:
        """Whether all that remains to be done for the client is a search that writes nothing."""
        has_its_turn = all(isinstance(listener, Hidden) for listener in self._session.listeners)
        if not (self._handlers.search and self._is_alone and has_its_turn):
            return False
        prepared, portal = self._handlers.search
        return bool(prepared.bound and writes_nothing(prepared.bound)) and only_finishes(self._session.queued, portal)

    @property
    def may_resend(self) -> bool:
        return bool(self._attempts)

    def ignores(self, data: bytes) -> bool:
        if self._prepared or self._portals or self._executor.plans.is_in_use or self._executor.displaced:
            return False
        if self._executor.prepared_searches or self._foreign_scans or self._executor.has_new_definition:
            return False
        self._tracker.lose_track()
        return not may_need_a_look(data, self._executor.definitions)

    def claims(self, data: bytes, position: int) -> int:
        if self._attempts.is_synced or self._portals or self._foreign_scans:
            return 0
        if not (end := self._one_trip.claim(data, position)):
            return 0
        self._handlers.just_parsed = None
        return end

    def takes(self, tag: int, data: bytes) -> bool:
        """Sees every message, so it must be quick for those that are none of ours."""
        handlers, executor = self._handlers, self._executor
        if self._attempts:
            if self._attempts.is_synced or not self._can_be_read_again(tag, data):
                return self._put_off(data, self._attempts.settled())
            self._attempts.note_sent(data)
        if executor.displaced and self._is_about_unnamed(tag, data):
            parse, executor.displaced = executor.displaced, b""
            return self._put_off(data, handlers.parse(parse, Hidden()))
        if self._foreign_scans and (replacement := self._foreign_scans.replacement(tag, data)):
            return self._put_off(replacement, asyncio.sleep(0))  # a session can unread only during a hold
        self._tracker.note(tag, data)
        just_parsed, handlers.just_parsed = handlers.just_parsed, None
        if tag in (_QUERY, _PARSE):
            self._forget_replaced(tag, data)
            if len(data) > HEAD or executor.may_concern_us(data, tag == _PARSE and data[HEADER : HEADER + 1] != b"\0"):
                if tag == _QUERY:
                    return self._hold(handlers.query(data), tag)
                self._foreign_scans.note_search(data)
                return not self._foreign_scans and self._hold(handlers.parse(data), tag)
        elif tag == _BIND and (self._prepared or self._portals) and (prepared := self._bound_by(data)):
            if not prepared.reading.measuring:
                return self._hold(handlers.bind_call(data, prepared, is_fresh=prepared is just_parsed), tag)
            if executor.has_attached and prepared.read_under == executor.reading_settings:
                return self._hold(handlers.bind_search(data, prepared), tag)
        elif tag == _EXECUTE and self._portals and (portal := self._portals.pop(Reader(data).string(), None)):
            return not (work := handlers.execute(data, *portal)) or self._hold(work, tag)
        elif tag == _CLOSE:
            named = self._prepared if data[HEADER : HEADER + 1] == STATEMENT else self._portals
            named.pop(data[HEADER + 1 : -1], None)
            if data[HEADER:] == _UNNAMED:
                executor.displaced = b""
        elif tag == _SYNC and (self._attempts or self._attempts.owes_commit):
            self._attempts.sync()
            return True
        elif tag == _TERMINATE and self._session.awaits_ready:
            return self._hold(terminate(self._exchange), tag)
        return False

    def needs_whole(self, tag: int, head: bytes) -> bool:
        if self._attempts or self._foreign_scans or (self._executor.displaced and self._is_about_unnamed(tag, head)):
            return True
        if tag in (_QUERY, _PARSE):
            self._forget_replaced(tag, head)
            is_needed = int.from_bytes(head[1:HEADER]) <= LONGEST_READ
        else:
            is_needed = tag == _BIND and self._bound_by(head) is not None
        if not is_needed:
            self._tracker.note(tag, head + b";;;")  # so that a Query counts as several statements
        return is_needed

    def consumes(self, notice: bytes) -> bool:
        fields = messages.fields(notice)
        if (code := fields.get(b"C")) not in _NOTICES:
            # A stand-in's portal outlives its attempt, and may be logged with its hint until the transaction ends.
            return is_server_logging(fields) and GUARD.encode() in notice
        listener, detail = self._session.listener, fields.get(b"D", b"")
        number, cause = int(detail) if detail.isdigit() else 0, fields[b"M"].decode(self._executor.codec, "replace")
        if code == _STALE_GUARD:
            self._one_trip.forget_statements()
        elif code == _STALE_MIRROR:
            self._executor.shared.mirrors.start_catching_up(number, int(fields.get(b"H", 0)))
        elif isinstance(listener, Attempt):
            listener.note_miss(cause)
        elif not isinstance(listener, Hidden):
            self._executor.note_miss(number, cause)
        return True

    def holds_again(self) -> bool:
        return self._attempts.needs_recovery and self._hold(self._attempts.recover(), _FLUSH)

    def forget_statements(self) -> None:
        self._executor.forget_named()
        self._one_trip.forget_statements()

    def _on_failed_attempt(self) -> None:
        if not self._session.is_held:
            self.holds_again()

    def _can_be_read_again(self, tag: int, data: bytes) -> bool:
        """Whether a message can follow an attempt at once: it needs no work of ours, and starts no COPY."""
        if tag == _PARSE:
            is_ours = (name := data[HEADER : data.find(0, HEADER)]) and name in self._prepared
            return len(data) <= HEAD and not is_ours and not self._executor.may_concern_us(data, is_kept=True)
        if self._executor.displaced and self._is_about_unnamed(tag, data):
            return False
        if tag == _BIND:
            is_known = self._tracker.effect_of_bind(data).leaves is not TransactionState.UNKNOWN
            return is_known and statement_of(data) not in self._prepared
        if tag in (_DESCRIBE, _CLOSE):
            return data[HEADER : HEADER + 1] != STATEMENT or data[HEADER + 1 : -1] not in self._prepared
        return tag in (_SYNC, _FLUSH) or (tag == _EXECUTE and not self._portals)

    def _is_about_unnamed(self, tag: int, data: bytes) -> bool:
        return data[HEADER:] == _UNNAMED if tag == _DESCRIBE else tag == _BIND and not statement_of(data)

    def _put_off(self, data: bytes, work: HeldWork) -> bool:
        """Read the message again after the work."""

        async def run(was_in_pipeline: bool) -> None:
            self._session.is_in_pipeline = was_in_pipeline
            self._session.unread(data)
            await work

        return self._hold(run(self._session.is_in_pipeline), _FLUSH)

    def _forget_replaced(self, tag: int, data: bytes) -> None:
        if tag == _PARSE and data.startswith(PREFIX, HEADER):  # it must get no hint that is meant for a stand-in
            self._one_trip.forget_statements()
        if tag == _QUERY or data[HEADER : HEADER + 1] == b"\0":  # both replace the unnamed statement
            self._executor.displace_unnamed(b"")
        elif self._prepared:
            old = self._prepared.get(name := data[HEADER : data.find(0, HEADER)])
            if old and old.reading.measuring:  # even if the Parse fails, as no other text may ever run in its place
                del self._prepared[name]

    def _bound_by(self, bind: bytes) -> Prepared | None:
        reader = Reader(bind)
        self._portals.pop(reader.string(), None)
        return self._prepared.get(reader.string())

    def _hold(self, work: HeldWork, tag: int, execution: ExecutionContext | None = None) -> bool:
        self._session.hold()
        self._is_alone = not (self._session.is_in_pipeline or self._attempts.owes_commit)
        self._executor.execution = self._executor.new_context(self._exchange)
        self.execution = execution or self._executor.execution
        self._spawn(self._see_through(work, tag, self.execution))
        return True

    async def _see_through(self, work: HeldWork, tag: int, execution: ExecutionContext) -> None:
        try:
            if not await self._handlers.report_errors(work) and tag == _QUERY:
                self._session.send(SYNC)  # its ReadyForQuery stands in for the Query's
        finally:
            execution.limit(0)
            self.execution = self._handlers.search = None
