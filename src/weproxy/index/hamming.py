"""Exact search by the number of axes on which two vectors differ in sign, as after pgvector's binary_quantize."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weproxy.index.approximate import Effort
from weproxy.index.arrays import Allocate, aligned
from weproxy.index.best import Best
from weproxy.index.building import quietly
from weproxy.index.exact import ExactIndex
from weproxy.index.signed import BitsIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows


@dataclass(frozen=True, kw_only=True)
class HammingIndex(ExactIndex):
    """Of n axes, h that differ score 1 - 2h / n."""

    bits: BitsIndex

    @staticmethod
    def signs_of(exact: ExactIndex) -> BitsIndex:
        return BitsIndex.encode({"centre": np.zeros(exact.width, np.float32)}, exact.coded.units, quietly)

    def subset(self, rows: Rows, allocate: Allocate = aligned) -> Self:
        part = ExactIndex(self.coded, is_subset=self.is_subset).subset(rows, allocate)
        return replace(self, coded=part.coded, masked=0, is_subset=True, bits=self.bits.subset(rows, allocate))

    def search(self, queries: Floats, k: int, threads: SearchThreads) -> Best:
        return Best.merge([self.bits.candidates(queries, k, Effort(), self.coded.masked)])

    def improve(self, best: Best, first: int, queries: Floats) -> None:
        merged = Best.merge([best, self.search(queries, best.rows.shape[1], SearchThreads())], [0, first])
        best.scores[:], best.rows[:] = merged.scores, merged.rows
