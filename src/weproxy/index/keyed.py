"""Several indexes searched as one, with a key for each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from weproxy.index.best import Best
from weproxy.index.crew import Crew
from weproxy.index.exact import ExactIndex, Scorer
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.scores import cosines

Keys = NDArray[np.object_]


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


@dataclass(frozen=True)
class KeyedIndex:
    """Rows are numbered through the parts in order. There is at least one part, which may be empty."""

    parts: Sequence[Part]
    masked: int = 0  # rows that no search returns

    @property
    def size(self) -> int:
        return len(self) - self.masked

    def __len__(self) -> int:
        return sum(len(index) for index, _ in self.parts)

    def search(self, queries: Floats, k: int, crew: Crew) -> Best:
        return self._merged(lambda index: index.search(queries, k, crew))

    def search_floats(self, queries: int, scorer: Scorer, k: int, crew: Crew) -> Best:
        return self._merged(lambda index: index.search_floats(queries, scorer, k, crew))

    def keys_of(self, rows: Rows) -> Keys:
        """None for row -1."""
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

    def _starts(self) -> list[int]:
        return list(accumulate((len(index) for index, _ in self.parts[:-1]), initial=0))

    def _merged(self, search: Callable[[ExactIndex], Best]) -> Best:
        if len(self.parts) == 1:
            return search(self.parts[0][0])
        return Best.merge(
            [search(index).shifted(start) for (index, _), start in zip(self.parts, self._starts(), strict=True)]
        )
