"""The choice of a strategy for a pgvector search, and when a habit is trusted."""

import pytest

from weproxy.planner.facts import Facts
from weproxy.planner.nearest import Estimate, SearchRequest, Strategy, decide, first_share
from weproxy.planner.tuning import Tuning

SCAN = {"scan_cost": 60_000, "is_parallel": True}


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
        (1, 300, Estimate(170_000, own_index="hnsw"), Strategy.POSTGRES),
    ],
)
def test_the_planner(queries, width, estimate, expected):
    request = SearchRequest(queries, 10, 343_000, width, 4 * width, estimate, estimate)
    shares = {Strategy.SEARCH_FIRST: first_share(request, Tuning(), Facts("")), Strategy.FILTER_FIRST: None}
    request = SearchRequest(**vars(request) | {"shares": shares})
    assert decide(request, Tuning(), Facts("")).option.strategy is expected
