"""The checked path's handling of a held Query, Parse, Bind or Execute: what is sent in its place, and what is shown."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from weproxy.errors import StatementError
from weproxy.executor.exchange import CLOSE, Aborted, Awaited, Exchange, Hidden, encode, in_place_of
from weproxy.executor.executor import Executor, Hinted, Prepared
from weproxy.executor.one_trip import HeldWork
from weproxy.executor.reading import ClientStatement
from weproxy.executor.responses import Commit, ResponseFilter
from weproxy.executor.script import can_be_split, run_script
from weproxy.operators.clearance import raising
from weproxy.operators.values import UNKNOWN_TYPE
from weproxy.protocol import messages
from weproxy.protocol.framing import HEAD
from weproxy.protocol.messages import FLUSH, HEADER, STATEMENT, SYNC, Bind, Parameter, Parse, ProtocolError
from weproxy.sql.lexer import names_a_moment
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Use

_CHANGES_PREPARED = (Use.PREPARE, Use.DEALLOCATE)
_OVERLAP = 64  # of the slices in which a long text is tested; more than any name


class Handlers:
    def __init__(self, exchange: Exchange, executor: Executor) -> None:
        self.portals: dict[bytes, tuple[Prepared, Hinted]] = {}  # those of ours that await their first Execute
        self.just_parsed: Prepared | None = None  # by the client's last message, so that its binding is fresh
        self.search: tuple[Prepared, bytes | None] | None = None  # that the held message runs, with a Bind's portal
        self._exchange, self._session, self._executor = exchange, exchange.session, executor
        self._prepared = executor.prepared

    async def report_errors(self, work: HeldWork) -> bool:
        """False if the client has got an error of ours, after which Postgres waits for a Sync."""
        try:
            await work
        except Aborted as aborted:
            return not aborted.is_ours
        except StatementError as error:
            return await self.report_errors(self._fail(error.sqlstate, error.message, error.hint))
        except ProtocolError:
            raise
        except Exception as fault:
            self._executor.statistics.note_bug("failed to rewrite a statement", fault)
            return await self.report_errors(
                self._fail("XX000", "weproxy failed on this statement", "Its log says why.")
            )
        return True

    async def _fail(self, *code_message_and_hint: str) -> None:
        await self._exchange.fetch(raising(*code_message_and_hint))

    async def _read(self, sql: bytes) -> list[ClientStatement]:
        for start in range(0, len(sql), HEAD):
            if self._executor.may_concern_us(sql[start : start + HEAD + _OVERLAP], is_kept=True):
                return await self._executor.read(sql)
            await asyncio.sleep(0)  # other clients get their turn
        return []

    async def query(self, data: bytes) -> None:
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

    async def _run_alone(self, reading: ClientStatement, data: bytes) -> None:
        prepared = await self._executor.bind(reading)
        self.search, prepared.text = (prepared, None), self._executor.text_of(data[HEADER:-1], ())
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

    async def _run_in_script(self, reading: ClientStatement, hidden_codes: Sequence[bytes]) -> bool:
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

        if not await self.report_errors(run()):
            await self._exchange.settle(SYNC)
        return is_done

    async def parse(self, data: bytes, hidden: Hidden | None = None) -> None:
        """With `hidden`, the client has had its ParseComplete already."""
        readings = await self._read((parse := Parse.read(data)).sql)
        reading, text = readings[0] if len(readings) == 1 else None, self._executor.text_of(parse.sql, parse.types)
        if reading and reading.measuring and not (parse.name and names_a_moment(reading.statement.query)):
            prepared = Prepared(reading, None, read_under=self._executor.reading_settings, text=text, parse=data)
            return self._parse_search(data, parse.name, prepared, hidden or Awaited())
        if not reading or not (reading.obstacle or self._executor.concerns_us(reading)):
            self._prepared.pop(parse.name, None)
            return self._session.send(data, hidden or (self._shown(Prepared(reading, None)) if reading else None))
        prepared = await self._executor.bind(reading, parse.types)
        prepared.read_under, prepared.text, prepared.parse = self._executor.reading_settings, text, data
        if self._executor.execution.has_fetched and not self._session.is_in_pipeline:
            # Postgres takes our queries for the start of a pipeline, and would hold a later Query uncommitted in it.
            await self._exchange.settle(SYNC)
        bound = replace(parse, sql=prepared.spliced.text.encode(self._codec))
        self._session.send(bytes(bound), hidden or self._shown(prepared))
        prepared.types = (await self._exchange.run(messages.describe(STATEMENT, parse.name))).types
        self.just_parsed = self._prepared[parse.name] = prepared
        return None

    async def bind_call(self, data: bytes, prepared: Prepared, is_fresh: bool) -> None:
        """Postgres plans a statement at Bind, so this is the last moment for a hint."""
        bind = Bind.read(data)
        self.search = prepared, bind.portal
        if prepared.types is None:
            prepared.types = (await self._exchange.run(messages.describe(STATEMENT, bind.statement))).types
        if is_fresh and prepared.bound:
            self._executor.execution.limit(prepared.bound.description.session.timeout)
        hint = await self._executor.hint(
            prepared, bind.parameters(prepared.types), None if is_fresh else bind.statement
        )
        self.portals[bind.portal] = prepared, hint
        if hint.spliced:
            return self._bind_in_place(bind, prepared, hint, hint.spliced)
        self._deliver(hint)
        return self._session.send(data, self._shown(prepared))

    def _parse_search(self, data: bytes, name: bytes, prepared: Prepared, parsing: Awaited) -> None:
        """A pgvector search is prepared as the client wrote it, as each execution may be left to Postgres."""

        def forget_if_failed(done: asyncio.Future[bool]) -> None:
            if (done.cancelled() or not done.result()) and self._prepared.get(name) is prepared:
                del self._prepared[name]

        self._prepared[name] = prepared
        self._session.send(data, parsing)
        parsing.done.add_done_callback(forget_if_failed)

    async def bind_search(self, data: bytes, prepared: Prepared) -> None:
        bind = Bind.read(data)

        async def typed() -> Sequence[Parameter]:
            """Each time, as it also fails where the Bind would, such as when the result's columns have changed."""
            prepared.types = (await self._exchange.run(messages.describe(STATEMENT, bind.statement))).types
            return bind.parameters(prepared.types)

        hint = await self._executor.hint(prepared, bind.parameters([UNKNOWN_TYPE] * len(bind.values)), typed=typed)
        if self._prepared.get(bind.statement) is not prepared:  # its Parse has failed, and the name is an older one's
            return self._session.send(data)
        self.portals[bind.portal] = prepared, hint
        return self._bind_in_place(bind, prepared, hint, hint.spliced) if hint.spliced else self._session.send(data)

    def _bind_in_place(self, bind: Bind, prepared: Prepared, hint: Hinted, spliced: Spliced) -> None:
        sql, tickets = spliced.text.encode(self._codec), [*map(Parameter.of, hint.tickets)]
        preparation, binding = in_place_of(bind, sql, prepared.types or (), tickets)
        self._exchange.start(*encode(*hint.deliveries), *preparation)
        self._session.send(binding, self._shown(prepared, Hinted(spliced=hint.spliced)))
        self._exchange.start(CLOSE[1])
        if not bind.statement:
            self._executor.displace_unnamed(prepared.parse)

    def _deliver(self, hint: Hinted) -> None:
        if hint.deliveries:
            self._exchange.start(*encode(*hint.deliveries))

    def execute(self, data: bytes, prepared: Prepared, hint: Hinted) -> HeldWork | None:
        """Returns the work for which the client must be held, if there is any."""

        async def complete() -> None:
            self._session.send(FLUSH)
            await self._complete(prepared, shown)

        self._session.send(data, shown := self._shown(prepared, hint))
        return complete() if prepared.statement.use in _CHANGES_PREPARED else None

    async def _complete(self, prepared: Prepared, shown: ResponseFilter) -> bool:
        self._exchange.flush()
        if is_done := await shown.done:
            self._executor.note_success(prepared)
        return is_done

    def _shown(self, prepared: Prepared, hint: Hinted | None = None) -> ResponseFilter:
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

    def _as_query(self, prepared: Prepared, hint: Hinted) -> bytes:
        return messages.query((hint.spliced or prepared.spliced).text.encode(self._codec))

    @property
    def _codec(self) -> str:
        return self._executor.codec
