"""Which rows of the exact result another result lacks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter

from weproxy.console.executing import StatementResult

Row = Sequence[str | None]

_TOLERANCE = 1e-5


def lost_rows(found: StatementResult, truth: StatementResult, columns: Sequence[int]) -> list[Row]:
    """Rows are told apart by `columns`. Plans may differ in the last digits of a score."""
    theirs, kept = _fractions_by_rest(found, columns), set[int]()
    for rest, wanted in _fractions_by_rest(truth, columns).items():
        given = theirs[rest]
        while wanted and given:
            if all(math.isclose(*pair, abs_tol=_TOLERANCE) for pair in zip(wanted[-1][0], given[-1][0], strict=True)):
                kept.add(wanted.pop()[1])
                del given[-1]
            else:
                max(wanted, given, key=itemgetter(-1)).pop()
    return [row for number, row in enumerate(truth.rows) if number not in kept]


def steady_columns(first: StatementResult, second: StatementResult) -> list[int]:
    """Those that have the same values in two runs of one plan, as one with now() or random() does not."""
    if len(first.rows) != len(second.rows):
        return []
    return [column for column in range(len(first.columns)) if not lost_rows(second, first, [column])]


def why_unmeasurable(truth: StatementResult, columns: Sequence[int], is_aggregate: bool) -> str:
    """Why the share of rows that a plan finds would say nothing about its search. Empty if it does."""
    if not truth.rows:
        return "the query returns no rows"
    if is_aggregate:
        return "the query returns an aggregate, and not the rows that it searches for"
    if not columns:
        return "two exact runs gave different rows"
    if len(truth.rows) > 1 and len({tuple(row[column] for column in columns) for row in truth.rows}) == 1:
        return "all rows look the same; select a key too"
    return ""


def _fractions_by_rest(
    result: StatementResult, columns: Sequence[int]
) -> defaultdict[tuple[str | None, ...], list[tuple[list[float], int]]]:
    """Each row's inexact numbers and its own number, sorted, and keyed by the row's other values."""
    groups = defaultdict(list)
    for number, row in enumerate(result.rows):
        fractions = {
            at: float(value)
            for at in columns
            if (value := row[at]) and result.columns[at].is_inexact and value != "NaN"
        }
        groups[tuple("" if at in fractions else row[at] for at in columns)].append(([*fractions.values()], number))
    for group in groups.values():
        group.sort()
    return groups
