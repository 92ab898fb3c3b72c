"""Collects rows that come one at a time, from a file with columns or from a database table."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weproxy.formats.reader import MISSING_VECTORS, FormatError, FormatReader, RawRows, checked_dimensions, excerpt

Numbers = NDArray[Any]
Row = tuple[int, bytes, Any]  # the position, the key, and the vector as stored or None
Decoder = Callable[[Any], Numbers]


class RowReader(FormatReader):
    """The first vector sets the number of dimensions."""

    missing_vectors = MISSING_VECTORS

    def __init__(self, rows: Iterable[Row], decode: Decoder, unit: str, prefix: bytes) -> None:
        super().__init__(1, prefix)  # if there is no first vector, VectorFile says why
        self.unit = unit
        wanted = self._wanted_rows(rows, decode)
        with np.errstate(over="ignore", invalid="ignore"):
            first = list(islice(wanted, 1))
        for position, key, vector in first:
            try:
                self.dimensions = checked_dimensions(len(vector))
            except FormatError as fault:
                raise self._fault(position, key, fault) from None
        self._rows = chain(first, wanted)

    def take(self, count: int) -> RawRows | None:
        keys, positions, vectors = [], [], np.empty((count, self.dimensions), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # what float32 cannot hold is skipped as non-finite
            for index, (position, key, vector) in enumerate(islice(self._rows, count)):
                if len(vector) != self.dimensions:
                    raise self._fault(
                        position, key, f"it has {len(vector):,} dimensions, and the first vector {self.dimensions:,}"
                    )
                vectors[index] = vector
                keys.append(key)
                positions.append(position)
        return RawRows(keys, vectors[: len(keys)], positions) if keys else None

    def _wanted_rows(self, rows: Iterable[Row], decode: Decoder) -> Iterator[Row]:
        for position, key, value in rows:
            self.position = position
            if not key.startswith(self.prefix):
                continue
            if value is None:
                self.note(self.missing_vectors, position)
                continue
            if key.endswith(b" "):
                self.note("keys that end in a space (kept as they are)", position)
            try:
                yield position, key, decode(value)
            except FormatError as fault:
                raise self._fault(position, key, fault) from None

    def _fault(self, position: int, key: bytes, fault: object) -> FormatError:
        return FormatError(f"{self.unit} {position:,} ({excerpt(key)}): {fault}")
