"""What the approximate indexes have in common: they propose candidates, which are then scored exactly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

from weproxy.index.arrays import Arrays, slices
from weproxy.index.best import Best
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.shortlists import verify

Parameters = Mapping[str, int]
Track = Callable[[Sequence[Any], str], Iterable[Any]]
"""Yields the steps of some work, and may show its progress under the description."""

MOST_BATCHED = 1024  # queries
ROWS_PER_STEP = 8192  # of encoding
_MOST_HELD = 1 << 21  # candidates of one task, which bounds its memory
_QUERIES_WORTH_A_THREAD = 16


def quietly(steps: Sequence[Any], description: str) -> Iterable[Any]:
    return steps


@dataclass(frozen=True)
class Effort:
    probes: int = 1  # lists, or buckets of each table
    verify: int = 0  # candidates to score exactly. The k that are returned always are.
    is_batched: bool = True


class ApproximateIndex(ABC):
    """An immutable sketch of unit vectors: a small `model`, learnt once, and the `codes` of the rows under it."""

    LIMITS: ClassVar[Mapping[str, int]] = {}  # each parameter's highest value
    BATCHING: ClassVar[Sequence[bool]] = (False, True)  # the values of `Effort.is_batched` that it can honour
    scores_by_metric: ClassVar[bool] = False  # else by the cosine

    def __init__(self, model: Arrays, codes: Arrays) -> None:
        self.model, self.codes = model, codes

    @classmethod
    @abstractmethod
    def parameters(cls, rows: int, width: int, given: Parameters) -> Parameters:
        """`given`, with defaults that suit the data. ValueError if they cannot work."""

    @classmethod
    @abstractmethod
    def train(cls, units: Floats, usable: Rows, parameters: Parameters, track: Track) -> Arrays:
        """A model, learnt from a sample of units[usable]. `usable` is in random order."""

    @classmethod
    @abstractmethod
    def encode(cls, model: Arrays, units: Floats, track: Track) -> Self: ...

    @abstractmethod
    def candidates(self, queries: Floats, count: int, effort: Effort) -> Best:
        """The rows with the best estimates, in no order."""

    @abstractmethod
    def subset(self, rows: Rows) -> Self:
        """An index whose row i is rows[i] of this one."""

    @abstractmethod
    def without(self, rows: Rows) -> Self:
        """The same index with `rows` masked."""

    @property
    def most_probes(self) -> int:
        return 1

    @property
    def is_exact(self) -> bool:
        """Whether its estimates are the true scores, for the queries that are two-valued."""
        return False

    @property
    def share_per_probe(self) -> float:
        """About how much of the rows each probe compares with the query."""
        return 1 / self.most_probes

    def search(self, exact: ExactIndex, queries: Floats, k: int, effort: Effort, threads: SearchThreads) -> Best:
        """The best k candidates by their true cosines. `exact` has the same rows."""
        count = max(k, min(effort.verify, len(exact)))
        if len(queries) == 1:
            return self._verified(exact, queries, k, count, effort)
        best = Best.empty(len(queries), k)

        def search_group(group: slice) -> None:
            found = self._verified(exact, queries[group], k, count, effort)
            best.scores[group], best.rows[group] = found.scores, found.rows

        share = max(-(-len(queries) // threads.count()), _QUERIES_WORTH_A_THREAD)
        size = min(share, self._most_batched, _MOST_HELD // count + 1)
        threads.run(partial(search_group, group) for group in slices(len(queries), size))
        return best

    @property
    def _most_batched(self) -> int:
        return MOST_BATCHED

    def _verified(self, exact: ExactIndex, queries: Floats, k: int, count: int, effort: Effort) -> Best:
        candidates = self.candidates(queries, count, effort).rows
        return Best(*verify(exact.coded.units, exact.coded.sources, queries, candidates, k))
