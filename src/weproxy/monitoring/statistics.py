"""What one process has done: counters, and a record of each shape of statement."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise

import structlog
from cachetools import LRUCache

from weproxy.operators.pgvector.shadow import Comparison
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
    "accelerated_statements": "Those in which every search had a hint",
    "failed_statements": "Those that ended in an error",
    "statement_seconds": "Their time from arrival to completion",
    "proxy_seconds": "The part of that time spent binding, probing and searching",
    "compared_statements": "Statements that shadow mode ran both ways",
    "differing_statements": "Those that gave other rows with shortlists",
    "internal_errors": "Faults in the proxy's own code; the log has each",
}

log = structlog.get_logger(__name__)


@dataclass
class ShapeRecord:
    calls: int = 0
    accelerated: int = 0
    errors: int = 0
    seconds: float = 0
    proxy_seconds: float = 0
    last_at: float = 0
    plan: str = ""  # of the last call that had one
    compared: int = 0  # in shadow mode, as are the rest
    differed: int = 0
    missing_rows: int = 0
    extra_rows: int = 0
    plain_seconds: float = 0
    accelerated_seconds: float = 0

    def add(self, other: "ShapeRecord") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.plan = (other.plan or self.plan) if other.last_at > self.last_at else (self.plan or other.plan)
        self.last_at = max(self.last_at, other.last_at)


_SUMS = [field.name for field in fields(ShapeRecord) if field.name not in ("last_at", "plan")]


@dataclass(frozen=True)
class MirrorState:
    space: str
    vectors: int | None  # None while there is no mirror
    seconds_since_check: float | None
    fault: str


@dataclass(frozen=True)
class Snapshot:
    """One process's state, for adding up with the others'."""

    counters: dict[str, float]
    clients: int
    mirrors: Sequence[MirrorState]
    shapes: dict[tuple[str, str], ShapeRecord]  # by role and text


class Statistics:
    def __init__(self) -> None:
        self.counters = dict.fromkeys(COUNTERS, 0.0)
        self.shapes: LRUCache[tuple[str, str], ShapeRecord] = LRUCache(_MOST_SHAPES)

    def note_bug(self, event: str, fault: BaseException) -> None:
        self.counters["internal_errors"] += 1
        log.error(event, exc_info=fault)

    def record(self, role: str, shape: str, call: ShapeRecord) -> None:
        self.shapes.setdefault((role, shape), ShapeRecord()).add(call)
        counters = self.counters
        counters["statements"] += call.calls
        counters["accelerated_statements"] += call.accelerated
        counters["failed_statements"] += call.errors
        counters["statement_seconds"] += call.seconds
        counters["proxy_seconds"] += call.proxy_seconds
        counters["compared_statements"] += call.compared
        counters["differing_statements"] += call.differed
        if call.differed:
            log.warning(
                "shadow mode found a difference", statement=shape, missing=call.missing_rows, extra=call.extra_rows
            )


class Tally:
    """Times one execution of a statement."""

    comparison: Comparison | None = None
    note_seconds: Callable[[float], None] | None = None

    def __init__(
        self,
        statistics: Statistics,
        role: str,
        tokens: Sequence[Token],
        started: float,
        plan: str,
        is_accelerated: bool,
    ) -> None:
        """It is made when the proxy's own work is done."""
        self._statistics, self._role, self._tokens, self._started = statistics, role, tokens, started
        self._call = ShapeRecord(
            calls=1, accelerated=is_accelerated, proxy_seconds=time.monotonic() - started, plan=plan
        )

    def finish(self, is_success: bool) -> None:
        call = self._call
        call.errors, call.seconds, call.last_at = not is_success, time.monotonic() - self._started, time.time()
        if self.note_seconds:
            self.note_seconds(call.seconds - call.proxy_seconds)
        if found := self.comparison:
            call.compared, call.differed = 1, bool(found.missing or found.extra)
            call.missing_rows, call.extra_rows = found.missing, found.extra
            call.plain_seconds, call.accelerated_seconds = found.plain_seconds, found.accelerated_seconds
        self._statistics.record(self._role, without_constants(self._tokens), call)


def without_constants(tokens: Sequence[Token]) -> str:
    """Comments go too, as they may hold anything."""
    kept = tokens[:_MOST_TOKENS]
    text = "".join(
        " " * (before.end < token.start) + ("?" if token.kind in (Kind.STRING, Kind.NUMBER) else token.text)
        for before, token in pairwise([*kept[:1], *kept])
    )
    return text if len(kept) == len(tokens) and len(text) <= _LONGEST_SHAPE else text[:_LONGEST_SHAPE] + " ..."
