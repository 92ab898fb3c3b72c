"""What the approximate indexes have in common: they propose candidates, which are then scored exactly."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

from weproxy.index.arrays import Allocate, Arrays, Vectors, aligned, slices
from weproxy.index.best import Best
from weproxy.index.building import Track
from weproxy.index.exact import NO_MASK, ExactIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.rows import COSINE, Mask
from weproxy.kernels.scores import normalize
from weproxy.kernels.shortlists import verify

Parameters = Mapping[str, int]

MOST_BATCHED = 1024  # queries
_ROWS_LEARNT = 20_000
_MOST_HELD = 1 << 21  # candidates of one task, which bounds its memory
_QUERIES_WORTH_A_THREAD = 16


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
    def sample_size(cls, parameters: Parameters) -> int:
        """The most rows that `train` has a use for."""
        return _ROWS_LEARNT

    @classmethod
    @abstractmethod
    def train(cls, sample: Vectors, parameters: Parameters, track: Track) -> Arrays:
        """A model, learnt from some rows in random order."""

    @classmethod
    @abstractmethod
    def encode(cls, model: Arrays, vectors: Vectors, track: Track) -> Self: ...

    @classmethod
    @abstractmethod
    def gather(cls, pieces: Sequence[tuple[Self, Rows]], allocate: Allocate) -> Self:
        """An index of some rows of each of several, which have one model, without encoding those again."""

    @abstractmethod
    def candidates(self, queries: Floats, count: int, effort: Effort, masked: Mask = NO_MASK) -> Best:
        """The rows with the best estimates, in no order."""

    def subset(self, rows: Rows, allocate: Allocate = aligned) -> Self:
        """An index whose row i is rows[i] of this one."""
        return self.gather([(self, rows)], allocate)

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
        """The best k candidates by their true scores. `exact` has the same rows, and says which are masked."""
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

    def candidates_among(self, exact: ExactIndex, queries: Floats, count: int, effort: Effort) -> Best:
        """Rows of one length are ranked by the angle, whatever the metric."""
        is_ready = self.scores_by_metric or exact.coded.metric == COSINE
        return self.candidates(queries if is_ready else normalize(queries)[0], count, effort, exact.coded.masked)

    def _verified(self, exact: ExactIndex, queries: Floats, k: int, count: int, effort: Effort) -> Best:
        return Best(*verify(exact.coded, queries, self.candidates_among(exact, queries, count, effort).rows, k))
