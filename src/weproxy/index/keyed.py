"""Several indexes searched as one, with a key for each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from threading import current_thread, main_thread
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from weproxy.index.approximate import ApproximateIndex, Effort
from weproxy.index.best import Best
from weproxy.index.exact import ExactIndex, Scorer
from weproxy.index.shared_scans import SharedScans
from weproxy.index.signed import are_two_valued
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.scores import cosines, normalize

Keys = NDArray[np.object_]

NARROWED_PER_CODE_BYTE = (
    3  # bytes of approximate indexes that a set may keep. Even an empty one of LSH has large tables.
)


def keys_array(keys: Sequence[str]) -> Keys:
    return np.array(keys, dtype=object)


@dataclass(frozen=True)
class SomeKeys:
    """Stands for keys[rows], without the time and memory that a copy takes."""

    keys: Keys
    rows: Rows

    def __getitem__(self, positions: Rows) -> Keys:
        return self.keys[self.rows[positions]]


Part = tuple[ExactIndex, Keys | SomeKeys]


@dataclass
class IndexScan:
    """An approximate index of a whole base, and how to search it."""

    index: ApproximateIndex
    effort: Effort
    must_be_exact: bool = False
    fallbacks: int = 0  # queries that it could not serve


@dataclass(frozen=True, eq=False)
class KeyedIndex:
    """Rows are numbered through the parts in order. The first, which may be empty, has rows of a mirror's base."""

    parts: Sequence[Part]
    masked: Rows = field(default_factory=lambda: np.empty(0, np.int64))  # rows of the first part
    masked_elsewhere: int = 0
    _narrowed: WeakKeyDictionary[ApproximateIndex, ApproximateIndex] = field(default_factory=WeakKeyDictionary)
    _shared_scans: SharedScans = field(default_factory=SharedScans)

    @cached_property
    def size(self) -> int:
        return len(self) - len(self.masked) - self.masked_elsewhere

    @cached_property
    def base_size(self) -> int:
        """The rows that an approximate index can stand in for. The others are always searched exactly."""
        return len(self.parts[0][0]) - len(self.masked)

    def __len__(self) -> int:
        return sum(len(index) for index, _ in self.parts)

    def search(
        self, queries: Floats, k: int, threads: SearchThreads, scan: IndexScan | None = None, wasted: int = 0
    ) -> Best:
        """`wasted` of the best rows will be dropped, so a scan verifies that many more."""
        if scan is None and len(queries) == 1 and current_thread() is not main_thread():  # the event loop must not wait
            return self._shared_scans.search(self._search_exactly, queries, k, threads)

        def search_part(index: ExactIndex) -> Best:
            if scan and index is self.parts[0][0] and self.base_size:
                return self._search_base(queries, k, threads, scan, wasted)
            return index.search(queries, k, threads)

        return self._merged(search_part)

    def search_floats(self, queries: int, scorer: Scorer, k: int, threads: SearchThreads) -> Best:
        return self._merged(lambda index: index.search_floats(queries, scorer, k, threads))

    def keys_of(self, rows: Rows) -> Keys:
        """Of a search's results. None for row -1, which comes last."""
        if len(self.parts) == 1 and -1 not in rows[:, -1].tolist():
            return self.parts[0][1][rows]
        found = np.full(rows.shape, None, object)
        for (index, keys), start in zip(self.parts, self._starts(), strict=True):
            here = (rows >= start) & (rows < start + len(index))
            found[here] = keys[rows[here] - start]
        return found

    def cosines(self, queries: Floats, rows: Rows) -> Floats:
        """The correctly rounded cosine of queries[i] and row rows[i, j]; -inf for row -1."""
        found = np.full(rows.shape, -np.inf, np.float32)
        for (index, _), start in zip(self.parts, self._starts(), strict=True):
            here = (rows >= start) & (rows < start + len(index))
            sources = index.coded.sources[rows[here] - start]
            found[here] = cosines(queries, np.nonzero(here)[0].copy(), index.coded.units, sources)
        return found

    def _search_exactly(self, queries: Floats, k: int, threads: SearchThreads) -> Best:
        return self._merged(lambda index: index.search(queries, k, threads))

    def _search_base(self, queries: Floats, k: int, threads: SearchThreads, scan: IndexScan, wasted: int) -> Best:
        """A query for which the index finds too few rows is searched exactly, so that it gets all k."""
        exact = self.parts[0][0]
        effort = replace(scan.effort, verify=scan.effort.verify + wasted) if wasted > 0 else scan.effort
        search = partial(self._narrow(scan.index).search, exact, k=k, effort=effort, threads=threads)
        if exact.coded.is_plain or scan.index.scores_by_metric:
            best = search(queries)
        else:
            units, lengths = normalize(queries)
            by_angle = search(units)
            best = exact.rescored(Best(by_angle.scores * lengths[:, None], by_angle.rows))
        is_unserved = best.rows[:, min(k, self.base_size) - 1] < 0
        if scan.must_be_exact:
            is_unserved |= ~are_two_valued(queries)
        if any(is_unserved.tolist()):  # for one query, this is quicker than numpy's `any`
            rest = exact.search(queries[is_unserved], k, threads)
            best.scores[is_unserved], best.rows[is_unserved] = rest.scores, rest.rows
            scan.fallbacks += len(rest.rows)
        return best

    def _narrow(self, whole: ApproximateIndex) -> ApproximateIndex:
        exact = self.parts[0][0]
        if not exact.is_subset and not len(self.masked):
            return whole
        if narrowed := self._narrowed.get(whole):
            return narrowed
        narrowed = whole.subset(exact.coded.sources) if exact.is_subset else whole.without(self.masked)
        held = sum(array.nbytes for index in (narrowed, *self._narrowed.values()) for array in index.codes.values())
        if not exact.is_subset or held <= NARROWED_PER_CODE_BYTE * exact.coded.codes.nbytes:
            self._narrowed[whole] = narrowed
        return narrowed

    def _starts(self) -> list[int]:
        return list(accumulate((len(index) for index, _ in self.parts[:-1]), initial=0))

    def _merged(self, search: Callable[[ExactIndex], Best]) -> Best:
        if len(self.parts) == 1:
            return search(self.parts[0][0])
        return Best.merge(
            [search(index).shifted(start) for (index, _), start in zip(self.parts, self._starts(), strict=True)]
        )
