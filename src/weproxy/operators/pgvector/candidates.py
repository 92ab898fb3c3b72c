"""Find the candidates of one search: read its values, plan, search, check, and widen until enough rows pass."""

import time
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean

from weproxy.errors import NotAccelerated, Scope
from weproxy.metric import Metric
from weproxy.mirror.kept import Searched
from weproxy.mirror.mirror import Mirror, Selection
from weproxy.operators.access import index_scan
from weproxy.operators.describing import Description
from weproxy.operators.hint import Hint
from weproxy.operators.operator import Mirrored
from weproxy.operators.pgvector.arguments import (
    check_bit_widths,
    query_vectors,
    row_counts,
    rows_needed,
    valid_thresholds,
)
from weproxy.operators.pgvector.estimating import estimate, user_index
from weproxy.operators.pgvector.feedback import PlanFeedback, Selectivity
from weproxy.operators.pgvector.filters import RepeatingFilters
from weproxy.operators.pgvector.keeping import Keeper
from weproxy.operators.pgvector.probes import Prober, Probes
from weproxy.operators.pgvector.repeating import PlannedSearch, hint_of, seconds_alone
from weproxy.operators.pgvector.searches import Search
from weproxy.operators.pgvector.shortlists import Shortlist, Shortlister, digest_of, unscored_rows
from weproxy.operators.pgvector.writing import Form, Writer
from weproxy.operators.snapshot import Inspection, MirrorSnapshot
from weproxy.planner import nearest
from weproxy.planner.estimates import Estimate
from weproxy.planner.facts import Facts
from weproxy.planner.nearest import Decision, Option, SearchRequest, Strategy
from weproxy.planner.plans import MOST_QUERIES, Plan, counted
from weproxy.planner.searches import milliseconds
from weproxy.planner.tuning import Tuning
from weproxy.postgres.vectors import decode_vectors, has_direction, lengths_of, sent_size

_MOST_BYTES_ASKED = 64 << 20  # of query vectors
_LONGEST_LISTS = 50 << 20  # characters; at four bytes each, they still fit in a jsonb
_ROWS_EXPECTED_IN_A_RADIUS = 32
_ROWS_EXPECTED_IN_A_GROUP = 3  # among the nearest
_LEAST_SHARE = 1e-12
_SAME_LENGTH = 1.002  # among rows whose lengths differ by less, L2 and the inner product rank by the angle


class OtherWidth(NotAccelerated):
    """The query vector does not fit the mirror, and the column may have rows that do."""

    def __init__(self, reason: str, width: int) -> None:
        super().__init__(reason)
        self.width = width


class CandidateSearch:
    snapshot: MirrorSnapshot

    def __init__(
        self, search: Search, prober: Prober, described: Description, feedback: PlanFeedback, filters: RepeatingFilters
    ) -> None:
        self.search, self.ticket = search, prober.ticket
        self._prober, self._values, self._execution = prober, prober.values, prober.execution
        self._session, self._feedback = described.session, feedback
        self._thresholds = valid_thresholds(search, self._values)
        self._keeper = Keeper(filters, (described.session.role, described.resolution), prober)
        self._decision, self._form = Decision(Option(Strategy.POSTGRES, 0)), Form.SHORTLIST
        self._needed, self._is_half = _ROWS_EXPECTED_IN_A_RADIUS, search.traced.is_half
        self._is_repeatable = True  # for other values, with no probe but one for its query vector
        self._computes_query = False  # by an expression, which a generic plan would evaluate for each row
        self._pool: tuple[Searched, str] | None = None
        self._searched: Searched | None = None  # for the lists
        self._lists: dict[str, Shortlist] = {}
        self._replaces_index = ""  # the user's
        self._patience: int | None = None
        self._queries = self._rounds = self._proven = 0
        self._seconds = 0.0

    @property
    def writer(self) -> Writer:
        return Writer.of(self.search, self._thresholds, self._form)

    @property
    def is_rewritten(self) -> bool:
        return self._form is Form.SCAN or bool(self._lists)

    @property
    def hint(self) -> Hint:
        if not self._searched or self._form is Form.SCAN:
            return Hint({}, self._session.rules, [])
        hint = hint_of(
            self._lists, self._listed(self._searched), self._searched, self.search, self.snapshot, self._session
        )
        return hint._replace(payload={**hint.payload, "pool": self._pool[1]}) if self._pool else hint

    @property
    def planned(self) -> PlannedSearch | None:
        """None if later executions must take the checked path too. A scan needs no probe at all."""
        is_scan, search = self._form is Form.SCAN, self.search
        if self._computes_query or ((not self._is_repeatable or self._pool) and not is_scan):
            return None
        option, keeper = self._decision.option, self._keeper
        return PlannedSearch(
            self.writer,
            self.snapshot.follower,
            Mirrored.of(self.snapshot),
            self._mirror.base.width,
            row_counts(self.search, self._values) if self.search.order else None,
            option,
            self._proven,
            keeper.filters if keeper.filters.conditions else None,
            keeper.owner,
            keeper.kept.conditions if keeper.kept and option.strategy is Strategy.KEPT else (),
            self._patience,
            matches_user_index=bool(self._replaces_index and option.path.index),
            fetches_vector=search.looks_up_its_query and not is_scan,
        )

    async def run(self, inspection: Inspection, rule: Tuning | None, is_cacheable: bool) -> Plan:
        """`is_cacheable`: the statement could run from a cached plan next time."""
        self.snapshot, _ = await inspection.take(self._seconds_without_waiting)
        if self.search.order:
            self._is_repeatable = (counts := row_counts(self.search, self._values)) is not None
            self._needed = rows_needed(*(counts or await self._prober.ask(self._probes.row_counts) or [None]))
        waiting, selectivity = await self._read_queries(), await self._selectivity()
        check_bit_widths(self.search, self._values, self._mirror.base.width)
        request = self._request(selectivity, len(waiting), is_cacheable and self._is_repeatable)
        request = await self._with_kept_rows(request, rule, selectivity, inspection)
        first = await self._list_until_enough(waiting, request, rule, selectivity)
        if sum(len(chunk) for _, chunks, *_ in self._lists.values() for chunk in chunks) > _LONGEST_LISTS:
            raise NotAccelerated("the keys of its candidates are too long")
        if self._keeper.kept and self._decision.option.strategy is not Strategy.KEPT:
            self._keeper.drop()
        self._request_index(request, rule)
        if first is None or not self._lists:
            return self._plan_without_lists(request)
        self._decision = self._decision if self._decision.option.strategy.has_shortlist else first
        assert self._searched
        return self._plan(self._searched.index.size, len(self._lists))

    @property
    def _mirror(self) -> Mirror:
        return self.snapshot.mirror

    @property
    def _facts(self) -> Facts:
        return self.snapshot.follower.indexes.facts

    @property
    def _probes(self) -> Probes:
        return Probes.of(self.writer)

    def _seconds_without_waiting(self, rows: int, width: int, changed: int | None) -> float:
        """Postgres scores changed rows about as quickly as the mirror takes them in."""
        return seconds_alone(self.search, rows, width) if changed is None else 0

    async def _read_queries(self) -> dict[str, bytes]:
        """The query vectors that the mirror can serve, by their digests."""
        width, most = self._mirror.base.width, min(MOST_QUERIES, _MOST_BYTES_ASKED // (4 * self._mirror.base.width))
        if not (asked := query_vectors(self.search, self._values, width)):
            asked = [b64decode(sent) for sent in await self._prober.ask(self._probes.queries, most)]
            self._computes_query = not self.search.looks_up_its_query
            self._is_repeatable &= not self._computes_query and len(asked) == 1
        if not self._is_half and asked and all(len(sent) == sent_size(width, True) for sent in asked if sent):
            self._is_half = True  # a halfvec makes the operator cast the column
            self._is_repeatable &= not self.search.looks_up_its_query  # a cached plan expects the traced type
        size, header = sent_size(width, self._is_half), width.to_bytes(2)
        fitting = [sent for sent in asked if len(sent) == size and sent.startswith(header)]
        lengths = lengths_of(decode_vectors(b"".join(fitting), width, self._is_half)).tolist()
        usable = {digest_of(sent): sent for sent, length in zip(fitting, lengths, strict=True) if has_direction(length)}
        if not usable:
            reason = f"it has no vector to search for that has {width:,} dimensions and is not zero"
            other = next((int.from_bytes(sent[:2]) for sent in asked if sent and not sent.startswith(header)), None)
            raise OtherWidth(reason, other) if other else NotAccelerated(reason)
        self._queries = len(usable)
        return usable

    async def _selectivity(self) -> Selectivity:
        session, known = self._session, self._feedback.selectivities
        filters = self._values.without_vectors(self.search.filter_constants)
        key = self.writer, self._needed, filters, session.role, session.enable_indexscan, self._execution.generation
        if not (selectivity := known.get(key)):
            selectivity = known[key] = await estimate(self.writer, self.snapshot, self._prober)
        return selectivity

    def _request(self, selectivity: Selectivity, queries: int, is_cacheable: bool) -> SearchRequest:
        search, width, (shortest, longest) = self.search, self._mirror.base.width, self._mirror.length_range
        metric, index = search.traced.metric, selectivity.index
        listed = unscored_rows(search, self._thresholds, Searched.whole(self._mirror, Metric.COSINE))
        request = SearchRequest(
            queries,
            self._needed,
            max(self._mirror.everything.size, 1),
            width,
            sent_size(width, search.column.is_half),
            selectivity.estimate,
            selectivity.pool,
            always_listed=None if listed is None else len(listed.union(self.snapshot.changed)),
            metric=Metric.COSINE if longest <= _SAME_LENGTH * shortest and metric is not Metric.HAMMING else metric,
            is_filtered=search.is_filtered or len(self._thresholds) < len(search.thresholds),
            user_index=user_index(index, search, self._is_half, self.snapshot, self._session) if index else None,
            has_user_index=search.can_use_an_index,
            is_cacheable=is_cacheable,
            fetches_vector=search.looks_up_its_query and is_cacheable,
            is_forced=self._execution.settings.always_accelerate,
        )
        shares = {Strategy.SEARCH_FIRST: self._share(request, request.rows, search.is_filtered)}
        if pool := selectivity.pool:
            shares[Strategy.FILTER_FIRST] = self._share(request, pool.rows, bool(search.correlated_filters))
        return replace(request, shares=shares | {s: v for s, v in selectivity.shares.items() if s in shares})

    def _share(self, request: SearchRequest, searched: float, has_further_filter: bool) -> float | None:
        """Of the nearest among so many rows, those that can be expected to count. None if all do."""
        search = self.search
        if not search.order:
            return 1
        if not has_further_filter and not search.has_groups and len(self._thresholds) == len(search.thresholds):
            return None
        share = min(max(request.estimate.rows, 1) / max(searched, 1), 1)
        return share / _ROWS_EXPECTED_IN_A_GROUP if search.has_groups else share

    async def _with_kept_rows(
        self, request: SearchRequest, rule: Tuning | None, selectivity: Selectivity, inspection: Inspection
    ) -> SearchRequest:
        """Finds the rows that are kept for these values, and fetches them if that is due."""
        keeper = self._keeper
        if not keeper.filters.conditions or not self.snapshot.follower.can_keep_sets:
            return request

        def with_set(request: SearchRequest) -> SearchRequest:
            if not keeper.kept or self._listed_or_none(searched := keeper.kept.rows.within(self._mirror)) is None:
                return request
            has_more = self.search.has_filtering_from or len(keeper.kept.conditions) < len(self.search.filters)
            share = selectivity.shares.get(Strategy.KEPT) or self._share(request, searched.index.size, has_more)
            return replace(request, kept=searched.index.size, shares={**request.shares, Strategy.KEPT: share})

        await keeper.find(self.writer, self.snapshot)
        self._patience = nearest.patience(request, nearest.decide(with_set(request), rule, self._facts))
        if self._patience and keeper.is_due(self._mirror, self._patience):
            self.snapshot = await keeper.fetch(self.writer, inspection, request, self._patience)
            selectivity.shares.pop(Strategy.KEPT, None)
            self._patience = nearest.patience(request, nearest.decide(with_set(request), rule, self._facts))
        keeper.note_sighting()
        return with_set(request)

    async def _list_until_enough(
        self, waiting: dict[str, bytes], request: SearchRequest, rule: Tuning | None, selectivity: Selectivity
    ) -> Decision | None:
        """Returns the first decision that led to a search."""
        first = None
        while waiting:
            self._decision = nearest.decide(replace(request, queries=len(waiting)), rule, self._facts)
            if not (option := self._decision.option).strategy.has_shortlist:
                break
            if option.strategy is Strategy.FILTER_FIRST and self._pool is None:
                selectivity.pool, unscored_in_pool = await self._fetch_pool(selectivity.pool)
                request = replace(request, pool=selectivity.pool, unscored_in_pool=unscored_in_pool)
                continue
            first, shares = first or self._decision, dict(request.shares)
            await self._list(waiting, option, needs_check=(share := shares[option.strategy]) is not None)
            if share is None:
                break
            waiting, shares[option.strategy] = await self._check(waiting, option, share, selectivity)
            if option.depth > nearest.rows_searched(option.strategy, request):
                del shares[option.strategy]  # it has listed every row that it can
            if self._lists:  # a hint is about one set of rows, unless the statement compares it with a pool
                is_kept = option.strategy is Strategy.KEPT
                shares = {other: share for other, share in shares.items() if (other is Strategy.KEPT) is is_kept}
            request = replace(request, shares=shares)
        return first

    async def _fetch_pool(self, expected: Estimate | None) -> tuple[Estimate, int | None]:
        """Returns a better estimate, and the unscored rows found. It gives up on a pool much larger than expected."""
        assert expected
        most = min(int(4 * expected.rows) + 1000, nearest.MOST_POOLED) + 1
        keys = await self._prober.ask(self._probes.pool, most)
        if len(keys) == most:
            return replace(expected, rows=4 * most), None

        def index() -> tuple[Searched, str]:
            selection, unscored = Selection(self._mirror), self._mirror.unscored_among(keys).values()
            searched = set(keys).difference(*(some.keys for some in unscored))
            selection.add_keys(searched)
            return Searched(selection.indexed(self.search.traced.metric), {}), self.search.column.key.literal(searched)

        self._pool, self._form = await self._execution.finish_search(self._execution.start_search(index)), Form.POOL
        return replace(expected, rows=len(keys)), max(len(set(keys)) - self._pool[0].index.size, 0)

    async def _list(self, waiting: Mapping[str, bytes], option: Option, needs_check: bool) -> None:
        started, execution, metric = time.perf_counter(), self._execution, self.search.traced.metric
        if option.strategy is Strategy.KEPT and self._keeper.kept:
            searched, self._pool, self._form = self._keeper.kept.rows.within(self._mirror), None, Form.SHORTLIST
        elif option.strategy is Strategy.FILTER_FIRST and self._pool:
            searched = self._pool[0]
        else:
            whole = partial(Searched.whole, self._mirror, metric)
            searched = await execution.finish_search(execution.start_search(whole, metric is not Metric.HAMMING))
        self._searched, self._proven = searched, 0 if needs_check else self._needed
        lister = Shortlister.of(self.search, self.snapshot, self._is_half, searched, self._listed(searched))
        scan = index_scan(option.path, self.snapshot)
        work = partial(lister.shortlists, [*waiting.values()], option.depth, self._proven, execution.threads, scan)
        is_brief = len(waiting) == 1 and lister.is_brief(option, scan)
        for digest, shortlist in zip(
            waiting, await execution.finish_search(execution.start_search(work, is_brief)), strict=True
        ):
            self._lists.pop(digest, None)
            if shortlist:  # scores prove nothing about a pool, which the statement may find changed
                self._lists[digest] = (*shortlist[:2], False, None, shortlist[4]) if self._pool else shortlist
        self._rounds += 1
        self._seconds += time.perf_counter() - started

    def _listed(self, searched: Searched) -> frozenset[str]:
        return self._listed_or_none(searched) or frozenset()

    def _listed_or_none(self, searched: Searched) -> frozenset[str] | None:
        """A list of all rows may stand beside those of a pool."""
        among = searched if searched.unscored else Searched.whole(self._mirror, Metric.COSINE)
        return unscored_rows(self.search, self._thresholds, among)

    async def _check(
        self, waiting: dict[str, bytes], option: Option, share: float, selectivity: Selectivity
    ) -> tuple[dict[str, bytes], float]:
        """Have Postgres try the shortlists. Returns the queries that need longer ones, and the share to plan with."""
        outcomes = await self._prober.ask(self._probes.check, 10 * MOST_QUERIES, after=self.hint.delivery(self.ticket))
        results = [outcome for outcome in outcomes if outcome and outcome[0] in waiting]
        short = {digest: found for digest, found, is_enough in results if not is_enough}
        for digest in short:
            del self._lists[digest]
        seen = (fmean(short.values() or [0]) + 0.5) / option.depth
        lower = max(min(share / 2, seen) if self.search.order else share / 8, _LEAST_SHARE)
        if 2 * len(short) > self._queries:
            selectivity.shares[option.strategy] = lower
        return {digest: waiting[digest] for digest in short}, lower

    def _request_index(self, request: SearchRequest, rule: Tuning | None) -> None:
        self._replaces_index = request.user_index.name if request.user_index else ""
        if nearest.wants_an_index(request, rule, self._facts, self._decision):
            self.snapshot.follower.indexes.request_automatic(request.metric)

    def _plan_without_lists(self, request: SearchRequest) -> Plan:
        """Only a statement with a stand-in can see its values repeat, so that is one more reason for a scan."""
        strategy, reason, notes = self._decision.option.strategy, self._decision.reason, self._decision.describe()
        awaits_repeats = self._patience and request.is_cacheable and not request.user_index
        is_scan = strategy is Strategy.SCAN or awaits_repeats or (strategy.has_shortlist and request.user_index)
        self._form = Form.SCAN if is_scan else self._form
        scope = Scope.STATEMENT if reason else Scope.EXECUTION
        reason = reason or "too many rows are equally near"
        reason += "; it runs without a vector index, and so loses no row" * (strategy is Strategy.SCAN)
        return Plan(False, reason, notes=notes, scope=scope)

    def _plan(self, rows: int, lists: int) -> Plan:
        option = self._decision.option
        summary = f"{option.path.kind} search of {counted(rows, 'vector')} for {counted(self._queries, 'query vector')}"
        summary += f", {option.strategy}" * self.search.is_filtered
        summary += f", at recall {option.path.recall:.3g}" if option.path.index and option.path.recall else ""
        summary += f", in place of the index {self._replaces_index}" * bool(self._replaces_index)
        summary += "; Postgres computes the rest" * (lists < self._queries)
        actual = f"actual: {counted(self._rounds, 'round')} of searching in {milliseconds(self._seconds)}"
        scope = Scope.VALUES if self._pool else Scope.STATEMENT
        return Plan(True, summary, notes=[*self._decision.describe(), actual], scope=scope)
