"""Examine a column, or a sample of it. This only reads."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, count

import numpy as np

from weproxy.context import adaptations, lexicons
from weproxy.context.advice.aliases import likely_aliases
from weproxy.context.advice.holdout import Scores
from weproxy.context.advice.model_choice import ModelChoice
from weproxy.context.advice.model_trials import ModelTrials, described_by
from weproxy.context.advice.results import Advice, ModelReport
from weproxy.context.advice.sampling import SAMPLE_ROWS, Rows, Sample, read_rows, take_sample
from weproxy.context.advice.word_spaces import MOST_SHOWN, SpaceAnalysis, analyse_spaces
from weproxy.context.advice.word_trials import NO_ATTRIBUTE, WordTrials
from weproxy.context.columns import TableColumn, estimated_rows, find_column
from weproxy.context.methods.geometry import unit
from weproxy.context.rules import Context
from weproxy.context.staleness import may_read_adaptations
from weproxy.context.stored import stored_contexts
from weproxy.context.words import check_language
from weproxy.errors import UserError
from weproxy.kernels.jit import Floats
from weproxy.models.model import ModelError
from weproxy.postgres.upstream import Connection
from weproxy.schema import installation
from weproxy.schema.installation import scalar

_ENOUGH_STORED = 0.9  # of the values; the rest may be new
_OF_ITS_OWN_COLUMNS = {"space", "columns", "describe"}
_CONTEXT = "SELECT context FROM weproxy.ruled_columns WHERE (schema_name, table_name, column_name) = (%s, %s, %s)"
_WRITTEN = "SELECT concat_ws('.', quote_ident(nullif(%s, 'public')), quote_ident(%s), quote_ident(%s))"
_STORED = """
    SELECT value, embedding::real[] FROM weproxy.readable_values_{}
    WHERE word = ANY (ARRAY(SELECT weproxy.value_key(unnest(%s::text[])))) AND embedding IS NOT NULL
"""


def advise(
    connection: Connection, written: str, language: str | None = None, models: ModelChoice | None = None
) -> Advice:
    """`language` is by default that of the column's context. Without `models`, no model is loaded."""
    if is_installed := installation.installed_version(connection) is not None:
        installation.install(connection)
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off")
        column = find_column(connection, written)
        context = scalar(connection, _CONTEXT, *column.address) if is_installed else None
        contexts = stored_contexts(connection) if is_installed else {}
        present = contexts.get(context or "default", Context.model_construct())
        check_language(connection, language := language or present.language)
        sample, rows = take_sample(connection, column), _count_rows(connection, column)
        advice = Advice(
            column=scalar(connection, _WRITTEN, *column.address),
            context=context,
            name=context or _unused_name(column, contexts),
            settings=present.model_dump(exclude_defaults=True, exclude=None if context else _OF_ITS_OWN_COLUMNS),
            mixed_in=_mixed_in(connection, context, present, column) if context else {},
            may_replace=not context or _has_only_a_rule(connection, context, present),
            language=language,
            rows=rows,
            is_sampled=rows > SAMPLE_ROWS,
            values=len(sample.values),
            model=ModelReport(),
            trials=[],
            spaces=[],
        )
        rivals: dict[str, Scores] = {}
        if is_installed and (analyses := analyse_spaces(connection, sample, language)):
            advice, rivals = _with_words(connection, advice, analyses)
        stored = _stored_vectors(connection, context, sample) if context and present.model else None
        trials = ModelTrials(
            sample, present if context else present.model_copy(update={"describe": None}), stored, rivals
        )
        fields = read_rows(connection, sample) if models else {}
        recorded = connection.execute("SELECT name, revision FROM weproxy.models").fetchall() if is_installed else []
    if not (models or advice.spaces or stored is not None):
        raise UserError(
            f"the role can read no word vectors, and no stored vectors of {column}; load some with weproxy load,"
            f" or try a model with: weproxy advise {advice.column}"
        )
    report = _try_model(trials, models, dict(recorded), fields)  # outside the transaction, as a download takes its time
    return replace(advice, model=replace(report, trials=()), trials=[*advice.trials, *report.trials])


def _with_words(
    connection: Connection, advice: Advice, analyses: Sequence[SpaceAnalysis]
) -> tuple[Advice, dict[str, Scores]]:
    """Also returns what a model has to beat."""
    best, trials = analyses[0], WordTrials(connection, analyses[0])
    return replace(
        advice,
        trials=[] if "model" in advice.settings else [*trials.run(advice.mixed_in)],
        spaces=[analysis.report for analysis in analyses],
        unmatched=[value for value in best.sample.values if value not in best.matches][:MOST_SHOWN],
        ambiguous=best.ambiguous,
        outliers=best.outliers(),
        aliases=likely_aliases(best.sample.values, best.unknown_words, best.matches),
        min_similarity=best.min_similarity(),
    ), trials.rivals


def _try_model(trials: ModelTrials, models: ModelChoice | None, revisions: dict[str, str], rows: Rows) -> ModelReport:
    if not models:
        return trials.without_a_model("")
    if not trials.sample.column.is_stored:
        return trials.without_a_model("a model needs the column of a table")
    if not trials.sample.attributes.names and (trials.rivals or trials.present.model):
        return trials.without_a_model(NO_ATTRIBUTE)
    try:
        return trials.run(models.load(trials.present.model, revisions), models.threads, rows)
    except ModelError as error:
        if models.named:
            raise
        return trials.without_a_model(str(error))


def _count_rows(connection: Connection, column: TableColumn) -> int:
    if (rows := estimated_rows(connection, column)) > SAMPLE_ROWS:
        return rows
    return int(scalar(connection, f"SELECT count(*) FROM (SELECT FROM {column.relation} LIMIT {20 * SAMPLE_ROWS}) few"))


def _unused_name(column: TableColumn, taken: Collection[str]) -> str:
    """A rule with the name of another context would replace that context."""
    stem = re.sub("[^a-z0-9]", "_", f"{column.table}_{column.name}".lower())
    return next(name for name in chain([stem], (f"{stem}_{number}" for number in count(2))) if name not in taken)


def _mixed_in(
    connection: Connection, context: str, present: Context, column: TableColumn
) -> dict[str, Sequence[str] | None]:
    if present.describe:
        return {"describe": described_by(present, column.name)}
    if may_read_adaptations(connection):
        own = (one for one in adaptations.listed(connection) if one.subject == context and one.kind in lexicons.KINDS)
        return {one.kind: one.mixed_in for one in own}
    query = "SELECT ARRAY(SELECT DISTINCT kind FROM weproxy.whole_lexicon WHERE context = %s AND kind = ANY (%s))"
    return {kind: [] if kind == "senses" else None for kind in scalar(connection, query, context, [*lexicons.KINDS])}


def _has_only_a_rule(connection: Connection, context: str, present: Context) -> bool:
    """Whether nothing but this column depends on the context's vectors."""
    if context == "default" or len(present.columns) > 1 or present.sense or not may_read_adaptations(connection):
        return False
    query = """SELECT NOT EXISTS (SELECT FROM weproxy.whole_lexicon WHERE context = %s)
                  AND NOT EXISTS (SELECT FROM weproxy.adaptations WHERE subject = %s AND kind = ANY (%s))"""
    return bool(scalar(connection, query, context, context, [*lexicons.KINDS]))


def _stored_vectors(connection: Connection, context: str, sample: Sample) -> Floats | None:
    """For the tried values. None if the store lacks many, or if the role may not read it."""
    space = scalar(connection, "SELECT space FROM weproxy.contexts WHERE name = %s", context)
    cursor = connection.execute(_STORED.format(int(space)).encode(), (sample.tried,), binary=True)
    found: dict[str, list[float]] = dict(cursor.fetchall())
    if len(found) < _ENOUGH_STORED * len(sample.tried):
        return None
    zero = [0.0] * len(next(iter(found.values())))
    return unit(np.array([found.get(value, zero) for value in sample.tried]))
