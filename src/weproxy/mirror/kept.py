"""The rows that pass a filter, kept for later searches, and current through the log.

A set holds every row that passes at its version. A row that has changed since, in any column, counts as a member until
Postgres is asked about it again. So a set may have too many rows, and never has too few.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from cachetools import Cache, LRUCache

from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import KeyedIndex, SomeKeys
from weproxy.kernels.jit import Rows
from weproxy.metric import Metric
from weproxy.mirror.mirror import Mirror
from weproxy.postgres.vectors import Anomaly

_FEWEST_BYTES = 16 << 10  # for a set's Python objects
_BYTES_PER_ROW, _BYTES_PER_KEY = 40, 100  # besides its codes; of a key that is held by itself
_MOST_UNSURE, _MOST_LOOSE = 500, 2000  # they are gone through anew for each version of the mirror


@dataclass(frozen=True, slots=True)
class Searched:
    """The rows among which a search looks."""

    index: KeyedIndex
    unscored: Mapping[Anomaly, frozenset[str]]
    unsure: frozenset[str] = frozenset()  # they may not pass the filter that the others do
    described: object = None  # the mirror, for weproxy.unseen, if changes to any column matter

    @classmethod
    def whole(cls, mirror: Mirror, metric: Metric) -> Self:
        return cls(mirror.searchable(metric), mirror.unscored)


@dataclass(frozen=True, eq=False)
class KeptRows:
    metric: Metric
    lineage: object  # of the mirror's `touched`
    number: int  # of the version
    part: ExactIndex  # the members in the mirror's base
    rows: Rows  # their places there, in order
    loose: frozenset[str]  # the members that are not in `part`
    unsure: frozenset[str]  # they had changed again when Postgres was asked
    masked: frozenset[str] = frozenset()  # `part` may have these, and is wrong about them
    _latest: dict[str, Searched] = field(default_factory=dict, init=False)  # by the mirror's token

    @classmethod
    def of(cls, mirror: Mirror, metric: Metric, token: str, keys: Collection[str], unsure: Collection[str]) -> Self:
        """`keys` pass in a snapshot that has the version `token`, and differs from it in the rows `unsure`."""
        members = set(keys)
        loose = members.intersection(mirror.changes).union(*(members & some for some in mirror.unscored.values()))
        rows = np.sort(mirror.base.rows_of(members - loose))
        part, number = mirror.base.under(metric).subset(rows), mirror.versions[token]
        return cls(metric, mirror.touched.lineage, number, part, rows, frozenset(loose), frozenset(unsure))

    @property
    def bytes(self) -> int:
        rows = len(self.rows) * _bytes_per_row(self.part.coded.units.shape[1])
        return _FEWEST_BYTES + rows + _BYTES_PER_KEY * (len(self.loose) + len(self.masked))

    def fits(self, mirror: Mirror) -> bool:
        return self.lineage is mirror.touched.lineage

    def is_due_for_review(self, mirror: Mirror) -> bool:
        """Whether Postgres should be asked about the rows that have changed."""
        return len(self.within(mirror).unsure) > min(8 + len(self.rows) // 8, _MOST_UNSURE)

    @property
    def is_worn(self) -> bool:
        """Whether a new set would be quicker to keep current."""
        return len(self.masked) > _MOST_LOOSE

    def reviewed(self, mirror: Mirror, token: str, passing: Collection[str], unsure: Collection[str]) -> Self:
        """`passing` are those of the unsure rows that pass. The other arguments are as for `of`."""
        asked = self.within(mirror).unsure
        loose, number = (self.loose - asked).union(passing), mirror.versions[token]
        return replace(self, number=number, loose=loose, unsure=frozenset(unsure), masked=self.masked | asked)

    def within(self, mirror: Mirror) -> Searched:
        if not (searched := self._latest.get(mirror.token)):
            self._latest.clear()
            searched = self._latest[mirror.token] = self._searched(mirror)
        return searched

    def _searched(self, mirror: Mirror) -> Searched:
        unsure = self.unsure.union(mirror.touched.since(self.number))
        loose, outdated = self.loose | unsure, mirror.base.rows_of(self.masked | unsure)
        masked = np.intersect1d(self.rows, outdated, assume_unique=True, return_indices=True)[1]
        unscored = {anomaly: keys & loose for anomaly, keys in mirror.unscored.items()}
        others = mirror.parts_with(loose.difference(*unscored.values()), self.metric)
        index = KeyedIndex([(self.part.without(masked), SomeKeys(mirror.base.keys, self.rows)), *others], masked)
        return Searched(index, unscored, unsure, mirror.described_since(self.number))


class KeptSets(LRUCache[Hashable, KeptRows]):
    """Those of one worker, within so many bytes."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__(most_bytes, lambda kept: kept.bytes)

    def most_rows(self, width: int) -> int:
        """Of one set."""
        return int(self.maxsize / 2 // _bytes_per_row(width))

    def keep_only(self, lineages: Collection[object]) -> None:
        """The others are of no more use, and would keep their mirror's files from being freed."""
        for key in [key for key in self if Cache.__getitem__(self, key).lineage not in lineages]:
            del self[key]


def _bytes_per_row(width: int) -> int:
    return width // 2 + _BYTES_PER_ROW
