"""What one process has done: counters, and a record of each shape of statement."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import NamedTuple

import structlog

from weproxy.mirror.follower import SpaceFollower
from weproxy.operators.pgvector.shadow import Comparison
from weproxy.planner.plans import Plan
from weproxy.sql.lexer import Kind, Token

_MOST_SHAPES = 2000
_MOST_TOKENS, _LONGEST_SHAPE = 1000, 4000

COUNTERS = {
    "connections": "Clients that asked to log in",
    "failed_logins": "Logins that Postgres or the proxy refused, or that were given up",
    "client_bytes": "Bytes received from clients",
    "server_bytes": "Bytes received from Postgres for clients",
    "cancel_requests": "Cancel requests received",
    "statements": "Executions of statements with word operations or pgvector searches",
    "accelerated_statements": "Those that succeeded, and in which the proxy served every search",
    "missed_statements": "Those in which the proxy's results were outdated or too few, so that Postgres searched again",
    "cached_statements": "Those that ran from a cached plan, in one round trip",
    "retried_statements": "Times that a cached plan was outdated, so that its statement was planned and sent again",
    "failed_statements": "Those that ended in an error",
    "statement_seconds": "Their time from arrival to completion",
    "proxy_seconds": "The part of that time that the proxy spent planning and searching",
    "compared_statements": "Statements that shadow mode ran both ways",
    "differing_statements": "Those that gave other rows when accelerated",
    "internal_errors": "Faults in the proxy's own code; the log has each",
}

LATE_MISSES = "late_misses"  # of cursors, which were counted as accelerated at first. A metric's counter must not fall.
_FAILED = "not accelerated, because it ended in an error"

log = structlog.get_logger(__name__)


@dataclass
class ShapeRecord:
    calls: int = 0
    accelerated: int = 0
    missed: int = 0
    errors: int = 0
    seconds: float = 0
    proxy_seconds: float = 0
    last_at: float = 0
    plan: str = ""  # of the last call that had one
    last_miss: str = ""  # its cause
    last_reason: str = ""  # the plan of the last call that was not accelerated
    compared: int = 0  # in shadow mode, as are the rest
    differed: int = 0
    missing_rows: int = 0
    extra_rows: int = 0
    exact_rows: int = 0
    lost_rows: int = 0  # by the user's own index
    plain_seconds: float = 0
    accelerated_seconds: float = 0

    def add(self, other: "ShapeRecord") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        older, newer = (self, other) if other.last_at > self.last_at else (other, self)
        for name in _LATEST:
            setattr(self, name, getattr(newer, name) or getattr(older, name))


_LATEST = ("last_at", "plan", "last_miss", "last_reason")
_SUMS = [field.name for field in fields(ShapeRecord) if field.name not in _LATEST]


class IndexState(NamedTuple):
    name: str
    kind: str
    obstacle: str | None  # why searches cannot use it yet


@dataclass(frozen=True)
class MirrorState:
    space: str
    vectors: int | None  # None while there is no mirror
    seconds_since_check: float | None
    fault: str
    copied_rows: int | None  # None unless this process is copying the table
    estimated_rows: int | None
    indexes: Sequence[IndexState]

    @classmethod
    def of(cls, follower: SpaceFollower) -> "MirrorState":
        mirror, facts = follower.mirror, follower.indexes.facts
        ready = [IndexState(*index.name, None) for index in facts.indexes]
        return cls(
            follower.name,
            mirror.everything.size if mirror else None,
            time.monotonic() - follower.checked_at if mirror else None,
            follower.fault,
            follower.copied_rows,
            follower.estimated_shape[0] or None,
            ready + [IndexState(*name, obstacle) for name, obstacle in facts.unready],
        )


@dataclass(frozen=True)
class Snapshot:
    """One process's state, for adding up with the others'."""

    counters: dict[str, float]
    clients: int
    mirrors: Sequence[MirrorState]
    shapes: dict[tuple[str, str], ShapeRecord]  # by role and text


class Summary(NamedTuple):
    """What the statistics say of one execution."""

    role: str
    text: str  # without constants
    plan: str
    is_accelerated: bool


class Statistics:
    def __init__(self, for_bugs: "Statistics | None" = None) -> None:
        """A session that stays out of the process's statistics still counts its bugs in those, `for_bugs`."""
        self._for_bugs = for_bugs or self
        self.counters = dict.fromkeys([*COUNTERS, LATE_MISSES], 0.0)
        self.shapes: dict[tuple[str, str], ShapeRecord] = {}  # by role and text, the most recently run last

    def note_bug(self, event: str, fault: BaseException) -> None:
        self._for_bugs.counters["internal_errors"] += 1
        log.error(event, exc_info=fault)

    def record_of(self, summary: Summary) -> ShapeRecord:
        record = self.shapes.pop(key := summary[:2], None) or ShapeRecord()
        self.shapes[key] = record
        if len(self.shapes) > _MOST_SHAPES:
            del self.shapes[next(iter(self.shapes))]
        return record


class Tally:
    """Counts one execution of a statement. It is made when the proxy's own work is done."""

    def __init__(
        self,
        statistics: Statistics,
        summary: Summary,
        started: float,
        comparison: Comparison | None = None,
        is_cached: bool = False,
    ):
        self.summary, self.ran_at = summary, time.time()
        self._statistics, self._started, self._comparison = statistics, started, comparison
        self._proxy_seconds = time.monotonic() - started
        self._is_finished, self._miss = False, ""
        self._is_cached = is_cached

    def note_miss(self, cause: str) -> None:
        """A cursor's comes after its statement has finished."""
        if not self.summary.is_accelerated:
            return
        self._decline(f"not accelerated after all, because {cause}")
        self._miss = cause
        if self._is_finished:
            record, counters = self._statistics.record_of(self.summary), self._statistics.counters
            record.accelerated = max(record.accelerated - 1, 0)
            record.plan = record.last_reason = self.summary.plan
            counters["accelerated_statements"] -= 1
            counters[LATE_MISSES] += 1
            self._count_miss(record)

    def finish(self, is_success: bool) -> None:
        if self.summary.is_accelerated and not is_success:
            self._decline(_FAILED)
        summary, counters, seconds = self.summary, self._statistics.counters, time.monotonic() - self._started
        record, self._is_finished = self._statistics.record_of(summary), True
        record.calls += 1
        record.accelerated += summary.is_accelerated
        record.errors += not is_success
        record.seconds += seconds
        record.proxy_seconds += self._proxy_seconds
        record.last_at, record.plan = time.time(), summary.plan or record.plan
        if summary.plan and not summary.is_accelerated:
            record.last_reason = summary.plan
        counters["statements"] += 1
        counters["accelerated_statements"] += summary.is_accelerated
        counters["cached_statements"] += self._is_cached
        counters["failed_statements"] += not is_success
        counters["statement_seconds"] += seconds
        counters["proxy_seconds"] += self._proxy_seconds
        if self._miss:
            self._count_miss(record)
        if self._comparison:
            self._count_comparison(self._comparison, record)

    def _decline(self, plan: str) -> None:
        self.summary = self.summary._replace(plan=plan, is_accelerated=False)

    def _count_miss(self, record: ShapeRecord) -> None:
        record.missed, record.last_miss = record.missed + 1, self._miss
        self._statistics.counters["missed_statements"] += 1

    def _count_comparison(self, found: Comparison, record: ShapeRecord) -> None:
        counters, differs = self._statistics.counters, bool(found.missing or found.extra)
        record.compared += 1
        record.differed += differs
        record.missing_rows += found.missing
        record.extra_rows += found.extra
        record.exact_rows += found.rows
        record.lost_rows += found.lost
        record.plain_seconds += found.plain_seconds
        record.accelerated_seconds += found.accelerated_seconds
        counters["compared_statements"] += 1
        counters["differing_statements"] += differs
        if differs:
            statement = self.summary.text
            log.warning("shadow mode found a difference", statement=statement, missing=found.missing, extra=found.extra)


def summarize(role: str, text: str, plans: Sequence[tuple[str, Plan]]) -> Summary:
    lines = dict.fromkeys([plan.summarize(label) for label, plan in plans])
    searches = [plan.is_accelerated for _, plan in plans if plan.has_search]
    return Summary(role, text, "\n".join(lines), bool(searches) and all(searches))


def without_constants(tokens: Sequence[Token]) -> str:
    """Comments go too, as they may hold anything."""
    kept = tokens[:_MOST_TOKENS]
    text = "".join(
        " " * (before.end < token.start) + ("?" if token.kind in (Kind.STRING, Kind.NUMBER) else token.text)
        for before, token in pairwise([*kept[:1], *kept])
    )
    return text if len(kept) == len(tokens) and len(text) <= _LONGEST_SHAPE else text[:_LONGEST_SHAPE] + " ..."
