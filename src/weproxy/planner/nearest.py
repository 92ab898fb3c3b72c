"""Choose how to serve a pgvector search: among all rows, among those that pass its filters, or by Postgres.

The unit costs are typical of a server whose table is in memory. They only have to tell cases apart that differ widely.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import ceil, sqrt

from weproxy.metric import Metric
from weproxy.planner.costs import typical_exact_seconds
from weproxy.planner.estimates import FETCH_SECONDS, Estimate
from weproxy.planner.facts import Facts, SearchTask
from weproxy.planner.plans import MOST_HINTED_ROWS, counted
from weproxy.planner.searches import AccessPath, Choice, choose_search, milliseconds
from weproxy.planner.takeover import ABOUT_AS_FAST, MANY_TIMES_SLOWER, UserIndex
from weproxy.planner.tuning import Tuning

MOST_CANDIDATES = 20_000  # of one query
MOST_POOLED = 500_000  # rows that filtering first may find
MOST_KEPT_SHARE = 0.7  # of a table. If more rows pass, searching all is as good.

MARGIN = 0.8  # Postgres's estimate counts for so much, as leaving a statement alone risks nothing
LEAST_SECONDS = 0.3e-3  # of a statement that runs from a cached plan
_PLANNING_SECONDS = 1.2e-3  # more, of one that does not

_SPARE = 4  # candidates beyond the rows needed: to set the bound apart from them, and for rows that change
_PROBE_SECONDS, _QUERY_SECONDS = 0.6e-3, 70e-6
_LISTED_SECONDS, _CANDIDATE_SECONDS, _POOLED_SECONDS = 0.5e-6, 3e-6, 2.5e-6
_OVERSHOOT = 1.3  # a walk ends only with a chunk
_PARALLEL_GAIN = 1.6
_INLINE_BYTES = 2000  # Postgres stores a larger value out of line
_WORTH_AN_INDEX_SECONDS = 0.35e-3  # of an exact search's kernel
_MOST_PATIENCE = 8


class Strategy(StrEnum):
    SEARCH_FIRST = "searching first"
    FILTER_FIRST = "filtering first"
    KEPT = "among the rows kept for its filter"
    SCAN = "Postgres alone, with no vector index"
    POSTGRES = "Postgres alone"

    @property
    def has_shortlist(self) -> bool:
        return self not in (Strategy.SCAN, Strategy.POSTGRES)


@dataclass(frozen=True)
class SearchRequest:
    queries: int
    needed: int  # rows for each
    rows: int  # in the table
    width: int
    vector_bytes: int
    estimate: Estimate
    pool: Estimate | None = None  # the rows that filtering first would find; None if it cannot be done
    kept: int = 0  # rows
    # Of the nearest rows, the share that passes. None: all do, so the result needs no check.
    shares: Mapping[Strategy, float | None] = field(default_factory=dict)
    always_listed: int | None = 0  # changed and unscored rows; None if they are too many to search first
    unscored_in_pool: int | None = None  # None until it has been fetched
    metric: Metric = Metric.COSINE  # also for another distance, if all rows have the same length
    is_filtered: bool = False
    user_index: UserIndex | None = None  # that Postgres would take
    has_user_index: bool = False  # that it might take for other values
    is_cacheable: bool = False  # it could run from a cached plan next time, unless it filters first
    fetches_vector: bool = False  # by a probe, even from a cached plan
    is_forced: bool = False  # by the setting always_accelerate

    @property
    def estimated_share(self) -> float:
        return min(max(self.estimate.rows, 1) / self.rows, 1)


@dataclass(frozen=True)
class Option:
    strategy: Strategy
    seconds: float
    depth: int = 0  # candidates for each query
    search: Choice | None = None

    @property
    def path(self) -> AccessPath:
        return self.search.path if self.search else AccessPath()

    def __str__(self) -> str:
        candidates = f", {counted(self.depth, 'candidate')}" if self.depth else ""
        return f"{self.strategy}{candidates}: {milliseconds(self.seconds)}"


@dataclass(frozen=True)
class Decision:
    option: Option
    losers: Sequence[Option] = ()
    reason: str = ""  # for leaving it to Postgres

    def describe(self) -> list[str]:
        search = self.option.search.describe() if self.option.search else []
        lost = (f"lost by the_cheapest_wins: {option}" for option in self.losers)
        return [f"chosen: {self.option}", *(f"  {line}" for line in search), *lost]


def is_small(rows: int, width: int, vector_bytes: int) -> bool:
    """Whether Postgres scans it in less time than the proxy needs for anything."""
    return MARGIN * scan_seconds(rows, width, vector_bytes) < LEAST_SECONDS


def scan_seconds(rows: int, width: int, vector_bytes: int) -> float:
    """Of Postgres's own search."""
    return rows * (FETCH_SECONDS / 4 + _distance_seconds(width, vector_bytes))


def decide(request: SearchRequest, rule: Tuning | None, facts: Facts) -> Decision:
    """`rule` is what the column's context asks for."""
    if rule is None and (index := request.user_index):
        return _beside(index, request, facts)
    return _cheapest(request, _options(request, rule or Tuning(), facts))


def wants_an_index(request: SearchRequest, rule: Tuning | None, facts: Facts, decision: Decision) -> bool:
    """Whether the proxy should build one of its own."""
    if rule:
        may_approximate = not rule.is_exact and rule.plan is None
    else:
        may_approximate = request.user_index is not None and request.user_index.recall_to_match < 1
    has_one = any(index.metric is request.metric and not index.has_drifted for index in facts.indexes)
    is_slow = typical_exact_seconds(1, request.rows, request.needed, request.width) > _WORTH_AN_INDEX_SECONDS
    would_search_all = decision.option.strategy in (Strategy.SEARCH_FIRST, Strategy.POSTGRES)
    would_search_all |= request.kept >= request.rows / 4
    return may_approximate and is_slow and would_search_all and not has_one and not facts.unready


def patience(request: SearchRequest, decision: Decision) -> int | None:
    """How often a filter's values must have come before its rows are kept. None if that would not pay.

    It waits until the time lost would have paid for fetching them, so that values which hardly repeat cost little.
    """
    rows = ceil(request.estimate.rows)
    hoped = replace(request, kept=rows, shares={Strategy.KEPT: None})
    if (rows > MOST_KEPT_SHARE * request.rows and request.always_listed is not None) or rows > MOST_POOLED:
        return None
    if not (option := _option(Strategy.KEPT, hoped, Tuning(), Facts(""))):
        return None
    if request.is_forced or (decision.option.strategy is Strategy.POSTGRES and request.user_index):
        return 1
    if option.seconds > MARGIN * decision.option.seconds:
        return None
    fetch = _PLANNING_SECONDS + _PROBE_SECONDS + request.estimate.filter_seconds + rows * _POOLED_SECONDS
    return min(ceil(fetch / (decision.option.seconds - option.seconds)), _MOST_PATIENCE)


def rows_searched(strategy: Strategy, request: SearchRequest) -> int:
    if strategy is Strategy.FILTER_FIRST and request.pool:
        return ceil(request.pool.rows)
    return request.kept if strategy is Strategy.KEPT else request.rows


def _beside(index: UserIndex, request: SearchRequest, facts: Facts) -> Decision:
    """Exact if that is about as fast. The user's index stays if it is faster and cannot come back short."""
    theirs = Option(Strategy.POSTGRES, request.queries * index.seconds)
    if not index.asks_for_approximation:
        return Decision(theirs, reason=f"{index} serves it")
    ours = _cheapest(request, _options(request, Tuning(), facts))
    rough = _cheapest(request, _options(request, Tuning(index.recall_to_match), facts))
    if ours.option.seconds > ABOUT_AS_FAST * rough.option.seconds:
        ours = rough
    may_be_short = index.may_be_short(request.needed, request.rows, request.is_filtered)
    if request.is_forced or ours.option.seconds <= theirs.seconds * (MANY_TIMES_SLOWER if may_be_short else 1):
        return ours
    reason = f"{index} serves it " + ("many times faster, but may return too few rows" if may_be_short else "faster")
    return Decision(theirs, [ours.option], reason)


def _cheapest(request: SearchRequest, options: Sequence[Option]) -> Decision:
    must_bypass = request.user_index or (request.has_user_index and request.is_filtered)
    alone = Option(Strategy.SCAN if must_bypass else Strategy.POSTGRES, _postgres_seconds(request))
    if not options:
        return Decision(alone, reason="it would take too many candidates")
    if options[0].seconds > MARGIN * alone.seconds and not request.is_forced:
        is_narrow = request.estimate.rows < request.rows / 4
        return Decision(alone, options, "Postgres is faster" + ", as few rows pass its filters" * is_narrow)
    return Decision(options[0], [*options[1:], alone])


def _options(request: SearchRequest, tuning: Tuning, facts: Facts) -> list[Option]:
    options = (_option(strategy, request, tuning, facts) for strategy in request.shares)
    return sorted(filter(None, options), key=lambda option: option.seconds)


def _option(strategy: Strategy, request: SearchRequest, tuning: Tuning, facts: Facts) -> Option | None:
    share, queries, needed = request.shares[strategy], request.queries, request.needed
    rows, seconds, listed = rows_searched(strategy, request), LEAST_SECONDS, request.always_listed
    if strategy is Strategy.KEPT:
        listed, tuning = 0, Tuning()
    elif strategy is Strategy.FILTER_FIRST:
        if request.pool is None or request.pool.rows > MOST_POOLED:
            return None
        listed = (listed or 0) + (request.unscored_in_pool or 0)
        fetches = 1 + (share is not None) + (request.unscored_in_pool is None)
        seconds += _PROBE_SECONDS + fetches * request.pool.filter_seconds + rows * _POOLED_SECONDS
    # So many that enough of them pass nearly every time.
    depth = needed + _SPARE if share is None else ceil((needed + 3.5 * sqrt(needed) + 3) / share)
    depth = min(depth, rows + 1)
    if listed is None or depth > MOST_CANDIDATES or queries * depth > MOST_HINTED_ROWS:
        return None
    of_table = None if strategy is Strategy.SEARCH_FIRST else rows / request.rows
    walked = needed if share is None else min(ceil(needed / share), depth)
    task = SearchTask(queries, walked, rows, of_table, has_only_words=False)
    search = choose_search(replace(task, metric=request.metric), tuning, facts)
    seconds += search.path.seconds or typical_exact_seconds(queries, rows, depth, request.width)
    each = _QUERY_SECONDS + depth * _LISTED_SECONDS + (_OVERSHOOT * walked + listed) * _CANDIDATE_SECONDS
    each += (_OVERSHOOT * needed + listed) * _distance_seconds(request.width, request.vector_bytes)
    seconds += queries * each + _PROBE_SECONDS * request.fetches_vector
    if strategy is Strategy.FILTER_FIRST or not request.is_cacheable:
        seconds += _PLANNING_SECONDS + (_PROBE_SECONDS + queries * each) * (share is not None)
    return Option(strategy, seconds, depth, search)


def _postgres_seconds(request: SearchRequest) -> float:
    estimate = request.estimate
    each = estimate.filter_seconds + estimate.rows * _distance_seconds(request.width, request.vector_bytes)
    return request.queries * each / (_PARALLEL_GAIN if estimate.is_parallel else 1)


def _distance_seconds(width: int, vector_bytes: int) -> float:
    return 0.1e-6 + 0.5e-9 * width + (4e-6 + 0.5e-9 * vector_bytes) * (vector_bytes > _INLINE_BYTES)
