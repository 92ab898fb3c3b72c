"""The choice of a strategy for a pgvector search, also beside the user's own index."""

from dataclasses import replace

import pytest

from tests.unit.test_planner import INDEXES
from weproxy.planner.costs import Cost
from weproxy.planner.estimates import Estimate
from weproxy.planner.facts import Facts
from weproxy.planner.nearest import SearchRequest, Strategy, decide, patience, wants_an_index
from weproxy.planner.takeover import Measured, UserIndex
from weproxy.planner.tuning import Tuning

SCAN = {"scan_cost": 60_000, "is_parallel": True}
NO_INDEX, INDEXED = Facts(""), Facts("", Cost(6e-5, 1e-5, 0, 7e-9, 6e-10, 2e-7), [INDEXES["ivfadc"]])
HNSW = UserIndex("theirs", "hnsw", 0, {}, Measured(0.9, 2e-3))


def request_for(estimate, queries=1, width=300, rows=343_000, **more):
    request = SearchRequest(queries, 10, rows, width, 4 * width, estimate, estimate, is_filtered=estimate.rows < rows)
    shares = {Strategy.SEARCH_FIRST: request.estimated_share, Strategy.FILTER_FIRST: None}
    return replace(request, **{"shares": shares if request.is_filtered else {Strategy.SEARCH_FIRST: None}} | more)


@pytest.mark.parametrize(
    ("queries", "width", "estimate", "expected"),
    [
        (1, 300, Estimate(170_000, **SCAN), Strategy.SEARCH_FIRST),
        (1, 300, Estimate(34_000), Strategy.SEARCH_FIRST),
        (1, 300, Estimate(3400), Strategy.POSTGRES),
        (1, 300, Estimate(340), Strategy.POSTGRES),
        (1, 300, Estimate(3400, **SCAN), Strategy.SEARCH_FIRST),  # Postgres has no index for the filter
        (1, 1536, Estimate(3400), Strategy.FILTER_FIRST),  # each vector is stored out of line
        (1000, 300, Estimate(3400), Strategy.FILTER_FIRST),
        (1000, 300, Estimate(20), Strategy.POSTGRES),
    ],
)
def test_the_planner(queries, width, estimate, expected):
    assert decide(request_for(estimate, queries, width), None, NO_INDEX).option.strategy is expected


@pytest.mark.parametrize(("guess", "passed", "expected"), [(500, 128, 50_195), (500, 2, 500), (50_000, 0, 195)])
def test_a_sample_corrects_only_a_guess_that_it_speaks_against(guess, passed, expected):
    assert round(Estimate(guess).corrected(passed, 256, 100_000).rows) == expected


@pytest.mark.parametrize(("rows", "is_worth_it"), [(20, False), (3400, True), (170_000, True), (300_000, False)])
def test_which_filters_are_worth_keeping(rows, is_worth_it):
    request = request_for(Estimate(rows), is_cacheable=True)
    assert bool(patience(request, decide(request, None, NO_INDEX))) is is_worth_it


@pytest.mark.parametrize(
    ("rows", "passing", "index", "facts", "expected"),
    [
        (30_000, 1, HNSW, NO_INDEX, "exact"),
        (30_000, 1, HNSW, replace(INDEXED, exact_costs=Cost(6e-5, 1e-5, 0, 1e-9, 1e-10, 1e-8)), "exact"),
        (1_000_000, 1, HNSW, INDEXED, "ivfadc"),
        (1_000_000, 1, HNSW, NO_INDEX, "serves it faster"),
        (1_000_000, 1, replace(HNSW, measured=Measured(0.9, 1e-5)), INDEXED, "serves it faster"),
        (1_000_000, 1, replace(HNSW, measured=Measured(0.9995, 2e-3)), INDEXED, "serves it faster"),
        (1_000_000, 1, replace(HNSW, measured=None), INDEXED, "serves it faster"),
        (1_000_000, 1, replace(HNSW, settings={"hnsw.ef_search": "5"}), NO_INDEX, "exact"),
        (1_000_000, 0.1, HNSW, NO_INDEX, "exact"),
        (50_000_000, 0.1, HNSW, NO_INDEX, "many times faster, but may return too few rows"),
        (1_000_000, 1e-4, HNSW, NO_INDEX, "few rows pass"),
        (30_000, 1, replace(HNSW, method="diskann"), NO_INDEX, "(recall 0.90) serves it"),
    ],
)
def test_beside_the_users_index(rows, passing, index, facts, expected):
    request = request_for(Estimate(rows * passing), rows=rows, user_index=index, is_cacheable=True)
    decision = decide(request, None, facts)
    assert (decision.reason or decision.option.path.kind).endswith(expected) or expected in decision.reason
    assert (decision.option.strategy is Strategy.POSTGRES) is ("serves it" in decision.reason)
    assert decision.option.path.recall >= 0.98
    assert decide(request, Tuning(), facts).option.strategy is not Strategy.POSTGRES


@pytest.mark.parametrize(
    ("rows", "index", "rule", "facts", "expected"),
    [
        (1_000_000, HNSW, None, NO_INDEX, True),
        (1_000_000, None, Tuning(0.9), NO_INDEX, True),
        (1_000_000, HNSW, None, INDEXED, False),
        (1_000_000, None, None, NO_INDEX, False),
        (1_000_000, HNSW, Tuning(), NO_INDEX, False),
        (10_000, HNSW, None, NO_INDEX, False),
    ],
)
def test_when_the_proxy_builds_an_index(rows, index, rule, facts, expected):
    request = request_for(Estimate(rows), rows=rows, user_index=index, is_cacheable=True)
    assert wants_an_index(request, rule, facts, decide(request, rule, facts)) is expected
