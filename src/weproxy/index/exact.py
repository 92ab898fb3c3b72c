"""Exact search: a scan of compressed codes where their bound prunes well, else a plain float scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from weproxy.index.arrays import Allocate, aligned, frozen, slices
from weproxy.index.best import Best
from weproxy.index.rounding import rounding
from weproxy.index.threads import Job, SearchThreads
from weproxy.kernels.boxes import Box, boxed
from weproxy.kernels.codes import encode_rows, gather_lanes
from weproxy.kernels.dots import GROUP
from weproxy.kernels.jit import Bytes, Floats, Rows, Shorts
from weproxy.kernels.rows import COSINE, Coded, Mask, set_bits, take_units
from weproxy.kernels.scan import improve, scan
from weproxy.kernels.scores import normalize, offer_all, products, sort_heaps
from weproxy.kernels.simd import BLOCK
from weproxy.metric import Metric

QUERIES_PER_SCAN = 64
_QUERIES_PER_PRODUCT = 256
_FEW_QUERIES = 3
_ROWS_PER_PRODUCT = 4096
_SCORED_PER_RESULT = 100  # rows, roughly
_BYTES_PER_STRETCH = 16 << 20  # of floats
_BYTES_WORTH_A_THREAD = 8 << 20
# Re-scoring fetches rows at random. Past one row in this many, scoring them all in order costs less.
_BREAK_EVEN_ALONE, _BREAK_EVEN_IN_BATCH = 4, 12

NO_ROWS, NO_MASK = frozen(np.empty(0, np.int64)), frozen(np.empty(0, np.uint32))

Scorer = Callable[[slice, Floats], Floats]
"""Given some of the queries and unit vectors (rows, d), returns the scores (queries, rows)."""


@dataclass(frozen=True)
class ExactIndex:
    """An immutable table of vectors that finds the true best rows for a query."""

    coded: Coded
    masked: int = 0  # rows
    is_subset: bool = False

    @classmethod
    def of_vectors(cls, vectors: Floats, metric: Metric = Metric.COSINE) -> Self:
        units, lengths = normalize(vectors)
        index = cls.of_units(units, lengths).under(metric)
        return index.without(np.flatnonzero(lengths == 0)) if metric is Metric.COSINE else index

    @classmethod
    def of_units(cls, units: Floats, lengths: Floats, mean: Floats | None = None, allocate: Allocate = aligned) -> Self:
        """Any centre is right, and one near the `mean` makes the codes finer."""
        if mean is None:
            sample = units[:: len(units) // 10_000 + 1]
            mean = sample.sum(axis=0) / np.float32(max(len(sample), 1))
        codes, code_terms, padded = _blank_blocks(len(units), units.shape[1], allocate)
        padded[: len(units)] = lengths
        reach = encode_rows(frozen(units), 0, frozen(mean), codes, code_terms)
        return cls.of_arrays(reach, False, units=units, codes=codes, code_terms=code_terms, mean=mean, lengths=padded)

    @classmethod
    def of_arrays(cls, reach: float, is_on_disk: bool, **arrays: NDArray[Any]) -> Self:
        """As `arrays` has them."""
        count, width = arrays["units"].shape
        parts = {name: frozen(array) for name, array in arrays.items()}
        return cls(
            Coded(
                count,
                reach=reach,
                sources=NO_ROWS,
                masked=NO_MASK,
                metric=COSINE,
                rounding=rounding(width),
                is_on_disk=is_on_disk,
                **parts,
            )
        )

    def __len__(self) -> int:
        """With the masked rows."""
        return self.coded.size

    @cached_property
    def box(self) -> Box[Coded]:
        return boxed(self.coded)

    @property
    def width(self) -> int:
        return int(self.coded.units.shape[1])

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self.coded, name) for name in ("units", "codes", "code_terms", "mean", "lengths")}

    def units(self, rows: Rows) -> Floats:
        return take_units(self.coded, rows)

    def vectors(self, rows: Rows) -> Floats:
        """At their own lengths, if those count."""
        units = self.units(rows)
        return units if self.coded.metric == COSINE else units * self.coded.lengths[rows, None]

    def under(self, metric: Metric) -> Self:
        return replace(self, coded=self.coded._replace(metric=metric.for_kernels))

    def subset(self, rows: Rows, allocate: Allocate = aligned) -> Self:
        """An index whose row i is rows[i] of this one, and not masked. It shares the float vectors."""
        whole, (codes, code_terms, lengths) = self.coded, self._gathered(rows, len(rows), allocate)
        sources = frozen(whole.sources[rows] if self.is_subset else rows)
        arrays: dict[str, Any] = {"codes": frozen(codes), "code_terms": frozen(code_terms), "lengths": frozen(lengths)}
        return type(self)(whole._replace(size=len(rows), sources=sources, masked=NO_MASK, **arrays), is_subset=True)

    def extended(self, kept: Rows, units: Floats, lengths: Floats) -> Self:
        """An index of some of these rows, and then of others. Only those are encoded."""
        units, mean = np.concatenate([self.units(kept), units]), self.coded.mean
        codes, code_terms, padded = self._gathered(kept, len(units), aligned)
        padded[len(kept) : len(units)] = lengths
        reach = max(self.coded.reach, encode_rows(frozen(units), len(kept), mean, codes, code_terms))
        return self.of_arrays(reach, False, units=units, codes=codes, code_terms=code_terms, mean=mean, lengths=padded)

    def without(self, rows: Rows) -> Self:
        """The same index with `rows` masked too."""
        if not len(rows):
            return self
        mask, count = with_bits(self.coded.masked, len(self), rows)
        return self.with_mask(mask, self.masked + count)

    def with_mask(self, mask: Mask, count: int) -> Self:
        return replace(self, coded=self.coded._replace(masked=mask if count else NO_MASK), masked=count)

    def improve(self, best: Best, first: int, queries: Floats) -> None:
        """Put its best rows, numbered from `first`, into other rows' result. That is quicker for a small table."""
        improve(self.coded, first, queries, best.scores, best.rows)

    def search(self, queries: Floats, k: int, threads: SearchThreads) -> Best:
        """The k >= 1 best rows for each of the (count, d) queries."""
        if self.coded.is_on_disk and len(queries) * k * _SCORED_PER_RESULT > len(self) and len(queries) > _FEW_QUERIES:
            return self._search_in_one_pass(queries, k, threads)
        best, finished = self.search_codes(queries, k, threads)
        if not finished.all():
            rest = queries[~finished]
            plain = self.search_floats(len(rest), lambda some, units: dot_products(rest[some], units), k, threads, rest)
            best.scores[~finished], best.rows[~finished] = plain.scores, plain.rows
        return best

    def _search_in_one_pass(self, queries: Floats, k: int, threads: SearchThreads) -> Best:
        """So many queries need most of the floats. All take their turn on one stretch, so that it is read only once."""
        best, coded = Best.empty(len(queries), k), self.coded._replace(is_on_disk=False)

        def scan_group(blocks: slice, group: slice) -> None:
            budget = 2 * BLOCK * (blocks.stop - blocks.start + 1)  # which no query can use up
            scan(coded, 0, blocks.start, blocks.stop, queries[group], budget, best.scores[group], best.rows[group])

        for blocks in slices(len(coded.codes), _BYTES_PER_STRETCH // (4 * BLOCK * self.width)):
            threads.run(partial(scan_group, blocks, group) for group in slices(len(queries), QUERIES_PER_SCAN))
        sort_heaps(best.scores, best.rows)
        return best

    def search_codes(self, queries: Floats, k: int, threads: SearchThreads) -> tuple[Best, NDArray[np.bool_]]:
        """Search by the codes. Also returns which queries finished; the others' results are void."""
        groups = list(slices(len(queries), QUERIES_PER_SCAN))
        spans = self._block_spans(len(groups), threads)
        parts = [Best.empty(len(queries), k) for _ in spans]
        finished = np.zeros((len(spans), len(queries)), np.bool_)
        budget = len(self) // len(spans) // (_BREAK_EVEN_ALONE if len(queries) <= 2 else _BREAK_EVEN_IN_BATCH)
        hopeless = budget < 4 * k

        def scan_group(part: int, group: slice) -> None:
            nonlocal hopeless
            if not hopeless:
                best = parts[part]
                done = scan(self.coded, 0, *spans[part], queries[group], budget, best.scores[group], best.rows[group])
                finished[part, group] = done
                hopeless |= 2 * int(np.count_nonzero(done)) < len(done)  # later groups will fare no better

        threads.run(partial(scan_group, part, group) for group in groups for part in range(len(spans)))
        return Best.merge(parts), np.logical_and.reduce(finished)

    def search_floats(
        self, queries: int, scorer: Scorer, k: int, threads: SearchThreads, vectors: Floats | None = None
    ) -> Best:
        """Score every row with `scorer`. A metric other than the cosine needs the queries' `vectors` too."""
        asked = np.empty((0, self.width), np.float32) if vectors is None else vectors
        groups = list(slices(queries, _QUERIES_PER_PRODUCT))
        spans = self._block_spans(len(groups), threads)
        parts = [Best.empty(queries, k) for _ in spans]

        def score_group(best: Best, start: int, stop: int, group: slice) -> None:
            for first in range(start * BLOCK, min(stop * BLOCK, len(self)), _ROWS_PER_PRODUCT):
                if threads.cancelled.is_set():
                    return
                rows = slice(first, min(first + _ROWS_PER_PRODUCT, stop * BLOCK, len(self)))
                table = scorer(group, self.units(np.r_[rows]) if self.is_subset else self.coded.units[rows])
                offer_all(table, self.coded, first, asked[group], best.scores[group], best.rows[group])

        tasks: list[Job] = [
            partial(score_group, best, *span, group)
            for group in groups
            for best, span in zip(parts, spans, strict=True)
        ]
        threads.run(tasks)
        return Best.merge(parts)

    def _gathered(self, rows: Rows, room: int, allocate: Allocate) -> tuple[Bytes, Shorts, Floats]:
        whole, (codes, code_terms, lengths) = self.coded, _blank_blocks(room, self.width, allocate)
        gather_lanes(whole.codes.view(np.uint32)[..., 0], rows, codes.view(np.uint32)[..., 0])
        gather_lanes(whole.code_terms, rows, code_terms)
        lengths[: len(rows)] = whole.lengths[rows]
        return codes, code_terms, lengths

    def _block_spans(self, groups: int, threads: SearchThreads) -> list[tuple[int, int]]:
        """Divide the rows among threads that the groups of queries would leave idle."""
        count = max(1, min(threads.count() // max(groups, 1), self.coded.codes.nbytes // _BYTES_WORTH_A_THREAD))
        return list(pairwise(len(self.coded.codes) * i // count for i in range(count + 1)))


def dot_products(queries: Floats, units: Floats) -> Floats:
    return products(queries, frozen(units)) if len(queries) <= _FEW_QUERIES else queries @ units.T


def with_bits(mask: Mask, size: int, rows: Rows) -> tuple[Mask, int]:
    """A copy of the mask of so many rows, with these set too, and how many of them were not."""
    copy = mask.copy() if len(mask) else np.zeros(-(-size // BLOCK), np.uint32)
    return frozen(copy), set_bits(copy, rows)


def _blank_blocks(count: int, width: int, allocate: Allocate) -> tuple[Bytes, Shorts, Floats]:
    """For the codes, their terms and the lengths."""
    blocks, groups = -(-count // BLOCK), -(-width // GROUP)
    codes = allocate((blocks, groups, BLOCK, 4), np.uint8)
    return codes, allocate((blocks, 2, BLOCK), np.uint16), allocate((blocks * BLOCK,), np.float32)
