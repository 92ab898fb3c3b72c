"""Choose how to serve a pgvector search: search first, filter first, or leave it to Postgres.

The unit costs are typical of a server whose table is in memory. They only have to tell cases apart that differ widely.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import ceil, inf, sqrt
from typing import Any

from weproxy.planner.costs import Labour, exact_labour
from weproxy.planner.facts import Facts, Task
from weproxy.planner.plans import MOST_HINTED_ROWS, counted
from weproxy.planner.searches import Choice, Way, choose_search, milliseconds
from weproxy.planner.tuning import Tuning

MOST_CANDIDATES = 20_000  # of one query
MOST_POOLED = 500_000  # rows that filtering first may find

MARGIN = 0.8  # Postgres's estimate counts for so much, as leaving a statement alone risks nothing
LEAST_SECONDS = 1.2e-3  # of any accelerated statement

_SPARE = 4  # candidates beyond the rows needed: to set the bound apart from them, and for rows that change
_HOPED_SHARE, _STAKE = 1 / 16, 1 / 4
_PROBE_SECONDS, _QUESTION_SECONDS = 0.6e-3, 70e-6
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
    questions: int
    needed: int  # rows for each
    rows: int  # in the table
    width: int
    vector_bytes: int
    estimate: Estimate
    pool: Estimate | None = None  # the rows that filtering first would find; None if it cannot be done
    # Of the nearest rows, the share that passes. None: all do, so the result needs no check.
    shares: Mapping[Strategy, float | None] = field(default_factory=dict)
    always_listed: int | None = 0  # changed and odd rows; None if they are too many to search first
    odd_in_pool: int | None = None  # None until it has been fetched
    ranks_by_angle: bool = True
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
    def way(self) -> Way:
        return self.search.way if self.search else Way()

    def __str__(self) -> str:
        candidates = f", {counted(self.depth, 'candidate')}" if self.depth else ""
        return f"{self.strategy}{candidates}: {milliseconds(self.seconds)}"


@dataclass(frozen=True)
class Decision:
    option: Option
    losers: Sequence[Option] = ()
    reason: str = ""  # for leaving it to Postgres

    @property
    def postgres_seconds(self) -> float:
        """Infinite if that is no option."""
        return next((o.seconds for o in (self.option, *self.losers) if o.strategy is Strategy.POSTGRES), inf)

    def describe(self) -> list[str]:
        search = self.option.search.describe() if self.option.search else []
        lost = (f"lost by the_cheapest_wins: {option}" for option in self.losers)
        return [f"chosen: {self.option}", *(f"  {line}" for line in search), *lost]


def is_small(rows: int, width: int, vector_bytes: int) -> bool:
    """Whether Postgres scans it in less time than the proxy needs for anything."""
    return MARGIN * rows * (_FETCH_SECONDS / 4 + _distance_seconds(width, vector_bytes)) < LEAST_SECONDS


def decide(demand: SearchRequest, tuning: Tuning, facts: Facts) -> Decision:
    alone = Option(Strategy.POSTGRES, _postgres_seconds(demand))
    options = sorted(filter(None, (_option(s, demand, tuning, facts) for s in demand.shares)), key=_seconds)
    if index := demand.estimate.own_index:  # under a rule it has to give way, as it may find fewer rows than asked for
        if tuning.is_exact or not options:
            return Decision(alone, reason=f"Postgres's own index {index} serves it")
        return Decision(options[0], options[1:])
    if not options:
        return Decision(alone, reason="it would take too many candidates")
    if options[0].seconds > MARGIN * alone.seconds and not demand.is_forced:
        is_narrow = demand.estimate.rows < demand.rows / 4
        return Decision(alone, options, "Postgres is faster" + ", as few rows pass its filters" * is_narrow)
    return Decision(options[0], [*options[1:], alone])


def is_worth_the_risk(decision: Decision, risk: float) -> bool:
    """Whether to do without an estimate and a check, if that leaves Postgres to search in this share of the cases."""
    saved = 2 * _PROBE_SECONDS + decision.option.depth * _CANDIDATE_SECONDS
    return risk * MARGIN * _PARALLEL_GAIN * decision.postgres_seconds < saved  # it would have no workers


def first_share(demand: SearchRequest, tuning: Tuning, facts: Facts) -> float:
    """Postgres can only guess what passes a filter on JSON or the like. Where it would scan, a small try tells more."""
    estimated = demand.estimated_share
    hopeful = replace(demand, shares={Strategy.SEARCH_FIRST: _HOPED_SHARE})
    trial = demand.estimate.scan_cost and _option(Strategy.SEARCH_FIRST, hopeful, tuning, facts)
    return max(estimated, _HOPED_SHARE) if trial and trial.seconds < _STAKE * _postgres_seconds(demand) else estimated


def _option(strategy: Strategy, demand: SearchRequest, tuning: Tuning, facts: Facts) -> Option | None:
    share, questions, needed = demand.shares[strategy], demand.questions, demand.needed
    rows, seconds, listed = demand.rows, LEAST_SECONDS, demand.always_listed
    if strategy is Strategy.FILTER_FIRST:
        if demand.pool is None or demand.pool.rows > MOST_POOLED:
            return None
        rows, listed = ceil(demand.pool.rows), (listed or 0) + (demand.odd_in_pool or 0)
        fetches = 1 + (share is not None) + (demand.odd_in_pool is None)
        seconds += _PROBE_SECONDS + fetches * demand.pool.filter_seconds + rows * _POOLED_SECONDS
    # So many that enough of them pass nearly every time.
    depth = needed + _SPARE if share is None else ceil((needed + 2.5 * sqrt(needed) + 2) / share)
    depth = min(depth, rows + 1)
    if listed is None or depth > MOST_CANDIDATES or questions * depth > MOST_HINTED_ROWS:
        return None
    of_table = rows / demand.rows if strategy is Strategy.FILTER_FIRST else None
    task = Task(questions, needed if share is None else depth, rows, of_table, has_only_words=False)
    search = choose_search(replace(task, ranks_by_angle=demand.ranks_by_angle), tuning, facts)
    seconds += search.way.seconds or exact_labour(questions, rows, depth).seconds(_exact_costs(demand.width))
    scored = depth * (share or 1) + listed
    each = _QUESTION_SECONDS + (depth + listed) * _CANDIDATE_SECONDS
    each += 2 * scored * _distance_seconds(demand.width, demand.vector_bytes)
    seconds += questions * each if share is None else _PROBE_SECONDS + 2 * questions * each
    return Option(strategy, seconds, depth, search)


def _postgres_seconds(demand: SearchRequest) -> float:
    estimate = demand.estimate
    each = estimate.filter_seconds + estimate.rows * _distance_seconds(demand.width, demand.vector_bytes)
    return demand.questions * each / (_PARALLEL_GAIN if estimate.is_parallel else 1)


def _distance_seconds(width: int, vector_bytes: int) -> float:
    return 0.1e-6 + 0.5e-9 * width + (4e-6 + 0.5e-9 * vector_bytes) * (vector_bytes > _INLINE_BYTES)


def _exact_costs(width: int) -> Labour:
    return Labour(30e-6, 10e-6, 0, 25e-12 * width, 6e-12 * width, 0.5e-9 * width)


def _seconds(option: Option) -> float:
    return option.seconds


def _nodes(plan: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield plan
    for child in plan.get("Plans", ()):
        yield from _nodes(child)
