"""The rows that pass a filter, kept for later searches, and current through the log.

A set holds every row that passes at its version. A row that has changed since, in any column, counts as a member until
Postgres is asked about it again. So a set may have too many rows, and never has too few.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from cachetools import Cache, LRUCache

from weproxy.index.keyed import KeyedIndex, Part
from weproxy.index.keys import Packed
from weproxy.kernels.jit import Rows
from weproxy.metric import Metric
from weproxy.mirror.mirror import Mirror, Unscored
from weproxy.mirror.segment import Segment
from weproxy.postgres.vectors import Anomaly

_FEWEST_BYTES = 16 << 10  # for a set's Python objects
_BYTES_PER_ROW, _BYTES_PER_KEY = 40, 100  # besides its codes; of a key that is held by itself
_MOST_UNSURE, _MOST_LOOSE = 500, 2000  # they are gone through anew for each version of the mirror


@dataclass(frozen=True, slots=True)
class Searched:
    """The rows among which a search looks."""

    index: KeyedIndex
    unscored: Mapping[Anomaly, Unscored]
    unsure: frozenset[str] = frozenset()  # they may not pass the filter that the others do
    described: object = None  # the mirror, for weproxy.unseen, if changes to any column matter

    @classmethod
    def whole(cls, mirror: Mirror, metric: Metric) -> Self:
        return cls(mirror.searchable(metric), mirror.unscored)


class _Members(NamedTuple):
    """Those in one segment. A merge may have replaced that since, but its rows hold until they change."""

    segment: Segment
    rows: Rows  # in order
    part: Part

    def without(self, keys: Packed) -> Part:
        outdated = np.intersect1d(self.rows, self.segment.rows_of(keys), assume_unique=True, return_indices=True)[1]
        return self.part._replace(exact=self.part.exact.without(outdated))


@dataclass(frozen=True, eq=False)
class KeptRows:
    metric: Metric
    lineage: object  # of the history's `touched`
    number: int  # of the version
    members: Sequence[_Members]  # in the segments of the mirror's base
    loose: frozenset[str]  # the other members
    unsure: frozenset[str]  # they had changed again when Postgres was asked
    masked: frozenset[str] = frozenset()  # `members` may have these, and are wrong about them
    _latest: dict[str, Searched] = field(default_factory=dict, init=False)  # by the mirror's token

    @classmethod
    def of(cls, mirror: Mirror, metric: Metric, token: str, keys: Collection[str], unsure: Collection[str]) -> Self:
        """`keys` pass in a snapshot that has the version `token`, and differs from it in the rows `unsure`."""
        unique, history = set(keys), mirror.history
        loose = unique.intersection(mirror.pending).union(*(one.keys for one in mirror.unscored_among(unique).values()))
        packed = Packed.of(unique - loose)
        found = ((segment, np.sort(segment.scored_rows_of(packed))) for segment in mirror.base.segments)
        members = [_Members(segment, rows, segment.part(metric, rows)) for segment, rows in found]
        members = [some for some in members if len(some.rows)] or members[:1]
        return cls(
            metric, history.touched.lineage, history.versions[token], members, frozenset(loose), frozenset(unsure)
        )

    @property
    def size(self) -> int:
        return sum(len(some.rows) for some in self.members)

    @property
    def bytes(self) -> int:
        rows = self.size * _bytes_per_row(self.members[0].segment.index.width)
        return _FEWEST_BYTES + rows + _BYTES_PER_KEY * (len(self.loose) + len(self.masked))

    def fits(self, mirror: Mirror) -> bool:
        touched = mirror.history.touched
        return self.lineage is touched.lineage and self.number >= touched.first

    def is_due_for_review(self, mirror: Mirror) -> bool:
        """Whether Postgres should be asked about the rows that have changed."""
        return len(self.within(mirror).unsure) > min(8 + self.size // 8, _MOST_UNSURE)

    @property
    def is_worn(self) -> bool:
        """Whether a new set would be quicker to keep current."""
        return len(self.masked) > _MOST_LOOSE

    def reviewed(self, mirror: Mirror, token: str, passing: Collection[str], unsure: Collection[str]) -> Self:
        """`passing` are those of the unsure rows that pass. The other arguments are as for `of`."""
        asked = self.within(mirror).unsure
        loose, number = (self.loose - asked).union(passing), mirror.history.versions[token]
        return replace(self, number=number, loose=loose, unsure=frozenset(unsure), masked=self.masked | asked)

    def within(self, mirror: Mirror) -> Searched:
        if not (searched := self._latest.get(mirror.token)):
            self._latest.clear()
            searched = self._latest[mirror.token] = self._searched(mirror)
        return searched

    def _searched(self, mirror: Mirror) -> Searched:
        unsure = self.unsure.union(mirror.history.touched.since(self.number))
        loose, outdated = self.loose | unsure, Packed.of(self.masked | unsure)
        index = KeyedIndex([*(some.without(outdated) for some in self.members), *mirror.parts_with(loose, self.metric)])
        return Searched(index, mirror.unscored_among(loose), unsure, mirror.described_since(self.number))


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
