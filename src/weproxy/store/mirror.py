"""The proxy's copy of a space, as of a known Postgres snapshot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat

import numpy as np

from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import KeyedIndex, Keys, Part, SomeKeys, keys_array
from weproxy.kernels.jit import Floats, Rows


@dataclass(frozen=True)
class Version:
    """What `weproxy.unseen` needs to tell how a statement's view differs from a mirror's."""

    snapshot: str
    shape: str
    tick: int


@dataclass(frozen=True, eq=False)
class Base:
    """The whole space at one version, memory-mapped."""

    version: Version
    history: str  # see weproxy.history
    digest: str  # of its rows, in their order
    keys: Keys
    index: ExactIndex
    is_intact: Callable[[], bool]  # whether nobody has cut or overwritten the mapped files

    @cached_property
    def rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}

    @property
    def width(self) -> int:
        return int(self.index.coded.units.shape[1])


@dataclass(frozen=True)
class Change:
    vector: Floats | None  # None: the key is gone, or its vector has no direction
    tick: int


@dataclass(frozen=True, eq=False)
class Mirror:
    """A base and the changes since. It is immutable, so a search is not disturbed when a newer one takes over."""

    space: int
    base: Base
    version: Version
    changes: Mapping[str, Change] = field(default_factory=dict)

    def advanced(self, version: Version, vectors: Mapping[str, Floats | None]) -> "Mirror":
        changes = {key: Change(vector, version.tick) for key, vector in vectors.items()}
        return replace(self, version=version, changes={**self.changes, **changes})

    def changed_after(self, tick: int) -> list[str]:
        """The keys whose changes are here, and may be invisible to a statement that sees only `tick`."""
        return [key for key, change in self.changes.items() if change.tick > tick] if tick < self.version.tick else []

    def vector(self, key: str) -> Floats | None:
        """It has the right direction, but perhaps not the stored length."""
        if change := self.changes.get(key):
            return change.vector
        row = self.base.rows.get(key)
        return None if row is None else self.base.index.coded.units[row]

    @cached_property
    def everything(self) -> KeyedIndex:
        if not self.changes:
            return KeyedIndex([(self.base.index, self.base.keys)])
        outdated = np.array([self.base.rows[key] for key in self.changes if key in self.base.rows], np.int64)
        present = [(key, change.vector) for key, change in self.changes.items() if change.vector is not None]
        return KeyedIndex([(self.base.index.without(outdated), self.base.keys), *_loose_part(present)], outdated)


class Selection:
    """Collects an index of some of a mirror's vectors, and of others, under new keys."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._rows: list[Rows] = []
        self._renamed: dict[str, int] = {}
        self._loose: list[tuple[str, Floats]] = []

    def add(self, key: str, source: str | Floats) -> None:
        """`source` is a word of the mirror, or a vector."""
        if not isinstance(source, str):
            self._loose.append((key, source))
        elif change := self._mirror.changes.get(source):
            self._loose += [(key, change.vector)] if change.vector is not None else []
        elif (row := self._mirror.base.rows.get(source)) is not None:
            self._renamed[key] = row

    def add_words(self, words: Sequence[str]) -> None:
        """Each under its own name. It is much quicker than `add`."""
        if changed := self._mirror.changes.keys() & words:
            words = [word for word in words if word not in changed]
            for word in changed:
                self.add(word, word)
        rows = np.fromiter(map(self._mirror.base.rows.get, words, repeat(-1)), np.int64, len(words))
        self._rows.append(rows[rows >= 0])

    def indexed(self) -> KeyedIndex:
        base, rows = self._mirror.base, np.concatenate([np.empty(0, np.int64), *self._rows])
        parts: list[Part] = [(base.index.subset(rows), SomeKeys(base.keys, rows))]
        if self._renamed:
            parts.append(
                (base.index.subset(np.fromiter(self._renamed.values(), np.int64)), keys_array([*self._renamed]))
            )
        return KeyedIndex([*parts, *_loose_part(self._loose)])


def decode_vectors(sent: bytes, width: int) -> Floats:
    """Read vectors in pgvector's binary form: four bytes of header, then big-endian floats."""
    return np.frombuffer(sent, ">f4").reshape(-1, 1 + width)[:, 1:].astype(np.float32, order="C")


def _loose_part(rows: Sequence[tuple[str, Floats]]) -> list[Part]:
    if not rows:
        return []
    return [(ExactIndex.of_vectors(np.stack([vector for _, vector in rows])), keys_array([key for key, _ in rows]))]
