"""What earlier executions of a query have shown. It decides only what is tried first, and never which rows come."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from cachetools import LRUCache, TTLCache

from weproxy.operators.pgvector.filters import RepeatingFilters
from weproxy.operators.pgvector.searches import Search
from weproxy.planner.estimates import Estimate
from weproxy.planner.nearest import Strategy
from weproxy.sql.query import ParsedQuery

_ESTIMATE_SECONDS = 10
_MOST_VALUES, _MOST_FORMS = 256, 16


@dataclass
class Selectivity:
    """How many rows pass the filters of one search, with one set of constants."""

    estimate: Estimate
    pool: Estimate | None
    index: str | None  # the user's, by which Postgres would order them
    shares: dict[Strategy, float] = field(default_factory=dict)  # as far as checks have shown them


class PlanFeedback:
    def __init__(self) -> None:
        self.searches = LRUCache[Hashable, tuple[Sequence[Search], Sequence[str]]](_MOST_FORMS)  # by catalog
        self.accepted = LRUCache[Hashable, bool](_MOST_FORMS)  # the rewritten forms that Postgres has analysed
        self.selectivities = TTLCache[Hashable, Selectivity](_MOST_VALUES, _ESTIMATE_SECONDS)
        self.policy_shares = TTLCache[Hashable, float](_MOST_FORMS, _ESTIMATE_SECONDS)
        self.filters = LRUCache[Search, RepeatingFilters](_MOST_FORMS)


_feedback: WeakKeyDictionary[ParsedQuery, PlanFeedback] = WeakKeyDictionary()


def feedback_on(query: ParsedQuery) -> PlanFeedback:
    return _feedback.get(query) or _feedback.setdefault(query, PlanFeedback())
