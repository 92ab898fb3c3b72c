"""What the planner knows of a search, and of the indexes that could serve it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weproxy.metric import Metric
from weproxy.planner.costs import Cost
from weproxy.planner.curves import Curve, Curves
from weproxy.planner.tuning import Tuning

MOST_DRIFT = 0.1  # the share of a space's words that may change before an index's curves are no longer trusted


@dataclass(frozen=True)
class SearchTask:
    queries: int
    k: int
    rows: int
    share: float | None = None  # of the space, if a set is searched
    has_target: bool = True  # rows are ranked by their cosine with one vector
    has_only_words: bool = True  # each such vector is a word's own
    is_two_valued: bool = False  # and has the same number on every axis, but for its sign
    metric: Metric = Metric.COSINE  # also for another distance, if all rows have the same length

    @property
    def depth(self) -> int:
        """About how many rows are fetched, with the spare ones and the query's own."""
        return self.k + 3


class IndexName(NamedTuple):
    name: str
    kind: str

    def __str__(self) -> str:
        return self.kind if self.name == self.kind else f"{self.kind} ({self.name})"


@dataclass(frozen=True, eq=False)
class IndexFacts:
    name: IndexName
    curves: Curves
    unit_costs: Cost
    share_per_probe: float  # of the rows, compared with a query
    batching: Sequence[bool]  # the ways in which it can take several queries
    is_exact_on_two_values: bool = False
    drift: float = 0.0
    metric: Metric = Metric.COSINE

    @property
    def kind(self) -> str:
        return self.name.kind

    @property
    def most_probes(self) -> int:
        return self.curves.probes[-1]

    @property
    def has_drifted(self) -> bool:
        return self.drift > MOST_DRIFT

    def curve(self, task: SearchTask) -> Curve:
        return self.curves.curve(task.k, task.share, task.has_only_words)

    def probes(self, tuning: Tuning) -> int | None:
        return tuning.probes and min(tuning.probes, self.most_probes)

    def best_recall(self, task: SearchTask, tuning: Tuning) -> float:
        """With the settings that the request leaves open at their best."""
        curve, probes = self.curve(task), self.probes(tuning)
        verify = curve.verify[-1] if tuning.verify is None else tuning.verify
        return max(curve.recall(count, verify) for count in ([probes] if probes else curve.probes))


@dataclass(frozen=True, eq=False)
class Facts:
    space: str
    exact_costs: Cost | None = None  # measured only once there is an index to compare with
    indexes: Sequence[IndexFacts] = ()
    unready: Sequence[tuple[IndexName, str]] = ()  # each with the reason

    @property
    def kinds(self) -> set[str]:
        return {index.kind for index in self.indexes} | {name.kind for name, _ in self.unready}


def build_command(space: str, kind: str) -> str:
    return shlex.join(["weproxy", "index", space, "--kind", kind])
