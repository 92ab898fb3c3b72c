"""The checked path: read, bind and hint a session's statement with Postgres's help, and cache the plan."""

import asyncio
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from weproxy.errors import NotAccelerated, StatementError
from weproxy.executor.caching import Original, plan_to_cache
from weproxy.executor.exchange import Aborted, Exchange, command, trial
from weproxy.executor.isolated import IsolatedBackend
from weproxy.executor.plan_cache import PlanCache, SessionPlans
from weproxy.executor.reading import LEXICAL_SETTINGS, ClientStatement, codec_of, may_be_ours, read
from weproxy.executor.sql_prepared import PreparedSearches
from weproxy.executor.texts import QueryText, split_text
from weproxy.executor.tracker import Tracker
from weproxy.metric import may_measure
from weproxy.mirror.definitions import Definitions
from weproxy.mirror.mirrors import Mirrors
from weproxy.monitoring import reports
from weproxy.monitoring.statistics import Statistics, Tally, summarize, without_constants
from weproxy.operators.backend import Backend, Request
from weproxy.operators.clearance import Obstacle, obstacle_for
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import SETTINGS, left_hint
from weproxy.operators.mixed import with_inlined_calls, with_searches
from weproxy.operators.operator import Outcome, Plans
from weproxy.operators.pgvector.operator import TopKOperator, Typed
from weproxy.operators.probing import Arguments
from weproxy.operators.values import Values, short_values
from weproxy.operators.words.operator import WordOperator
from weproxy.operators.words.repeating import repeatable
from weproxy.operators.words.statement import BoundStatement, any_volatile, bind_statement
from weproxy.protocol import messages
from weproxy.protocol.messages import STATEMENT, Parameter, Parse, ProtocolError, Row
from weproxy.settings import Settings
from weproxy.sql.functions import may_call
from weproxy.sql.lexer import called_names, quoted, tokenize
from weproxy.sql.query import ParsedQuery
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement, Use

# Postgres reads a statement's names and constants by these, once, when it prepares it.
READING_SETTINGS = (b"TimeZone", b"DateStyle", b"IntervalStyle", *LEXICAL_SETTINGS)

_CACHE_SETTINGS = (b"session_authorization", b"search_path", *READING_SETTINGS)  # Postgres 18 reports search_path
# A function may have prepared something else under the name. Behind a pooler, the server knows no such name at all.
_IS_REPLACED = """
    SELECT EXISTS (SELECT FROM pg_catalog.pg_prepared_statements
                   WHERE name = weproxy.decoded($1) AND statement <> weproxy.decoded($2))
"""
_NAMES_A_STATEMENT = re.compile(rb"execute|deallocate")
_FAILED = NotAccelerated("weproxy failed on it; its log says why")


@dataclass(frozen=True)
class Shared:
    """What the sessions of one process have in common."""

    mirrors: Mirrors
    statistics: Statistics
    gather: reports.Gather
    settings: Callable[[], Settings]  # which a reload may change
    plan_cache: PlanCache = field(default_factory=PlanCache)


@dataclass
class Prepared:
    """A statement of ours, ready to be executed once or many times."""

    reading: ClientStatement
    bound: BoundStatement | None
    types: Sequence[int] | None = None  # of its parameters, as Postgres settled them
    is_from_sql: bool = False
    read_under: Sequence[bytes | None] = ()  # the READING_SETTINGS at its Parse
    text: QueryText | None = None  # None if the plan cache does not take it
    parse: bytes = b""  # the client's message
    stand_in_mark: object = None  # of the stand-in that last ran in its place

    @property
    def statement(self) -> Statement:
        return self.reading.statement

    @property
    def spliced(self) -> Spliced:
        if report := self.reading.report:
            return reports.query_for(report, self.statement)
        return self.bound.spliced if self.bound else Spliced.unchanged(self.statement)


@dataclass(frozen=True)
class Hinted:
    """How to send one execution."""

    deliveries: Sequence[Request] = ()  # to go before the statement
    plans: Plans = ()
    tally: Tally | None = None
    spliced: Spliced | None = None  # to run in the statement's place, this once
    tickets: Sequence[int] = ()  # that this takes as further parameters


class Executor:
    execution: ExecutionContext

    def __init__(self, exchange: Exchange, shared: Shared, thread_count: Callable[[], int]) -> None:
        self.prepared: dict[bytes, Prepared] = {}
        self.displaced = b""  # the Parse of the client's unnamed statement, while Postgres does not have that
        self.shared, self.statistics = shared, shared.statistics
        self.tracker = Tracker(exchange.session)
        self.plans = SessionPlans(shared.plan_cache, self.tracker)
        self.has_new_definition = False  # a view or a function, whose calls may fail unless the proxy knows of it
        self.last_tally: Tally | None = None  # for SHOW weproxy.last_plan
        self._exchange, self._session, self._thread_count = exchange, exchange.session, thread_count
        self.prepared_searches = PreparedSearches()
        self._tallies: dict[int, Tally] = {}  # by the setting that has their hint

    @property
    def codec(self) -> str:
        return codec_of(self._session.settings)

    @property
    def has_attached(self) -> bool:
        return bool(self.shared.mirrors.attached or self.definitions.searchers)

    @property
    def definitions(self) -> Definitions:
        return self.shared.mirrors.inventory.definitions

    @property
    def generation(self) -> object:
        """Cached plans are made anew when this changes."""
        return self.shared.mirrors.generation, id(self.shared.settings())

    @property
    def reading_settings(self) -> list[bytes | None]:
        return [*map(self._session.settings.get, READING_SETTINGS)]

    def may_concern_us(self, data: bytes, is_kept: bool) -> bool:
        """A statement that `is_kept` may still run after a column has been attached."""
        lower = data.lower()
        if (is_kept or self.has_attached) and may_measure(lower):
            return True
        if self.has_new_definition or self.definitions.may_name_a_searcher(lower):
            return True
        return may_be_ours(lower) or bool(
            (self.prepared or self.prepared_searches) and _NAMES_A_STATEMENT.search(lower)
        )

    def displace_unnamed(self, parse: bytes) -> None:
        """Postgres does not have the client's unnamed statement. The Parse, if any, restores it when it is needed."""
        self.prepared.pop(b"", None)
        self.displaced = parse

    def text_of(self, sql: bytes, types: Sequence[int]) -> QueryText | None:
        has_escapes = self._session.settings.get(b"standard_conforming_strings") == b"off"
        return split_text(sql, tuple(types), self.codec, has_escapes)

    def key_of(self, text: QueryText) -> Hashable:
        return text.pieces, text.types, *map(self._session.settings.get, _CACHE_SETTINGS)

    def filter_values(self, text: QueryText, parameters: Row) -> Hashable:
        return text.filter_values, short_values(parameters)

    def new_context(self, backend: Backend) -> ExecutionContext:
        return ExecutionContext(backend, self._thread_count, self.shared.settings(), self.generation)

    def context_for_asking(self, is_optional: bool) -> ExecutionContext:
        """For a cached plan that needs a hidden query. `is_optional`: the statement can do without our schema."""
        context = self.new_context(IsolatedBackend(self._exchange) if is_optional else self._exchange)
        context.is_cached = True
        return context

    async def read(self, sql: bytes) -> list[ClientStatement]:
        """Empty if Postgres is to get it as it is."""
        with self._only_for_speed():
            if not self._session.is_settled and (not sql.isascii() or b"\\" in sql):
                await self._exchange.refresh_settings(LEXICAL_SETTINGS)
            if self.has_new_definition and self._session.is_settled and self._session.status == b"I":
                await self.shared.mirrors.refresh()
                self.has_new_definition = False
            readings = await read(sql, self._session.settings, self.definitions.searcher_names)
            if any(one.statement.tokens[0].text == "create" for one in readings):
                self.has_new_definition |= may_call(sql.lower())
            if any(reading.query for reading in readings) and not await self.shared.mirrors.is_installed():
                return [replace(reading, query=None) for reading in readings]
            return [self.prepared_searches.read(reading, self.reading_settings) for reading in readings]
        return []

    def concerns_us(self, reading: ClientStatement) -> bool:
        """Whether it cannot run as it is."""
        return bool(reading.query or reading.report) or self._name_in(reading.statement) in self.prepared

    def may_accelerate(self, reading: ClientStatement) -> bool:
        if reading.measuring and reading.statement.use is Use.EXECUTE:
            return True
        tokens = reading.statement.query if reading.measuring else ()
        return self.shared.mirrors.inventory.may_reach_a_column({token.name for token in tokens})

    async def obstacle(self) -> Obstacle | None:
        return await obstacle_for(self.execution, self.shared.mirrors.inventory, waits=True)

    async def bind(self, reading: ClientStatement, declared: Sequence[int] = ()) -> Prepared:
        statement, query = reading.statement, reading.query
        if query is None:
            return Prepared(reading, None)
        if obstacle := await self.obstacle():
            return Prepared(replace(reading, query=None, obstacle=obstacle.value), None)
        bound = None
        with self._while_binding(query):
            types = statement.arguments if statement.use is Use.PREPARE else declared
            bound = await bind_statement(statement, query, self.execution, types)
        self.execution.check()  # after a Parse, the next message has a new execution, which would not know of a cancel
        return Prepared(reading, bound)

    async def hint(
        self,
        prepared: Prepared,
        parameters: Sequence[Parameter] = (),
        stale_name: bytes | None = None,
        typed: Typed | None = None,
    ) -> Hinted:
        """`stale_name` is that of a statement which was bound some time ago, and must be bound again.

        A pgvector search that comes by Bind has `typed`, as the types of its `parameters` are not known yet.
        """
        statement = prepared.statement
        if report := prepared.reading.report:
            return Hinted([await reports.delivery_of(report, self.execution, self.shared.gather, self.last_tally)])
        values, outcome, self.last_tally = Values(statement.query, parameters, self.codec), Outcome(), None
        try:
            if not prepared.reading.measuring:
                prepared, outcome = await self._run_calls(prepared, values, stale_name)
            elif self.has_attached:
                outcome = await self._run_searches(prepared, values, typed)
                if not outcome.rewrite:
                    self.prepared_searches.note_left_alone(statement)
            self.execution.check()
        except Exception:
            if tally := self._tally(prepared, Outcome(), always=bool(prepared.bound)):
                tally.finish(False)
            raise
        finally:
            self.execution.limit(0)
        hinted = Hinted()
        with self._only_for_speed():
            hinted = self._hinted(prepared, outcome, len(parameters) if typed else None)
        is_executed = statement.use in (Use.RUN, Use.EXECUTE) and (not statement.explain or statement.explain.analyze)
        tally = self.last_tally = self._tally(prepared, replace(outcome, plans=hinted.plans)) if is_executed else None
        self._tallies |= {ticket % SETTINGS: tally for ticket in (*outcome.hints, *outcome.delivered) if tally}
        if prepared.text and statement.is_plain_query:
            with self._only_for_speed():
                await self._cache(prepared, prepared.text, values, outcome, tally)
        return replace(hinted, tally=tally)

    def note_miss(self, ticket: int, cause: str) -> None:
        if tally := self._tallies.get(ticket % SETTINGS):
            tally.note_miss(cause)

    def note_success(self, prepared: Prepared) -> None:
        statement = prepared.statement
        if statement.use is Use.PREPARE and prepared.bound:
            body = replace(prepared.reading, statement=replace(statement, use=Use.RUN))
            self.prepared[self._name_in(statement)] = Prepared(body, prepared.bound, is_from_sql=True)
        elif statement.use in (Use.PREPARE, Use.DEALLOCATE):
            self.prepared.pop(self._name_in(statement), None)

    def forget_named(self) -> None:
        for name in [name for name in self.prepared if name]:
            del self.prepared[name]

    async def _run_searches(self, prepared: Prepared, values: Values, typed: Typed | None) -> Outcome:
        async def as_given() -> Sequence[Parameter]:
            return values.parameters

        shape = prepared.reading.measuring or ()
        with self._only_for_speed():
            mirrors = self.shared.mirrors
            operator = TopKOperator(prepared.statement, shape, values, typed or as_given, self.execution, mirrors)
            outcome = await operator.run()
            return await with_inlined_calls(outcome, operator.values, self.execution, mirrors)
        return Outcome.declined("search", _FAILED)

    async def _run_calls(
        self, prepared: Prepared, values: Values, stale_name: bytes | None
    ) -> tuple[Prepared, Outcome]:
        """Returns the statement that runs, which for an EXECUTE is another."""
        statement, mirrors = prepared.statement, self.shared.mirrors
        arguments: Arguments = values.parameters
        executed = self.prepared.get(self._name_in(statement)) if statement.use is Use.EXECUTE else None
        old = executed.bound if executed else prepared.bound if stale_name is not None else None
        if old and (obstacle := await self.obstacle()):
            if old.binding.calls and not all(call.is_qualified for call in old.query.calls):  # by old rules, maybe
                raise StatementError("55000", f"weproxy cannot bind this statement: {obstacle.value}", "")
            return prepared, Outcome.declined("statement", NotAccelerated(obstacle.value))
        if executed:
            stale_name, values = (
                self._name_in(statement),
                values._replace(tokens=executed.statement.query, parameters=()),
            )
            prepared, arguments = executed, await self._arguments(statement, executed)
        elif statement.use is not Use.RUN:
            calls, decline = prepared.bound.binding.calls if prepared.bound else (), NotAccelerated("a view stores it")
            return prepared, Outcome(
                [plan for call in calls for plan in Outcome.declined(call.function.name, decline).plans]
            )
        if stale_name is not None:
            await self._rebind(stale_name, prepared)
        if (bound := prepared.bound) is None:
            reason = prepared.reading.obstacle
            return prepared, Outcome.declined("statement", NotAccelerated(reason)) if reason else Outcome()
        with self._only_for_speed():
            operator = WordOperator(bound, values, self.execution, mirrors, statement.explain)
            hint = await operator.run(arguments)
            hints = {bound.ticket: hint} if hint and bound.ticket is not None else {}
            again = await repeatable(bound, operator, hint, self.execution, mirrors) if prepared.text else None
            outcome = Outcome(operator.plans, hints, None, bound.description, again)
            if not executed:
                outcome = await with_searches(bound, outcome, values, self.execution, mirrors)
            return prepared, outcome
        return prepared, Outcome.declined("statement", _FAILED)

    def _hinted(self, prepared: Prepared, outcome: Outcome, parameters: int | None) -> Hinted:
        """After so many `parameters` come the tickets, so that a pooler sees the same text each time."""
        deliveries, statement = [hint.delivery(ticket) for ticket, hint in outcome.hints.items()], prepared.statement
        if not outcome.rewrite:
            return Hinted(deliveries, outcome.plans)
        tickets = (
            [] if parameters is None or outcome.hints_are_bound or not statement.is_plain_query else [*outcome.hints]
        )
        written = [f"${(parameters or 0) + number}" for number in range(1, len(tickets) + 1)] or outcome.hints
        statement, earlier = (found.statement, found.spliced) if (found := outcome.expansion) else (statement, None)
        spliced = outcome.rewrite([*map(left_hint, written)], statement.query).on_text(statement)
        spliced = replace(spliced, earlier=earlier)
        try:
            spliced.text.encode(self.codec)
        except UnicodeEncodeError:
            decline = NotAccelerated("the client's encoding cannot spell a name that it needs")
            return Hinted(plans=Outcome.declined("search", decline).plans)
        return Hinted(deliveries, outcome.plans, None, spliced, tickets)

    async def _cache(
        self, prepared: Prepared, text: QueryText, values: Values, outcome: Outcome, tally: Tally | None
    ) -> None:
        entry = self.plans.entry_for(self.key_of(text), text, self.execution.generation)
        if described := outcome.description:
            self.shared.plan_cache.is_pooled = not self._session.key.startswith(described.backend_pid)
        original = Original(prepared.reading, text, prepared.spliced.text, prepared.types or (), self.codec)
        plan, scope = await plan_to_cache(original, outcome, tally.summary if tally else None, entry, self._exchange)
        self.plans.store(entry, self.filter_values(text, [one.value for one in values.parameters]), plan, scope)

    async def _rebind(self, name: bytes, prepared: Prepared) -> None:
        """Prepare a statement anew if rules, tables, the search path or `take_over` have changed its meaning."""
        if (old := prepared.bound) is None:
            return
        new = old
        with self._while_binding(old.query):
            types = old.statement.arguments or prepared.types or ()
            new = await bind_statement(old.statement, old.query, self.execution, types, earlier=old)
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

    def _tally(self, prepared: Prepared, outcome: Outcome, always: bool = False) -> Tally | None:
        if not outcome.plans and not always:
            return None
        described = outcome.description or (prepared.bound and prepared.bound.description)
        login = self._session.settings.get(b"session_authorization", b"").decode(self.codec, "replace")
        with self._only_for_speed():
            text = without_constants(prepared.statement.tokens)
            summary = summarize(described.session.role if described else login, text, outcome.plans)
            return Tally(self.statistics, summary, self.execution.started, outcome.comparison)
        return None

    async def _arguments(self, execute: Statement, prepared: Prepared) -> list[str]:
        """EXECUTE's arguments as SQL, cast to their declared types. Empty if a probe must not evaluate them."""
        with self._only_for_speed():
            if not await any_volatile(called_names(tokenize(" ".join(execute.arguments))), self.execution):
                casts = [f"::{name}" for name in prepared.statement.arguments] + [""] * len(execute.arguments)
                return [f"({value}){cast}" for value, cast in zip(execute.arguments, casts, strict=False)]
        return []

    def _name_in(self, statement: Statement) -> bytes:
        return b"\0" if statement.name is None else statement.name.encode(self.codec)  # no name has a NUL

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

    def _while_binding(self, query: ParsedQuery) -> AbstractContextManager[None]:
        """Binding gives a call its meaning, unless the call is written with our schema."""
        return self._only_for_speed() if all(call.is_qualified for call in query.calls) else nullcontext()
