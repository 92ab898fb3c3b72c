"""Choose how to serve a pgvector search: search first, filter first, or leave it to Postgres.

The unit costs are typical of a server whose table is in memory. They only have to tell cases apart that differ widely.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import ceil, sqrt
from typing import Any

from weproxy.planner.costs import typical_exact_seconds
from weproxy.planner.facts import Facts, SearchTask
from weproxy.planner.plans import MOST_HINTED_ROWS, counted
from weproxy.planner.searches import AccessPath, Choice, choose_search, milliseconds
from weproxy.planner.tuning import Tuning

MOST_CANDIDATES = 20_000  # of one query
MOST_POOLED = 500_000  # rows that filtering first may find

MARGIN = 0.8  # Postgres's estimate counts for so much, as leaving a statement alone risks nothing
LEAST_SECONDS = 0.3e-3  # of a statement that runs from a cached plan
_PLANNING_SECONDS = 1.2e-3  # more, of one that does not

_SPARE = 4  # candidates beyond the rows needed: to set the bound apart from them, and for rows that change
_HOPED_SHARE, _STAKE = 1 / 16, 1 / 4
_PROBE_SECONDS, _QUERY_SECONDS = 0.6e-3, 70e-6
_FETCH_SECONDS, _CANDIDATE_SECONDS, _POOLED_SECONDS = 0.8e-6, 2.5e-6, 2.5e-6
_SECONDS_PER_SCAN_COST = 1.2e-6
_PARALLEL_GAIN = 1.6
_INLINE_BYTES = 2000  # Postgres stores a larger value out of line


class Strategy(StrEnum):
    SEARCH_FIRST = "searching first"
    FILTER_FIRST = "filtering first"
    POSTGRES = "Postgres alone"


@dataclass(frozen=True)
class Estimate:
    """What Postgres expects of one search."""

    rows: float  # that pass its joins and filters
    scan_cost: float = 0  # of its sequential scans
    is_parallel: bool = False
    own_index: str | None = None  # that gives it the order

    @classmethod
    def of_explain(cls, explained: Sequence[Mapping[str, Any]]) -> "Estimate":
        """The search is the last sub-plan that is a Limit. There is none if Postgres knows that no row passes."""
        for limit in reversed([*_nodes(explained[0]["Plan"])]):
            if limit["Node Type"] == "Limit" and limit.get("Subplan Name", "CTE").split()[0] != "CTE":
                body = next(node for node in limit["Plans"] if node["Parent Relationship"] == "Outer")
                return cls(
                    body["Plan Rows"],
                    sum(node["Total Cost"] for node in _nodes(body) if node["Node Type"] == "Seq Scan"),
                    any(node["Parallel Aware"] for node in _nodes(body)),
                    next((node["Index Name"] for node in _nodes(body) if "Order By" in node), None),
                )
        return cls(0)

    @property
    def filter_seconds(self) -> float:
        return self.scan_cost * _SECONDS_PER_SCAN_COST or self.rows * _FETCH_SECONDS


@dataclass(frozen=True)
class SearchRequest:
    queries: int
    needed: int  # rows for each
    rows: int  # in the table
    width: int
    vector_bytes: int
    estimate: Estimate
    pool: Estimate | None = None  # the rows that filtering first would find; None if it cannot be done
    # Of the nearest rows, the share that passes. None: all do, so the result needs no check.
    shares: Mapping[Strategy, float | None] = field(default_factory=dict)
    always_listed: int | None = 0  # changed and unscored rows; None if they are too many to search first
    unscored_in_pool: int | None = None  # None until it has been fetched
    ranks_by_angle: bool = True
    is_cacheable: bool = False  # searching first would need no probe next time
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
    return MARGIN * rows * (_FETCH_SECONDS / 4 + _distance_seconds(width, vector_bytes)) < LEAST_SECONDS


def decide(request: SearchRequest, tuning: Tuning, facts: Facts) -> Decision:
    alone = Option(Strategy.POSTGRES, _postgres_seconds(request))
    options = sorted(filter(None, (_option(s, request, tuning, facts) for s in request.shares)), key=_seconds)
    if index := request.estimate.own_index:  # under a rule it has to give way, as it may find fewer rows than asked for
        if tuning.is_exact or not options:
            return Decision(alone, reason=f"Postgres's own index {index} serves it")
        return Decision(options[0], options[1:])
    if not options:
        return Decision(alone, reason="it would take too many candidates")
    if options[0].seconds > MARGIN * alone.seconds and not request.is_forced:
        is_narrow = request.estimate.rows < request.rows / 4
        return Decision(alone, options, "Postgres is faster" + ", as few rows pass its filters" * is_narrow)
    return Decision(options[0], [*options[1:], alone])


def first_share(request: SearchRequest, tuning: Tuning, facts: Facts) -> float:
    """Postgres can only guess what passes a filter on JSON or the like. Where it would scan, a small try tells more."""
    estimated = request.estimated_share
    hopeful = replace(request, shares={Strategy.SEARCH_FIRST: _HOPED_SHARE})
    trial = request.estimate.scan_cost and _option(Strategy.SEARCH_FIRST, hopeful, tuning, facts)
    return max(estimated, _HOPED_SHARE) if trial and trial.seconds < _STAKE * _postgres_seconds(request) else estimated


def rows_searched(strategy: Strategy, request: SearchRequest) -> int:
    return ceil(request.pool.rows) if strategy is Strategy.FILTER_FIRST and request.pool else request.rows


def _option(strategy: Strategy, request: SearchRequest, tuning: Tuning, facts: Facts) -> Option | None:
    share, queries, needed = request.shares[strategy], request.queries, request.needed
    rows, seconds, listed = rows_searched(strategy, request), LEAST_SECONDS, request.always_listed
    if strategy is Strategy.FILTER_FIRST:
        if request.pool is None or request.pool.rows > MOST_POOLED:
            return None
        listed = (listed or 0) + (request.unscored_in_pool or 0)
        fetches = 1 + (share is not None) + (request.unscored_in_pool is None)
        seconds += _PROBE_SECONDS + fetches * request.pool.filter_seconds + rows * _POOLED_SECONDS
    # So many that enough of them pass nearly every time.
    depth = needed + _SPARE if share is None else ceil((needed + 2.5 * sqrt(needed) + 2) / share)
    depth = min(depth, rows + 1)
    if listed is None or depth > MOST_CANDIDATES or queries * depth > MOST_HINTED_ROWS:
        return None
    of_table = rows / request.rows if strategy is Strategy.FILTER_FIRST else None
    task = SearchTask(queries, needed if share is None else depth, rows, of_table, has_only_words=False)
    search = choose_search(replace(task, ranks_by_angle=request.ranks_by_angle), tuning, facts)
    seconds += search.path.seconds or typical_exact_seconds(queries, rows, depth, request.width)
    scored = depth * (share or 1) + listed
    each = _QUERY_SECONDS + (depth + listed) * _CANDIDATE_SECONDS
    each += 2 * scored * _distance_seconds(request.width, request.vector_bytes)
    seconds += queries * each
    if strategy is Strategy.FILTER_FIRST or not request.is_cacheable:
        seconds += _PLANNING_SECONDS + (_PROBE_SECONDS + queries * each) * (share is not None)
    return Option(strategy, seconds, depth, search)


def _postgres_seconds(request: SearchRequest) -> float:
    estimate = request.estimate
    each = estimate.filter_seconds + estimate.rows * _distance_seconds(request.width, request.vector_bytes)
    return request.queries * each / (_PARALLEL_GAIN if estimate.is_parallel else 1)


def _distance_seconds(width: int, vector_bytes: int) -> float:
    return 0.1e-6 + 0.5e-9 * width + (4e-6 + 0.5e-9 * vector_bytes) * (vector_bytes > _INLINE_BYTES)


def _seconds(option: Option) -> float:
    return option.seconds


def _nodes(plan: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield plan
    for child in plan.get("Plans", ()):
        yield from _nodes(child)
