"""Turn the kernels' best rows into keys, and a distance within which Postgres will find no other row."""

from base64 import b64encode
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import pairwise
from math import ceil, inf, log2, sqrt

from weproxy.index.arrays import slices
from weproxy.index.keyed import IndexScan
from weproxy.index.threads import SearchThreads
from weproxy.kernels.scores import normalize
from weproxy.metric import Metric
from weproxy.mirror.kept import Searched
from weproxy.operators.pgvector.searches import Search, Threshold
from weproxy.operators.rounding import rounding, rounding_as_halfvec
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.planner.nearest import MOST_CANDIDATES, Option
from weproxy.planner.plans import MOST_CHANGED_ROWS
from weproxy.planner.searches import AccessPath
from weproxy.postgres.vectors import Anomaly, decode_vectors, has_direction
from weproxy.sql.keys import Key

_MOST_HELD = 1 << 18  # candidates of one batch
_DEEPEST_BRIEF = 400
_CHUNKS, _FIRST_CHUNK = 8, 3  # a list has room for bad luck, and 3/8 of it are often enough
_FEW_SCORED = 250  # so few may not fill a LIMIT, and the unscored rows then come last
_FEW_UNSCORED = 16  # so few are listed whether or not they could matter

Shortlist = tuple[float | str, list[str], bool, dict[str, float] | None]
"""As `weproxy.shortlist` reads it: the bound, the chunks of keys, and whether the first is proven to hold the result.

For a threshold under a policy, it also has for each key the bound that would hold if the list ended there.
"""


def digest_of(sent: bytes) -> str:
    return b64encode(sha256(sent).digest()).decode()


def unscored_rows(search: Search, thresholds: Sequence[Threshold], among: Searched) -> frozenset[str] | None:
    """The rows that the kernels cannot score, and that may come first. None if they are too many to list."""
    order, metric, unscored = search.order, search.traced.metric, among.unscored
    if sum(map(len, unscored.values())) <= (_FEW_UNSCORED if among.index.size > _FEW_SCORED else _FEW_SCORED):
        return frozenset[str]().union(*unscored.values())
    admits_nan = order.is_descending if order else all(threshold.is_floor for threshold in thresholds)
    matter = {
        Anomaly.IRREGULAR: True,
        Anomaly.NULL: order is not None and order.has_nulls_first and not search.excludes_nulls,
        Anomaly.ZERO: admits_nan or any(threshold.is_floor for threshold in thresholds)
        if metric is Metric.COSINE
        else metric is Metric.HAMMING or len(unscored[Anomaly.ZERO]) <= MOST_CHANGED_ROWS // 10,
    }
    kinds = [keys for anomaly, keys in unscored.items() if matter[anomaly]]
    return frozenset[str]().union(*kinds) if sum(map(len, kinds)) <= MOST_CHANGED_ROWS else None


@dataclass(slots=True)
class Shortlister:
    searched: Searched
    metric: Metric
    is_half: bool  # the query vectors are
    width: int
    error: float  # see `rounding`
    longest: float  # of the rows
    key: Key
    changed: frozenset[str]  # the statement may see these rows elsewhere, or not at all
    listed: Collection[str]  # the unscored rows that are candidates for every query
    omitted: Collection[Anomaly]  # kinds of rows that are neither in the index nor listed
    is_walked: bool  # else the statement needs all candidates, in one chunk
    has_all_bounds: bool = False

    @classmethod
    def of(
        cls, search: Search, snapshot: MirrorSnapshot, is_half: bool, searched: Searched, listed: frozenset[str]
    ) -> "Shortlister":
        mirror, metric, column = snapshot.mirror, search.traced.metric, search.column
        width, (shortest, longest) = mirror.base.width, mirror.length_range
        error = rounding_as_halfvec(width, shortest, longest) if is_half and not column.is_half else rounding(width)
        omitted = [anomaly for anomaly, keys in searched.unscored.items() if not keys <= listed]
        changed = searched.unsure.union(snapshot.changed) if snapshot.changed else searched.unsure
        return cls(
            searched, metric, is_half, width, error, longest, column.key, changed, listed, omitted, search.is_walked
        )

    def for_a_policy(self, has_threshold: bool) -> "Shortlister":
        """A bound must not tell the length of the longest row, which may be hidden."""
        return replace(self, has_all_bounds=has_threshold, longest=2.0 ** ceil(log2(self.longest or 1)))

    def is_brief(self, option: Option) -> bool:
        """For one query."""
        path = option.path if option.path.index else AccessPath()  # a kept set may be larger than the one planned for
        return option.depth < _DEEPEST_BRIEF and path.is_brief(self.searched.index.size, option.depth, self.width)

    def shortlists(
        self, sent: Sequence[bytes], depth: int, needed: int, threads: SearchThreads, scan: IndexScan | None
    ) -> list[Shortlist | None]:
        """`needed` rows must be clearly within each bound, so ties make it search deeper. None if that fails."""
        found, index = list[Shortlist | None](), self.searched.index
        for some in slices(len(sent), _MOST_HELD // depth):
            queries = decode_vectors(b"".join(sent[some]), self.width, self.is_half)
            units, lengths = normalize(queries)
            best = index.search(units if self.metric is Metric.COSINE else queries, depth, threads, scan)
            keys = index.keys_of(best.rows).tolist()
            for query, *result in zip(sent[some], keys, best.scores.tolist(), lengths.tolist(), strict=True):
                shortlist = self._shortlist(*result, needed)  # type: ignore[call-arg]
                if shortlist is None and 4 * depth <= MOST_CANDIDATES and has_direction(result[-1]):
                    (shortlist,) = self.shortlists([query], 4 * depth, needed, threads, scan)
                found.append(shortlist)
        return found

    def _shortlist(self, keys: list[str], scores: list[float], length: float, needed: int) -> Shortlist | None:
        if not has_direction(length):
            return None
        is_whole = scores[-1] == -inf  # the index has fewer rows than were asked for
        if is_whole:
            keys, scores = keys[: scores.index(-inf)], scores[: scores.index(-inf)]
        floor = -inf if is_whole and not self.omitted else scores[-1] if scores else 0.0
        if Anomaly.ZERO in self.omitted and self.metric is not Metric.COSINE:
            floor = max(floor, 0.0)  # the score of a zero vector
        slack = self._slack(max(floor, min(scores, default=0.0)), length)
        bound: float | str = "Infinity" if floor == -inf else self._distance(floor + slack, length)
        cuts = self._cuts(scores, floor, 2 * slack, needed) if self.is_walked else [len(keys)]
        count = cuts[-1] if cuts else 0
        if self.is_walked and count < len(keys):  # the rest may be as near as rows that are not listed
            bound = self._distance(max(scores[count], floor) + slack, length)
        is_sure = not self.changed or self.changed.isdisjoint(keys[: cuts[0] if cuts else 0])
        if (
            needed
            and bound != "Infinity"
            and count - len(self.changed.intersection(keys[:count]) if self.changed else ()) < needed
        ):
            return None
        chunks = [self.key.literal(keys[start:stop]) for start, stop in pairwise([0, *cuts])]
        bounds = self._bounds(keys[:count], scores, length, bound) if self.has_all_bounds else None
        return bound, chunks, bool(needed and cuts) and is_sure, bounds

    def _cuts(self, scores: list[float], floor: float, gap: float, needed: int) -> list[int]:
        """Where the chunks end. Only between scores that are further apart than rounding can bring them."""
        stop = len(scores)
        while stop and scores[stop - 1] - gap <= max(floor, scores[stop] if stop < len(scores) else floor):
            stop -= 1
        cuts, step = list[int](), len(scores) if needed else len(scores) // _CHUNKS + 1
        at = needed or _FIRST_CHUNK * step
        while at < stop:
            if scores[at - 1] - gap > scores[at]:
                cuts.append(at)
                at += step
            else:
                at += 1
        return [*cuts, stop] if stop else []

    def _bounds(self, keys: list[str], scores: list[float], length: float, most: float | str) -> dict[str, float]:
        distances = (self._distance(score + self._slack(score, length), length) for score in scores)
        return {key: min(distance, float(most)) for key, distance in zip(keys, distances, strict=False)}

    def _slack(self, floor: float, length: float) -> float:
        """How far off the score of a row near the floor may be."""
        if self.metric is Metric.HAMMING:
            return 0
        if self.metric is Metric.L2:  # a row that is much longer than this is far away, however it is rounded
            return self.error * (length + min(self.longest, 1.1 * (length + self._distance(floor, length)))) ** 2
        return self.error if self.metric is Metric.COSINE else self.error * length * self.longest

    def _distance(self, score: float, length: float) -> float:
        if self.metric is Metric.HAMMING:
            return round((1 - score) * self.width / 2)
        if self.metric is Metric.L2:
            return sqrt(max(length**2 - 2 * score, 0))
        return 1 - score if self.metric is Metric.COSINE else -score
