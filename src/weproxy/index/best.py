"""The result of a search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.scores import offer_listed, sort_heaps


@dataclass(frozen=True)
class Best:
    """The k best rows of each query, as (queries, k) arrays. Where there are fewer, row -1 scores -inf.

    Once sorted, the last column bounds the score of every row that is not listed, up to float32 rounding.
    """

    scores: Floats
    rows: Rows

    @classmethod
    def empty(cls, queries: int, k: int) -> Self:
        return cls(np.full((queries, k), -np.inf, np.float32), np.full((queries, k), -1, np.int64))

    @classmethod
    def merge(cls, parts: Sequence[Self], firsts: Sequence[int] = ()) -> Self:
        """The best of results over disjoint rows, sorted best first. Each part's rows may be numbered from a first."""
        merged = cls.empty(*parts[0].rows.shape)
        for part, first in zip(parts, firsts or [0] * len(parts), strict=True):
            offer_listed(part.scores, part.rows, first, merged.scores, merged.rows)
        sort_heaps(merged.scores, merged.rows)
        return merged
