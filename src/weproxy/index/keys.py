"""Rows' keys in flat arrays, which can be mapped from a file, with no Python object for each."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from weproxy.index.arrays import Allocate, aligned, frozen
from weproxy.kernels.jit import Bytes, Rows
from weproxy.kernels.rows import Mask
from weproxy.kernels.texts import Slots, fill_slots, find_starts, find_texts, join_texts

_SLOTS_PER_KEY = 2


class Packed(NamedTuple):
    """Some keys, each ended by a zero byte, which no text of Postgres's contains."""

    text: Bytes
    size: int

    @classmethod
    def of(cls, keys: Collection[str]) -> Self:
        return cls(np.frombuffer("\0".join([*keys, ""]).encode(errors="surrogatepass"), np.uint8), len(keys))


@dataclass(frozen=True)
class KeyTable:
    text: Bytes
    starts: Rows
    slots: Slots

    @classmethod
    def of(cls, keys: Packed, allocate: Allocate = aligned) -> tuple[Self, Rows]:
        """Also returns the rows whose key is not theirs alone."""
        starts, slots = allocate((keys.size + 1,), np.int64), allocate((_SLOTS_PER_KEY * keys.size + 1,), np.uint32)
        find_starts(text := frozen(keys.text), starts)
        repeated = np.unique(fill_slots(text, frozen(starts), slots))
        return cls(text, frozen(starts), frozen(slots)), repeated

    def __len__(self) -> int:
        return len(self.starts) - 1

    def at(self, rows: Rows) -> list[str]:
        return str(join_texts(self.text, self.starts, rows).data, "utf-8", "surrogatepass").split("\0")[:-1]

    def packed(self, rows: Rows) -> Packed:
        return Packed(frozen(join_texts(self.text, self.starts, rows)), len(rows))

    def find(self, keys: Packed, masked: Mask) -> Rows:
        """The row of each, or -1."""
        return find_texts(self.text, self.starts, self.slots, masked, keys.text, keys.size)


@dataclass(frozen=True)
class SomeKeys:
    """Those of some of a table's rows, without the time and memory that a copy takes."""

    table: KeyTable
    rows: Rows

    def at(self, places: Rows) -> list[str]:
        return self.table.at(self.rows[places])
