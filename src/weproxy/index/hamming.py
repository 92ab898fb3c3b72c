"""Exact search by the number of axes on which two vectors differ in sign, as after pgvector's binary_quantize."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weproxy.index.approximate import Effort, quietly
from weproxy.index.best import Best
from weproxy.index.exact import ExactIndex
from weproxy.index.signed import BitsIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows


@dataclass(frozen=True, kw_only=True)
class HammingIndex(ExactIndex):
    """Of n axes, h that differ score 1 - 2h / n."""

    bits: BitsIndex
    count: int

    @classmethod
    def of(cls, exact: ExactIndex) -> Self:
        units = exact.coded.units
        bits = BitsIndex.encode({"centre": np.zeros(units.shape[1], np.float32)}, units, quietly)
        return cls(exact.coded, bits=bits, count=len(units))

    def __len__(self) -> int:
        return self.count

    def subset(self, rows: Rows) -> Self:
        return replace(self, bits=self.bits.subset(rows), count=len(rows))

    def without(self, rows: Rows) -> Self:
        return replace(self, bits=self.bits.without(rows)) if len(rows) else self

    def search(self, queries: Floats, k: int, threads: SearchThreads) -> Best:
        return Best.merge([self.bits.candidates(queries, k, Effort())])
