"""Work out a bound statement's hint: probe, plan, search."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import orjson

from weproxy.index.crew import CORES
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.backend import Request
from weproxy.operators.bound import Bound
from weproxy.operators.choosing import Account, Run, choose_way, has_its_index, require_index, task_of
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.probing import Arguments, Batch, NoHint, probe
from weproxy.operators.words.answers import NO_VECTOR, Question, Search, SearchSet, Term, compare
from weproxy.operators.words.binding import BoundCall
from weproxy.operators.words.floors import least_similarity
from weproxy.operators.words.survey import Survey
from weproxy.planner import plans
from weproxy.planner.plans import Plan
from weproxy.sql.functions import Operation
from weproxy.sql.statement import Explain

Texts = tuple[str, ...]

_SMALL_PORTION, _PORTION = 128, 1024  # questions


class Hinter:
    """For one execution of one statement."""

    def __init__(
        self, bound: Bound, arguments: Arguments, execution: ExecutionContext, mirrors: Mirrors, explain: Explain | None
    ) -> None:
        self._explain, self._is_executed = explain, explain is None or explain.analyze
        self._bound, self._arguments, self._execution, self._mirrors = bound, arguments, execution, mirrors
        self._may_presume = len(bound.binding.calls) == 1
        self._start_over()

    def _start_over(self) -> None:
        self._presumption: Awaitable[bool] | None = None
        self._plans: dict[BoundCall, Plan] = {}
        self._accounts: dict[BoundCall, Account] = defaultdict(Account)
        self._surveys: dict[int, Survey] = {}
        self._hint: dict[str, Any] = {"rules": self._bound.session_state.rules}
        self._hinted_rows = 0
        self._searches: deque[asyncio.Future[None]] = deque()

    @property
    def plans(self) -> list[tuple[str, Plan]]:
        return [(call.function.name, self._plan_of(call)) for call in self._bound.binding.calls]

    def _plan_of(self, call: BoundCall) -> Plan:
        plan = self._plans[call]
        is_shown = self._explain and plan.is_accelerated
        return replace(plan, notes=self._accounts[call].describe(self._is_executed)) if is_shown else plan

    async def run(self) -> Request | None:
        """The request that hands Postgres the hint. A statement that is only explained needs plans, but no answers."""
        try:
            await self._hint_calls()
        finally:
            was_wrong = self._presumption and not await self._presumption
        if was_wrong:
            self._may_presume = False
            self._start_over()
            await self._hint_calls()
        self._execution.check()
        return self._delivery()

    async def _hint_calls(self) -> None:
        calls = sorted(self._bound.binding.calls, key=lambda call: call.stage)
        try:
            for stage, some in groupby(calls, key=lambda call: call.stage):
                if stage and (request := self._delivery()):  # these calls' probes contain the earlier calls
                    await self._execution.fetch(request)
                for call in some:
                    try:
                        self._plans[call] = await self._hint_call(call, self._is_executed or stage < calls[-1].stage)
                    except NoHint as refusal:
                        self._plans[call] = refusal.plan
                await self._finish_searches()
        finally:
            for search in self._searches:  # something failed beside it
                self._execution.crew.cancelled.set()
                search.cancel()

    async def _hint_call(self, call: BoundCall, needs_answers: bool) -> Plan:
        session_state, operation = self._bound.session_state, call.function.operation
        if operation is None:
            return Plan(False, call.reason, has_search=False)
        if call.probes is None:
            raise NoHint(call.reason)
        session_state.require_hints()
        probed = await probe(call, self._bound.statement.query, self._arguments, self._execution)
        total = sum(map(len, probed.batches.values()))
        if total == 0:
            raise NoHint("no row has a value to search for")
        if total == 1 and call.probes.runs_once and self._is_trifle(*probed.batches):
            raise NoHint("Postgres is faster, as it searches a small set once")
        work = plans.Work(operation is not Operation.SIMILARITY, probed.is_complete)
        rows_before, account = self._hinted_rows, self._accounts[call]
        for batch, texts, is_first in _portions(probed.batches, _PORTION if self._has_all_cores else _SMALL_PORTION):
            # Portions overlap, so that no core idles, unless the last core is to be left to other clients.
            await self._finish_searches(but=int(self._has_all_cores))
            surveys, count = self._surveys_for(batch, total), len(probed.batches[batch])
            survey = surveys[-1]  # of what is searched
            is_one_word = total == 1 and not (batch.digest or batch.is_vector) and len(set(surveys)) == 1
            if self._may_presume and is_one_word and has_its_index(call.function, survey):
                self._presumption = survey.presume([*zip(batch.contexts, texts[0], strict=True)])
            terms = await self._terms(batch, texts, surveys)
            search_set = await survey.search_set(batch) if work.is_search else None
            if is_first:
                work = work.adding(count, batch.k, search_set.index.size if search_set else 1)
                if plan := plans.past_the_limits(work, rows_before):
                    return self._refused(call, plan) if plan.is_too_large else plan
                self._hinted_rows = rows_before + work.answers  # these stay in the hint if a later batch is refused
            search, is_brief = None, total == 1
            if search_set:
                contexts = [session_state.contexts[name] for name in batch.contexts]
                tuning = batch.tuning.under([context.tuning for context in contexts])
                await require_index(call.function, survey, self._mirrors, self._execution)
                choice, shortcut = choose_way(
                    task_of(operation, batch, count, terms, search_set, survey), tuning, survey
                )
                account.choices[choice] = None
                if is_first and call.function.set_parameter == "labels":
                    self._vouch_for_labels(batch, search_set)
                is_brief = is_brief and not batch.digest and choice.way.is_brief
                floor = await least_similarity(batch, session_state, self._execution)
                spare = plans.spare_rows(len(texts), len(survey.suspects))
                search = Search(operation, search_set, batch.k, spare, floor, self._execution.crew, shortcut)
            if needs_answers:
                answer = partial(self._answer, operation, batch, _questions(texts, terms), search, account)
                if is_brief:
                    await asyncio.sleep(0)  # so that Postgres has its questions, and works meanwhile
                self._searches.append(self._execution.start_search(answer, is_brief))
        return plans.accelerated(work, account.kinds)

    def _vouch_for_labels(self, batch: Batch, search_set: SearchSet) -> None:
        """Spares `weproxy.check_labels` from matching them again, for each row that it runs for."""
        if batch.digest and search_set.index.size == sum(1 for _ in batch.members):
            _branch(self._hint, ["sets", batch.digest, "whole"])[batch.contexts[-1]] = True

    def _is_trifle(self, batch: Batch) -> bool:
        """A plan that is asked for by name runs whatever it costs."""
        contexts = filter(None, map(self._bound.session_state.contexts.get, batch.contexts))
        is_pinned = self._execution.settings.always_accelerate or any(
            tuning.plan for tuning in (batch.tuning, *(context.tuning for context in contexts))
        )
        return batch.digest is not None and not is_pinned and plans.is_small_set(batch.members)

    @property
    def _has_all_cores(self) -> bool:
        return self._execution.crew.threads() >= CORES

    def _refused(self, call: BoundCall, plan: Plan) -> Plan:
        """A probe may find more values than the statement gets to, so only `weproxy.answer` can tell it to fail."""
        self._hint["refusal"] = f"{call.function.name} is past weproxy's limits: {plan.reason}"
        return plan

    async def _finish_searches(self, but: int = 0) -> None:
        while len(self._searches) > but:
            await self._execution.finish_search(self._searches.popleft())

    def _surveys_for(self, batch: Batch, questions: int) -> list[Survey]:
        """One for each of its contexts."""
        session_state = self._bound.session_state
        for space in (spaces := session_state.spaces_of(batch.contexts)):
            if space not in self._surveys:
                self._surveys[space] = Survey(
                    space, self._mirrors.follower(space), self._execution, session_state, questions
                )
        return [self._surveys[space] for space in spaces]

    async def _terms(self, batch: Batch, texts: Sequence[Texts], surveys: Sequence[Survey]) -> list[dict[str, Term]]:
        """For each position in a question, the terms of those of its texts that have a vector."""
        contexts = batch.contexts[: len(texts[0])]
        terms = {}
        for context, survey in dict(zip(contexts, surveys, strict=False)).items():
            values = {row[position] for position, other in enumerate(contexts) if other == context for row in texts}
            terms[context] = await survey.terms(values, context, batch.is_vector)
        return [terms[context] for context in contexts]

    def _answer(
        self,
        operation: Operation,
        batch: Batch,
        lazy_questions: Iterable[tuple[Texts, Question | None]],
        search: Search | None,
        account: Account,
    ) -> None:
        """Search, and file the answers where `weproxy.answer` looks for them. This runs off the event loop."""
        questions, started = dict(lazy_questions), time.perf_counter()
        asked = [question for question in questions.values() if question]
        answers = iter(search.answer(asked) if search else compare(asked) if asked else ())
        fallbacks = search.shortcut.fallbacks if search and search.shortcut else 0
        account.runs.append(Run(len(asked), fallbacks, time.perf_counter() - started))
        name = operation + "_vector" * batch.is_vector + batch.tuning.key
        branch = _branch(
            self._hint,
            [*(("sets", batch.digest) if batch.digest else ("answers",)), name, *batch.contexts, str(batch.k)],
        )
        for texts, question in questions.items():
            if answer := next(answers) if question else NO_VECTOR:
                _branch(branch, texts[:-1])[texts[-1]] = orjson.Fragment(orjson.dumps(answer))  # a piece at a time

    def _delivery(self) -> Request | None:
        surveys = self._surveys.values()
        if self._hint.keys() <= {"rules"} or not all(survey.is_sound() for survey in surveys):
            return None
        guards = {
            "mirrors": [guard for survey in surveys if (guard := survey.guard())],
            "suspects": [word for survey in surveys for word in survey.suspects],
        }
        return Request.of(f"SELECT weproxy.leave_hint({self._bound.slot}, $1)", orjson.dumps(self._hint | guards))


def _questions(texts: Sequence[Texts], terms: Sequence[dict[str, Term]]) -> Iterator[tuple[Texts, Question | None]]:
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
    for batch, questions in batches.items():
        texts = list(questions)
        cuts = [0, *range(_SMALL_PORTION, len(texts) - _SMALL_PORTION, size), len(texts)]
        yield from ((batch, texts[start:stop], start == 0) for start, stop in pairwise(cuts))
