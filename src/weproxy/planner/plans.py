"""Plans, the rules that choose them, and their printed form."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from weproxy.errors import NotAccelerated, Scope

MOST_QUERIES = 200_000  # distinct arguments of one call
MOST_HINTED_ROWS = 3_000_000  # for one statement; keeps its hint well within jsonb's 256 MB
MOST_CHANGED_ROWS = 1_000  # a statement scores each of them for every query
WORTH_AN_UPDATE = 16  # changed rows, before the next poll; weproxy.checked_in_full has it too
MOST_PENDING_ROWS = 20_000  # that a store lacks, for a statement to embed or score them itself
MOST_SUPPLIED_NUMBERS = 8_000_000  # in the vectors that one statement gets from one context's model
MOST_JOINED_VALUES = 2_000_000  # on one side of a join
LEAST_WORTH_A_HINT = 200  # values in a set that is searched once

_MOST_LEFT_TO_POSTGRES = 200_000_000  # comparisons, of a call past those limits; they take minutes
_SCORING_SECONDS, _MATCHING_SECONDS = 0.5e-6, 10e-6  # of the SQL functions, for one row
_SHARE_WAITED = 0.2
_SHORTEST_UPDATE_SECONDS = 0.004


@dataclass(frozen=True)
class Work:
    """What a call asks for."""

    is_search: bool  # else it compares pairs
    is_complete: bool  # else the probe stopped at its limit
    queries: int = 0
    answers: int = 0
    rows: int = 0  # in the largest set or space searched

    def adding(self, queries: int, k: int, rows: int) -> "Work":
        answers = self.answers + queries * min(k, rows)
        return Work(self.is_search, self.is_complete, self.queries + queries, answers, max(self.rows, rows))


@dataclass(frozen=True)
class Plan:
    is_accelerated: bool
    reason: str
    detail: str = ""  # it may quote the statement's values
    has_search: bool = True
    is_too_large: bool = False  # the statement fails, unless Postgres turns out to need only a few of the answers
    notes: Sequence[str] = ()  # for EXPLAIN
    scope: Scope = Scope.STATEMENT

    def summarize(self, function: str) -> str:
        if not self.has_search:
            return f"{function}: {self.reason}"
        verdict = "accelerated:" if self.is_accelerated else "not accelerated, because"
        verdict = "refused, because" if self.is_too_large else verdict
        return f"{function}: {verdict} {self.reason}"

    def describe(self, function: str) -> list[str]:
        verdict = self.summarize(function) + (self.detail and f": {self.detail}")
        return [verdict, *(f"{function}:   {note}" for note in self.notes)]


def left_to_postgres(decline: NotAccelerated) -> Plan:
    return Plan(False, decline.reason, decline.detail, scope=decline.scope)


def past_the_limits(work: Work, hinted_rows: int) -> Plan | None:
    """The plan for a call that the proxy cannot take on. `hinted_rows` is what the statement's hint holds already."""
    is_costly = work.is_search and work.queries * work.rows > _MOST_LEFT_TO_POSTGRES
    if hinted_rows + work.answers > MOST_HINTED_ROWS:
        return Plan(
            False, f"its answers would take the statement past {MOST_HINTED_ROWS:,} rows", is_too_large=is_costly
        )
    if is_costly and not work.is_complete:
        return Plan(False, f"it has more than {MOST_QUERIES:,} distinct values", is_too_large=True)
    return None


def is_small_set(members: Iterable[str]) -> bool:
    """Whether Postgres searches it once in less time than a hint takes."""
    return len([*islice(members, LEAST_WORTH_A_HINT)]) < LEAST_WORTH_A_HINT


def accelerated(work: Work, kinds: Iterable[str]) -> Plan:
    if work.is_search:
        what = " and ".join(kinds) + f" search of {counted(work.rows, 'vector')} for {counted(work.queries, 'value')}"
    else:
        what = f"{counted(work.queries, 'pair')} in one batch"
    return Plan(True, what if work.is_complete else f"{what}; Postgres computes the rest")


def spare_rows(queries: int, changed_words: int) -> int:
    """Rows to list beyond k. One bounds the rest, and the others stand in for words that have changed.

    Each costs about 4% of a search. Only a small batch also gets one for a change that lands after the search.
    """
    return 1 + (queries <= 256) + min(changed_words, 32)


def seconds_in_sql(queries: int, rows: int, matched: int) -> float:
    """For a word operation to match so many values, and to score so many rows for each query."""
    return matched * _MATCHING_SECONDS + queries * rows * _SCORING_SECONDS


def patience_for_mirror(seconds_without_waiting: float) -> float:
    """How long a search may wait for a mirror to catch up. 0 if no update would be done by then."""
    seconds = _SHARE_WAITED * seconds_without_waiting
    return seconds if seconds >= _SHORTEST_UPDATE_SECONDS else 0


def wide_probe_budget(narrow_rows: int, is_filter: bool) -> int:
    """How many arguments to answer in case Postgres evaluates a call for rows that the statement then drops."""
    return min(MOST_QUERIES, (20_000 if is_filter else 512) + 8 * narrow_rows)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
