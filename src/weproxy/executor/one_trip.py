"""Serve a client's request from the plan cache: search at once, and send Postgres a single batch."""

import time
from collections.abc import Callable, Coroutine, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from weproxy.errors import NotAccelerated, StatementError
from weproxy.executor.attempts import BEGIN, NOTHING, RELEASE, SAVEPOINT, Attempts, Messages, Observer, Script
from weproxy.executor.exchange import NO_SUCH_STATEMENT, Aborted
from weproxy.executor.executor import Executor, Prepared
from weproxy.executor.plan_cache import CachedPlan, CacheEntry
from weproxy.executor.preparing import REQUIRE_SECRECY, Preparation, PreparedStandIns
from weproxy.executor.requests import ClientRequest, end_of, read_request
from weproxy.executor.texts import QueryText
from weproxy.executor.tracker import TransactionState
from weproxy.monitoring.statistics import Summary, Tally, summarize
from weproxy.operators.backend import Request
from weproxy.operators.describing import SERIALIZABLE
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint
from weproxy.operators.operator import Plans, Repeatable, Repetition
from weproxy.protocol import messages
from weproxy.protocol.framing import HEAD
from weproxy.protocol.messages import HEADER, PORTAL, STATEMENT, Bind, Parse, Row
from weproxy.protocol.session import Listener

HeldWork = Coroutine[None, None, None]

_QUERY, _BIND, _ERROR = b"QBE"
_NOT_TRIED_AGAIN = ("57014", "58000")  # a cancel or a timeout, and a model's failure
_PARSE_COMPLETE = messages.message(b"1")
_SHARED_NAMES = "row-level security applies, and behind a pooler another client could replace a named statement"
_CLOSE_UNNAMED = Messages.of(messages.close(STATEMENT, b""))
_AS_A_QUERY = messages.describe(PORTAL, b"") + messages.execute(b"")


@dataclass(slots=True)
class _Execution(Observer):
    """Of one request from one cached plan."""

    owner: "OneTrip"
    request: ClientRequest
    prepared: Prepared | None  # None if the request has the text itself
    entry: CacheEntry
    values: Hashable
    plan: CachedPlan
    transaction: TransactionState
    started: float
    lifted: Sequence[bytes] = ()
    summary: Summary | None = None  # the plan's own is of the first execution, which Postgres may have run alone
    tally: Tally | None = None

    def note_completion(self, is_success: bool) -> None:
        self.entry.successes += 1
        if not is_success:  # Postgres may have skipped the Parse, and the client's own statement may have that name
            self.owner.forget_statements()
        if is_success and self.summary and not self.summary.is_accelerated:
            self.owner.plans.note_time_alone(self.entry, self.values, self.plan, time.monotonic() - self.started)
        if self.tally:
            self.tally.finish(is_success)

    def note_miss(self, cause: str) -> None:
        self.owner.plans.doubt(self.entry)
        if self.tally:
            self.tally.note_miss(cause)

    def note_void(self, sqlstate: bytes | None, is_too_large: bool) -> None:
        self.entry.has_large_results |= is_too_large
        self.owner.note_void(self, sqlstate)


class _Timer(Listener):
    """For a request that goes to Postgres as it is."""

    def __init__(self, execution: _Execution) -> None:
        self._execution, self._is_success = execution, True
        self._due = len(execution.request.tags.removesuffix(b"S"))

    def receive_all(self, data: bytes) -> bytes:
        self._due = 1
        self.finish(True)
        return data

    def receive(self, tag: int, data: bytes) -> bytes:
        self._is_success &= tag != _ERROR
        return data

    def finish(self, is_answered: bool) -> None:
        self._due, execution = self._due - 1, self._execution
        if self._due == 0:
            if is_success := is_answered and self._is_success:
                seconds = time.monotonic() - execution.started
                execution.owner.plans.note_time_alone(execution.entry, execution.values, execution.plan, seconds)
            if execution.tally:
                execution.tally.finish(is_success)


class _NoBackend:
    async def fetch(self, *requests: Request) -> list[Row]:
        raise NotAccelerated("its arguments must be fetched first")


class OneTrip:
    def __init__(
        self, executor: Executor, attempts: Attempts, hold: Callable[[HeldWork, int, ExecutionContext], object]
    ):
        """`hold` keeps the client waiting while the work runs."""
        self.plans = executor.plans
        self._executor, self._session, self._attempts, self._hold = executor, attempts.session, attempts, hold
        self._tracker, self._cache = executor.tracker, executor.shared.plan_cache
        self._context: ExecutionContext | None = None
        self._stand_ins = PreparedStandIns(self._tracker)

    def claim(self, data: bytes, start: int) -> int:
        """Serve the request that starts there, and return its end. 0 if it is to take the checked path."""
        executor, tag, prepared = self._executor, data[start], None
        if tag == _BIND:
            prepared = executor.prepared.get(messages.statement_of(data, start)) if executor.prepared else None
            if not prepared or not prepared.text or prepared.read_under != executor.reading_settings:
                return 0
        elif not self._cache or not executor.may_concern_us(
            data[start : min(end_of(data, start), start + HEAD)], False
        ):
            return 0
        if not (request := read_request(data, start)) or (tag == _QUERY and self._attempts):
            return 0
        if request.parse:
            text = executor.text_of((parse := Parse.read(request.parse)).sql, parse.types)
        else:
            text = prepared.text if prepared else executor.text_of(request.data[HEADER:-1], ())
        transaction = self._tracker.transaction()
        if transaction is TransactionState.IMPLICIT and not self._attempts.owes_commit:
            transaction = transaction if self._tracker.stays_implicit(data, start) else TransactionState.UNKNOWN
        if not text or not self._serve(request, text, prepared, transaction):
            return 0
        if not prepared:
            executor.displace_unnamed(request.parse)
        elif self._cache.is_pooled and request.bind and not request.bind.statement:
            executor.displace_unnamed(prepared.parse)
        return start + len(request.data)

    def _serve(
        self, request: ClientRequest, text: QueryText, prepared: Prepared | None, transaction: TransactionState
    ) -> bool:
        started, executor = time.monotonic(), self._executor
        if not (entry := self._cache.get(executor.key_of(text))):
            return False
        bind = request.bind
        values = executor.filter_values(text, bind.values if bind else ())
        for plan in self.plans.find(entry, values, executor.generation):
            if any(follower.condition != condition for follower, condition in plan.depends_on):
                return False
            execution = _Execution(self, request, prepared, entry, values, plan, transaction, started)
            if (stand_in := plan.stand_in) is None:
                return self._leave_to_postgres(execution)
            if self._tracker.is_serializable:
                return stand_in.repeatable.can_run_as_written and self._leave_to_postgres(execution, SERIALIZABLE)
            if stand_in.has_secrets and self._cache.is_pooled and bind and bind.statement:
                return self._leave_to_postgres(execution, _SHARED_NAMES)
            if stand_in.writes and not bind:
                return False  # a Query's completion must not come before its commit
            if transaction is TransactionState.UNKNOWN or (not bind and self._session.is_in_pipeline):
                return False
            if stand_in.repeatable.asks and (self._attempts or not self._session.is_settled):
                return False
            if prepared and self._could_lose_statement(execution, stand_in.repeatable):
                return False
            if request.has_row_limit and not (request.ends_batch and transaction is TransactionState.NONE):
                return False  # its portal could live on, and the error of a later Execute would quote the hint
            if started > entry.expires or (prepared and prepared.types not in (None, stand_in.client_types)):
                return False
            parameters = bind.parameters(stand_in.client_types) if bind else ()
            if len(parameters) == len(stand_in.client_types) == len(bind.values if bind else ()):
                read, asks = stand_in.read(text, parameters), (repeatable := stand_in.repeatable).asks
                context = executor.context_for_asking(repeatable.can_run_as_written) if asks else self._idle_context()
                if read and (repetition := repeatable.start(read[0], context)):
                    execution.lifted = read[1]
                    if asks:
                        return bool(self._hold(self._finish(execution, repetition), request.tags[0], context))
                    return self._repeat(execution, repetition)
        return False

    def _could_lose_statement(self, execution: _Execution, repeatable: Repeatable) -> bool:
        """A retry or an isolated fetch takes a Sync, on which a pooler takes away the server with the client's Parse.

        Only an unnamed statement is prepared again, and only for a retry.
        """
        if not (self._cache.is_pooled and self._session.is_in_batch and execution.transaction is TransactionState.NONE):
            return False
        bind = execution.request.bind
        return bool(bind and bind.statement) or (repeatable.asks and repeatable.can_run_as_written)

    def forget_statements(self) -> None:
        self._stand_ins.forget()

    def note_void(self, execution: _Execution, sqlstate: bytes | None) -> None:
        if self._attempts.failed is None:  # else it was only skipped after that one
            self.plans.doubt(execution.entry)
            self._executor.statistics.counters["retried_statements"] += 1
        if sqlstate:
            execution.entry.note_failure()
        self._cache.loses_statements |= sqlstate == NO_SUCH_STATEMENT and self._cache.is_pooled
        self.forget_statements()
        if execution.prepared and execution.request.bind and not execution.request.bind.statement:
            self._executor.displace_unnamed(execution.prepared.parse)  # a later Parse, now skipped, may be noted

    def _leave_to_postgres(self, execution: _Execution, reason: str = "") -> bool:
        if self._attempts or self._attempts.owes_commit:
            return False  # its ReadyForQuery would have to be held back
        request, summary = execution.request, execution.plan.summary
        if summary and reason:
            summary = summary._replace(plan=f"search: not accelerated, because {reason}", is_accelerated=False)
        self._start_tally(execution, summary)
        for tag, data in messages.split(request.data):
            self._tracker.note(tag, data)
        self._session.send_request(request.data, request.tags, _Timer(execution))
        return True

    def _repeat(self, execution: _Execution, repetition: Repetition) -> bool:
        """A brief search runs here and now, as a task would take longer than the search."""
        try:
            try:
                awaited = repetition.send(None)
            except StopIteration as done:
                self._send(execution, *done.value)
                return True
        except Exception as fault:
            self._note_decline(execution, fault)
            return False
        assert self._context
        context, self._context = self._context, None
        self._hold(self._finish(execution, _Resumed(repetition, awaited)), execution.request.tags[0], context)
        return True

    async def _finish(self, execution: _Execution, repetition: "Repetition | _Resumed") -> None:
        request = execution.request
        try:
            return self._send(execution, *await repetition)
        except Aborted:  # the client has got the error of a hidden query
            self.plans.doubt(execution.entry)
            self._session.unread(messages.SYNC * request.tags.endswith(b"S"))
            raise
        except Exception as fault:
            if isinstance(fault, StatementError) and fault.sqlstate in _NOT_TRIED_AGAIN:
                await self._attempts.settled()
                if not self._attempts:
                    self._session.unread(messages.SYNC * request.tags.endswith(b"S"))
                    raise
            self._note_decline(execution, fault)
        return self._session.unread(request.data)

    def _note_decline(self, execution: _Execution, fault: Exception) -> None:
        self.plans.doubt(execution.entry)
        if not isinstance(fault, NotAccelerated | StatementError):
            self._executor.statistics.note_bug("failed to run a cached plan", fault)

    def _send(self, execution: _Execution, hints: Sequence[Hint | None], plans: Plans | None) -> None:
        request, bind, transaction = execution.request, execution.request.bind, execution.transaction
        stand_in = execution.plan.stand_in
        assert stand_in
        portal, given = (bind.portal, bind.values) if bind else (b"", ())
        retries = (
            request.ends_batch
            and transaction is not TransactionState.IMPLICIT
            and not self._attempts.owes_commit
            and not (portal or execution.entry.has_large_results or stand_in.writes)
        )
        values = [*given, *execution.lifted, *[hint and hint.message(0, retries) for hint in hints]]
        formats = [*(bind.all_formats if bind else ()), *[0] * len(execution.lifted), *[1] * len(hints)]
        if (summary := execution.plan.summary) and plans is not None:
            summary = summarize(summary.role, summary.text, plans)
        self._start_tally(execution, summary)

        # From here on nothing may fail, as the session's state is changed.
        name, before, after, _ = self._preparation(execution)
        if stand_in.has_secrets:
            before = before.then(REQUIRE_SECRECY)
        opening = self._savepoint(transaction)
        if opening.tags:
            before, after = opening.then(before), after.then(RELEASE)
        binding = bytes(Bind(portal, name, formats, values, bind.result_formats if bind else ()))
        if bind:
            shown = Messages(binding + request.tail, request.tags.strip(b"PS"))
        else:
            before, shown = before.then(Messages(binding, b"B")), Messages(_AS_A_QUERY, b"DE")
        self._tracker.note_search(request, stand_in.writes)
        script = Script(
            before,
            shown,
            after,
            has_sync=request.ends_batch,
            to_savepoint=len(opening.tags),
            follows_others=self._session.is_in_pipeline,
            opening=_PARSE_COMPLETE if request.parse else b"",
            retries=retries,
            writes=stand_in.writes,
            first_own=len(given) + 1,
        )
        self._attempts.start(script, execution, request.data)

    def _start_tally(self, execution: _Execution, summary: Summary | None) -> None:
        execution.summary = summary
        execution.tally = summary and Tally(self._executor.statistics, summary, execution.started, is_cached=True)
        self._executor.last_tally = execution.tally

    def _savepoint(self, transaction: TransactionState) -> Messages:
        if transaction is TransactionState.IMPLICIT and not self._attempts.owes_commit:
            self._attempts.owes_commit = True
            return BEGIN.then(SAVEPOINT)
        return NOTHING if transaction is TransactionState.NONE else SAVEPOINT

    def _preparation(self, execution: _Execution) -> Preparation:
        """The stand-in's, with the checks that the client's own statement would have had."""
        stand_in, prepared, bind = execution.plan.stand_in, execution.prepared, execution.request.bind
        assert stand_in
        # Behind a pooler, a statement has a name only if the client's own has one, so that ours take no further room.
        is_named = not self._cache.is_pooled or bool(bind and bind.statement)
        is_kept = is_named and not self._cache.loses_statements
        preparation = self._stand_ins.prepare(stand_in, is_named, is_kept)
        if prepared is None:
            checks = _CLOSE_UNNAMED
        elif bind and prepared.stand_in_mark is not preparation.mark:
            # This fails where the client's Bind would, as when its columns have changed.
            checks, prepared.stand_in_mark = Messages.of(messages.describe(STATEMENT, bind.statement)), preparation.mark
        elif stand_in.repeatable.can_run_as_written and not stand_in.description.names.searchers:
            return preparation
        else:
            checks = NOTHING
        before = checks.then(self._stand_ins.confirm(stand_in, is_named, is_kept)).then(preparation.before)
        return Preparation(preparation.name, before, preparation.after, preparation.mark)

    def _idle_context(self) -> ExecutionContext:
        """It is used again for as long as no search has to wait."""
        if self._context is None or self._context.settings is not self._executor.shared.settings():
            self._context = self._executor.new_context(_NoBackend())
        return self._context


class _Resumed:
    """Awaits a coroutine that has been started by hand, and waits for `awaited`."""

    def __init__(self, coroutine: Repetition, awaited: Any) -> None:
        self._coroutine, self._awaited = coroutine, awaited

    def __await__(self) -> Generator[Any, None, tuple[Sequence[Hint | None], Plans | None]]:
        awaited = self._awaited
        try:
            while True:
                try:
                    yield awaited
                except BaseException as interruption:
                    awaited = self._coroutine.throw(interruption)
                else:
                    awaited = self._coroutine.send(None)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
