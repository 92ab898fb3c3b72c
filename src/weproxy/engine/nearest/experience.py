"""What earlier executions of a statement have shown. It decides only what is tried first, and never which rows come."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from cachetools import LRUCache, TTLCache

from weproxy.planner.nearest import LEAST_SECONDS, Estimate, Option, Strategy
from weproxy.rewrite.nearest.searches import Search, Sighting

_ESTIMATE_SECONDS, _VERDICT_SECONDS = 10, 2
_MOST_VALUES, _MOST_FORMS = 256, 16


@dataclass
class Outlook:
    """For one search with one set of constants."""

    estimate: Estimate
    pool: Estimate | None
    shares: dict[Strategy, float] = field(default_factory=dict)  # as far as checks have shown them


@dataclass
class Experience:
    outlooks: TTLCache[Hashable, Outlook] = field(default_factory=lambda: TTLCache(_MOST_VALUES, _ESTIMATE_SECONDS))
    searches: LRUCache[Hashable, Sequence[Search | str]] = field(default_factory=lambda: LRUCache(_MOST_FORMS))
    accepted: LRUCache[Hashable, bool] = field(default_factory=lambda: LRUCache(_MOST_FORMS))  # by Postgres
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
