"""Exact search: a scan of compressed codes where their bound prunes well, else a plain float scan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from weproxy.index.arrays import aligned_bytes, frozen, slices
from weproxy.index.best import Best
from weproxy.index.threads import Job, SearchThreads
from weproxy.kernels.codes import GAIN, OFFSET, encode_rows, gather_lanes
from weproxy.kernels.dots import GROUP
from weproxy.kernels.jit import Bytes, Floats, Rows, Shorts
from weproxy.kernels.scan import Coded, scan
from weproxy.kernels.scores import normalize, offer_all, products
from weproxy.kernels.simd import BLOCK
from weproxy.metric import Metric

_QUERIES_PER_SCAN = 64
_QUERIES_PER_PRODUCT = 256
_FEW_QUERIES = 3
_ROWS_PER_PRODUCT = 4096
_BYTES_WORTH_A_THREAD = 8 << 20
# Re-scoring fetches rows at random. Past one row in this many, scoring them all in order costs less.
_BREAK_EVEN_ALONE, _BREAK_EVEN_IN_BATCH = 4, 12

Scorer = Callable[[slice, Floats], Floats]
"""Given some of the queries and unit vectors (rows, d), returns the scores (queries, rows)."""


@dataclass(frozen=True)
class ExactIndex:
    """An immutable table of vectors that finds the true best rows for a query."""

    coded: Coded
    is_subset: bool = False

    @classmethod
    def of_vectors(cls, vectors: Floats, metric: Metric = Metric.COSINE) -> Self:
        return cls.of_units(*normalize(vectors), metric)

    @classmethod
    def of_units(cls, units: Floats, lengths: Floats, metric: Metric = Metric.COSINE) -> Self:
        count, width = units.shape
        sample = units[:: count // 10_000 + 1]  # any centre is right; one near the mean makes the codes finer
        mean = sample.sum(axis=0) / np.float32(max(len(sample), 1))
        codes, code_terms, masked = _blank_blocks(count, width)
        reach = encode_rows(frozen(units), mean, codes, code_terms)
        return cls(Coded(codes, code_terms, masked, False, mean, reach, units, np.arange(count))).under(metric, lengths)

    @classmethod
    def of_coded(cls, coded: Coded, is_subset: bool = False) -> Self:
        return cls(Coded._make(frozen(part) if isinstance(part, np.ndarray) else part for part in coded), is_subset)

    def __len__(self) -> int:
        return len(self.coded.sources)

    def under(self, metric: Metric, lengths: Floats) -> Self:
        """The same rows, none of them masked, scored another way. `lengths` are those of their vectors."""
        terms = self.coded.metric_terms.copy()
        blocks, lanes = np.divmod(np.arange(len(self)), BLOCK)
        terms[blocks, GAIN, lanes], terms[blocks, OFFSET, lanes] = metric.gain_and_offset(lengths)
        return self.of_coded(self.coded._replace(metric_terms=terms, is_plain=metric is Metric.COSINE), self.is_subset)

    def rescored(self, products: Best) -> Best:
        """From the products of queries and unit vectors to the metric's scores."""
        blocks, lanes = np.divmod(np.maximum(products.rows, 0), BLOCK)
        gain, offset = (self.coded.metric_terms[blocks, term, lanes] for term in (GAIN, OFFSET))
        return Best.merge([Best(products.scores * gain + offset, products.rows)])

    def subset(self, rows: Rows) -> Self:
        """An index whose row i is rows[i] of this one. It shares the float vectors."""
        whole = self.coded
        codes, code_terms, metric_terms = _blank_blocks(len(rows), whole.units.shape[1])
        gather_lanes(whole.codes.view(np.uint32)[..., 0], rows, codes.view(np.uint32)[..., 0])
        gather_lanes(whole.code_terms, rows, code_terms)
        gather_lanes(whole.metric_terms, rows, metric_terms)
        part = whole._replace(
            codes=codes, code_terms=code_terms, metric_terms=metric_terms, sources=whole.sources[rows]
        )
        return self.of_coded(part, is_subset=True)

    def without(self, rows: Rows) -> Self:
        """The same index with `rows` masked."""
        if not len(rows):
            return self
        metric_terms = self.coded.metric_terms.copy()
        metric_terms[rows // BLOCK, OFFSET, rows % BLOCK] = -np.inf
        return self.of_coded(self.coded._replace(metric_terms=metric_terms), self.is_subset)

    def search(self, queries: Floats, k: int, threads: SearchThreads) -> Best:
        """The k >= 1 best rows for each of the (count, d) queries."""
        best, finished = self.search_codes(queries, k, threads)
        if not finished.all():
            rest = queries[~finished]
            plain = self.search_floats(len(rest), lambda some, units: dot_products(rest[some], units), k, threads)
            best.scores[~finished], best.rows[~finished] = plain.scores, plain.rows
        return best

    def search_codes(self, queries: Floats, k: int, threads: SearchThreads) -> tuple[Best, NDArray[np.bool_]]:
        """Search by the codes. Also returns which queries finished; the others' results are void."""
        groups = list(slices(len(queries), _QUERIES_PER_SCAN))
        spans = self._block_spans(len(groups), threads)
        parts = [Best.empty(len(queries), k) for _ in spans]
        finished = np.zeros((len(spans), len(queries)), np.bool_)
        budget = len(self) // len(spans) // (_BREAK_EVEN_ALONE if len(queries) <= 2 else _BREAK_EVEN_IN_BATCH)
        hopeless = budget < 4 * k

        def scan_group(part: int, group: slice) -> None:
            nonlocal hopeless
            if not hopeless:
                best = parts[part]
                done = scan(self.coded, *spans[part], queries[group], budget, best.scores[group], best.rows[group])
                finished[part, group] = done
                hopeless |= 2 * int(np.count_nonzero(done)) < len(done)  # later groups will fare no better

        threads.run(partial(scan_group, part, group) for group in groups for part in range(len(spans)))
        return Best.merge(parts), np.logical_and.reduce(finished)

    def search_floats(self, queries: int, scorer: Scorer, k: int, threads: SearchThreads) -> Best:
        """Score every row with `scorer`. Gains, offsets and masks apply on top."""
        groups = list(slices(queries, _QUERIES_PER_PRODUCT))
        spans = self._block_spans(len(groups), threads)
        parts = [Best.empty(queries, k) for _ in spans]

        def score_group(best: Best, start: int, stop: int, group: slice) -> None:
            for first in range(start * BLOCK, min(stop * BLOCK, len(self)), _ROWS_PER_PRODUCT):
                if threads.cancelled.is_set():
                    return
                rows = slice(first, min(first + _ROWS_PER_PRODUCT, stop * BLOCK, len(self)))
                table = scorer(group, self.coded.units[self.coded.sources[rows] if self.is_subset else rows])
                offer_all(table, self.coded.metric_terms, first, best.scores[group], best.rows[group])

        tasks: list[Job] = [
            partial(score_group, best, *span, group)
            for group in groups
            for best, span in zip(parts, spans, strict=True)
        ]
        threads.run(tasks)
        return Best.merge(parts)

    def _block_spans(self, groups: int, threads: SearchThreads) -> list[tuple[int, int]]:
        """Divide the rows among threads that the groups of queries would leave idle."""
        count = max(1, min(threads.count() // max(groups, 1), self.coded.codes.nbytes // _BYTES_WORTH_A_THREAD))
        return list(pairwise(len(self.coded.codes) * i // count for i in range(count + 1)))


def dot_products(queries: Floats, units: Floats) -> Floats:
    return products(queries, frozen(units)) if len(queries) <= _FEW_QUERIES else queries @ units.T


def _blank_blocks(count: int, width: int) -> tuple[Bytes, Shorts, Floats]:
    """Zeroed codes and code terms, and metric terms in which every row is masked."""
    blocks, groups = -(-count // BLOCK), -(-width // GROUP)
    metric_terms = np.zeros((blocks, 2, BLOCK), np.float32)
    metric_terms[:, OFFSET] = -np.inf
    codes = aligned_bytes(blocks, groups, BLOCK, 4)
    return codes, np.zeros((blocks, 2, BLOCK), np.uint16), metric_terms
