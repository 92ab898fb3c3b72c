"""What earlier executions of a statement have shown. It decides only what is tried first, and never which rows come."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from cachetools import LRUCache, TTLCache

from weproxy.operators.pgvector.searches import Search, Sighting
from weproxy.planner.nearest import LEAST_SECONDS, Decision, Estimate, Option, Strategy, is_worth_the_risk

_ESTIMATE_SECONDS, _VERDICT_SECONDS = 10, 2
_MOST_VALUES, _MOST_FORMS = 256, 16
_TRUSTED_IN_A_ROW = 16


@dataclass
class Outlook:
    """For one search with one set of constants."""

    estimate: Estimate
    pool: Estimate | None
    shares: dict[Strategy, float] = field(default_factory=dict)  # as far as checks have shown them


@dataclass
class Habit:
    """A filtered search whose first shortlist was enough many times in a row, whatever its constants.

    Asking for an estimate and a check then costs more than the rare statement that has to search for itself.
    """

    outlook: Outlook  # that took the longest shortlist
    decision: Decision
    streak: int = 0
    _times_trusted = 0

    def is_trusted(self) -> bool:
        """Now and then it is not, so that it is put to the test."""
        self._times_trusted += 1
        return is_worth_the_risk(self.decision, 1 / (self.streak + 2)) and self._times_trusted % _TRUSTED_IN_A_ROW > 0

    def continued(self, outlook: Outlook, decision: Decision) -> "Habit":
        ratio = decision.option.depth / self.decision.option.depth
        if not 1 / 2 <= ratio <= 2:
            return Habit(outlook, decision, 1)
        return Habit(outlook, decision, self.streak + 1) if ratio > 1 else replace(self, streak=self.streak + 1)

    def note_seconds(self, seconds: float) -> None:
        if seconds > self.decision.postgres_seconds / 2:
            self.streak = 0


@dataclass
class Experience:
    outlooks: TTLCache[Hashable, Outlook] = field(default_factory=lambda: TTLCache(_MOST_VALUES, _ESTIMATE_SECONDS))
    searches: LRUCache[Hashable, Sequence[Search | str]] = field(default_factory=lambda: LRUCache(_MOST_FORMS))
    accepted: LRUCache[Hashable, bool] = field(default_factory=lambda: LRUCache(_MOST_FORMS))  # by Postgres
    habits: LRUCache[Hashable, Habit] = field(default_factory=lambda: LRUCache(_MOST_FORMS))
    # Searches for which a check has lately shown that no more rows pass than Postgres expects.
    well_estimated: TTLCache[Hashable, bool] = field(default_factory=lambda: TTLCache(_MOST_FORMS, _ESTIMATE_SECONDS))
    last_search: tuple[Search, Option] | None = None
    _worth_a_look: LRUCache[Hashable, bool] = field(default_factory=lambda: LRUCache(_MOST_VALUES))
    _times_left_alone = 0
    _verdict = ""
    _verdict_ends = 0.0
    _quick_seconds = 0.0

    def verdict(self, constants: Hashable) -> str:
        """Why to leave a statement alone without a look, if that was right twice in a row and it has stayed quick."""
        stands = self._times_left_alone >= 2 and time.monotonic() < self._verdict_ends
        return self._verdict if stands and constants not in self._worth_a_look else ""

    def note_left_alone(self, constants: Hashable, reason: str, own_seconds: float) -> None:
        """`own_seconds` is about what the proxy would have taken."""
        self._worth_a_look.pop(constants, None)
        self._times_left_alone += 1
        self._verdict, self._verdict_ends = reason, time.monotonic() + _VERDICT_SECONDS
        self._quick_seconds = 2 * max(own_seconds, LEAST_SECONDS)

    def note_accelerated(self, constants: Hashable) -> None:
        self._worth_a_look[constants], self._times_left_alone = True, 0

    def note_time_without_a_look(self, constants: Hashable, seconds: float) -> None:
        if seconds > self._quick_seconds:
            self.note_accelerated(constants)


_experiences: WeakKeyDictionary[Sighting, Experience] = WeakKeyDictionary()


def experience_of(sighting: Sighting) -> Experience:
    return _experiences.get(sighting) or _experiences.setdefault(sighting, Experience())
