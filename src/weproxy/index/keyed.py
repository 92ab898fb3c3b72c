"""Several indexes searched as one, with a key for each row."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from threading import current_thread, main_thread
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from weproxy.index.approximate import ApproximateIndex, Effort
from weproxy.index.best import Best
from weproxy.index.exact import ExactIndex, Scorer
from weproxy.index.keys import KeyTable, SomeKeys
from weproxy.index.shared_scans import SharedScans
from weproxy.index.signed import are_two_valued
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.rows import are_masked
from weproxy.kernels.scores import cosines

# Bytes of approximate indexes that a set may keep, for each of its codes. Even an empty one of LSH has large tables.
NARROWED_PER_CODE_BYTE = 3

_SMALL = 1 << 15  # rows of a part that is not worth a search of its own


class Part(NamedTuple):
    exact: ExactIndex
    keys: KeyTable | SomeKeys | None = None
    segment: Hashable = None  # whose rows these are, if an approximate index may have their codes


@dataclass
class IndexScan:
    """An approximate index, and how to search it."""

    indexes: Mapping[Any, ApproximateIndex]  # by segment. The other parts are searched exactly.
    effort: Effort
    must_be_exact: bool = False
    fallbacks: int = 0  # queries that it could not serve


@dataclass(frozen=True, eq=False)
class KeyedIndex:
    """Rows are numbered through the parts in order. There is at least one, and the large ones come first."""

    parts: Sequence[Part]
    _narrowed: WeakKeyDictionary[ApproximateIndex, ApproximateIndex] = field(default_factory=WeakKeyDictionary)
    _shared_scans: SharedScans = field(default_factory=SharedScans)

    @cached_property
    def size(self) -> int:
        return sum(len(exact) - exact.masked for exact, *_ in self.parts)

    @cached_property
    def indexable_size(self) -> int:
        return sum(len(exact) - exact.masked for exact, _, segment in self.parts if segment is not None)

    @cached_property
    def firsts(self) -> list[int]:
        """The number of each part's first row."""
        return [*accumulate((len(exact) for exact, *_ in self.parts[:-1]), initial=0)]

    def __len__(self) -> int:
        """With the masked rows."""
        return self.firsts[-1] + len(self.parts[-1].exact)

    def scanned_exactly(self, scan: IndexScan | None) -> int:
        return sum(len(exact) for exact, _, segment in self.parts if not (scan and segment in scan.indexes))

    def search(
        self, queries: Floats, k: int, threads: SearchThreads, scan: IndexScan | None = None, wasted: int = 0
    ) -> Best:
        """`wasted` of the best rows will be dropped, so a scan verifies that many more."""
        if scan:
            return self._search_indexes(queries, k, threads, scan, wasted)
        if len(queries) == 1 and current_thread() is not main_thread():  # the event loop must not wait
            return self._shared_scans.search(self._search, queries, k, threads)
        return self._search(queries, k, threads)

    def search_floats(self, queries: int, scorer: Scorer, k: int, threads: SearchThreads) -> Best:
        return Best.merge([exact.search_floats(queries, scorer, k, threads) for exact, *_ in self.parts], self.firsts)

    def keys_of(self, rows: Rows) -> list[list[Any]]:
        """Of a search's results. None for row -1, which comes last."""
        flat, depth = rows.ravel(), rows.shape[1]
        keys: list[Any] = [None] * len(flat)
        if len(self.parts) == 1 and (table := self.parts[0].keys) and -1 not in rows[:, -1].tolist():
            keys = table.at(flat)
        else:
            for part, places, own in self._by_part(flat):
                assert part.keys
                for place, key in zip(places.tolist(), part.keys.at(own), strict=True):
                    keys[place] = key
        return [keys[start : start + depth] for start in range(0, len(keys), depth)]

    def lengths_of(self, rows: Rows) -> Floats:
        return self._gathered(rows, (), lambda exact, own: exact.coded.lengths[own])

    def vectors(self, rows: Rows) -> Floats:
        """At their own lengths, if those count."""
        return self._gathered(rows, (self.parts[0].exact.width,), ExactIndex.vectors)

    def cosines(self, queries: Floats, rows: Rows) -> Floats:
        """The correctly rounded cosine of queries[i] and row rows[i, j]; -inf for row -1."""
        found, is_row = np.full(rows.shape, -np.inf, np.float32), rows >= 0
        asked = np.nonzero(is_row)[0].copy()
        found[is_row] = cosines(queries, asked, self.vectors(rows[is_row]), np.arange(len(asked)))
        return found

    def sample(self, count: int, random: np.random.Generator) -> Rows:
        """So many rows that are not masked, or all, in random order."""
        share = len(self) / max(self.size, 1)
        rows = random.choice(len(self), min(int(1.2 * share * count) + 100, len(self)), replace=False)
        is_kept = np.ones(len(rows), np.bool_)
        for part, places, own in self._by_part(rows):
            is_kept[places] = ~are_masked(part.exact.coded.masked, own)
        return rows[is_kept][:count]

    def _by_part(self, rows: Rows) -> Iterator[tuple[Part, Rows, Rows]]:
        """Each part that has any of them, their places in `rows`, and their numbers in that part."""
        owners = np.array(self.firsts).searchsorted(rows, "right")
        for owner in set(owners.tolist()) - {0}:
            (places,) = (owners == owner).nonzero()
            yield self.parts[owner - 1], places, rows[places] - self.firsts[owner - 1]

    def _gathered(self, rows: Rows, shape: tuple[int, ...], read: Callable[[ExactIndex, Rows], Floats]) -> Floats:
        found = np.zeros((rows.size, *shape), np.float32)
        for part, places, own in self._by_part(rows.ravel()):
            found[places] = read(part.exact, own)
        return found.reshape(*rows.shape, *shape)

    def _search(self, queries: Floats, k: int, threads: SearchThreads, scan: IndexScan | None = None) -> Best:
        results, firsts, small = list[Best](), list[int](), list[tuple[ExactIndex, int]]()
        for (exact, _, segment), first in zip(self.parts, self.firsts, strict=True):
            index = scan and scan.indexes.get(segment)
            if scan and index and (index.is_exact or not scan.must_be_exact):
                results.append(self._narrow(index, exact).search(exact, queries, k, scan.effort, threads))
            elif results and len(exact) * len(queries) <= _SMALL:
                small.append((exact, first))
                continue
            else:
                results.append(exact.search(queries, k, threads))
            firsts.append(first)
        best = results[0] if len(results) == 1 else Best.merge(results, firsts)
        for exact, first in small:
            exact.improve(best, first, queries)
        return best

    def _search_indexes(self, queries: Floats, k: int, threads: SearchThreads, scan: IndexScan, wasted: int) -> Best:
        """A query for which the index finds too few rows is searched exactly, so that it gets all k."""
        deeper = replace(scan, effort=replace(scan.effort, verify=scan.effort.verify + wasted)) if wasted > 0 else scan
        best = self._search(queries, k, threads, deeper)
        is_unserved = best.rows[:, min(k, max(self.size, 1)) - 1] < 0
        if scan.must_be_exact:
            is_unserved |= ~are_two_valued(queries)
        if any(is_unserved.tolist()):  # for one query, this is quicker than numpy's `any`
            rest = self._search(queries[is_unserved], k, threads)
            best.scores[is_unserved], best.rows[is_unserved] = rest.scores, rest.rows
            scan.fallbacks += len(rest.rows)
        return best

    def _narrow(self, whole: ApproximateIndex, exact: ExactIndex) -> ApproximateIndex:
        if not exact.is_subset:
            return whole
        if narrowed := self._narrowed.get(whole):
            return narrowed
        narrowed = whole.subset(exact.coded.sources)
        held = sum(array.nbytes for index in (narrowed, *self._narrowed.values()) for array in index.codes.values())
        if held <= NARROWED_PER_CODE_BYTE * sum(part.exact.coded.codes.nbytes for part in self.parts):
            self._narrowed[whole] = narrowed
        return narrowed
