"""Try each adaptation of word vectors on a sample, and judge it by what it has not seen."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from psycopg import sql

from weproxy.context.advice.holdout import Scores, compare, gain_of
from weproxy.context.advice.results import Trial
from weproxy.context.advice.word_spaces import SpaceAnalysis
from weproxy.context.lexicons import known_words, labelled_grouping
from weproxy.context.methods.geometry import unit
from weproxy.context.methods.imputing import Imputation, Imputer, Word
from weproxy.context.methods.retrofitting import USUAL_STRENGTH, LabelledGrouping, guesses, retrofit
from weproxy.context.methods.senses import SenseFinder
from weproxy.context.words import STEPS, stacked
from weproxy.kernels.jit import Floats
from weproxy.postgres.upstream import Connection
from weproxy.schema.installation import vector_schema

NEAREST_WORDS = 200
NO_ATTRIBUTE = "no other column puts enough of the values into groups"

_NO_JUDGE = "no other column correlates with the vectors, so there is nothing to test on"
_MOST_SENSES = 20
_WITH_MARKS = """
    SELECT weproxy.with_marks(%b::real[]::{}.vector, ARRAY(
      SELECT word FROM unnest(weproxy.split_words(value)) word WHERE word <> ALL (%s::text[])
    ), value, %s::text[], %s::text)::real[] FROM (SELECT %s::text) given (value)
"""


class WordTrials:
    def __init__(self, connection: Connection, analysis: SpaceAnalysis) -> None:
        self._connection, self._analysis, self._sample = connection, analysis, analysis.sample
        self._attributes, self._name = self._sample.attributes, f"space {analysis.space.name}"
        self._units = stacked(self._sample.tried, analysis.matches, analysis.space)
        self._agreeing = [r.name for r in analysis.report.relations if r.agrees and r.name in self._attributes.names]
        self._plain = self._attributes.scores(self._units)
        # What a model has to beat: the space, and each adaptation that helps.
        self.rivals: dict[str, Scores] = {self._name: self._plain}

    def run(self, in_place: Collection[str]) -> Iterator[Trial]:
        for kind, trial in {"senses": self._senses, "impute": self._impute, "retrofit": self._retrofit}.items():
            if found := trial():
                yield replace(found, is_in_place=kind in in_place)

    def _senses(self) -> Trial | None:
        """Find the senses from half of the column's words, and look for the other half among their neighbours."""
        analysis = self._analysis
        if not (ambiguous := [found.value for found in analysis.ambiguous][:_MOST_SENSES]):
            return None
        others = stacked((word for word in analysis.words if word not in ambiguous), analysis.matches, analysis.space)
        if len(others) < 2:
            return Trial("senses", obstacle="too few of the values are words with one sense")
        plain, before, after = stacked(ambiguous, analysis.matches, analysis.space), [], []
        for seen, held in ((others[::2], others[1::2]), (others[1::2], others[::2])):
            finder = SenseFinder(analysis.vocabulary, np.concatenate([seen, plain]))
            adapted = np.array([sense.vector if (sense := finder.sense_of(one)) else one for one in plain])
            before.append(self._share_near(held, plain))
            after.append(self._share_near(held, adapted))
        return Trial("senses", gain_of(np.concatenate(before), np.concatenate(after)), rival=self._name)

    def _share_near(self, held: Floats, vectors: Floats) -> Floats:
        """For each of `held`, the share of `vectors` that have it among their nearest words."""
        bounds = np.sort(self._analysis.vocabulary.units @ vectors.T, axis=0)[-NEAREST_WORDS:][0]
        return np.asarray((held @ vectors.T >= bounds).mean(axis=1))

    def _impute(self) -> Trial | None:
        if not (missing := [v for v in self._sample.tried if v in self._analysis.unknown_words]):
            return None
        if not self._agreeing:
            return Trial("impute", obstacle=_NO_JUDGE if self._attributes.names else NO_ATTRIBUTE)
        analysis, scores = self._analysis, dict[str, Floats]()
        known = known_words(self._connection, analysis.space, (analysis.tokens[value] for value in missing))
        imputer = Imputer(analysis.vocabulary, unit(self._units.sum(axis=0)))
        for held, rest in self._attributes.folds(self._agreeing):
            related = guesses(self._units, [self._groupings[name] for name in rest if name in self._groupings])
            scores |= self._attributes.scores(self._imputed(imputer, known, related), held)
        return self._judged("impute", scores)

    def _imputed(self, imputer: Imputer, known: Mapping[str, Word], related: Floats) -> Floats:
        analysis, units, found = self._analysis, self._units.copy(), dict[int, Imputation]()
        for row, value in enumerate(values := self._sample.tried):
            if value in analysis.unknown_words and (
                guess := imputer.impute(analysis.tokens[value], known, related[row])
            ):
                found[row] = guess
        given = [(g.total.tolist(), [*g.tokens], [*STEPS], analysis.language, values[row]) for row, g in found.items()]
        if given:
            with self._connection.cursor(binary=True) as cursor:
                query = sql.SQL(_WITH_MARKS).format(sql.SQL(vector_schema(self._connection)))
                cursor.executemany(query, given, returning=True)
                units[[*found]] = unit(np.array([row[0] for _ in cursor.results() for row in cursor.fetchall()]))
        return units

    def _retrofit(self) -> Trial:
        if not self._agreeing:
            return Trial("retrofit", obstacle=_NO_JUDGE if self._attributes.names else NO_ATTRIBUTE)
        scores = dict[str, Floats]()
        for held, rest in self._attributes.folds(self._agreeing):
            if fitted := [self._groupings[name] for name in rest if name in self._groupings]:
                scores |= self._attributes.scores(retrofit(self._units, fitted, USUAL_STRENGTH), held)
        if not scores:
            return Trial("retrofit", obstacle="that needs two informative columns, one to adapt by and one to test on")
        return self._judged("retrofit", scores)

    def _judged(self, kind: str, scores: Scores) -> Trial:
        trial = Trial(kind, compare(self._plain, scores), rival=self._name, by=[*self._groupings])
        if trial.helps:
            self.rivals[f"{self._name} and {kind}"] = scores
        return trial

    @cached_property
    def _groupings(self) -> dict[str, LabelledGrouping]:
        """The relations that are worth mixing in."""
        analysis, attributes = self._analysis, self._attributes
        rows = {value: row for row, value in enumerate(self._sample.tried)}
        telling = attributes.telling(self._agreeing)
        given = self._connection, analysis.space, analysis.language, analysis.vocabulary
        return {name: labelled_grouping(*given, self._sample.relations[name], rows) for name in telling}
