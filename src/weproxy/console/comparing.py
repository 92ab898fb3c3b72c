"""Run one query under each plan, and measure its time and its precision."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from weproxy.console.running import Failure, StatementResult, execute, explain_query, read_only, statements_of
from weproxy.console.tuning import RunSettings, scores_texts, searching_functions, tuned
from weproxy.errors import UserError
from weproxy.metric import has_distance
from weproxy.postgres.upstream import Connection
from weproxy.schema import indexes
from weproxy.sql.statement import Statement

_MOST_ROWS = 100_000
_MOST_RUNS, _ENOUGH_SECONDS = 7, 1.0
_RECALLS = (0.9, 0.99)
_TOLERANCE = 1e-5
_SEARCH = re.compile(r": accelerated: (?!only for)(.+?) search of")


@dataclass(frozen=True)
class Trial:
    name: str
    kind: str  # of the search that really ran
    seconds: float
    precision: float
    sql: str


@dataclass(frozen=True)
class PlanComparison:
    rows: int = 0
    trials: Sequence[Trial] = ()
    skipped: Sequence[str] = ()
    error: Failure | None = None


@dataclass(frozen=True)
class _Variant:
    name: str  # empty for a variant that only finds the true rows
    settings: RunSettings
    setting: str = ""  # SQL to run first


def compare(connection: Connection, text: str, settings: RunSettings) -> PlanComparison:
    """The recall and the plan in `settings` are ignored, as each variant has its own."""
    if len(statements := statements_of(text)) > 1 or not (statement := statements[0]).query or statement.explain:
        raise UserError("Compare takes one query.")
    truth: StatementResult | None = None
    trials, skipped = list[Trial](), list[str]()
    for variant in _variants(connection, statement, settings):
        sql, kind = tuned(statement, variant.settings), "exact"
        with read_only(connection):
            connection.execute(variant.setting.encode())
            if truth:
                if (plan := explain_query(connection, sql.text)).error:
                    return PlanComparison(error=plan.error)
                kind = _kind_of("\n".join(plan.weproxy))
                if variant.settings.plan and variant.settings.plan not in kind:
                    skipped.append(variant.name)
                    continue
            results = [execute(connection, sql, _MOST_ROWS, may_cancel=True)]  # which only warms up, unless it is slow
            while variant.name and _needs_another(results):
                results.append(execute(connection, sql, _MOST_ROWS, may_cancel=True))
        if (last := results[-1]).error:
            return PlanComparison(error=last.error)
        if last.is_cut:
            raise UserError(f"Compare takes a query with at most {_MOST_ROWS:,} rows and 8 MB.")
        truth = truth or last
        if variant.name:
            times = [result.seconds for result in results[1:] or results]
            shown = f"{variant.setting};\n" * bool(variant.setting) + sql.text.strip()
            trials.append(Trial(variant.name, kind, statistics.median(times), precision(last, truth), shown))
    return PlanComparison(len(truth.rows) if truth else 0, trials, skipped)


def precision(found: StatementResult, truth: StatementResult) -> float:
    """The share of the true rows that were found. Plans may differ in the last digits of a score."""
    if not truth.rows:
        return float(not found.rows)
    theirs, shared = _fractions_by_rest(found), 0
    for rest, wanted in _fractions_by_rest(truth).items():
        given = theirs[rest]
        while wanted and given:
            if all(math.isclose(*pair, abs_tol=_TOLERANCE) for pair in zip(wanted[-1], given[-1], strict=True)):
                shared += 1
                del wanted[-1], given[-1]
            else:
                max(wanted, given, key=itemgetter(-1)).pop()
    return shared / len(truth.rows)


def _variants(connection: Connection, statement: Statement, given: RunSettings) -> Iterator[_Variant]:
    """The ways to run the query. The exact one comes first, as it gives the true rows."""
    plain, functions = RunSettings(analogy=given.analogy), searching_functions(statement)
    if pinned := next((function.name for function in functions if function.plan), None):
        raise UserError(f"{pinned} always takes the same plan. Compare a function that leaves it open, such as knn.")
    if functions:
        yield _Variant("exact", plain.model_copy(update={"plan": "exact"}))
        kinds = indexes.built_kinds(connection)
        for kind in kinds:
            for name, verify in ((kind, 0), (f"{kind}, verified", given.verify or None)):
                yield _Variant(name, plain.model_copy(update={"plan": kind, "probes": given.probes, "verify": verify}))
        for recall in _RECALLS if kinds else ():
            yield _Variant(f"recall {recall}", plain.model_copy(update={"recall": recall}))
    elif has_distance([token.text for token in statement.query]):
        yield _Variant("", plain, "SET enable_indexscan = off")
        yield _Variant("Postgres alone", plain, "SET weproxy.accelerate = off")
        yield _Variant("through weproxy", plain)
    elif scores_texts(statement):  # its recall comes from its context's rule
        yield _Variant("Postgres alone", plain, "SET weproxy.accelerate = off")
        yield _Variant("through weproxy", plain)
    else:
        raise UserError(
            "This query has no search with plans to compare. "
            "Try one with knn, an analogy, cosine_similarity or a pgvector distance."
        )


def _kind_of(plan: str) -> str:
    """Scores that the proxy computes without a search are exact."""
    return " and ".join(dict.fromkeys(_SEARCH.findall(plan))) or ("exact" if ": accelerated" in plan else "Postgres")


def _needs_another(results: Sequence[StatementResult]) -> bool:
    is_enough = len(results) > _MOST_RUNS or sum(result.seconds for result in results) > _ENOUGH_SECONDS
    return not (is_enough or results[-1].error or results[-1].is_cut)


def _fractions_by_rest(result: StatementResult) -> defaultdict[tuple[str | None, ...], list[list[float]]]:
    """Each row's inexact numbers, sorted, and keyed by the row's other values."""
    groups = defaultdict(list)
    for row in result.rows:
        fractions = {
            at: float(value)
            for at, value in enumerate(row)
            if result.columns[at].is_inexact and value and value != "NaN"
        }
        groups[tuple("" if at in fractions else value for at, value in enumerate(row))].append([*fractions.values()])
    for group in groups.values():
        group.sort()
    return groups
