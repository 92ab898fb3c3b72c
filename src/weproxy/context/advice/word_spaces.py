"""A sample, as one space of words sees it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean

from psycopg.types.json import Jsonb

from weproxy.context.advice import measures
from weproxy.context.advice.measures import FEWEST_VALUES
from weproxy.context.advice.outliers import find_outliers
from weproxy.context.advice.results import Ambiguity, Outlier, SpaceReport
from weproxy.context.advice.sampling import Sample
from weproxy.context.methods.geometry import Vocabulary
from weproxy.context.methods.senses import SenseFinder, has_topic
from weproxy.context.words import STEPS, USUAL_WORDS, Space, content_words, match, read_vocabulary, stacked, word_spaces
from weproxy.postgres.upstream import Connection
from weproxy.schema.installation import scalar

MOST_SHOWN = 10

_MOST_TRIED_FOR_SENSES = 300
_CHANCE_ADMITTED = 0.05
_WORTH_OF_WORDS = 0.6  # of a value all of whose words are known, beside one that is known as a whole
_SIMILARITY_AT = """
    SELECT round(weproxy.similarity_at(%s, 1, weproxy.calibrated(rule, ARRAY(
      SELECT embedding FROM weproxy.matches(%s, rule, true))))::numeric, 2)::float8
    FROM jsonb_populate_record(NULL::weproxy.contexts, %s) rule
"""


def analyse_spaces(connection: Connection, sample: Sample, language: str) -> list["SpaceAnalysis"]:
    """For each loaded space that the role may read, the best first."""
    readable = scalar(connection, "SELECT ARRAY(SELECT id FROM weproxy.readable_spaces)")
    spaces = [space for space in word_spaces(connection).values() if space.id in readable and not space.sources]
    tokens = content_words(connection, sample.values, language) if spaces else {}
    analyses = (SpaceAnalysis(connection, sample, space, language, tokens) for space in spaces)
    return sorted(analyses, key=lambda analysis: -analysis.report.fit)


class SpaceAnalysis:
    """It uses the space's own vectors, so nothing that an adaptation has mixed in can count as agreement."""

    def __init__(
        self, connection: Connection, sample: Sample, space: Space, language: str, tokens: Mapping[str, Sequence[str]]
    ) -> None:
        self._connection, self.sample, self.space = connection, sample, space
        self.language, self.tokens = language, tokens
        self.matches = match(connection, space, sample.values, language=language)
        self._known = [*self.matches]
        self._units = stacked(self._known, self.matches, space)
        self._can_measure = len(self._known) >= FEWEST_VALUES
        self.words = [value for value in self._known if self.matches[value].is_whole]
        self.unknown_words = {
            value: len(some) - (len(found.entries) if found else 0)
            for value, some in tokens.items()
            if not ((found := self.matches.get(value)) and found.is_whole)
        }
        self.report = self._report()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._connection, self.space, USUAL_WORDS)

    @cached_property
    def ambiguous(self) -> list[Ambiguity]:
        if not self.words:
            return []
        finder = SenseFinder(self.vocabulary, stacked(self.words, self.matches, self.space))
        tried = self.words[:: len(self.words) // _MOST_TRIED_FOR_SENSES + 1]
        senses = ((value, finder.sense_of(self.matches[value].vector)) for value in tried)
        return [Ambiguity(value, sense.like, sense.unlike, value in self._outlying) for value, sense in senses if sense]

    def outliers(self) -> list[Outlier]:
        ambiguous = {one.value for one in self.ambiguous}
        return [Outlier(value, like) for value, like in self._outlying.items() if value not in ambiguous][:MOST_SHOWN]

    @cached_property
    def _outlying(self) -> dict[str, list[str]]:
        """Nothing can be said of a value with an unknown word."""
        values = [value for value in self._known if not self.unknown_words.get(value)]
        if len(values) < FEWEST_VALUES or not has_topic(stacked(values, self.matches, self.space), self.vocabulary):
            return {}
        found = find_outliers([self.matches[value] for value in values], self.vocabulary)
        return {values[row]: like for row, like in found}

    def min_similarity(self) -> float | None:
        given = 1 - _CHANCE_ADMITTED, self._known[:: len(self._known) // 200 + 1]
        rule = Jsonb({"space": self.space.id, "match": STEPS, "language": self.language})
        return scalar(self._connection, _SIMILARITY_AT, *given, rule) if self._can_measure else None

    def _report(self) -> SpaceReport:
        """The fit is the coverage, times how well the vectors set the column apart and agree with its relations."""
        sample, steps = self.sample, Counter(found.step for found in self.matches.values())
        counts = {step: steps[step] for step in STEPS} | {"none": len(sample.values) - len(self._known)}
        coverage = fmean(map(self._worth, sample.values))
        if not self._can_measure:
            return SpaceReport(self.space.name, counts, coverage, None, [], coverage / 2)
        common = read_vocabulary(self._connection, self.space, USUAL_WORDS // 5).common
        coherence = measures.coherence(self._units, common)
        relations = measures.relation_reports(self._known, self._units, sample.relations)
        quality = fmean([coherence.separation, *([fmean(r.separation for r in relations)] if relations else [])])
        return SpaceReport(self.space.name, counts, coverage, coherence, relations, coverage * quality)

    def _worth(self, value: str) -> float:
        if value not in self.unknown_words:
            return 1
        known = 1 - self.unknown_words[value] / max(len(self.tokens[value]), 1)
        return _WORTH_OF_WORDS * known * (value in self.matches)
