"""Try a model on bare values and on descriptions, and judge it by attributes that it has not read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from weproxy.context.advice.holdout import Scores, compare
from weproxy.context.advice.measures import relation_reports
from weproxy.context.advice.results import ModelReport, Trial
from weproxy.context.advice.sampling import Rows, Sample
from weproxy.context.advice.word_trials import NO_ATTRIBUTE
from weproxy.context.descriptions import read_description
from weproxy.context.methods.geometry import sums_by, unit
from weproxy.context.rules import Context
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.models.model import Model, Prompt

_MOST_FIELDS = 8
_FEWEST_WORDS_OF_PROSE = 4
_CHARACTERS = 150_000  # that the model reads in one round, which takes a small one a second or two
_ALL_MIXED_IN = "the description uses every column that could serve as a test"
_BARE = "the model on bare values"


def described_by(present: Context, column: str) -> list[str]:
    """The other columns that a context's description mixes in."""
    fields = read_description(present.describe).fields if present.describe else []
    return [name for name in dict.fromkeys(fields) if name != column]


@dataclass
class ModelTrials:
    sample: Sample
    present: Context
    stored: Floats | None  # the context's vectors for the tried values
    rivals: Mapping[str, Scores]  # the word vectors

    def without_a_model(self, obstacle: str) -> ModelReport:
        """What the stored vectors alone show."""
        trials = [Trial("model", obstacle=obstacle)] * bool(obstacle)
        if self.stored is None:
            return ModelReport(self.present.model, trials=trials)
        unmixed = {name: self.sample.relations[name] for name in self._unmixed()}
        relations = relation_reports(self.sample.tried, self.stored, unmixed)
        if self.rivals:
            kind = "describe" if self.present.describe else "model"
            trials.insert(0, self._in_place(kind, self.rivals))
        return ModelReport(self.present.model, relations, True, trials)

    def run(self, model: Model, threads: SearchThreads, rows: Rows) -> ModelReport:
        sample, present, report = self.sample, self.present, self.without_a_model("")
        units = model.embed(sample.tried, Prompt.DOCUMENT, threads).units
        bare, is_own = sample.attributes.scores(units), model.name == present.model
        relations = relation_reports(sample.tried, units, sample.relations)
        report = replace(report, name=model.name, relations=report.relations if self.stored is not None else relations)
        trials, rivals = [*report.trials], self.rivals
        if self.stored is not None:
            rivals = {"the stored vectors": sample.attributes.scores(self.stored, self._unmixed_attributes())}
            if is_own and present.describe and (trial := self._in_place("describe", {_BARE: bare})) not in trials:
                trials.append(trial)
        elif present.model and (present.describe or not is_own):
            obstacle = "the context's own vectors are not stored yet, or hidden from this role"
            return replace(report, trials=[Trial("model", obstacle=obstacle)])
        elif present.model:
            rivals = {}
        if not is_own:
            trials.append(self._against("model", bare, rivals or {"chance": sample.attributes.scores(0 * units)}))
        agreeing = [found.name for found in relations if found.agrees and found.name in sample.attributes.names]
        # Attributes that only tell of each other would show a gain, and drown what the values mean.
        fields = self._fields(rows, sample.attributes.telling(agreeing) if agreeing else ())
        if not (is_own and {*fields} <= {*described_by(present, sample.column.name)} and present.describe):
            trials.append(self._describe(model, threads, rows, fields, agreeing, {**rivals, _BARE: bare}))
        helpful, proposed = {trial.kind for trial in trials if trial.helps}, {}
        if helpful or not (present.model or self.rivals):  # without word vectors, there is no other choice
            proposed = {"model": model.name}
        if "describe" in helpful:
            proposed["describe"] = _description(sample.column.name, fields)
        return replace(report, trials=trials, proposed=proposed)

    def _unmixed(self) -> list[str]:
        """The relations that the stored vectors have not read, under their own name or another."""
        attributes, mixed = self.sample.attributes, self._mixed()
        copies = {*attributes.names} - {*attributes.without(mixed)}
        return [name for name in self.sample.relations if name not in (*mixed, *copies)]

    def _unmixed_attributes(self) -> list[str]:
        return self.sample.attributes.without(self._mixed())

    def _mixed(self) -> list[str]:
        return self.sample.relations_on(described_by(self.present, self.sample.column.name))

    def _in_place(self, kind: str, rivals: Mapping[str, Scores]) -> Trial:
        assert self.stored is not None
        scores = self.sample.attributes.scores(self.stored, self._unmixed_attributes())
        return replace(self._against(kind, scores, rivals), is_in_place=True)

    def _against(self, kind: str, scores: Scores, rivals: Mapping[str, Scores]) -> Trial:
        """Compare with the rival that is hardest to beat."""
        trials = []
        for name, rival in rivals.items():
            if not (gain := compare(rival, scores)):
                return Trial(kind, obstacle=_ALL_MIXED_IN if self.sample.attributes.names else NO_ATTRIBUTE)
            trials.append((gain.is_clear, gain.size, Trial(kind, gain, rival=name)))
        return min(trials, key=lambda found: found[:2])[2]

    def _fields(self, rows: Rows, telling: Sequence[str]) -> list[str]:
        """What is worth describing: telling attributes, and columns of prose."""
        attributes, every = self.sample.attributes, [row for some in rows.values() for row in some]

        def is_telling(name: str) -> bool:
            if name in attributes.names:
                return name in telling
            return fmean(len(row[name].split()) for row in every) >= _FEWEST_WORDS_OF_PROSE

        return [*filter(is_telling, every[0] if every else ())][:_MOST_FIELDS]

    def _describe(
        self,
        model: Model,
        threads: SearchThreads,
        rows: Rows,
        fields: Sequence[str],
        agreeing: Sequence[str],
        rivals: Mapping[str, Scores],
    ) -> Trial:
        attributes, scores = self.sample.attributes, dict[str, Floats]()
        if not attributes.names:
            return Trial("describe", obstacle=NO_ATTRIBUTE)
        if not fields:
            return Trial(
                "describe", obstacle="no other text column holds sentences or correlates with the model's vectors"
            )
        unmixed = attributes.names if self.stored is None else self._unmixed_attributes()
        if not (judges := [name for name in unmixed if name in agreeing or not agreeing]):
            return Trial("describe", obstacle=_ALL_MIXED_IN)
        for held, rest in attributes.folds(judges):
            if read := [name for name in fields if name in rest or name not in attributes.names]:
                owners, texts = zip(*self._described(rows, read), strict=True)
                units = model.embed(texts, Prompt.DOCUMENT, threads).units
                means = unit(sums_by(np.array(owners), units, np.arange(len(units)), len(self.sample.tried)))
                scores |= attributes.scores(means, held)
        if not scores:
            return Trial(
                "describe", obstacle="that needs two informative columns, one to describe with and one to test on"
            )
        return replace(self._against("describe", scores, rivals), by=fields)

    def _described(self, rows: Rows, fields: Sequence[str]) -> Iterator[tuple[int, str]]:
        """(the value's place, a description). Long ones are cut, which can only understate their gain."""
        column, tried = self.sample.column.name, self.sample.tried
        template, names = read_description(_description(column, fields))
        longest = max(_CHARACTERS // sum(len(rows.get(value, "-")) for value in tried), 200)
        for place, value in enumerate(tried):
            for row in rows.get(value, [{}]):
                yield place, (template % tuple(value if n == column else row.get(n, "") for n in names))[:longest]


def _description(column: str, fields: Sequence[str]) -> str:
    return ". ".join([f"{{{column}}}", *(f"{name.replace('_', ' ')}: {{{name}}}" for name in fields)])
