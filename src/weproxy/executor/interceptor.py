"""Pick out the client messages with word operations or distances, and hold the client while each is seen through."""

import asyncio
import re
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace

from weproxy.errors import StatementError
from weproxy.executor.abandoning import only_finishes, terminate, writes_nothing
from weproxy.executor.exchange import CLOSE, Aborted, Awaited, Exchange, Hidden, encode, in_place_of
from weproxy.executor.executor import Executor, Hint, Prepared
from weproxy.executor.reading import LEXICAL_SETTINGS, LONGEST_READ, Reading
from weproxy.executor.responses import Commit, ResponseFilter
from weproxy.executor.script import can_be_split, run_script
from weproxy.monitoring.reports import may_ask_for_report
from weproxy.operators.clearance import raising
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.pgvector.searches import may_measure
from weproxy.operators.pgvector.values import UNKNOWN_TYPE
from weproxy.protocol import messages
from weproxy.protocol.framing import HEAD
from weproxy.protocol.messages import FLUSH, HEADER, STATEMENT, SYNC, Bind, Parameter, Parse, ProtocolError, Reader
from weproxy.protocol.session import Filter
from weproxy.sql.functions import may_call
from weproxy.sql.statement import Use

Work = Coroutine[None, None, None]

_QUERY, _PARSE, _BIND, _EXECUTE, _CLOSE, _TERMINATE = b"QPBECX"
_NAMES_A_STATEMENT = re.compile(rb"execute|deallocate")
# Postgres works out such a constant, and those that depend on these settings, once when it prepares a statement.
_NAMES_A_MOMENT = re.compile(rb"'\s*(?:now|today|tomorrow|yesterday)\b", re.IGNORECASE)
_READING_SETTINGS = (b"TimeZone", b"DateStyle", b"IntervalStyle", *LEXICAL_SETTINGS)
_CHANGES_PREPARED = (Use.PREPARE, Use.DEALLOCATE)
_OVERLAP = 64  # of the slices in which a long text is tested; more than any name


class Interceptor(Filter):
    def __init__(self, exchange: Exchange, executor: Executor, spawn: Callable[[Work], None]) -> None:
        """`spawn` runs the work for a held message, and then releases the session."""
        self.execution: ExecutionContext | None = None  # under way
        self._exchange, self._session, self._executor, self._spawn = exchange, exchange.session, executor, spawn
        self._prepared = executor.prepared
        self._just_parsed: Prepared | None = None
        self._portals: dict[bytes, tuple[Prepared, Hint]] = {}  # those of ours that await their first Execute
        self._is_alone = False  # the held message is not in one transaction with earlier ones that await their Sync
        self._search: tuple[Prepared, bytes | None] | None = None  # that it asks for, with its portal if it is a Bind

    @property
    def is_dispensable(self) -> bool:
        """Whether all that remains to be done for the client is a search that writes nothing."""
        has_its_turn = all(isinstance(listener, Hidden) for listener in self._session.listeners)
        if not (self._search and self._is_alone and has_its_turn):
            return False
        prepared, portal = self._search
        return bool(prepared.bound and writes_nothing(prepared.bound)) and only_finishes(self._session.queued, portal)

    def takes(self, tag: int, data: bytes) -> bool:
        """Sees every message, so it must be quick for those that are none of ours."""
        just_parsed, self._just_parsed = self._just_parsed, None
        if tag in (_QUERY, _PARSE):
            self._forget_replaced(tag, data)
            if len(data) > HEAD or self._may_concern_us(data, tag == _PARSE and data[HEADER : HEADER + 1] != b"\0"):
                return self._hold(self._query(data) if tag == _QUERY else self._parse(data, Parse.read(data)), tag)
        elif tag == _BIND and (self._prepared or self._portals):
            if (prepared := self._bound_by(data)) and prepared.reading.measuring:
                means_the_same = prepared.read_under == self._reading_settings
                return (
                    self._executor.has_attached
                    and means_the_same
                    and self._hold(self._bind_search(data, prepared), tag)
                )
            if prepared:
                return self._hold(self._bind(data, prepared, is_fresh=prepared is just_parsed), tag)
        elif tag == _EXECUTE and self._portals and (portal := self._portals.pop(Reader(data).string(), None)):
            return self._execute(data, *portal)
        elif tag == _CLOSE:
            named = self._prepared if data[HEADER : HEADER + 1] == STATEMENT else self._portals
            named.pop(data[HEADER + 1 : -1], None)
        elif tag == _TERMINATE and self._session.awaits_ready:
            return self._hold(terminate(self._exchange), tag)
        return False

    def ignores(self, data: bytes) -> bool:
        return not self._prepared and not self._portals and not self._may_concern_us(data, is_kept=True)

    def needs_whole(self, tag: int, head: bytes) -> bool:
        if tag in (_QUERY, _PARSE):
            self._forget_replaced(tag, head)
            return int.from_bytes(head[1:HEADER]) <= LONGEST_READ
        return tag == _BIND and self._bound_by(head) is not None

    def forget_statements(self) -> None:
        self._executor.forget_named()

    def _forget_replaced(self, tag: int, data: bytes) -> None:
        if self._prepared and (tag == _QUERY or data[HEADER : HEADER + 1] == b"\0"):  # both replace the unnamed one
            self._prepared.pop(b"", None)
        elif self._prepared:
            old = self._prepared.get(name := data[HEADER : data.find(0, HEADER)])
            if old and old.reading.measuring:  # even if the Parse fails, as no other text may ever run in its place
                del self._prepared[name]

    def _bound_by(self, bind: bytes) -> Prepared | None:
        reader = Reader(bind)
        self._portals.pop(reader.string(), None)
        return self._prepared.get(reader.string())

    def _may_concern_us(self, data: bytes, is_kept: bool) -> bool:
        """A statement that `is_kept` may still run after a column has been attached."""
        lower = data.lower()
        if (is_kept or self._executor.has_attached) and may_measure(lower):
            return True
        return may_call(lower) or may_ask_for_report(lower) or bool(self._prepared and _NAMES_A_STATEMENT.search(lower))

    def _hold(self, work: Work, tag: int) -> bool:
        self._session.hold()
        self._is_alone = not self._session.is_in_pipeline
        self.execution = self._executor.start_execution()
        self._spawn(self._see_through(work, tag, self.execution))
        return True

    async def _see_through(self, work: Work, tag: int, execution: ExecutionContext) -> None:
        try:
            if not await self._attempt(work) and tag == _QUERY:
                self._session.send(SYNC)  # its ReadyForQuery stands in for the Query's
        finally:
            execution.limit(0)
            self.execution = self._search = None

    async def _attempt(self, work: Work) -> bool:
        """False if the client has got an error of ours, after which Postgres waits for a Sync."""
        try:
            await work
        except Aborted as aborted:
            return not aborted.is_ours
        except StatementError as error:
            return await self._attempt(self._fail(error.sqlstate, error.message, error.hint))
        except ProtocolError:
            raise
        except Exception as fault:
            self._executor.statistics.note_bug("failed to rewrite a statement", fault)
            return await self._attempt(self._fail("XX000", "weproxy failed on this statement", "Its log says why."))
        return True

    async def _fail(self, *code_message_and_hint: str) -> None:
        await self._exchange.fetch(raising(*code_message_and_hint))

    async def _read(self, sql: bytes) -> list[Reading]:
        for start in range(0, len(sql), HEAD):
            if self._may_concern_us(sql[start : start + HEAD + _OVERLAP], is_kept=True):
                return await self._executor.read(sql)
            await asyncio.sleep(0)  # other clients get their turn
        return []

    async def _query(self, data: bytes) -> None:
        sql = data[HEADER:-1]
        readings = await self._read(sql) if data.find(0, HEADER) == len(data) - 1 else []
        if len(readings) == 1:
            await self._run_alone(readings[0], data)
        elif any(map(self._executor.concerns_us, readings)) or (
            any(map(self._executor.may_accelerate, readings)) and can_be_split(readings)
        ):
            await run_script(
                self._exchange,
                data,
                sql.decode(self._codec),
                readings,
                self._run_in_script,
                self._executor.obstacle,
            )
        else:
            self._session.send(data)

    async def _run_alone(self, reading: Reading, data: bytes) -> None:
        prepared = await self._executor.bind(reading)
        self._search = prepared, None
        hint = await self._executor.hint(prepared)
        shown = self._shown(prepared, hint)
        if not self._executor.concerns_us(reading) and not self._executor.execution.has_fetched:
            return self._session.send(data, shown)
        shown.hides_ready, shown.commit = True, Commit()
        self._deliver(hint)
        self._exchange.send_and_commit(self._as_query(prepared, hint), shown, shown.commit)
        if prepared.statement.use in _CHANGES_PREPARED:
            await self._complete(prepared, shown)
        return None

    async def _run_in_script(self, reading: Reading, hidden_codes: Sequence[bytes]) -> bool:
        is_done = False

        async def run() -> None:
            nonlocal is_done
            self._executor.execution.check()
            self._executor.execution.started = time.monotonic()
            prepared = await self._executor.bind(reading)
            hint = await self._executor.hint(prepared)
            if hint.deliveries:
                await self._exchange.fetch(*hint.deliveries)
            shown = self._shown(prepared, hint)
            shown.hides_ready, shown.hidden_codes = True, hidden_codes
            self._session.send(self._as_query(prepared, hint), shown)
            is_done = await self._complete(prepared, shown)

        if not await self._attempt(run()):
            await self._exchange.settle(SYNC)
        return is_done

    async def _parse(self, data: bytes, parse: Parse) -> None:
        readings = await self._read(parse.sql)
        if len(readings) == 1 and readings[0].measuring and not (parse.name and _NAMES_A_MOMENT.search(parse.sql)):
            return self._parse_search(data, parse.name, Prepared(readings[0], None, read_under=self._reading_settings))
        is_ours = len(readings) == 1 and (readings[0].obstacle or self._executor.concerns_us(readings[0]))
        if not is_ours:
            self._prepared.pop(parse.name, None)
            return self._session.send(data, self._shown(Prepared(readings[0], None)) if len(readings) == 1 else None)
        prepared = await self._executor.bind(readings[0], parse.types)
        if self._executor.execution.has_fetched and not self._session.is_in_pipeline:
            # Postgres takes our queries for the start of a pipeline, and would hold a later Query uncommitted in it.
            await self._exchange.settle(SYNC)
        self._session.send(bytes(replace(parse, sql=prepared.spliced.text.encode(self._codec))), self._shown(prepared))
        prepared.types = (await self._exchange.run(messages.describe(STATEMENT, parse.name))).types
        self._just_parsed = self._prepared[parse.name] = prepared
        return None

    async def _bind(self, data: bytes, prepared: Prepared, is_fresh: bool) -> None:
        """Postgres plans a statement at Bind, so this is the last moment for a hint."""
        bind = Bind.read(data)
        self._search = prepared, bind.portal
        if prepared.types is None:
            prepared.types = (await self._exchange.run(messages.describe(STATEMENT, bind.statement))).types
        if is_fresh and prepared.bound:
            self._executor.execution.limit(prepared.bound.session_state.timeout)
        hint = await self._executor.hint(
            prepared, bind.parameters(prepared.types), None if is_fresh else bind.statement
        )
        self._deliver(hint)
        self._session.send(data, self._shown(prepared))
        self._portals[bind.portal] = prepared, hint

    def _parse_search(self, data: bytes, name: bytes, prepared: Prepared) -> None:
        """It is prepared as it is, as each execution may be left to Postgres."""

        def forget_if_failed(done: asyncio.Future[bool]) -> None:
            if (done.cancelled() or not done.result()) and self._prepared.get(name) is prepared:
                del self._prepared[name]

        self._prepared[name] = prepared
        self._session.send(data, parsing := Awaited())
        parsing.done.add_done_callback(forget_if_failed)

    async def _bind_search(self, data: bytes, prepared: Prepared) -> None:
        bind = Bind.read(data)

        async def typed() -> Sequence[Parameter]:
            """Each time, as it also fails where the Bind would, such as when the result's columns have changed."""
            prepared.types = (await self._exchange.run(messages.describe(STATEMENT, bind.statement))).types
            return bind.parameters(prepared.types)

        hint = await self._executor.accelerate(
            prepared.reading, bind.parameters([UNKNOWN_TYPE] * len(bind.values)), typed
        )
        if self._prepared.get(bind.statement) is not prepared:  # its Parse has failed, and the name is an older one's
            return self._session.send(data)
        self._portals[bind.portal] = prepared, hint
        if not hint.spliced:
            return self._session.send(data)
        preparation, stand_in = in_place_of(bind, hint.spliced.text.encode(self._codec), prepared.types or ())
        self._exchange.start(*encode(*hint.deliveries), *preparation)
        self._session.send(stand_in, self._shown(prepared, Hint(spliced=hint.spliced)))
        self._exchange.start(CLOSE[1])
        return None

    def _deliver(self, hint: Hint) -> None:
        if hint.deliveries:
            self._exchange.start(*encode(*hint.deliveries))

    def _execute(self, data: bytes, prepared: Prepared, hint: Hint) -> bool:
        async def complete() -> None:
            self._session.send(FLUSH)
            await self._complete(prepared, shown)

        self._session.send(data, shown := self._shown(prepared, hint))
        return prepared.statement.use not in _CHANGES_PREPARED or self._hold(complete(), _EXECUTE)

    async def _complete(self, prepared: Prepared, shown: ResponseFilter) -> bool:
        self._exchange.flush()
        if is_done := await shown.done:
            self._executor.note_success(prepared)
        return is_done

    def _shown(self, prepared: Prepared, hint: Hint | None = None) -> ResponseFilter:
        plans = hint.plans if hint and prepared.statement.explain else ()
        lines = [line for function, plan in plans for line in plan.describe(function)]
        lines += [f"  bound: {prepared.bound.shown}"] if lines and prepared.bound and prepared.bound.shown else []
        shown = ResponseFilter(
            prepared.statement,
            (hint and hint.spliced) or prepared.spliced,
            self._codec,
            lines,
            prepared.reading.obstacle,
        )
        if hint and (tally := hint.tally):
            shown.done.add_done_callback(lambda done: tally.finish(not done.cancelled() and done.result()))
        return shown

    def _as_query(self, prepared: Prepared, hint: Hint) -> bytes:
        return messages.query((hint.spliced or prepared.spliced).text.encode(self._codec))

    @property
    def _reading_settings(self) -> list[bytes | None]:
        return [*map(self._session.settings.get, _READING_SETTINGS)]

    @property
    def _codec(self) -> str:
        return self._executor.codec
