"""Run one query under each plan, and measure its time and its precision."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from weproxy.console import plans
from weproxy.console.executing import Failure, ResultColumn, StatementResult, execute, read_only
from weproxy.console.plans import RunPlan
from weproxy.console.precision import Row, lost_rows, steady_columns, why_unmeasurable
from weproxy.console.running import statements_of
from weproxy.console.tuning import RunSettings, called_functions, takes_tuning, tuned
from weproxy.errors import UserError
from weproxy.metric import has_distance
from weproxy.postgres.upstream import Connection
from weproxy.schema import indexes
from weproxy.sql.functions import Operation
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement

_MOST_ROWS, _MOST_LOST_SHOWN = 100_000, 20
_MOST_RUNS, _ENOUGH_SECONDS = 7, 1.0
_RECALLS = (0.9, 0.99)
_NO_SEARCH = (
    "This query has no search to compare. Try one with knn, an analogy, cosine_similarity or a pgvector distance."
)


@dataclass(frozen=True)
class Trial:
    name: str
    sql: str
    served_by: str
    kind: str  # of the search that really ran
    reasons: Sequence[str]  # why weproxy left searches to Postgres
    seconds: float
    speedup: float | None  # over the first trial. None if weproxy had no part in it.
    precision: float | None
    lost: int
    lost_rows: Sequence[Row]  # the first few


@dataclass(frozen=True)
class PlanComparison:
    rows: int = 0
    columns: Sequence[ResultColumn] = ()
    trials: Sequence[Trial] = ()
    skipped: Sequence[str] = ()  # kinds of index, each with the reason
    unsteady: Sequence[str] = ()  # the columns that change from run to run, and so are not compared
    why_unmeasurable: str = ""
    error: Failure | None = None


@dataclass(frozen=True)
class _Variant:
    name: str
    connection: Connection
    sql: Spliced
    setting: str = ""  # SQL to run first
    index: str | None = None  # the kind that it must use
    is_baseline: bool = False  # weproxy is not to accelerate it

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with read_only(self.connection):
            self.connection.execute(self.setting.encode())
            yield


@dataclass(frozen=True)
class _Measured:
    variant: _Variant
    result: StatementResult
    seconds: float
    plan: RunPlan


class _Failed(Exception):
    """It carries the Failure of the user's query, which has a position in that."""


def compare(proxied: Connection, bypassed: Connection, text: str, settings: RunSettings) -> PlanComparison:
    """The proxy only relays what `bypassed` sends. The recall and the plan in `settings` are ignored."""
    statement, *more = statements_of(text)
    if more or (statement.tokens and not statement.is_plain_query):
        raise UserError("Compare takes one query.")
    try:
        return _compare(*_variants(proxied, bypassed, statement, settings))
    except _Failed as failed:
        return PlanComparison(error=failed.args[0])


def _compare(exact: _Variant, variants: Sequence[_Variant]) -> PlanComparison:
    with exact.transaction():
        truth = _execute(exact)
        nodes = (node for node in plans.postgres_nodes(exact.connection, exact.sql) if node["Node Type"] != "Limit")
        is_aggregate = any(node.get("Strategy") == "Plain" for node in islice(nodes, 1))
    measured, skipped = list[_Measured](), dict[str | None, str]()
    for variant in variants:
        if obstacle := _obstacle(variant):
            skipped[variant.index] = f"{variant.index}: {obstacle}"
        else:
            measured.append(_measure(variant))
    with exact.transaction():  # last, so that it also shows what has changed meanwhile
        columns = steady_columns(truth, _execute(exact))
    why = why_unmeasurable(truth, columns, is_aggregate)
    trials = [_trial(one, measured[0].seconds, None if why else truth, columns) for one in measured]
    unsteady = [column.name for at, column in enumerate(truth.columns) if at not in columns and not why]
    return PlanComparison(len(truth.rows), truth.columns, trials, [*skipped.values()], unsteady, why)


def _variants(
    proxied: Connection, bypassed: Connection, statement: Statement, given: RunSettings
) -> tuple[_Variant, list[_Variant]]:
    """The way to get the true rows, and the ways to measure. The others' speed is relative to the first of these."""

    def sql(**settings: object) -> Spliced:
        return tuned(statement, RunSettings(analogy=given.analogy).model_copy(update=settings))

    explained, functions = _explain(ours := _Variant("through weproxy", proxied, sql())), called_functions(statement)
    if searching := [*filter(takes_tuning, functions)]:
        if pinned := next((function.name for function in searching if function.plan), None):
            raise UserError(
                f"{pinned} always takes the same plan. Compare a function that leaves it open, such as knn."
            )
        variants, kinds = [_Variant("exact", proxied, sql(plan="exact"))], indexes.built_kinds(proxied)
        for kind in kinds:
            for name, verify in ((kind, 0), (f"{kind}, verified", given.verify or None)):
                variants.append(_Variant(name, proxied, sql(plan=kind, probes=given.probes, verify=verify), index=kind))
        variants += [_Variant(f"recall {recall}", proxied, sql(recall=recall)) for recall in _RECALLS if kinds]
        return variants[0], variants
    is_scoring = any(function.operation is Operation.SIMILARITY for function in functions)
    is_hidden = bool(explained.calls) and not functions  # in a view or a function
    if not (is_scoring or is_hidden or has_distance(token.text for token in statement.query)):
        raise UserError(_NO_SEARCH)
    if functions:  # only the proxy can give these calls their contexts, and their model's vectors
        baseline = _Variant("acceleration off", proxied, ours.sql, "SET weproxy.accelerate = off", is_baseline=True)
    else:
        baseline = _Variant("Postgres alone", bypassed, ours.sql, is_baseline=True)
    exactly = f"SET enable_indexscan = off; {baseline.setting}"
    return _Variant("", baseline.connection, ours.sql, exactly), [baseline, ours]


def _obstacle(variant: _Variant) -> str:
    """Why it would not use its index."""
    if not variant.index or variant.index in (plan := _explain(variant)).kinds:
        return ""
    notes = (note.split(": ", 2) for call in plan.calls for note in call.notes)
    whys = [note[2] for note in notes if len(note) == 3 and note[1].split()[0] == variant.index]
    return next(iter([*plan.reasons, *whys]), "this query makes no search that an index could serve")


def _measure(variant: _Variant) -> _Measured:
    """The first run only warms up, unless it is slow."""
    with variant.transaction():
        times = list[float]()
        while len(times) <= _MOST_RUNS and sum(times) <= _ENOUGH_SECONDS:
            started, result = time.time(), _execute(variant)
            times.append(result.seconds)
        if variant.is_baseline:
            plan = RunPlan(served_by=plans.postgres_server(variant.connection, variant.sql))
        else:
            plan = plans.plan_of(variant.connection, variant.sql, started)
    return _Measured(variant, result, statistics.median(times[1:] or times), plan)


def _trial(one: _Measured, baseline_seconds: float, truth: StatementResult | None, columns: Sequence[int]) -> Trial:
    variant, plan = one.variant, one.plan
    lost = lost_rows(one.result, truth, columns) if truth else []
    is_fair = variant.is_baseline or plan.is_accelerated
    return Trial(
        name=variant.name,
        sql=f"{variant.setting};\n" * bool(variant.setting) + variant.sql.text.strip(),
        served_by=plan.served_by or "Postgres",
        kind=" and ".join(plan.kinds) or ("exact" if plan.is_accelerated else "Postgres"),
        reasons=plan.reasons or ["not accelerated, because it searches no attached column"] * (not is_fair),
        seconds=one.seconds,
        speedup=baseline_seconds / one.seconds if is_fair else None,
        precision=1 - len(lost) / len(truth.rows) if truth else None,
        lost=len(lost),
        lost_rows=lost[:_MOST_LOST_SHOWN],
    )


def _explain(variant: _Variant) -> RunPlan:
    with variant.transaction():
        if (plan := plans.explain(variant.connection, variant.sql)).error:
            raise _Failed(plan.error)
        return plan


def _execute(variant: _Variant) -> StatementResult:
    if (result := execute(variant.connection, variant.sql, _MOST_ROWS, may_cancel=True)).error:
        raise _Failed(result.error)
    if result.is_cut:
        raise UserError(f"Compare takes a query with at most {_MOST_ROWS:,} rows and 8 MB.")
    return result
