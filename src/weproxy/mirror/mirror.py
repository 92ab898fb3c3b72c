"""The proxy's copy of a space, as of a known Postgres snapshot."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from heapq import nlargest
from itertools import repeat, takewhile
from typing import Any

import numpy as np
import orjson

from weproxy.index.exact import ExactIndex
from weproxy.index.hamming import HammingIndex
from weproxy.index.keyed import KeyedIndex, Keys, Part, SomeKeys, keys_array
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.scores import normalize
from weproxy.metric import Metric
from weproxy.planner.plans import MOST_CHANGED_ROWS
from weproxy.postgres.vectors import Anomaly

MOST_TOUCHED = 20_000

_MOST_UNSETTLED = 1000  # changes that are encoded anew with each further one
_SECONDS_WITH_HISTORY = 60
_MOST_VERSIONS = 16  # that a mirror remembers, beside its base's

Content = Floats | Anomaly | None
"""What a key has. None: it is gone."""


@dataclass(frozen=True)
class Version:
    """What `weproxy.unseen` needs to tell how a statement's view differs from a mirror's."""

    token: str  # see weproxy.record_version
    signature: str


@dataclass(frozen=True, eq=False)
class Layer:
    """Vectors with their keys."""

    keys: Keys
    index: ExactIndex  # by the cosine
    lengths: Floats
    _by_metric: dict[Metric, ExactIndex] = field(default_factory=dict, init=False)

    @staticmethod
    def of(rows: Sequence[tuple[str, Floats]]) -> "list[Layer]":
        """Empty if there are no rows."""
        if not rows:
            return []
        units, lengths = normalize(np.stack([vector for _, vector in rows]))
        return [Layer(keys_array([key for key, _ in rows]), ExactIndex.of_units(units, lengths), lengths)]

    @cached_property
    def rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}

    @cached_property
    def length_range(self) -> tuple[float, float]:
        return float(self.lengths.min(initial=np.inf)), float(self.lengths.max(initial=0))

    def rows_of(self, keys: Collection[str]) -> Rows:
        """Those that it has."""
        rows = np.fromiter(map(self.rows.get, keys, repeat(-1)), np.int64, len(keys))
        return rows[rows >= 0]

    def under(self, metric: Metric) -> ExactIndex:
        if metric not in self._by_metric:
            if metric is Metric.HAMMING:
                return self._by_metric.setdefault(metric, HammingIndex.of(self.index))
            self._by_metric[metric] = self.index if metric is Metric.COSINE else self.index.under(metric, self.lengths)
        return self._by_metric[metric]


@dataclass(frozen=True, eq=False)
class Base(Layer):
    """The whole space at one version, memory-mapped."""

    version: Version
    digest: str  # of its rows, in their order
    unscored: Mapping[Anomaly, frozenset[str]]
    is_intact: Callable[[], bool]  # whether nobody has cut or overwritten the mapped files

    @property
    def width(self) -> int:
        return int(self.index.coded.units.shape[1])


@dataclass(frozen=True)
class Change:
    content: Content
    number: int  # of the version that brought it

    @property
    def vector(self) -> Floats | None:
        return None if isinstance(self.content, Anomaly) else self.content


@dataclass(frozen=True, eq=False)
class Touched:
    """The rows in which any column has changed, since some version. Kept sets go by it."""

    first: int  # the number of that version
    numbers: dict[str, int] = field(default_factory=dict)  # of the version that last changed each, in order
    lineage: object = field(default_factory=object)  # it is new whenever the record starts again

    def since(self, number: int) -> Iterator[str]:
        return takewhile(lambda key: self.numbers[key] > number, reversed(self.numbers))

    def advanced(self, number: int, keys: Collection[str] | None) -> "Touched":
        """The keys are None if they are not known."""
        if keys is None or len(self.numbers) + len(keys) > MOST_TOUCHED:
            return Touched(number)
        latest = dict.fromkeys(keys, number)
        return replace(self, numbers={key: old for key, old in self.numbers.items() if key not in latest} | latest)


@dataclass(frozen=True, eq=False)
class Mirror:
    """A base and the changes since. It is immutable, so a search is not disturbed when a newer one takes over."""

    space: int
    base: Base
    # Numbers by token, from the newest to the base's. Older snapshots and replicas see the earlier ones.
    versions: Mapping[str, int]
    changes: Mapping[str, Change] = field(default_factory=dict)
    settled: Sequence[Layer] = ()  # at most one, with the vectors of the changes up to `settled_number`
    settled_number: int = 0
    touched: Touched = field(default_factory=lambda: Touched(0))
    made_at: float = field(default_factory=time.monotonic, init=False)
    _searchable: dict[Metric, KeyedIndex] = field(default_factory=dict, init=False)

    @staticmethod
    def of(space: int, base: Base) -> "Mirror":
        return Mirror(space, base, {base.version.token: 0})

    @cached_property
    def token(self) -> str:
        return next(iter(self.versions))

    def described(self, most: int, token: str | None = None) -> dict[str, object]:
        """For `weproxy.unseen`: with all of its versions, or with one."""
        tokens = [token] if token else [*self.versions]
        return {"space": self.space, "tokens": tokens, "signature": self.base.version.signature, "most": most}

    @property
    def described_for_any_snapshot(self) -> orjson.Fragment:
        """For a statement whose snapshot is not known. Soon after a change, that may well be older than the mirror."""
        return self.history if time.monotonic() < self.made_at + _SECONDS_WITH_HISTORY else self._newest_version

    @cached_property
    def history(self) -> orjson.Fragment:
        return orjson.Fragment(orjson.dumps(self._history))

    def described_since(self, number: int) -> orjson.Fragment:
        """For a statement that needs this version or a later one, and must know of changes to any column."""
        tokens = [token for token in self._history["tokens"] if self.versions[token] >= number]
        return orjson.Fragment(orjson.dumps(self._history | {"tokens": tokens, "all_columns": True}))

    @cached_property
    def _history(self) -> dict[str, Any]:
        return self._described_back_to(MOST_CHANGED_ROWS)

    @cached_property
    def _newest_version(self) -> orjson.Fragment:
        return orjson.Fragment(orjson.dumps(self._described_back_to(0)))

    def _described_back_to(self, most: int) -> dict[str, Any]:
        """A statement that sees a version, and none newer, lacks the first `ahead_of[token]` of `latest_keys`."""
        latest = nlargest(most + 1, self.changes, key=lambda key: self.changes[key].number)
        numbers = [self.changes[key].number for key in latest]
        counts = ((token, sum(other > number for other in numbers)) for token, number in self.versions.items())
        ahead_of = {token: count for token, count in counts if count <= most}
        keys = orjson.dumps(latest[: max(ahead_of.values())]).decode()  # a string, so that it is parsed only if needed
        return self.described(MOST_CHANGED_ROWS) | {"tokens": [*ahead_of], "ahead_of": ahead_of, "latest_keys": keys}

    def advanced(self, token: str, contents: Mapping[str, Content], touched: Collection[str] | None = None) -> "Mirror":
        number = self.versions[self.token] + 1
        changes = {**self.changes, **{key: Change(content, number) for key, content in contents.items()}}
        versions = {token: number, **_thinned(self.versions, number)}
        mirror = replace(self, versions=versions, changes=changes, touched=self.touched.advanced(number, touched))
        if len(mirror._unsettled) <= _MOST_UNSETTLED:
            return mirror
        return replace(mirror, settled=mirror._layer_of(changes), settled_number=number)

    def rebased(self, base: Base, earlier: "Mirror") -> "Mirror":
        """On a base that has all the changes of an earlier self."""
        merged = earlier.versions[earlier.token]
        versions = {token: number for token, number in self.versions.items() if number > merged}
        later = {key: self.changes[key] for key in self._changed_after(merged)}
        return Mirror(
            self.space, base, versions | {earlier.token: merged}, later, touched=Touched(self.versions[self.token])
        )

    def changed_since(self, token: str) -> list[str]:
        """The keys whose changes are here, and may be invisible to a statement that sees only this version."""
        return [] if token == self.token else self._changed_after(self.versions[token])

    def vector(self, key: str) -> Floats | None:
        """It has the right direction, but perhaps not the stored length."""
        if change := self.changes.get(key):
            return change.vector
        row = self.base.rows.get(key)
        return None if row is None else self.base.index.coded.units[row]

    def vectors(self, keys: Collection[str]) -> Floats:
        """At their own lengths, and in no order."""
        found = self._rows_of(keys)
        return np.concatenate([layer.index.coded.units[rows] * layer.lengths[rows, None] for layer, rows in found])

    def sample(self, count: int) -> list[str]:
        """The keys of so many scored rows, or of all."""
        index = self.everything
        sizes = np.cumsum([0, *(len(layer.keys) for layer, _ in self._layers)])
        outdated = np.concatenate([start + rows for start, (_, rows) in zip(sizes, self._layers, strict=False)])
        rows = np.random.default_rng().choice(len(index), min(count + len(outdated), len(index)), replace=False)
        return list(index.keys_of(rows[None, ~np.isin(rows, outdated)][:, :count])[0]) if index.size else []

    def parts_with(self, keys: Collection[str], metric: Metric) -> list[Part]:
        found = self._rows_of(keys) if keys else ()
        return [(layer.under(metric).subset(rows), SomeKeys(layer.keys, rows)) for layer, rows in found if len(rows)]

    @property
    def everything(self) -> KeyedIndex:
        return self.searchable(Metric.COSINE)

    def searchable(self, metric: Metric) -> KeyedIndex:
        if metric not in self._searchable:
            parts = [(layer.under(metric).without(outdated), layer.keys) for layer, outdated in self._layers]
            first, *others = (outdated for _, outdated in self._layers)
            self._searchable[metric] = KeyedIndex(parts, first, sum(map(len, others)))
        return self._searchable[metric]

    @cached_property
    def length_range(self) -> tuple[float, float]:
        """No vector is shorter or longer."""
        shortest, longest = zip(*(layer.length_range for layer, _ in self._layers), strict=True)
        return min(shortest), max(longest)

    @cached_property
    def unscored(self) -> Mapping[Anomaly, frozenset[str]]:
        changed = [(key, change.content) for key, change in self.changes.items() if isinstance(change.content, Anomaly)]
        return {
            anomaly: keys.difference(self.changes).union(key for key, other in changed if other is anomaly)
            for anomaly, keys in self.base.unscored.items()
        }

    @cached_property
    def _unsettled(self) -> list[str]:
        return self._changed_after(self.settled_number)

    @cached_property
    def _layers(self) -> list[tuple[Layer, Rows]]:
        """Each with its outdated rows."""
        return [
            (self.base, self.base.rows_of(self.changes)),
            *((layer, layer.rows_of(self._unsettled)) for layer in self.settled),
            *((layer, layer.rows_of(())) for layer in self._layer_of(self._unsettled)),
        ]

    def _rows_of(self, keys: Collection[str]) -> list[tuple[Layer, Rows]]:
        return [(layer, np.setdiff1d(layer.rows_of(keys), outdated)) for layer, outdated in self._layers]

    def _changed_after(self, number: int) -> list[str]:
        return [key for key, change in self.changes.items() if change.number > number]

    def _layer_of(self, keys: Collection[str]) -> list[Layer]:
        return Layer.of([(key, vector) for key in keys if (vector := self.changes[key].vector) is not None])


def _thinned(versions: Mapping[str, int], newest: int) -> dict[str, int]:
    """The older they are, the further apart: a number stays for four times the power of two that divides it."""
    *later, first = versions.items()
    kept = [(token, number) for token, number in later if newest - number < 4 * (number & -number)]
    return dict([*kept[: _MOST_VERSIONS - 1], first])


class Selection:
    """Collects an index of some of a mirror's vectors, and of others, under new keys."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._rows: list[Rows] = []
        self._renamed: dict[str, int] = {}
        self._loose: list[tuple[str, Floats]] = []

    def add(self, key: str, source: str | Floats) -> None:
        """`source` is a key of the mirror, or a vector."""
        if not isinstance(source, str):
            self._loose.append((key, source))
        elif change := self._mirror.changes.get(source):
            self._loose += [(key, change.vector)] if change.vector is not None else []
        elif (row := self._mirror.base.rows.get(source)) is not None:
            self._renamed[key] = row

    def add_keys(self, keys: Sequence[str]) -> None:
        """Each under its own name. It is much quicker than `add`."""
        if changed := self._mirror.changes.keys() & keys:
            keys = [key for key in keys if key not in changed]
            for key in changed:
                self.add(key, key)
        self._rows.append(self._mirror.base.rows_of(keys))

    def indexed(self, metric: Metric = Metric.COSINE) -> KeyedIndex:
        base, rows = self._mirror.base, np.concatenate([np.empty(0, np.int64), *self._rows])
        whole = base.under(metric)
        parts: list[Part] = [(whole.subset(rows), SomeKeys(base.keys, rows))]
        if self._renamed:
            parts.append((whole.subset(np.fromiter(self._renamed.values(), np.int64)), keys_array([*self._renamed])))
        return KeyedIndex([*parts, *((layer.under(metric), layer.keys) for layer in Layer.of(self._loose))])
