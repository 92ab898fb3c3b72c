"""Examine a column, or a sample of it. This only reads."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from statistics import fmean
from typing import Any

from psycopg.types.json import Jsonb

from weproxy.context.advice import measures
from weproxy.context.advice.aliases import Alias, likely_aliases
from weproxy.context.advice.measures import FEWEST_VALUES, Coherence
from weproxy.context.columns import TableColumn, estimated_rows, find_column, find_relations, read_groups, read_values
from weproxy.context.lexicons import grouping_of
from weproxy.context.methods.senses import SenseFinder
from weproxy.context.rules import Context
from weproxy.context.stored import stored_contexts
from weproxy.context.words import (
    STEPS,
    USUAL_WORDS,
    Space,
    check_language,
    content_words,
    match,
    read_vocabulary,
    stacked,
    word_spaces,
)
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.schema import installation
from weproxy.schema.installation import scalar

SAMPLE_ROWS = 5000

_MOST_VALUES, _MOST_PAIRS, _MOST_RELATIONS = 8000, 20_000, 12
_MOST_TRIED_FOR_SENSES, _MOST_SHOWN = 300, 10
_CHANCE_ADMITTED = 0.05
_WORTH_OF_WORDS = 0.6  # of a value all of whose words are known, beside one that is known as a whole
_CONTEXT = "SELECT context FROM weproxy.ruled_columns WHERE (schema_name, table_name, column_name) = (%s, %s, %s)"
_SIMILARITY_AT = """
    SELECT round(weproxy.similarity_at(%s, 1, weproxy.calibrated(rule, ARRAY(
      SELECT embedding FROM weproxy.matches(%s, rule, true))))::numeric, 2)::float8
    FROM jsonb_populate_record(NULL::weproxy.contexts, %s) rule
"""


@dataclass(frozen=True)
class Contradiction:
    value: str
    has: str
    nearer: str


@dataclass(frozen=True)
class RelationReport:
    name: str
    groups: int
    within_groups: float
    shuffled: float
    score: float
    separation: float
    agrees: bool
    contradictions: Sequence[Contradiction]


@dataclass(frozen=True)
class SpaceReport:
    name: str
    steps: Mapping[str, int]  # how many values each match step is the first to find, and `none` for the rest
    coverage: float
    coherence: Coherence | None
    relations: Sequence[RelationReport]
    fit: float


@dataclass(frozen=True)
class Ambiguity:
    value: str
    like: Sequence[str]
    unlike: Sequence[str]


@dataclass(frozen=True)
class Outlier:
    value: str
    similarity: float


@dataclass(frozen=True)
class Advice:
    column: str
    context: str | None  # the context that the column has now
    name: str  # for the context of the suggested rule
    settings: Mapping[str, Any]  # of the context that it has now, or else of `default`, as a rule has them
    language: str
    rows: int
    is_sampled: bool
    values: int
    spaces: Sequence[SpaceReport]  # the best first; the fields below are about that space
    unmatched: Sequence[str]
    ambiguous: Sequence[Ambiguity]
    outliers: Sequence[Outlier]
    aliases: Sequence[Alias]
    min_similarity: float | None


@dataclass(frozen=True)
class _Sample:
    language: str
    values: Sequence[str]
    tokens: Mapping[str, Sequence[str]]
    relations: Mapping[str, Sequence[Sequence[str]]]


def advise(connection: Connection, written: str, language: str | None = None) -> Advice:
    """`language` is by default that of the column's context."""
    installation.require_installed(connection)
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off")
        column = find_column(connection, written)
        context, contexts = scalar(connection, _CONTEXT, *column.address), stored_contexts(connection)
        present = contexts.get(context or "default", Context.model_construct())
        sample = _take_sample(connection, column, language := language or present.language)
        analyses = [_SpaceAnalysis(connection, sample, space) for space in _usable_spaces(connection)]
        best, *_ = analyses = sorted(analyses, key=lambda analysis: -analysis.report.fit)
        if (rows := estimated_rows(connection, column)) <= SAMPLE_ROWS:
            rows = scalar(
                connection, f"SELECT count(*) FROM (SELECT FROM {column.relation} LIMIT {20 * SAMPLE_ROWS}) some_rows"
            )
        return Advice(
            scalar(connection, "SELECT weproxy.column_name(%s::oid, %s)", column.oid, column.name),
            context,
            context or _unused_name(column, contexts),
            present.model_dump(exclude_defaults=True, exclude=None if context else {"space", "columns"}),
            language,
            rows,
            rows > SAMPLE_ROWS,
            len(sample.values),
            [analysis.report for analysis in analyses],
            [value for value in sample.values if value not in best.matches][:_MOST_SHOWN],
            best.ambiguous(),
            best.outliers(),
            likely_aliases(sample.values, best.unknown_words, best.matches),
            best.min_similarity(),
        )


def _unused_name(column: TableColumn, taken: Collection[str]) -> str:
    """A rule with the name of another context would replace that context."""
    stem = re.sub("[^a-z0-9]", "_", f"{column.table}_{column.name}".lower())
    return next(name for name in chain([stem], (f"{stem}_{number}" for number in count(2))) if name not in taken)


def _take_sample(connection: Connection, column: TableColumn, language: str) -> _Sample:
    if not column.is_text or not column.is_readable:
        raise UserError(f"{column} holds no text" if column.is_readable else f"the role may not read {column}")
    check_language(connection, language)
    if not (values := read_values(connection, column, _MOST_VALUES, SAMPLE_ROWS)):
        raise UserError(f"{column} has no values to examine")
    relations = [relation for relation in find_relations(connection, column) if relation.is_categorical]
    pairs = {r.name: read_groups(connection, r, _MOST_PAIRS, SAMPLE_ROWS) for r in relations[:_MOST_RELATIONS]}
    return _Sample(language, values, content_words(connection, values, language), pairs)


def _usable_spaces(connection: Connection) -> list[Space]:
    readable = scalar(connection, "SELECT ARRAY(SELECT id FROM weproxy.readable_spaces)")
    if spaces := [space for space in word_spaces(connection).values() if space.id in readable and not space.sources]:
        return spaces
    raise UserError("the role can read no space of words; run: weproxy load FILE --space NAME --grant ROLE")


class _SpaceAnalysis:
    """A sample, as one space sees it."""

    def __init__(self, connection: Connection, sample: _Sample, space: Space) -> None:
        self._connection, self._sample, self._space = connection, sample, space
        self.matches = match(connection, space, sample.values, language=sample.language)
        self._known = [*self.matches]
        self._units = stacked(self._known, self.matches, space)
        self._can_measure = len(self._known) >= FEWEST_VALUES
        self.unknown_words = {
            value: len(tokens) - (len(found.entries) if found else 0)
            for value, tokens in sample.tokens.items()
            if not ((found := self.matches.get(value)) and found.is_whole)
        }
        self.report = self._report()

    def ambiguous(self) -> list[Ambiguity]:
        words = [value for value in self._known if self.matches[value].is_whole]
        if not words:
            return []
        finder = SenseFinder(
            read_vocabulary(self._connection, self._space, USUAL_WORDS), stacked(words, self.matches, self._space)
        )
        senses = (
            (value, finder.sense_of(self.matches[value].vector))
            for value in words[:: len(words) // _MOST_TRIED_FOR_SENSES + 1]
        )
        return [Ambiguity(value, sense.like, sense.unlike) for value, sense in senses if sense]

    def outliers(self) -> list[Outlier]:
        found = measures.outliers(self._units) if self._can_measure else []
        return [Outlier(self._known[row], similarity) for row, similarity in found[:_MOST_SHOWN]]

    def min_similarity(self) -> float | None:
        given = 1 - _CHANCE_ADMITTED, self._known[:: len(self._known) // 200 + 1]
        rule = Jsonb({"space": self._space.id, "match": STEPS, "language": self._sample.language})
        return scalar(self._connection, _SIMILARITY_AT, *given, rule) if self._can_measure else None

    def _report(self) -> SpaceReport:
        """The fit is the coverage, times how well the vectors set the column apart and agree with its relations."""
        sample, steps = self._sample, Counter(found.step for found in self.matches.values())
        counts = {step: steps[step] for step in STEPS} | {"none": len(sample.values) - len(self._known)}
        coverage = fmean(map(self._worth, sample.values))
        if not self._can_measure:
            return SpaceReport(self._space.name, counts, coverage, None, [], coverage / 2)
        common = read_vocabulary(self._connection, self._space, USUAL_WORDS // 5).common
        coherence = measures.coherence(self._units, common)
        relations = [*filter(None, (self._relation(name, pairs) for name, pairs in sample.relations.items()))]
        quality = fmean([coherence.separation, *([fmean(r.separation for r in relations)] if relations else [])])
        return SpaceReport(self._space.name, counts, coverage, coherence, relations, coverage * quality)

    def _worth(self, value: str) -> float:
        if value not in self.unknown_words:
            return 1
        return (
            _WORTH_OF_WORDS
            * (1 - self.unknown_words[value] / max(len(self._sample.tokens[value]), 1))
            * (value in self.matches)
        )

    def _relation(self, name: str, pairs: Sequence[Sequence[str]]) -> RelationReport | None:
        grouping, labels = grouping_of(pairs, {value: row for row, value in enumerate(self._known)})
        if (found := measures.agreement(self._units, grouping)) is None:
            return None
        odd = measures.contradictions(self._units, grouping, _MOST_SHOWN // 2) if found.is_clear else []
        shown = [Contradiction(self._known[row], labels[own], labels[nearer]) for row, own, nearer in odd]
        return RelationReport(name, len(labels), **vars(found), agrees=found.is_clear, contradictions=shown)
