"""The choice of a strategy for a pgvector search, and when a habit is trusted."""

import pytest

from weproxy.operators.pgvector.experience import Habit
from weproxy.planner.facts import Facts
from weproxy.planner.nearest import Decision, Estimate, Option, SearchRequest, Strategy, decide, first_share
from weproxy.planner.tuning import Tuning

SCAN = {"scan_cost": 60_000, "is_parallel": True}


@pytest.mark.parametrize(
    ("questions", "width", "estimate", "expected"),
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
def test_the_planner(questions, width, estimate, expected):
    demand = SearchRequest(questions, 10, 343_000, width, 4 * width, estimate, estimate)
    shares = {Strategy.SEARCH_FIRST: first_share(demand, Tuning(), Facts("")), Strategy.FILTER_FIRST: None}
    demand = SearchRequest(**vars(demand) | {"shares": shares})
    assert decide(demand, Tuning(), Facts("")).option.strategy is expected


def test_a_habit_needs_a_longer_streak_the_more_a_miss_would_cost():
    def decision(postgres_seconds, depth=100):
        return Decision(Option(Strategy.SEARCH_FIRST, 0.005, depth), [Option(Strategy.POSTGRES, postgres_seconds)])

    habit = Habit(None, decision(0.05), streak=50)
    assert [habit.is_trusted() for _ in range(32)].count(False) == 2
    assert not Habit(None, decision(5), streak=40).is_trusted()
    assert habit.continued(None, decision(0.05, depth=150)).streak == 51
    assert habit.continued(None, decision(0.05, depth=300)).streak == 1
    habit.note_seconds(0.05)
    assert not habit.is_trusted()
