"""What the advisor finds. `--json` prints it, and the console gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weproxy.context.advice.aliases import Alias
from weproxy.context.advice.holdout import Gain
from weproxy.context.advice.measures import Coherence, RelationReport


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
    may_be_outlier: bool  # the vectors cannot tell a rare sense from an intruder


@dataclass(frozen=True)
class Outlier:
    value: str
    like: Sequence[str]  # its nearest words


@dataclass(frozen=True)
class Trial:
    """A possible change, and what it gains on data that it has not seen."""

    kind: str  # senses, impute, retrofit, model or describe
    gain: Gain | None = None
    obstacle: str = ""  # why there is no gain to show
    rival: str = ""  # what it was compared with
    by: Sequence[str] = ()  # the relations or columns that it would mix in
    is_in_place: bool = False

    @property
    def helps(self) -> bool:
        return self.gain is not None and self.gain.is_clear and not self.is_in_place


@dataclass(frozen=True)
class ModelReport:
    name: str | None = None  # of the model that was tried, or else of the context's
    relations: Sequence[RelationReport] = ()  # never those that a description has mixed in
    are_vectors_stored: bool = False  # `relations` are about the context's stored vectors, not about bare values
    trials: Sequence[Trial] = ()
    proposed: Mapping[str, str] = field(default_factory=dict)  # the rule's keys `model` and `describe`


@dataclass(frozen=True)
class Advice:
    column: str
    context: str | None  # the context that the column has now
    name: str  # for the context of the suggested rule
    settings: Mapping[str, Any]  # of the context that it has now, or else of `default`, as a rule has them
    mixed_in: Mapping[str, Sequence[str] | None]  # by each of the context's adaptations, or `describe`. None: unknown.
    may_replace: bool  # the rule can take another model or description without a loss
    language: str
    rows: int
    is_sampled: bool
    values: int
    model: ModelReport
    trials: Sequence[Trial]
    spaces: Sequence[SpaceReport]  # of words, if there are any; the fields below are about the first, which is the best
    unmatched: Sequence[str] = ()
    ambiguous: Sequence[Ambiguity] = ()
    outliers: Sequence[Outlier] = ()
    aliases: Sequence[Alias] = ()
    min_similarity: float | None = None
