"""Turns any format's raw rows into batches that are fit to store."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from weproxy.errors import UserError
from weproxy.formats.reader import FormatReader, RawRows, blaming

_BATCH_BYTES = 1_500_000
_MAX_BATCH_ROWS = 20_000  # in a narrow file the words outweigh the vectors
_MAX_KEY_BYTES = 1000  # a Postgres index entry has to fit in a third of a page

# Within these bounds, a product of two norms neither overflows nor vanishes in float32.
_MIN_NORM, _MAX_NORM = 1e-15, 1e15


@dataclass(frozen=True)
class VectorBatch:
    """Words, their vectors, and the line or record (counted from 1) that each came from."""

    words: list[str]
    vectors: NDArray[np.float32]
    positions: list[int]


class VectorFile:
    """An open file of word vectors, to be read once. `anomalies` fills up on the way."""

    def __init__(self, name: str, reader: FormatReader, limit: int | None, report_progress: Callable[[], None]) -> None:
        self.dimensions = reader.dimensions
        self.unit = reader.unit
        self.columns_read = reader.columns_read
        self.anomalies = reader.anomalies
        self._name = name
        self._reader = reader
        self._limit = sys.maxsize if limit is None else limit
        self._kept = 0
        self._report_progress = report_progress

    def batches(self) -> Iterator[VectorBatch]:
        """Yield non-empty batches. A UserError can follow the last one, so commit nothing before the end."""
        batch_rows = min(_MAX_BATCH_ROWS, _BATCH_BYTES // (4 * self.dimensions))
        while self._kept < self._limit:
            with blaming(self._name, self._reader):
                rows = self._reader.take(min(batch_rows, self._limit - self._kept))
            self._report_progress()
            if rows is None:
                if not self._kept:
                    raise UserError(f"{self._name}: {self._why_empty()}")
                return
            batch = self._usable(rows)
            self._kept += len(batch.words)
            if batch.words:
                yield batch

    def _usable(self, rows: RawRows) -> VectorBatch:
        with np.errstate(invalid="ignore"):  # widening a signalling NaN warns
            norms = np.sqrt(np.einsum("ij,ij->i", rows.vectors, rows.vectors, dtype=np.float64))
        has_direction = ((norms >= _MIN_NORM) & (norms <= _MAX_NORM)).tolist()
        words, kept = [], []
        for index, (key, position) in enumerate(zip(rows.keys, rows.positions, strict=True)):
            if not has_direction[index]:
                self._reader.note("zero or non-finite vectors skipped", position)
            elif word := self._word(key.removeprefix(self._reader.prefix), position):
                words.append(word)
                kept.append(index)
        return VectorBatch(words, rows.vectors[kept], [rows.positions[index] for index in kept])

    def _word(self, key: bytes, position: int) -> str | None:
        word = key.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")  # Postgres text has no NUL
        stored = word.encode()
        if not key.strip():
            self._reader.note("empty words skipped", position)
            return None
        if len(stored) > _MAX_KEY_BYTES:
            self._reader.note(f"words over {_MAX_KEY_BYTES:,} bytes skipped", position)
            return None
        if stored != key:
            self._reader.note("words with broken UTF-8 repaired", position)
        return word

    def _why_empty(self) -> str:
        if self.anomalies:
            counts = (f"{anomaly}: {tally.count:,}" for anomaly, tally in self.anomalies.items())
            return f"holds no usable vectors ({'; '.join(counts)})"
        if self._reader.prefix:
            return f"no word starts with {self._reader.prefix.decode(errors='replace')!r}"
        return "holds no vectors"
