"""Find the candidates of one search: read its values, plan, search, check, and widen until enough rows pass."""

import time
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean, geometric_mean
from typing import Any

from weproxy.errors import NotAccelerated, Scope
from weproxy.index.keyed import KeyedIndex
from weproxy.metric import Metric
from weproxy.mirror.mirror import Selection
from weproxy.operators.access import index_scan
from weproxy.operators.backend import Request
from weproxy.operators.describing import SessionState
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint, left_hint
from weproxy.operators.operator import Mirrored
from weproxy.operators.pgvector.arguments import query_vector, row_counts, rows_needed, valid_thresholds
from weproxy.operators.pgvector.feedback import PlanFeedback, Selectivity
from weproxy.operators.pgvector.repeating import PlannedSearch, hint_of
from weproxy.operators.pgvector.searches import Search
from weproxy.operators.pgvector.shortlists import Shortlist, Shortlister, digest_of, unscored_rows
from weproxy.operators.pgvector.writing import HINT, MOST, Writer
from weproxy.operators.probing import probe_request, probe_result
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.values import Values
from weproxy.planner import nearest
from weproxy.planner.nearest import Decision, Estimate, Option, SearchRequest, Strategy
from weproxy.planner.plans import MOST_QUERIES, Plan, counted
from weproxy.planner.searches import milliseconds
from weproxy.planner.tuning import Tuning
from weproxy.postgres.vectors import decode_vectors, has_direction, lengths_of, sent_size
from weproxy.sql.shape import Template

_MOST_BYTES_ASKED = 64 << 20  # of query vectors
_LONGEST_LISTS = 50 << 20  # characters; at four bytes each, they still fit in a jsonb
_DEEPEST_BRIEF = 400
_ROWS_EXPECTED_IN_A_RADIUS = 32
_LEAST_SHARE = 1e-12
_SAME_LENGTH = 1.002  # among rows whose lengths differ by less, every metric ranks by the angle


class CandidateSearch:
    def __init__(
        self,
        search: Search,
        ticket: int,
        snapshot: MirrorSnapshot,
        values: Values,
        session: SessionState,
        feedback: PlanFeedback,
        execution: ExecutionContext,
    ) -> None:
        self.search, self.ticket, self.snapshot = search, ticket, snapshot
        self._mirror, self._values, self._session = snapshot.mirror, values, session
        self._feedback, self._execution = feedback, execution
        self._thresholds = valid_thresholds(search, values)
        self._unscored_rows = unscored_rows(search, self._thresholds, self._mirror)
        self._decision = Decision(Option(Strategy.POSTGRES, 0))
        self._needed, self._is_half, self._is_constant = _ROWS_EXPECTED_IN_A_RADIUS, search.is_half, True
        self._pool: tuple[KeyedIndex, str] | None = None
        self._lists: dict[str, Shortlist] = {}
        self._queries = self._rounds = self._proven = 0
        self._seconds = 0.0

    @property
    def writer(self) -> Writer:
        return Writer.of(self.search, self._thresholds, self._pool is not None)

    @property
    def hint(self) -> Hint:
        pool = self._pool[1] if self._pool else None
        return hint_of(self._lists, self._unscored_rows or (), pool, self.writer, self.snapshot, self._session)

    @property
    def planned(self) -> PlannedSearch | None:
        """None if a later execution would have to ask Postgres again."""
        if not self._is_constant or self._pool:
            return None
        counts, option = row_counts(self.search, self._values) if self.search.order else None, self._decision.option
        mirrored, width = Mirrored.of(self.snapshot), self._mirror.base.width
        path = option.path, option.depth, self._proven, self._is_brief(option)
        return PlannedSearch(self.writer, self.snapshot.follower, mirrored, width, counts, *path)

    async def run(self, tuning: Tuning, is_cacheable: bool) -> Plan:
        """`is_cacheable`: the statement could run from a cached plan next time."""
        if self.search.order:
            self._is_constant = (counts := row_counts(self.search, self._values)) is not None
            self._needed = rows_needed(*(counts or await self._probe(self.writer.row_counts)))
        waiting, selectivity = await self._read_queries(), await self._selectivity()
        request, first = self._request(selectivity, tuning, len(waiting), is_cacheable and self._is_constant), None
        while waiting:
            facts = self.snapshot.follower.indexes.facts(self._mirror.base)
            self._decision = nearest.decide(replace(request, queries=len(waiting)), tuning, facts)
            if (option := self._decision.option).strategy is Strategy.POSTGRES:
                break
            if option.strategy is Strategy.FILTER_FIRST and self._pool is None:
                selectivity.pool, unscored_in_pool = await self._fetch_pool(selectivity.pool)
                request = replace(request, pool=selectivity.pool, unscored_in_pool=unscored_in_pool)
                continue
            first, share = first or self._decision, request.shares[option.strategy]
            await self._list(waiting, option, needs_check=share is not None)
            if share is None:
                break
            waiting, lower = await self._check(waiting, option, share, selectivity)
            if waiting and option.strategy is Strategy.SEARCH_FIRST and lower < 2 * request.estimated_share < share:
                self._feedback.well_estimated[self.writer] = True
            shares = {**request.shares, option.strategy: lower}
            if option.depth > nearest.rows_searched(option.strategy, request):
                del shares[option.strategy]  # it has listed every row that it can
            request = replace(request, shares=shares)
        if sum(len(keys) for _, keys, _ in self._lists.values()) > _LONGEST_LISTS:
            raise NotAccelerated("the keys of its candidates are too long")
        if first is None or not self._lists:
            reason, notes = self._decision.reason, self._decision.describe()
            scope = Scope.STATEMENT if reason else Scope.EXECUTION
            return Plan(False, reason or "too many rows are equally near", notes=notes, scope=scope)
        self._decision = first if self._decision.option.strategy is Strategy.POSTGRES else self._decision
        return self._plan()

    async def _read_queries(self) -> dict[str, bytes]:
        """The query vectors that the mirror can serve, by their digests."""
        width, most = self._mirror.base.width, min(MOST_QUERIES, _MOST_BYTES_ASKED // (4 * self._mirror.base.width))
        if known := query_vector(self.search, self._values, width):
            asked = [known]
        else:
            asked, self._is_constant = (
                [b64decode(sent) for sent in await self._probe(self.writer.queries, most)],
                False,
            )
        if not self._is_half and asked and all(len(sent) == sent_size(width, True) for sent in asked if sent):
            self._is_half = True  # a halfvec makes the operator cast the column
        size, header = sent_size(width, self._is_half), width.to_bytes(2)
        fitting = [sent for sent in asked if len(sent) == size and sent.startswith(header)]
        lengths = lengths_of(decode_vectors(b"".join(fitting), width, self._is_half)).tolist()
        usable = [sent for sent, length in zip(fitting, lengths, strict=True) if has_direction(length)]
        if not usable:
            raise NotAccelerated(f"it has no vector to search for that has {width:,} dimensions and is not zero")
        self._queries = len(usable)
        return {digest_of(sent): sent for sent in usable}

    async def _selectivity(self) -> Selectivity:
        search, writer, known = self.search, self.writer, self._feedback.selectivities
        filters = self._values.without_vectors(search.filter_placeholders)
        key = writer, self._needed, filters, self._session.enable_indexscan, self._execution.generation
        if not (selectivity := known.get(key)):
            estimate = pool = Estimate.of_explain(await self._probe(writer.estimate))
            if search.can_filter_first and search.correlated_filters:
                pool = Estimate.of_explain(await self._probe(writer.pool_estimate))
            selectivity = known[key] = Selectivity(estimate, pool if search.can_filter_first else None)
        return selectivity

    def _request(self, selectivity: Selectivity, tuning: Tuning, queries: int, is_cacheable: bool) -> SearchRequest:
        search, width, (shortest, longest) = self.search, self._mirror.base.width, self._mirror.length_range
        request = SearchRequest(
            queries,
            self._needed,
            max(self._mirror.everything.size, 1),
            width,
            sent_size(width, search.column.is_half),
            selectivity.estimate,
            selectivity.pool,
            always_listed=None
            if self._unscored_rows is None
            else len(self._unscored_rows.union(self.snapshot.changed)),
            ranks_by_angle=search.traced.metric is Metric.COSINE or longest <= _SAME_LENGTH * shortest,
            is_cacheable=is_cacheable,
            is_forced=self._execution.settings.always_accelerate,
        )
        has_other_bounds = len(self._thresholds) < len(search.thresholds)
        shares: dict[Strategy, float | None] = dict.fromkeys([Strategy.SEARCH_FIRST, Strategy.FILTER_FIRST], 1)
        if search.order:
            if not search.is_filtered and not has_other_bounds:
                return replace(request, shares={Strategy.SEARCH_FIRST: None})
            facts = self.snapshot.follower.indexes.facts(self._mirror.base)
            shares[Strategy.SEARCH_FIRST] = (
                request.estimated_share
                if self.writer in self._feedback.well_estimated
                else nearest.first_share(request, tuning, facts)
            )
            pool = selectivity.pool
            of_pool = min(max(selectivity.estimate.rows, 1) / max(pool.rows, 1), 1) if pool else 1
            shares[Strategy.FILTER_FIRST] = of_pool if search.correlated_filters or has_other_bounds else None
        return replace(request, shares=shares | selectivity.shares)

    async def _fetch_pool(self, expected: Estimate | None) -> tuple[Estimate, int | None]:
        """Returns a better estimate, and the unscored rows found. It gives up on a pool much larger than expected."""
        assert expected
        most = min(int(4 * expected.rows) + 1000, nearest.MOST_POOLED) + 1
        keys = await self._probe(self.writer.pool, most)
        if len(keys) == most:
            return replace(expected, rows=4 * most), None

        def index() -> tuple[KeyedIndex, str]:
            selection, searched = Selection(self._mirror), list(set(keys).difference(*self._mirror.unscored.values()))
            selection.add_keys(searched)
            literal = self.search.column.key.literal(searched)
            return selection.indexed(self.search.traced.metric), literal

        self._pool = await self._execution.finish_search(self._execution.start_search(index))
        return replace(expected, rows=len(keys)), max(len(set(keys)) - self._pool[0].size, 0)

    async def _list(self, waiting: Mapping[str, bytes], option: Option, needs_check: bool) -> None:
        started, execution = time.perf_counter(), self._execution
        pool = self._pool[0] if self._pool and option.strategy is Strategy.FILTER_FIRST else None
        lister = Shortlister.of(self.search, self.snapshot, self._is_half, self._unscored_rows or frozenset(), pool)
        self._proven = 0 if needs_check else self._needed
        scan = index_scan(option.path, self.snapshot)
        work = partial(lister.shortlists, [*waiting.values()], option.depth, self._proven, execution.threads, scan)
        found = await execution.finish_search(
            execution.start_search(work, len(waiting) == 1 and self._is_brief(option))
        )
        for digest, shortlist in zip(waiting, found, strict=True):
            self._lists.pop(digest, None)
            if shortlist:  # scores prove nothing about a pool, which the statement may find changed
                self._lists[digest] = (*shortlist[:2], None) if self._pool else shortlist
        self._rounds += 1
        self._seconds += time.perf_counter() - started

    def _is_brief(self, option: Option) -> bool:
        rows, width = self._mirror.everything.size, self._mirror.base.width
        return option.depth < _DEEPEST_BRIEF and option.path.is_brief(rows, option.depth, width)

    async def _check(
        self, waiting: dict[str, bytes], option: Option, share: float, selectivity: Selectivity
    ) -> tuple[dict[str, bytes], float]:
        """Have Postgres try the shortlists. Returns the queries that need longer ones, and the share to plan with."""
        outcomes = await self._probe(self.writer.check, 10 * MOST_QUERIES, after=self.hint.delivery(self.ticket))
        results = [outcome for outcome in outcomes if outcome and outcome[0] in waiting]
        short = {digest: found for digest, found, is_enough in results if not is_enough}
        for digest in short:
            del self._lists[digest]
        seen = (fmean(short.values() or [found for _, found, _ in results] or [0]) + 0.5) / option.depth
        lower = max(min(share / 4, seen) if self.search.order else share / 8, _LEAST_SHARE)
        if 2 * len(short) > self._queries:
            selectivity.shares[option.strategy] = lower
        elif self.search.order and not short and self._rounds == 1 and seen > share:
            selectivity.shares[option.strategy] = min(geometric_mean([share, seen]), 1)
        return {digest: waiting[digest] for digest in short}, lower

    async def _probe(self, template: Template, most: int = 0, after: Request | None = None) -> Any:
        own = {HINT: left_hint(self.ticket), MOST: str(most)}
        request = probe_request(template, self._values.tokens, self._values.parameters, own)
        *_, (reply,) = await self._execution.fetch(*filter(None, (after, request)))
        return probe_result(reply)

    def _plan(self) -> Plan:
        option = self._decision.option
        is_of_pool = self._pool is not None and option.strategy is Strategy.FILTER_FIRST
        rows = self._pool[0].size if self._pool and is_of_pool else self._mirror.everything.size
        summary = f"{option.path.kind} search of {counted(rows, 'vector')} for {counted(self._queries, 'query vector')}"
        summary += f", {option.strategy}" * self.search.is_filtered
        summary += "; Postgres computes the rest" * (len(self._lists) < self._queries)
        actual = f"actual: {counted(self._rounds, 'round')} of searching in {milliseconds(self._seconds)}"
        scope = Scope.VALUES if self._pool else Scope.STATEMENT
        return Plan(True, summary, notes=[*self._decision.describe(), actual], scope=scope)
