"""Work out a bound statement's hint: find its calls' arguments, plan, and search."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import orjson

from weproxy.errors import NotAccelerated, Scope
from weproxy.index.threads import CORES
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint
from weproxy.operators.operator import Plans
from weproxy.operators.probing import Arguments
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.values import Values
from weproxy.operators.words import nearest
from weproxy.operators.words.answers import NO_VECTOR, QueryTerms, SearchSet, Term, WordSearch, compare
from weproxy.operators.words.arguments import Batch, Probed, probe, read_constants, read_contexts, read_narrowed
from weproxy.operators.words.binding import BoundCall
from weproxy.operators.words.join_planning import JoinPlanner
from weproxy.operators.words.min_similarity import least_similarity
from weproxy.operators.words.planning import CallRecord, Run, choose_path, require_index, task_of
from weproxy.operators.words.readers import Reader, Readers
from weproxy.operators.words.statement import BoundStatement
from weproxy.operators.words.terms import Terms
from weproxy.planner import plans
from weproxy.planner.plans import Plan, left_to_postgres
from weproxy.sql.functions import Operation
from weproxy.sql.statement import Explain

Texts = tuple[str, ...]

_SHOWN_AS = {"nearest_rows": "stored values", "similar_pairs": "join by cosine_similarity"}
_NARROWED = Plan(True, "only for the rows that the search of the stored values leaves")
_EMBEDDED = Plan(False, "the proxy supplies the model's vectors; this call has no search", has_search=False)
_COMPUTED = Plan(False, "Postgres computes it; this call has no search", has_search=False)
_SMALL_PORTION, _PORTION = 128, 1024  # queries


class WordOperator:
    """For one execution of one statement."""

    terms_type = Terms

    def __init__(
        self,
        bound: BoundStatement,
        values: Values,
        execution: ExecutionContext,
        mirrors: Mirrors,
        explain: Explain | None = None,
    ) -> None:
        self.contexts: set[str] = set()  # of the values that were matched
        self._explain, self._is_executed = explain, explain is None or explain.analyze
        self._bound, self._values, self._execution, self._mirrors = bound, values, execution, mirrors
        self._session = bound.description.session
        self.readers = Readers(self._session, execution, mirrors, self.terms_type)
        self._joins = JoinPlanner(self.readers, self._session, values, execution)
        self._narrowed = set[tuple[str, ...]]()  # queries, each after its context and that of the column
        self._plans: dict[BoundCall, Plan] = {}
        self._records: dict[BoundCall, CallRecord] = defaultdict(CallRecord)
        self._payload: dict[str, Any] = {}
        self._hinted_rows = 0
        self._searches: deque[asyncio.Future[None]] = deque()

    @property
    def plans(self) -> Plans:
        plans = ((call.function.name, self._plan_of(call)) for call in self._bound.binding.calls)
        return [(_SHOWN_AS.get(name, name), plan) for name, plan in plans]

    @property
    def snapshots(self) -> list[MirrorSnapshot]:
        return self.readers.snapshots

    async def run(self, arguments: Arguments) -> Hint | None:
        """Its probes get the `arguments`. A statement that is only explained needs plans, but no answers."""
        calls = sorted(self._bound.binding.calls, key=lambda call: call.stage)
        try:
            for stage, some in groupby(calls, key=lambda call: call.stage):
                self._plans |= {
                    call: _NARROWED for call in calls if read_narrowed(call, self._values) in self._narrowed
                }
                if not (waiting := [call for call in some if call not in self._plans]):
                    continue
                if stage and (hint := self._hint()):  # these calls' probes contain the earlier calls
                    await self._execution.fetch(hint.delivery(self._bound.ticket or 0))
                for call in waiting:
                    try:
                        needs_answers = self._is_executed or stage < calls[-1].stage
                        self._plans[call] = await self._plan_call(call, arguments, needs_answers)
                    except NotAccelerated as decline:
                        self._plans[call] = left_to_postgres(decline)
                await self._finish_searches()
        finally:
            for search in self._searches:  # something failed beside it
                self._execution.threads.cancelled.set()
                search.cancel()
        self._execution.check()
        return self._hint()

    async def _arguments_of(self, call: BoundCall, arguments: Arguments) -> Probed:
        return read_constants(call, self._values) or await probe(call, self._values.tokens, arguments, self._execution)

    async def _plan_call(self, call: BoundCall, arguments: Arguments, needs_answers: bool) -> Plan:
        if (operation := call.function.operation) is Operation.JOIN:
            is_sole = sum(other.function is call.function for other in self._bound.binding.calls) == 1
            self.readers.is_whole &= bool(not call.may_use_model or (call.probes and call.probes.is_exhaustive))
            return await self._joins.plan(call, arguments, is_sole, needs_answers)
        probed = await self._supply(call, arguments, needs_answers) if self._needs_model(call) else None
        if operation is None:
            return _EMBEDDED if probed else _COMPUTED
        if call.probes is None:
            raise NotAccelerated(call.reason)
        self._session.require_hints()
        probed = probed or await self._arguments_of(call, arguments)
        total = sum(map(len, probed.batches.values()))
        if total == 0:
            raise NotAccelerated("no row has a value to search for")
        if operation is Operation.NEAREST_ROWS:
            return await self._plan_nearest(call, probed, needs_answers)
        if operation is Operation.SIMILARITY and not needs_answers:
            return plans.accelerated(plans.Work(False, probed.is_complete, total), ())
        if total == 1 and call.probes.runs_once and self._is_small_set(*probed.batches):
            raise NotAccelerated("Postgres is faster, as it searches a small set once", Scope.VALUES)
        work, rows_before = plans.Work(operation is not Operation.SIMILARITY, probed.is_complete), self._hinted_rows
        size = _PORTION if total > _SMALL_PORTION and self._has_all_cores else _SMALL_PORTION
        search_set = None
        for batch, texts, is_first in _portions(probed.batches, size):
            # Portions overlap, so that no core idles, unless the last core is to be left to other clients.
            if self._searches:
                await self._finish_searches(but=int(self._has_all_cores))
            readers, count = self.readers.of(batch.contexts, total), len(probed.batches[batch])
            terms = await self._match(batch, texts, readers)
            if is_first and work.is_search:
                search_set = await self.readers.search_set(readers[-1], batch, operation is Operation.COS_ADD_IN)
            if is_first:
                work = work.adding(count, batch.k, search_set.index.size if search_set else 1)
                if plan := plans.past_the_limits(work, rows_before):
                    return self._refused(call, plan) if plan.is_too_large else plan
                self._hinted_rows = rows_before + work.answers  # these stay in the hint if a later batch is refused
                if search_set and call.function.set_parameter == "labels":
                    self._vouch_for_labels(batch, search_set)
            search, is_brief = None, True
            if search_set and (snapshot := search_set.snapshot):
                search, is_brief = await self._plan_search(call, batch, count, terms, search_set, snapshot)
            if needs_answers:
                answer = partial(self._answer, operation, batch, _queries(texts, terms), search, self._records[call])
                self._searches.append(self._execution.start_search(answer, is_brief and total == 1))
        return plans.accelerated(work, self._records[call].kinds)

    def _needs_model(self, call: BoundCall) -> bool:
        """Or may, if only a probe can tell its contexts."""
        contexts = read_contexts(call, self._values) if call.may_use_model else ()
        return contexts is None or any(self.readers.with_model(context) for context in contexts)

    async def _supply(self, call: BoundCall, arguments: Arguments, needs_answers: bool) -> Probed:
        """Have the model embed what the call needs, whether or not the proxy goes on to answer it."""
        was_whole, self.readers.is_whole = self.readers.is_whole, False
        if call.probes is None:
            raise NotAccelerated(call.reason)
        probed, operation = await self._arguments_of(call, arguments), call.function.operation
        has_answers = operation is Operation.SIMILARITY and self._session.takes_hints
        for batch, queries in probed.batches.items() if needs_answers or operation is not Operation.SIMILARITY else ():
            texts = [set() if batch.is_vector else set(some) for some in zip(*queries, strict=True)]
            members = [[*batch.members]] if batch.digest and self.readers.with_model(batch.contexts[-1]) else []
            searches_store = operation not in (None, Operation.SIMILARITY) and not call.function.set_parameter
            if searches_store and (reader := self.readers.with_model(batch.contexts[-1])):
                await reader.supply_own_values(
                    len(queries), texts[0] if batch.contexts[0] == batch.contexts[-1] else ()
                )
            await self.readers.supply(batch.contexts, [*texts, *members], len(queries), has_answers)
        self.readers.is_whole = was_whole and probed.is_complete and call.probes.is_exhaustive
        self.readers.is_strict |= call.probes.is_kept and not call.probes.is_narrowed
        return probed

    async def _plan_nearest(self, call: BoundCall, probed: Probed, needs_answers: bool) -> Plan:
        """Where the mirror cannot answer, Postgres still narrows the search by the stored vectors."""
        work = plans.Work(True, probed.is_complete)
        for batch, texts in probed.batches.items():
            readers, context = self.readers.of(batch.contexts, len(texts)), batch.contexts[-1]
            (terms,) = await self._match(batch, [*texts], readers)
            store = await self.readers.usable_store(batch.contexts, len(texts))
            self._payload.setdefault("stores", {})[context] = store.seen
            self._narrowed.update((*batch.contexts, text) for (text,) in texts)
            snapshot = await self.readers.own_values(context)
            index, unsure = snapshot.mirror.everything, len(store.state["keys"])
            depth = nearest.depth_for(batch.k, index.size, bool(call.probes and call.probes.has_filter), unsure)
            work = work.adding(len(texts), depth, index.size)
            if plan := plans.past_the_limits(work, self._hinted_rows):
                return replace(plan, is_too_large=False)
            deeper = replace(batch, k=depth)
            search, is_brief = await self._plan_search(call, deeper, len(texts), [terms], SearchSet(index), snapshot)
            if needs_answers:
                branch = _branch(self._payload, ["nearest", batch.tuning.key, *batch.contexts])
                branch |= {text: nearest.NO_VECTOR for (text,) in texts if text not in terms}
                finder = nearest.NearestValues(index, batch.k, depth, search.threads, search.scan)
                answer = partial(finder.file, terms, branch, self._records[call])
                self._searches.append(self._execution.start_search(answer, is_brief and len(texts) == 1))
        self._hinted_rows += work.answers
        return plans.accelerated(work, self._records[call].kinds)

    async def _plan_search(
        self,
        call: BoundCall,
        batch: Batch,
        count: int,
        terms: Sequence[dict[str, Term]],
        search_set: SearchSet,
        snapshot: MirrorSnapshot,
    ) -> tuple[WordSearch, bool]:
        """For one portion of a batch of `count` queries. Also returns whether one of them takes next to no time."""
        operation = call.function.operation
        assert operation
        tuning = batch.tuning.under([self._session.contexts[name].tuning for name in batch.contexts])
        await require_index(call.function, snapshot, self._mirrors, self._execution)
        task = task_of(operation, batch, count, terms, search_set, snapshot)
        choice, scan = choose_path(task, tuning, snapshot)
        self._records[call].choices[choice] = None
        floor = await least_similarity(batch, self._session, self._execution)
        spare = plans.spare_rows(count, sum(len(one.changed) for one in self.snapshots))
        scanned, width = search_set.index.scanned_exactly(scan), snapshot.mirror.base.width
        is_brief = task.has_target and choice.path.is_brief(scanned, task.depth, width)
        are_keys = batch.digest is None and self.readers.with_model(batch.contexts[-1]) is not None
        return WordSearch(
            operation, search_set, batch.k, spare, floor, self._execution.threads, scan, are_keys
        ), is_brief

    def _plan_of(self, call: BoundCall) -> Plan:
        plan = self._plans[call]
        is_shown = self._explain and plan.is_accelerated
        return replace(plan, notes=self._records[call].describe(self._is_executed)) if is_shown else plan

    def _vouch_for_labels(self, batch: Batch, search_set: SearchSet) -> None:
        """Spares `weproxy.check_labels` from matching them again, for each row that it runs for."""
        if batch.digest and search_set.index.size == sum(1 for _ in batch.members):
            _branch(self._payload, ["sets", batch.digest, "whole"])[batch.contexts[-1]] = True

    def _is_small_set(self, batch: Batch) -> bool:
        """A plan that is asked for by name runs whatever it costs."""
        contexts = filter(None, map(self._session.contexts.get, batch.contexts))
        is_pinned = any(tuning.plan for tuning in (batch.tuning, *(context.tuning for context in contexts)))
        is_forced = is_pinned or self._execution.settings.always_accelerate or bool(self.readers.models)
        return batch.digest is not None and not is_forced and plans.is_small_set(batch.members)

    @property
    def _has_all_cores(self) -> bool:
        return self._execution.threads.count() >= CORES

    def _refused(self, call: BoundCall, plan: Plan) -> Plan:
        """A probe may find more values than the statement gets to, so only `weproxy.answer` can tell it to fail."""
        self._payload["refusal"] = f"{call.function.name} is past weproxy's limits: {plan.reason}"
        return plan

    async def _finish_searches(self, but: int = 0) -> None:
        while len(self._searches) > but:
            await self._execution.finish_search(self._searches.popleft())

    async def _match(self, batch: Batch, texts: Sequence[Texts], readers: Sequence[Reader]) -> list[dict[str, Term]]:
        """For each position in a query, the terms of those of its texts that have a vector."""
        contexts, terms = batch.contexts[: len(texts[0])], {}
        self.contexts.update(contexts)
        for context, reader in dict(zip(contexts, readers, strict=False)).items():
            values = {row[position] for position, other in enumerate(contexts) if other == context for row in texts}
            terms[context] = await reader.terms(values, context, batch)
        return [terms[context] for context in contexts]

    def _answer(
        self,
        operation: Operation,
        batch: Batch,
        lazy_queries: Iterable[tuple[Texts, QueryTerms | None]],
        search: WordSearch | None,
        record: CallRecord,
    ) -> None:
        """Search, and file the answers where `weproxy.answer` looks for them. This may run off the event loop."""
        queries, started = dict(lazy_queries), time.perf_counter()
        asked = [query for query in queries.values() if query]
        answers = iter(search.answer(asked) if search else compare(asked) if asked else ())
        fallbacks = search.scan.fallbacks if search and search.scan else 0
        record.runs.append(Run(len(asked), fallbacks, time.perf_counter() - started))
        name = operation + "_vector" * batch.is_vector + batch.tuning.key
        root = ("sets", batch.digest) if batch.digest else ("answers",)
        branch = _branch(self._payload, [*root, name, *batch.contexts, str(batch.k)])
        for texts, query in queries.items():
            if answer := next(answers) if query else NO_VECTOR:
                _branch(branch, texts[:-1])[texts[-1]] = orjson.Fragment(orjson.dumps(answer))  # a piece at a time

    def _hint(self) -> Hint | None:
        snapshots = self.snapshots
        is_intact = all(snapshot.mirror.base.is_intact() for snapshot in snapshots)
        payload = self._payload | ({"joins": self._joins.similar} if self._joins.similar else {}) if is_intact else {}
        if self.readers.models or not self.readers.is_whole or self._joins.fuzzy is not None:
            payload |= self.readers.supplied | {"fuzzy": self._joins.fuzzy}
        guesses = [guess.as_json() for terms in self.readers.words.values() for guess in terms.guesses]
        return Hint(payload | {"guesses": guesses}, self._session.rules, snapshots) if payload else None


def _queries(texts: Sequence[Texts], terms: Sequence[dict[str, Term]]) -> Iterator[tuple[Texts, QueryTerms | None]]:
    """None where a text has no vector."""
    for row in texts:
        found = [known[text] for known, text in zip(terms, row, strict=True) if text in known]
        yield row, found if len(found) == len(row) else None


def _branch(tree: dict[str, Any], path: Sequence[str]) -> dict[str, Any]:
    for key in path:
        tree = tree.setdefault(key, {})
    return tree


def _portions(batches: Mapping[Batch, set[Texts]], size: int) -> Iterator[tuple[Batch, list[Texts], bool]]:
    """A large batch starts with a small portion, so that the search need not wait for all of its vectors."""
    for batch, queries in batches.items():
        texts = list(queries)
        cuts = [0, *range(_SMALL_PORTION, len(texts) - _SMALL_PORTION, size), len(texts)]
        yield from ((batch, texts[start:stop], start == 0) for start, stop in pairwise(cuts))
