"""Turn the kernels' best rows into keys, and a distance within which Postgres will find no other row."""

from base64 import b64encode
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import accumulate, pairwise
from math import ceil, inf, isfinite, log2, sqrt

from weproxy.index.arrays import slices
from weproxy.index.keyed import IndexScan
from weproxy.index.rounding import STORING, UNDERFLOW, casting_to_halfvec, rounding
from weproxy.index.threads import SearchThreads
from weproxy.kernels.scores import normalize
from weproxy.metric import Metric
from weproxy.mirror.kept import Searched
from weproxy.operators.pgvector.searches import Search, Threshold
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.planner.nearest import MOST_CANDIDATES, Option
from weproxy.planner.plans import MOST_CHANGED_ROWS
from weproxy.postgres.vectors import Anomaly, decode_vectors, has_direction
from weproxy.sql.keys import Key

_MOST_HELD = 1 << 18  # candidates of one batch
_DEEPEST_BRIEF = 400
_CHUNKS, _FIRST_CHUNK = 8, 3  # a list has room for bad luck, and 3/8 of it are often enough
_SPARE = 2  # rows, in case some have changed
_FEW_SCORED = 250  # so few may not fill a LIMIT, and the unscored rows then come last
_FEW_UNSCORED = 16  # so few are listed whether or not they could matter

Shortlist = tuple[float | str, list[str], bool, dict[str, float] | None, str | None]
"""As `weproxy.shortlist` reads it: the bound, the chunks of keys, and whether the first is proven to hold the result.

For a threshold under a policy, it also has for each key the bound that would hold if the list ended there. Last
come any keys that may be as near as those of the last chunk. They are candidates, and count towards no LIMIT.
"""


def digest_of(sent: bytes) -> str:
    return b64encode(sha256(sent).digest()).decode()


def unscored_rows(search: Search, thresholds: Sequence[Threshold], among: Searched) -> frozenset[str] | None:
    """The rows that the kernels cannot score, and that may come first. None if they are too many to list."""
    order, metric, unscored = search.order, search.traced.metric, among.unscored
    if sum(some.size for some in unscored.values()) <= (
        _FEW_UNSCORED if among.index.size > _FEW_SCORED else _FEW_SCORED
    ):
        return frozenset[str]().union(*(some.keys for some in unscored.values()))
    admits_nan = order.is_descending if order else all(threshold.is_floor for threshold in thresholds)
    matter = {
        Anomaly.IRREGULAR: True,
        Anomaly.NULL: order is not None and order.has_nulls_first and not search.excludes_nulls,
        Anomaly.ZERO: admits_nan or any(threshold.is_floor for threshold in thresholds)
        if metric is Metric.COSINE
        else metric is Metric.HAMMING or unscored[Anomaly.ZERO].size <= MOST_CHANGED_ROWS // 10,
    }
    kinds = [some for anomaly, some in unscored.items() if matter[anomaly]]
    is_few = sum(some.size for some in kinds) <= MOST_CHANGED_ROWS
    return frozenset[str]().union(*(some.keys for some in kinds)) if is_few else None


@dataclass(slots=True)
class Shortlister:
    searched: Searched
    metric: Metric
    is_half: bool  # the query vectors are
    width: int
    error: float  # see `rounding`
    casting: float  # see `casting_to_halfvec`
    longest: float  # of the rows
    key: Key
    changed: frozenset[str]  # the statement may see these rows elsewhere, or not at all
    listed: Collection[str]  # the unscored rows that are candidates for every query
    omitted: Collection[Anomaly]  # kinds of rows that are neither in the index nor listed
    is_walked: bool  # else the statement needs all candidates, in one chunk
    is_under_policy: bool = False
    has_all_bounds: bool = False

    @classmethod
    def of(
        cls, search: Search, snapshot: MirrorSnapshot, is_half: bool, searched: Searched, listed: frozenset[str]
    ) -> "Shortlister":
        mirror, metric, column = snapshot.mirror, search.traced.metric, search.column
        width, (shortest, longest) = mirror.base.width, mirror.length_range
        errors = rounding(width), casting_to_halfvec(width, shortest, longest) if is_half and not column.is_half else 0
        omitted = [kind for kind, some in searched.unscored.items() if some.size > len(some.keys & listed)]
        changed = searched.unsure.union(snapshot.changed) if snapshot.changed else searched.unsure
        return cls(
            searched, metric, is_half, width, *errors, longest, column.key, changed, listed, omitted, search.is_walked
        )

    def for_a_policy(self, has_threshold: bool) -> "Shortlister":
        """A bound must not tell the length of the longest row, which may be hidden."""
        longest = 2.0 ** ceil(log2(self.longest or 1))
        return replace(self, is_under_policy=True, has_all_bounds=has_threshold, longest=longest)

    def is_brief(self, option: Option, scan: IndexScan | None) -> bool:
        """For one query."""
        scanned = self.searched.index.scanned_exactly(scan)
        return option.depth < _DEEPEST_BRIEF and option.path.is_brief(scanned, option.depth, self.width)

    def shortlists(
        self, sent: Sequence[bytes], depth: int, needed: int, threads: SearchThreads, scan: IndexScan | None
    ) -> list[Shortlist | None]:
        """`needed` rows must be clearly within each bound, so ties make it search deeper. None if that fails."""
        found, index = list[Shortlist | None](), self.searched.index
        for some in slices(len(sent), _MOST_HELD // depth):
            queries = decode_vectors(b"".join(sent[some]), self.width, self.is_half)
            units, lengths = normalize(queries)
            best = index.search(units if self.metric is Metric.COSINE else queries, depth, threads, scan)
            keys, scores = index.keys_of(best.rows), best.scores.tolist()
            own = index.lengths_of(best.rows).tolist() if self.metric is Metric.INNER_PRODUCT else scores
            for at, (query, length) in enumerate(zip(sent[some], lengths.tolist(), strict=True)):
                shortlist = self._shortlist(keys[at], scores[at], own[at], length, needed)
                if shortlist is None and 4 * depth <= MOST_CANDIDATES and has_direction(length):
                    (shortlist,) = self.shortlists([query], 4 * depth, needed, threads, scan)
                found.append(shortlist)
        return found

    def _shortlist(
        self, keys: list[str], scores: list[float], row_lengths: list[float], length: float, needed: int
    ) -> Shortlist | None:
        if not has_direction(length):
            return None
        is_whole = scores[-1] == -inf  # the index has fewer rows than were asked for
        if is_whole:
            keys, scores = keys[: scores.index(-inf)], scores[: scores.index(-inf)]
        least, most = self._distances(scores, row_lengths, length)
        beyond = inf if is_whole and not self.omitted else least[-1] if least else -inf  # no other row is nearer
        if Anomaly.ZERO in self.omitted and self.metric is not Metric.COSINE:
            beyond = min(beyond, *self._distances([-(length**2) / 2 * (self.metric is Metric.L2)], [0], length)[0])
        cuts = self._cuts(least, most, beyond, needed) if self.is_walked else [len(keys)]
        count = cuts[-1] if cuts else 0
        listed, is_crowded = count, count < (needed or len(keys) // 2) and not self.is_under_policy
        wanted = needed + _SPARE + len(self.changed.intersection(keys)) if needed and is_crowded else len(keys)
        if is_crowded and (sure := min(bisect_left(most, beyond), wanted)) > count:
            cuts, count = [*(cut for cut in cuts if cut >= needed), sure], sure
            listed = bisect_right(least, most[sure - 1])
        if listed < len(keys):  # the rest may be as near as rows that are not listed
            beyond = min(beyond, least[listed])
        bound: float | str = beyond if isfinite(beyond) else "Infinity" if beyond > 0 else "-Infinity"
        is_sure = not self.changed or self.changed.isdisjoint(keys[: cuts[0] if cuts else 0])
        if (
            needed
            and bound != "Infinity"
            and count - len(self.changed.intersection(keys[:count]) if self.changed else ()) < needed
        ):
            return None
        chunks = [self.key.literal(keys[start:stop]) for start, stop in pairwise([0, *cuts])]
        bounds = (
            {key: min(near, beyond) for key, near in zip(keys[:count], least, strict=False)}
            if self.has_all_bounds
            else None
        )
        ties = self.key.literal(keys[count:listed]) if listed > count else None
        return bound, chunks, bool(needed and cuts) and is_sure, bounds, ties

    def _cuts(self, least: list[float], most: list[float], beyond: float, needed: int) -> list[int]:
        """Where the chunks end. Only between rows that are further apart than rounding can bring them."""
        stop = len(least)
        while stop and most[stop - 1] >= min(beyond, least[stop] if stop < len(least) else beyond):
            stop -= 1
        cuts, step = list[int](), len(least) if needed else len(least) // _CHUNKS + 1
        at = needed or _FIRST_CHUNK * step
        while at < stop:
            if most[at - 1] < least[at]:
                cuts.append(at)
                at += step
            else:
                at += 1
        return [*cuts, stop] if stop else []

    def _distances(
        self, scores: list[float], row_lengths: list[float], length: float
    ) -> tuple[list[float], list[float]]:
        """For each place, the least that Postgres can find for it and all later rows, and the most for all up to it."""
        error, casting = self.error, self.casting
        if self.metric is Metric.COSINE:
            near, far = 1 - error - casting, 1 + error + casting
            return [near - score for score in scores], [far - score for score in scores]
        if self.metric is Metric.HAMMING:
            counts: list[float] = [round((1 - score) * self.width / 2) for score in scores]
            return counts, counts
        if self.metric is Metric.L2:  # no row is longer than the query and its distance together
            distances, share = [sqrt(-2 * score) for score in scores], error + STORING + casting
            slack = (STORING + casting) * length + UNDERFLOW
            return [one * (1 - share) - slack for one in distances], [one * (1 + share) + slack for one in distances]
        slack = casting * length * self.longest  # the scores have each row's own rounding added already
        most = (2 * error * length * own + slack - score for score, own in zip(scores, row_lengths, strict=False))
        return [-score - slack for score in scores], [*accumulate(most, max)]
