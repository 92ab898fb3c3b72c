"""What the checked path has decided for each statement, so that later executions need not ask Postgres.

A cached plan is never trusted for its rows: the stand-in checks all that those depend on. The rules here are only about
when a plan is likely to be out of date, or no longer the fastest.
"""

import time
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from cachetools import LRUCache

from weproxy.errors import Scope
from weproxy.executor.stand_in import StandIn
from weproxy.executor.texts import QueryText
from weproxy.executor.tracker import Tracker
from weproxy.mirror.follower import SpaceFollower
from weproxy.monitoring.statistics import Summary

_MOST_STATEMENTS, _MOST_VALUES, _MOST_RECENT, _MOST_OWN = 1000, 1000, 8, 200
_SESSION_SECONDS = 60  # for which a session's verdict holds, as a function may have changed its settings
_CONFIRMED_SECONDS = 60  # for which a login gets hints after its rights were last checked, should the polls fail
_TIMED, _SLOWER, _NEVER_SLOW_SECONDS = 3, 3, 0.002  # see CachedPlan.is_slow
_PROVEN = 8  # executions of a stand-in, after which its failure is taken for a single event
_LONGEST_PROBATION = 1024


@dataclass(eq=False)
class CachedPlan:
    summary: Summary | None  # None if the statistics leave the statement out
    stand_in: StandIn | None  # None: the client's own statement runs
    depends_on: Sequence[tuple[SpaceFollower, object]]  # each with its condition
    _timings: int = 0
    _usual_seconds: float = inf

    def is_slow(self, seconds: float) -> bool:
        """For a statement that is left to Postgres: whether it took far longer than when that was decided."""
        if self._timings < _TIMED:
            self._timings, self._usual_seconds = self._timings + 1, min(self._usual_seconds, seconds)
        return seconds > max(_SLOWER * self._usual_seconds, _NEVER_SLOW_SECONDS)


@dataclass(eq=False)
class CacheEntry:
    """For all texts that differ only in their constants."""

    constants: Sequence[str]  # of the first
    generation: object = None
    varying: set[int] = field(default_factory=set)  # the slots that have differed since
    by_values: dict[Hashable, CachedPlan | None] = field(default_factory=dict)  # None: these take the checked path
    recent: deque[CachedPlan] = field(default_factory=lambda: deque(maxlen=_MOST_RECENT))  # for other values
    accepted: LRUCache[bytes, bool] = field(default_factory=lambda: LRUCache(_MOST_RECENT))  # stand-ins, by Postgres
    proposed: LRUCache[bytes, bool] = field(default_factory=lambda: LRUCache(_MOST_VALUES))  # see is_worth_caching
    expires: float = 0  # from then on no stand-in runs, until the checked path has given one again
    has_large_results: bool = False  # too large to hold back until it is known whether the hint held
    successes: int = 0  # of stand-ins, since the last failure
    probation: int = 0  # executions that are still to take the checked path
    next_probation: int = 0
    reviews_from: float = 0  # when slowness may next send it down the checked path
    review_seconds: float = 0

    def note_values(self, values: Hashable, plan: CachedPlan | None) -> None:
        if values not in self.by_values and len(self.by_values) >= _MOST_VALUES:
            del self.by_values[next(iter(self.by_values))]
        self.by_values[values] = plan

    def is_worth_caching(self, stand_in: StandIn) -> bool:
        """One with a varying constant in its text may never be needed again, so it must come up twice."""
        if self.varying.isdisjoint(slot for slot, _ in stand_in.lifting.fixed) or stand_in.name in self.proposed:
            return True
        self.proposed[stand_in.name] = True
        return False

    def note_failure(self) -> None:
        """Each failure is an error in Postgres's log. A statement whose meaning keeps changing gets fewer tries."""
        self.probation = 0 if self.successes >= _PROVEN else self.next_probation
        self.next_probation, self.successes = min(2 * self.probation + 1, _LONGEST_PROBATION), 0


class PlanCache(LRUCache[Hashable, CacheEntry]):
    """One for all sessions of a worker."""

    def __init__(self) -> None:
        super().__init__(_MOST_STATEMENTS)
        self.is_pooled = False  # a pooler stands before Postgres
        self.loses_statements = False  # and a statement that was prepared through it has gone missing


class _OwnPlan(NamedTuple):
    """A plan that is right only for one session."""

    plan: CachedPlan
    settings_changes: int  # as the tracker had counted them
    expires: float


class SessionPlans:
    """One session's use of the cache."""

    def __init__(self, cache: PlanCache, tracker: Tracker) -> None:
        self.is_in_use = False
        self._cache, self._tracker = cache, tracker
        self._own = LRUCache[CacheEntry, _OwnPlan](_MOST_OWN)
        self._doubted = LRUCache[CacheEntry, bool](_MOST_OWN)
        self._checked_at = LRUCache[CacheEntry, int](_MOST_OWN)  # the tracker's count of changes to enable_indexscan
        self._slow: CacheEntry | None = None

    def find(self, entry: CacheEntry, values: Hashable, generation: object) -> Iterable[CachedPlan]:
        """The plans to try, of which the first that fits the values is to run."""
        if entry.probation or entry.generation != generation or (self._doubted and entry in self._doubted):
            return ()
        self.is_in_use, plans = True, None
        if self._own and (own := self._own.get(entry)):
            is_outdated = own.settings_changes != self._tracker.settings_changes or time.monotonic() > own.expires
            if is_outdated and not own.plan.stand_in:
                return ()
            plans = [own.plan]
        elif self._tracker.index_changes and self._checked_at.get(entry) != self._tracker.index_changes:
            plans = [plan for plan in self._shared(entry, values) if plan.stand_in]
        return self._shared(entry, values) if plans is None else plans

    def doubt(self, entry: CacheEntry) -> None:
        """This session's executions take the checked path, until that gives a plan again."""
        self._doubted[entry] = True

    def entry_for(self, key: Hashable, text: QueryText, generation: object) -> CacheEntry:
        """For the checked path, which is about to `store` its result there."""
        entry = self._cache.get(key) or self._cache.setdefault(key, CacheEntry(text.constants))
        entry.varying.update(slot for slot, first in enumerate(entry.constants) if text.constants[slot] != first)
        entry.probation = max(entry.probation - 1, 0)
        if entry.generation != generation:
            entry.generation = generation
            entry.by_values.clear()
            entry.recent.clear()
        return entry

    def store(self, entry: CacheEntry, values: Hashable, plan: CachedPlan | None, scope: Scope) -> None:
        """Without a plan, executions within the scope take the checked path."""
        self.is_in_use = True
        self._own.pop(entry, None)
        self._doubted.pop(entry, None)
        self._checked_at[entry] = self._tracker.index_changes
        if plan and plan.stand_in:
            entry.expires = time.monotonic() + _CONFIRMED_SECONDS
        if scope in (Scope.VALUES, Scope.STATEMENT):
            entry.note_values(values, plan)
            entry.recent.extendleft([plan] if plan and scope is Scope.STATEMENT else [])
        elif plan and scope is Scope.SESSION:
            self._own[entry] = _OwnPlan(plan, self._tracker.settings_changes, time.monotonic() + _SESSION_SECONDS)
        else:
            self.doubt(entry)

    def note_time_alone(self, entry: CacheEntry, values: Hashable, plan: CachedPlan, seconds: float) -> None:
        """Postgres has run the client's own statement. If that was slow, other values or settings may be the cause."""
        was_slow, self._slow = self._slow is entry, entry if plan.is_slow(seconds) else None
        if self._slow and values not in entry.by_values:
            entry.note_values(values, None)
        if self._slow and was_slow and (now := time.monotonic()) >= entry.reviews_from:
            entry.review_seconds = min(2 * entry.review_seconds + 1, _SESSION_SECONDS)
            entry.reviews_from = now + entry.review_seconds
            self.doubt(entry)

    def _shared(self, entry: CacheEntry, values: Hashable) -> Iterable[CachedPlan]:
        if values in entry.by_values:
            return [plan] if (plan := entry.by_values[values]) else ()
        return entry.recent
