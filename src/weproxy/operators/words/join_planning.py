"""Fetch the sets of a statement's joins, and work out their results."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from weproxy.errors import NotAccelerated, StatementError
from weproxy.operators.describing import SessionState
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.probing import Arguments, probe_request, probe_result
from weproxy.operators.values import Values
from weproxy.operators.words import joins
from weproxy.operators.words.arguments import Batch
from weproxy.operators.words.binding import BoundCall
from weproxy.operators.words.joins import SetPair
from weproxy.operators.words.readers import Readers
from weproxy.operators.words.terms import Terms
from weproxy.planner.plans import Plan, counted
from weproxy.planner.tuning import Tuning

_FUZZY: dict[str, Callable[..., object]] = {"fuzzy_join": joins.fuzzy_join, "duplicates": joins.duplicates}
_LONGEST_ON_THE_LOOP = 1 << 16  # bytes of a probe's reply


class JoinPlanner:
    def __init__(self, readers: Readers, session: SessionState, values: Values, execution: ExecutionContext) -> None:
        self.fuzzy: dict[str, dict[str, Any]] | None = None  # see 07_joins.sql
        self.similar: dict[str, dict[str, Any]] = {}
        self._readers, self._session, self._values, self._execution = readers, session, values, execution

    async def plan(self, call: BoundCall, arguments: Arguments, is_sole: bool, needs_results: bool) -> Plan:
        """`is_sole`: the statement has no other call of the function."""
        name = call.function.name
        if name == "similar_pairs":
            return await self._plan_similar(call, arguments, needs_results)
        try:
            pairs = await self._fetch(call, arguments, not (is_sole and call.probes and call.probes.runs_once))
        except NotAccelerated as decline:
            message = f"weproxy cannot compute {name}, because {decline.reason}" + (
                decline.detail and f": {decline.detail}"
            )
            raise StatementError("0A000", message, "Put the values in a temporary table first.") from None
        self.fuzzy = self.fuzzy or {}
        for pair in pairs if needs_results else ():
            sides = zip((pair.qs, pair.members), range(len(pair.contexts)), strict=False)
            units = [await self._readers.units(texts, pair.contexts, position) for texts, position in sides]
            work = partial(_FUZZY[name], pair, *units)
            self.fuzzy.setdefault(pair.key, {})[pair.digests] = await self._run(work)
        return Plan(True, f"by spelling and meaning, {_sizes(pairs)}")

    async def _plan_similar(self, call: BoundCall, arguments: Arguments, needs_results: bool) -> Plan:
        if not call.may_use_model:
            self._session.require_hints()
        pairs = [pair for pair in await self._fetch(call, arguments, True) if pair.min_similarity is not None]
        try:
            self._session.require_hints()
            for pair in (pair for pair in pairs if needs_results and pair.qs and pair.members):
                self.similar.setdefault(pair.key, {})[pair.digests] = await self._similar(pair)
        except NotAccelerated:
            for pair in pairs:
                await self._readers.supply(pair.contexts, [pair.qs, pair.members], len(pair.qs))
            raise
        return Plan(True, f"exact search in one batch, {_sizes(pairs)}")

    async def _similar(self, pair: SetPair) -> object:
        batch = Batch(tuple(pair.contexts), 1, Tuning(), False, pair.digests.split()[1], pair.members)
        readers = self._readers.of(pair.contexts, len(pair.qs))
        if isinstance(readers[0], Terms):  # the statement must check that their words are unchanged
            await readers[0].terms([""], pair.contexts[0], batch)
        await self._readers.supply(pair.contexts, [pair.qs, pair.members], len(pair.qs), has_answers=True)
        index = (await self._readers.search_set(readers[1], batch, False)).index
        queries = await self._readers.units(pair.qs, pair.contexts, 0)
        return await self._run(partial(joins.similar_pairs, pair, queries, index))

    async def _fetch(self, call: BoundCall, arguments: Arguments, with_digests: bool) -> list[SetPair]:
        if call.probes is None:
            raise NotAccelerated(call.reason)
        request = probe_request(call.probes.narrow, self._values.tokens, arguments, {0: str(with_digests)})
        ((reply,),) = await self._execution.fetch(request)

        def read() -> list[SetPair]:
            return [SetPair.read(call.function.name, row) for row in probe_result(reply)]

        return read() if len(reply or b"") <= _LONGEST_ON_THE_LOOP else await asyncio.to_thread(read)

    async def _run(self, work: Callable[..., object]) -> object:
        execution = self._execution
        return await execution.finish_search(execution.start_search(partial(work, execution.threads)))


def _sizes(pairs: list[SetPair]) -> str:
    queries, members = (sum(map(len, sides)) for sides in ([p.qs for p in pairs], [p.members for p in pairs]))
    return f"for {counted(queries, 'value')}" + f" among {members:,}" * bool(members)
