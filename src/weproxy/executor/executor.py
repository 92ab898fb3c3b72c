"""One session's use of the engine: read, bind and hint its statements, and remember the prepared ones."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

from weproxy.errors import StatementError
from weproxy.executor.exchange import Aborted, Exchange, command, trial
from weproxy.executor.reading import LEXICAL_SETTINGS, Reading, codec_of, read
from weproxy.mirror.mirrors import Mirrors
from weproxy.monitoring import reports
from weproxy.monitoring.statistics import Statistics, Tally
from weproxy.operators.backend import Request
from weproxy.operators.bound import Bound, any_volatile, bind_statement
from weproxy.operators.clearance import Obstacle, obstacle_for
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.pgvector.accelerator import Accelerator, Outcome
from weproxy.operators.probing import Arguments
from weproxy.operators.words.binding import Examined
from weproxy.operators.words.hints import Hinter
from weproxy.planner.plans import Plan, left_to_postgres
from weproxy.protocol import messages
from weproxy.protocol.messages import STATEMENT, Parameter, Parse, ProtocolError
from weproxy.settings import Settings
from weproxy.sql.lexer import called_names, quoted, tokenize
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Explain, Statement, Use

# A function may have prepared something else under the name. Behind a pooler, the server knows no such name at all.
_IS_REPLACED = """
    SELECT EXISTS (SELECT FROM pg_catalog.pg_prepared_statements
                   WHERE name = weproxy.decoded($1) AND statement <> weproxy.decoded($2))
"""
_FAILED = left_to_postgres("weproxy failed on it; its log says why")


@dataclass(frozen=True)
class Shared:
    """What the sessions of one process have in common."""

    mirrors: Mirrors
    statistics: Statistics
    gather: reports.Gather
    settings: Callable[[], Settings]  # which a reload may change


@dataclass
class Prepared:
    """A statement of ours, ready to be executed once or many times."""

    reading: Reading
    bound: Bound | None
    types: Sequence[int] | None = None  # of its parameters, as Postgres settled them
    is_from_sql: bool = False
    read_under: Sequence[bytes | None] = ()  # the settings by which Postgres read its constants

    @property
    def statement(self) -> Statement:
        return self.reading.statement

    @property
    def spliced(self) -> Spliced:
        if report := self.reading.report:
            return reports.query_for(report, self.statement)
        return self.bound.spliced if self.bound else Spliced.unchanged(self.statement)


@dataclass(frozen=True)
class Hint:
    deliveries: Sequence[Request] = ()
    plans: Sequence[tuple[str, Plan]] = ()  # each with its function's name
    tally: Tally | None = None
    spliced: Spliced | None = None  # to run in the statement's place, this once


class Executor:
    execution: ExecutionContext

    def __init__(self, exchange: Exchange, shared: Shared, threads: Callable[[], int]) -> None:
        self.prepared: dict[bytes, Prepared] = {}
        self.statistics = shared.statistics
        self._exchange, self._session, self._shared, self._threads = exchange, exchange.session, shared, threads

    @property
    def codec(self) -> str:
        return codec_of(self._session.settings)

    def start_execution(self) -> ExecutionContext:
        self.execution = ExecutionContext(self._exchange, self._threads, self._shared.settings())
        return self.execution

    @contextmanager
    def _only_for_speed(self) -> Iterator[None]:
        """A bug in the block is logged and ends the block. The statement then goes on without what it was to give."""
        try:
            yield
        except (Aborted, StatementError, ProtocolError):
            raise
        except (Exception, asyncio.CancelledError) as fault:  # the latter from awaiting what another task has cancelled
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self.statistics.note_bug("failed to work out a hint, so Postgres does without", fault)

    def _while_binding(self, query: Examined) -> AbstractContextManager[None]:
        """Binding gives a call its meaning, unless the call is written with our schema."""
        return self._only_for_speed() if all(call.is_qualified for call in query.calls) else nullcontext()

    async def read(self, sql: bytes) -> list[Reading]:
        """Empty if Postgres is to get it as it is."""
        with self._only_for_speed():
            return await self._read(sql)
        return []

    async def _read(self, sql: bytes) -> list[Reading]:
        if not self._session.knows_settings and (not sql.isascii() or b"\\" in sql):
            await self._exchange.refresh_settings(LEXICAL_SETTINGS)
        readings = await read(sql, self._session.settings)
        if any(reading.query for reading in readings) and not await self._shared.mirrors.is_installed():
            return [replace(reading, query=None) for reading in readings]
        return readings

    @property
    def has_attached(self) -> bool:
        return bool(self._shared.mirrors.attached)

    def concerns_us(self, reading: Reading) -> bool:
        """Whether it cannot run as it is."""
        return bool(reading.query or reading.report) or self._key(reading.statement) in self.prepared

    def may_accelerate(self, reading: Reading) -> bool:
        tokens = reading.statement.query if reading.measuring else ()
        return not self._shared.mirrors.attached.keys().isdisjoint(token.name for token in tokens)

    async def accelerate(
        self, reading: Reading, given: Sequence[Parameter], typed: Callable[[], Awaitable[Sequence[Parameter]]]
    ) -> Hint:
        """For a statement with pgvector's distances. See `Accelerator.run`."""
        assert reading.measuring
        statement, shared = reading.statement, self._shared
        outcome = Outcome([("search", _FAILED)])
        with self._only_for_speed():
            shadow = shared.settings().shadow
            outcome = await Accelerator(statement, reading.measuring, self.execution, shared.mirrors, shadow).run(
                given, typed
            )
        self.execution.limit(0)
        try:
            if outcome.spliced:
                outcome.spliced.text.encode(self.codec)
        except UnicodeEncodeError:
            outcome = Outcome([("search", left_to_postgres("the client's encoding cannot spell the name of the key"))])
        self.execution.check()
        is_executed = statement.explain is None or statement.explain.analyze
        tally = self._tally_of(statement, outcome.plans, outcome.role) if is_executed and outcome.plans else None
        if tally:
            tally.comparison, tally.note_seconds = outcome.comparison, outcome.note_seconds
        return Hint(outcome.deliveries, outcome.plans, tally, outcome.spliced)

    async def bind(self, reading: Reading, declared: Sequence[int] = ()) -> Prepared:
        statement, query = reading.statement, reading.query
        if query is None:
            return Prepared(reading, None)
        if obstacle := await self.obstacle():
            return Prepared(replace(reading, query=None, obstacle=obstacle.value), None)
        types = statement.arguments if statement.use is Use.PREPARE else [str(oid) for oid in declared]
        bound = None
        with self._while_binding(query):
            bound = await bind_statement(statement, query, self.execution, types, self._shared.settings().take_over)
        self.execution.check()  # after a Parse, the next message has a new execution, which would not know of a cancel
        return Prepared(reading, bound)

    async def obstacle(self) -> Obstacle | None:
        return await obstacle_for(self.execution, self._shared.mirrors.inventory, waits=True)

    async def hint(self, prepared: Prepared, arguments: Arguments = (), stale_name: bytes | None = None) -> Hint:
        """`stale_name` is that of a statement which was bound some time ago, and must be bound again."""
        statement = prepared.statement
        if prepared.reading.measuring:
            return await self.accelerate(prepared.reading, (), _no_parameters) if self.has_attached else Hint()
        if report := prepared.reading.report:
            return Hint([await reports.delivery_of(report, self.execution, self._shared.gather)])
        executed = self.prepared.get(self._key(statement)) if statement.use is Use.EXECUTE else None
        old = executed.bound if executed else prepared.bound if stale_name is not None else None
        if old and (obstacle := await self.obstacle()):
            if old.binding.calls and not all(call.is_qualified for call in old.query.calls):  # by old rules, maybe
                raise StatementError("55000", f"weproxy cannot bind this statement: {obstacle.value}", "")
            return Hint(plans=[("statement", left_to_postgres(obstacle.value))])
        if executed:
            stale_name = self._key(statement)
            prepared, arguments = executed, await self._values(statement, executed)
        elif statement.use is not Use.RUN:
            calls = prepared.bound.binding.calls if prepared.bound else ()
            return Hint(plans=[(call.function.name, left_to_postgres("a view stores it")) for call in calls])
        explain, hint = statement.explain, Hint()
        try:
            if stale_name is None:
                hint = await self._hint(prepared, arguments, explain)
            else:
                hint = await self._hint_again(stale_name, prepared, arguments, explain)
        except Exception:
            if tally := self._tally(prepared, hint):
                tally.finish(False)
            raise
        finally:
            self.execution.limit(0)
        is_executed = explain is None or explain.analyze
        return replace(hint, tally=self._tally(prepared, hint)) if is_executed and hint.plans else hint

    def note_success(self, prepared: Prepared) -> None:
        statement = prepared.statement
        if statement.use is Use.PREPARE and prepared.bound:
            body = replace(prepared.reading, statement=replace(statement, use=Use.RUN))
            self.prepared[self._key(statement)] = Prepared(body, prepared.bound, is_from_sql=True)
        elif statement.use in (Use.PREPARE, Use.DEALLOCATE):
            self.prepared.pop(self._key(statement), None)

    def forget_named(self) -> None:
        for name in [name for name in self.prepared if name]:
            del self.prepared[name]

    async def _hint(self, prepared: Prepared, arguments: Arguments, explain: Explain | None) -> Hint:
        if (bound := prepared.bound) is None:
            obstacle = prepared.reading.obstacle
            return Hint(plans=[("statement", left_to_postgres(obstacle))] if obstacle else ())
        with self._only_for_speed():
            hinter = Hinter(bound, arguments, self.execution, self._shared.mirrors, explain)
            return Hint([*filter(None, [await hinter.run()])], hinter.plans)
        return Hint(plans=[("statement", _FAILED)])

    async def _hint_again(self, name: bytes, prepared: Prepared, arguments: Arguments, explain: Explain | None) -> Hint:
        """If no probe will run, the old binding can do no harm, so binding and hinting share a round trip."""
        old = prepared.bound
        if old and all(call.probes and call.probes.constants for call in old.binding.calls):
            rebinding = asyncio.ensure_future(self._rebind(name, prepared))
            try:
                await asyncio.sleep(0)  # for its query to go out
                hint = await self._hint(prepared, arguments, explain)
            finally:
                await rebinding
            if prepared.bound and (prepared.bound.binding, prepared.bound.session_state) == (
                old.binding,
                old.session_state,
            ):
                return hint
        else:
            await self._rebind(name, prepared)
        return await self._hint(prepared, arguments, explain)

    async def _rebind(self, name: bytes, prepared: Prepared) -> None:
        """Prepare a statement anew if rules, tables, the search path or `take_over` have changed its meaning."""
        if (old := prepared.bound) is None:
            return
        types = old.statement.arguments or [str(oid) for oid in prepared.types or ()]
        new, take_over = old, self._shared.settings().take_over
        with self._while_binding(old.query):
            new = await bind_statement(old.statement, old.query, self.execution, types, take_over, earlier=old)
        if new.spliced.text != old.spliced.text:
            label, sql = name.decode(self.codec), new.spliced.text.encode(self.codec)
            check = Request.of(_IS_REPLACED, label.encode(), old.spliced.text.encode())
            if name and await self.execution.fetch(check) == [[b"\1"]]:
                return
            if prepared.is_from_sql:
                await self._exchange.run(*command(f"DEALLOCATE {quoted(label)}".encode(self.codec)), *command(sql))
            else:
                parse = Parse(name, sql, prepared.types or ())
                # A trial first, so that the old statement stays if the new one has an error.
                replacement = messages.close(STATEMENT, name), bytes(parse)
                await self._exchange.run(*trial(parse), messages.describe(STATEMENT, name), *replacement)
        prepared.bound = new

    def _tally(self, prepared: Prepared, hint: Hint) -> Tally | None:
        if not prepared.bound and not prepared.reading.obstacle:
            return None
        return self._tally_of(
            prepared.statement, hint.plans, prepared.bound.session_state.role if prepared.bound else None
        )

    def _tally_of(self, statement: Statement, plans: Sequence[tuple[str, Plan]], role: str | None) -> Tally | None:
        role = role or self._session.settings.get(b"session_authorization", b"").decode(self.codec, "replace")
        with self._only_for_speed():
            lines = dict.fromkeys(plan.summarize(function) for function, plan in plans)
            searches = [plan.is_accelerated for _, plan in plans if plan.has_search]
            plan, is_accelerated = "\n".join(lines), bool(searches) and all(searches)
            return Tally(self.statistics, role, statement.tokens, self.execution.started, plan, is_accelerated)
        return None

    async def _values(self, execute: Statement, prepared: Prepared) -> list[str]:
        """EXECUTE's arguments as SQL, cast to their declared types. Empty if a probe must not evaluate them."""
        with self._only_for_speed():
            if not await any_volatile(called_names(tokenize(" ".join(execute.arguments))), self.execution):
                casts = [f"::{name}" for name in prepared.statement.arguments] + [""] * len(execute.arguments)
                return [f"({value}){cast}" for value, cast in zip(execute.arguments, casts, strict=False)]
        return []

    def _key(self, statement: Statement) -> bytes:
        return b"\0" if statement.name is None else statement.name.encode(self.codec)  # no name has a NUL


async def _no_parameters() -> Sequence[Parameter]:
    return ()
