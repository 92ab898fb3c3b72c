"""Run one query under each plan, and measure its time and its precision."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from weproxy.console.running import Failure, Result, execute, explain_query, read_only, statements_of
from weproxy.console.tuning import RunSettings, is_tunable, tuned
from weproxy.errors import UserError
from weproxy.rewrite.nearest.searches import has_distance
from weproxy.rewrite.statement import Statement
from weproxy.store.schema import Connection

_MOST_ROWS = 100_000
_MOST_RUNS, _ENOUGH_SECONDS = 7, 1.0
_RECALLS = (0.9, 0.99)
_SEARCH = re.compile(r": accelerated: (.+?) search of")


@dataclass(frozen=True)
class Trial:
    name: str
    kind: str  # of the search that really ran
    seconds: float
    runs: int
    precision: float
    sql: str


@dataclass(frozen=True)
class Comparison:
    rows: int = 0
    trials: Sequence[Trial] = ()
    skipped: Sequence[str] = ()
    error: Failure | None = None


@dataclass(frozen=True)
class _Way:
    name: str
    settings: RunSettings
    setting: str = ""  # SQL to run first


def compare(connection: Connection, text: str, settings: RunSettings) -> Comparison:
    """Of `settings`, the recall and the plan do not count."""
    if len(statements := statements_of(text)) > 1 or not (statement := statements[0]).query or statement.explain:
        raise UserError("Compare takes one query.")
    truth: Counter[tuple[str | None, ...]] | None = None
    trials, skipped = list[Trial](), list[str]()
    for way in _ways(connection, statement, settings):
        sql = tuned(statement, way.settings)
        with read_only(connection):
            connection.execute(way.setting.encode())
            plan = "\n".join(explain_query(connection, sql.text).weproxy) if truth is not None else ""
            kind = " and ".join(dict.fromkeys(_SEARCH.findall(plan))) or ("exact" if truth is None else "Postgres")
            if truth is not None and way.settings.plan and way.settings.plan not in kind:
                skipped.append(way.name)
                continue
            results = [execute(connection, sql, _MOST_ROWS, may_cancel=True)]  # which only warms up, unless it is slow
            while _needs_another(results):
                results.append(execute(connection, sql, _MOST_ROWS, may_cancel=True))
        if (last := results[-1]).error:
            return Comparison(error=last.error)
        if last.is_cut:
            raise UserError(f"Compare takes a query with at most {_MOST_ROWS:,} rows and 8 MB.")
        truth = _rows(last) if truth is None else truth
        precision = (truth & _rows(last)).total() / truth.total() if truth else float(not last.rows)
        times = [result.seconds for result in results[1:] or results]
        shown = f"{way.setting};\n" * bool(way.setting) + sql.text.strip()
        trials.append(Trial(way.name, kind, statistics.median(times), len(times), precision, shown))
    return Comparison(truth.total() if truth else 0, trials, skipped)


def _ways(connection: Connection, statement: Statement, given: RunSettings) -> Iterator[_Way]:
    """The exact one first."""
    plain = RunSettings(analogy=given.analogy)
    if is_tunable(statement):
        yield _Way("exact", plain.model_copy(update={"plan": "exact"}))
        kinds = [kind for (kind,) in connection.execute("SELECT DISTINCT kind FROM weproxy.indexes ORDER BY 1")]
        for kind in kinds:
            for name, verify in ((kind, 0), (f"{kind}, verified", given.verify or None)):
                yield _Way(name, plain.model_copy(update={"plan": kind, "probes": given.probes, "verify": verify}))
        for recall in _RECALLS if kinds else ():
            yield _Way(f"recall {recall}", plain.model_copy(update={"recall": recall}))
    elif has_distance([token.text for token in statement.query]):
        yield _Way("exact", plain, "SET enable_indexscan = off")
        yield _Way("as written", plain)
        yield _Way("Postgres alone", plain, "SET weproxy.accelerate = off")
    else:
        raise UserError("This query has no search to compare. Try one with knn, an analogy or a pgvector distance.")


def _needs_another(results: Sequence[Result]) -> bool:
    is_enough = len(results) > _MOST_RUNS or sum(result.seconds for result in results) > _ENOUGH_SECONDS
    return not (is_enough or results[-1].error or results[-1].is_cut)


def _rows(result: Result) -> Counter[tuple[str | None, ...]]:
    """Plans may differ in the last digits of a score. So fractions count only if there is nothing else, and rounded."""
    exact = [number for number, column in enumerate(result.columns) if not column.is_inexact]
    if exact:
        return Counter(tuple(row[number] for number in exact) for row in result.rows)
    return Counter(tuple(value and f"{float(value):.4f}" for value in row) for row in result.rows)
