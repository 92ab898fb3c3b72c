"""Turn the kernels' best rows into keys, and a distance within which Postgres will find no other row."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weproxy.index.best import Best
from weproxy.index.crew import Crew
from weproxy.index.keyed import IndexScan, KeyedIndex
from weproxy.kernels.jit import Doubles, Floats
from weproxy.kernels.scores import normalize
from weproxy.metric import Metric
from weproxy.postgres.vectors import lengths_of

_HALF_ROUNDING, _SMALLEST_HALF, _LARGEST_HALF = 2.0**-11, 2.0**-24, 65504
_LARGEST_ERROR = 0.01


class Shortlist(NamedTuple):
    bound: float | str  # JSON has no number for infinity
    keys: str


def rounding(width: int, lengths: tuple[float, float], is_halved: bool) -> float | None:
    """How far Postgres's and the kernels' sums of products may be apart, relative to the vectors' lengths.

    It holds whatever the order of the additions. None if casting the rows to halfvec may distort them.
    """
    shortest, longest = lengths
    error = (width + 16) * 2.0**-23
    if is_halved:
        error += 3 * (_HALF_ROUNDING + width**0.5 * _SMALLEST_HALF / shortest)
    return None if is_halved and (longest > _LARGEST_HALF or error > _LARGEST_ERROR) else error


def array_literal(keys: Iterable[str], needs_quotes: bool) -> str:
    if needs_quotes:
        keys = ('"' + key.replace("\\", "\\\\").replace('"', '\\"') + '"' for key in keys)
    return "{" + ",".join(keys) + "}"


def search(index: KeyedIndex, metric: Metric, queries: Floats, depth: int, crew: Crew, way: IndexScan | None) -> Best:
    return index.search(normalize(queries)[0] if metric is Metric.COSINE else queries, depth, crew, way)


@dataclass(frozen=True)
class Lister:
    index: KeyedIndex
    metric: Metric
    error: float  # see `rounding`
    longest: float  # of the rows
    needs_quotes: bool
    suspects: Collection[str]  # the statement may see these rows elsewhere, or not at all
    omits_rows: bool  # some are neither in the index nor listed for every query
    omits_zeros: bool

    def shortlists(self, queries: Floats, best: Best, needed: int) -> list[Shortlist | None]:
        """None where fewer than `needed` rows are clearly within the bound."""
        scores, lengths = best.scores.astype(np.float64), lengths_of(queries)[:, None]
        is_real = best.rows >= 0
        floors = np.where(is_real, scores, np.inf).min(axis=1, keepdims=True, initial=np.inf)
        floors = np.where(np.isinf(floors), 0, floors)
        if self.omits_zeros and self.metric is not Metric.COSINE:
            floors = np.maximum(floors, 0)  # the score of a zero vector
        slack = self._slack(floors, lengths)
        bounds = self._distances(floors + slack, lengths)
        is_within = self._distances(np.where(is_real, scores, floors) - slack, lengths) < bounds
        is_whole = ~is_real[:, -1] & (not self.omits_rows)
        found = zip(
            self.index.keys_of(best.rows).tolist(), bounds[:, 0].tolist(), is_within.sum(axis=1), is_whole, strict=True
        )
        return [
            self._shortlist(keys, None if is_all else bound, within, needed) for keys, bound, within, is_all in found
        ]

    def _shortlist(self, keys: list[str | None], bound: float | None, within: int, needed: int) -> Shortlist | None:
        within -= sum(key in self.suspects for key in keys[:within]) if self.suspects else 0
        if bound is not None and within < needed:
            return None
        listed = array_literal((key for key in keys if key is not None), self.needs_quotes)
        return Shortlist("Infinity" if bound is None else bound, listed)

    def _slack(self, floors: Doubles, lengths: Doubles) -> Doubles:
        """How far off the score of a row near the floor may be."""
        if self.metric is Metric.L2:  # a row that is much longer than this is far away, however it is rounded
            reach = np.minimum(self.longest, 1.1 * (lengths + self._distances(floors, lengths)))
            return self.error * (lengths + reach) ** 2
        return self.error * (np.ones_like(lengths) if self.metric is Metric.COSINE else lengths * self.longest)

    def _distances(self, scores: Doubles, lengths: Doubles) -> Doubles:
        if self.metric is Metric.L2:
            return np.sqrt(np.maximum(lengths**2 - 2 * scores, 0))
        return 1 - scores if self.metric is Metric.COSINE else -scores
