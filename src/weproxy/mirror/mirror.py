"""The proxy's copy of a space, as of a known Postgres snapshot."""

import time
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from weproxy.index.arrays import slices
from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import KeyedIndex, Part
from weproxy.index.keys import KeyTable, Packed
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.scores import normalize
from weproxy.metric import Metric
from weproxy.mirror.base import Base
from weproxy.mirror.history import History
from weproxy.mirror.segment import KINDS, Segment
from weproxy.planner.plans import MOST_CHANGED_ROWS
from weproxy.postgres.vectors import Anomaly, DecodedRows

_SECONDS_WITH_HISTORY = 60
_ROWS_PER_COPY = 256  # so that they stay in the CPU's cache


class Unscored(NamedTuple):
    """The rows that have one anomaly."""

    size: int
    keys: frozenset[str]  # they may be left out if they are too many to list in a hint


@dataclass(frozen=True, eq=False)
class Mirror:
    """A base and the changes since. It is immutable, so a search is not disturbed when a newer one takes over."""

    space: int
    base: Base
    history: History
    segments: Sequence[Segment]  # the base's with the changed rows masked, and then the tail, which has those
    pending: frozenset[str] = frozenset()  # the keys that have changed since the base, the deleted ones too
    changes: int = 0  # since the base. A row counts each time.
    made_at: float = field(default_factory=time.monotonic, init=False)
    _searchable: dict[Metric, KeyedIndex] = field(default_factory=dict, init=False)

    @staticmethod
    def of(space: int, base: Base, history: History) -> "Mirror":
        nothing = np.empty((0, base.width), np.float32), np.empty(0, np.float32)
        tail = Segment.of([], ExactIndex.of_units(*nothing, base.segments[0].index.coded.mean.copy()), [])
        return Mirror(space, base, history, [*base.segments, tail])

    @staticmethod
    def empty(space: int, width: int) -> "Mirror":
        segment = Segment.of([], ExactIndex.of_units(np.empty((0, width), np.float32), np.empty(0, np.float32)), [])
        return Mirror.of(space, Base([segment], "", "", {}, "", 0, 0), History.starting_at(""))

    def advanced(self, history: History, keys: Collection[str], rows: DecodedRows) -> "Mirror":
        """`rows` are all that the keys have now, and no key has two."""
        if not keys:
            return replace(self, history=history)
        packed = Packed.of(keys)
        *segments, tail = (segment.without_keys(packed) for segment in self.segments)
        pending, changes = self.pending.union(keys), self.changes + len(keys)
        return Mirror(self.space, self.base, history, [*segments, tail.extended(rows)], pending, changes)

    @property
    def token(self) -> str:
        return self.history.token

    def described(self, most: int, token: str | None = None) -> dict[str, object]:
        """For `weproxy.unseen`: with all of its versions, or with one."""
        tokens = [token] if token else [*self.history.versions]
        return {"space": self.space, "tokens": tokens, "signature": self.base.signature, "most": most}

    @property
    def described_for_any_snapshot(self) -> orjson.Fragment:
        """For a statement whose snapshot is not known. Soon after a change, that may well be older than the mirror."""
        return self.recent_versions if time.monotonic() < self.made_at + _SECONDS_WITH_HISTORY else self._newest_version

    @cached_property
    def recent_versions(self) -> orjson.Fragment:
        return orjson.Fragment(orjson.dumps(self._recent_versions))

    def described_since(self, number: int) -> orjson.Fragment:
        """For a statement that needs this version or a later one, and must know of changes to any column."""
        tokens = [token for token in self._recent_versions["tokens"] if self.history.versions[token] >= number]
        return orjson.Fragment(orjson.dumps(self._recent_versions | {"tokens": tokens, "all_columns": True}))

    @cached_property
    def _recent_versions(self) -> dict[str, Any]:
        return self._described_back_to(MOST_CHANGED_ROWS)

    @cached_property
    def _newest_version(self) -> orjson.Fragment:
        return orjson.Fragment(orjson.dumps(self._described_back_to(0)))

    def _described_back_to(self, most: int) -> dict[str, Any]:
        """A statement that sees a version, and none newer, lacks the first `ahead_of[token]` of `latest_keys`."""
        numbers = self.history.changed.numbers
        latest = [*islice(reversed(numbers), most + 1)]
        counts = (
            (token, bisect_left(latest, -number, key=lambda key: -numbers[key]))
            for token, number in self.history.versions.items()
        )
        ahead_of = {token: count for token, count in counts if count <= most}
        keys = orjson.dumps(latest[: max(ahead_of.values())]).decode()  # a string, so that it is parsed only if needed
        return self.described(MOST_CHANGED_ROWS) | {"tokens": [*ahead_of], "ahead_of": ahead_of, "latest_keys": keys}

    def first_of(self, keys: Sequence[str]) -> tuple[str, Floats] | None:
        """Of those that have a vector, the one that was stored first, with its unit vector."""
        packed = Packed.of(keys)
        for segment in self.segments:
            found = zip(segment.keys.find(packed, segment.masked).tolist(), keys, strict=True)
            if scored := [(row, key) for row, key in found if 0 <= row < len(segment.index)]:
                return min(scored)[1], segment.index.coded.units[min(scored)[0]]
        return None

    def has(self, keys: Collection[str]) -> NDArray[np.bool_]:
        """Whether it has a row for each, with a vector or without."""
        packed = Packed.of(keys)
        rows = [segment.keys.find(packed, segment.masked) for segment in self.segments]
        return np.max(rows, axis=0) >= 0  # type: ignore[no-any-return]

    def units_of(self, keys: Collection[str]) -> Floats:
        """With a zero row for each key that has no vector."""
        packed, units = Packed.of(keys), np.zeros((len(keys), self.base.width), np.float32)
        for segment in self.segments:
            rows = segment.keys.find(packed, segment.masked)
            places = np.flatnonzero((rows >= 0) & (rows < len(segment.index)))
            for some in slices(len(places), _ROWS_PER_COPY):
                units[places[some]] = segment.index.coded.units[rows[places[some]]]
        return units

    def vector(self, key: str) -> Floats | None:
        """It has the right direction, but not the stored length."""
        return found[1] if (found := self.first_of([key])) else None

    def sample(self, count: int) -> list[str]:
        """The keys of so many scored rows, or of all."""
        index = self.everything
        return index.keys_of(index.sample(count, np.random.default_rng())[None])[0] if index.size else []

    def sample_of(self, anomaly: Anomaly, count: int) -> list[str]:
        """The keys of about so many rows that have it."""
        share, random = count / max(self.unscored[anomaly].size, 1), np.random.default_rng()
        found = ((segment, _rows_with(segment, anomaly)) for segment in self.segments)
        return [key for segment, rows in found for key in segment.keys.at(rows[random.random(len(rows)) < share])]

    def parts_with(self, keys: Collection[str], metric: Metric) -> list[Part]:
        packed = Packed.of(keys)
        found = ((segment, segment.scored_rows_of(packed)) for segment in self.segments if keys)
        return [segment.part(metric, rows) for segment, rows in found if len(rows)]

    def unscored_among(self, keys: Collection[str]) -> Mapping[Anomaly, Unscored]:
        packed = Packed.of(keys)
        having = (segment for segment in self.segments if any(segment.counts[1:]))
        found = [*chain.from_iterable(segment.anomalies(segment.rows_of(packed)) for segment in having)]
        by_kind = {anomaly: frozenset(key for key, kind in found if kind is anomaly) for anomaly in Anomaly}
        return {anomaly: Unscored(len(some), some) for anomaly, some in by_kind.items()}

    @property
    def everything(self) -> KeyedIndex:
        return self.searchable(Metric.COSINE)

    def searchable(self, metric: Metric) -> KeyedIndex:
        if metric not in self._searchable:
            segments = [segment for segment in self.segments if segment.counts[0]] or self.segments[:1]
            self._searchable[metric] = KeyedIndex([segment.part(metric) for segment in segments])
        return self._searchable[metric]

    @cached_property
    def length_range(self) -> tuple[float, float]:
        """No vector is shorter or longer."""
        shortest, longest = zip(*(segment.length_range for segment in self.segments), strict=True)
        return min(shortest), max(longest)

    @cached_property
    def unscored(self) -> Mapping[Anomaly, Unscored]:
        found = {}
        for anomaly in Anomaly:
            having = {segment: count for segment in self.segments if (count := segment.counts[KINDS.index(anomaly)])}
            listed = having if sum(having.values()) <= MOST_CHANGED_ROWS else ()
            keys = (key for segment in listed for key in segment.keys.at(_rows_with(segment, anomaly)))
            found[anomaly] = Unscored(sum(having.values()), frozenset(keys))
        return found


def _rows_with(segment: Segment, anomaly: Anomaly) -> Rows:
    rows = segment.unscored_rows()
    return np.asarray(rows[segment.kinds[rows] == KINDS.index(anomaly)])


class Selection:
    """Collects an index of some of a mirror's vectors, and of others, under new keys."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._rows: dict[Segment, list[Rows]] = {segment: [np.empty(0, np.int64)] for segment in mirror.segments}
        self._renamed: dict[str, str] = {}
        self._loose: dict[str, Floats] = {}

    def add(self, key: str, source: str | Floats) -> None:
        """`source` is a key of the mirror, or a vector."""
        if isinstance(source, str):
            self._renamed[key] = source
        else:
            self._loose[key] = source

    def add_keys(self, keys: Collection[str]) -> None:
        """Each under its own name. Those that have no vector are left out."""
        packed = Packed.of(keys)
        for segment, rows in self._rows.items():
            rows.append(segment.scored_rows_of(packed))

    def indexed(self, metric: Metric = Metric.COSINE) -> KeyedIndex:
        parts = [segment.part(metric, np.concatenate(rows)) for segment, rows in self._rows.items()]
        keys, sources = np.array([*self._renamed], object), Packed.of(self._renamed.values())
        for segment in self._rows if self._renamed else ():
            rows = segment.keys.find(sources, segment.masked)
            is_here = (rows >= 0) & (rows < len(segment.index))
            parts.append(Part(segment.under(metric).subset(rows[is_here]), KeyTable.of(Packed.of(keys[is_here]))[0]))
        if self._loose:
            loose = ExactIndex.of_units(*normalize(np.stack([*self._loose.values()])))
            parts.append(Segment.of(self._loose, loose, []).part(metric))
        return KeyedIndex([part for part in parts if len(part.exact)] or parts[:1])
