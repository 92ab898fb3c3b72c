"""What files with columns have in common: CSV, JSON Lines and Parquet."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

import numpy as np

from weproxy.formats.columns import Column, Columns, Kind, Wanted, commonest
from weproxy.formats.lists import is_list, parse_list
from weproxy.formats.reader import AnomalyCount, FormatError, FormatReader, excerpt
from weproxy.formats.rows import Numbers, Row, RowReader


class Table(ABC):
    unit = "line"

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = Columns(columns)
        self.anomalies: dict[str, AnomalyCount] = {}

    @abstractmethod
    def rows(self, key: int, vector: Sequence[int]) -> Iterator[Row]:
        """Read the chosen columns from the first row on. `vector` is empty if only the keys are needed."""

    def decode(self, value: Any) -> Numbers:
        if isinstance(value, str):
            return parse_list(value)
        try:
            vector = np.asarray(value, np.float32)
        except (ValueError, TypeError, OverflowError):
            raise FormatError(f"its vector is not a list of numbers: {excerpt(repr(value).encode())}") from None
        if not vector.ndim or vector.size != vector.shape[-1]:
            raise FormatError(f"it has {'several lists' if vector.ndim else 'a single number'}, not one vector")
        return vector.ravel()

    def holds_lists(self, vector: Sequence[int]) -> bool:
        return len(vector) == 1 and not self.columns[vector[0]].is_numeric

    def reader(self, wanted: Wanted, prefix: bytes) -> FormatReader:
        key, vector = self.columns.choose(wanted)
        reader = RowReader(self.rows(key, vector), self.decode, self.unit, prefix)
        reader.columns_read = f"keys from {self.columns.named([key])}, vectors from {self.columns.named(vector)}"
        reader.anomalies |= self.anomalies
        self.anomalies = reader.anomalies
        return reader


def column_of(name: str, values: Sequence[object]) -> Column:
    """Describe a column by its first values, in a format that tells text from numbers."""
    sample = [str(value) for value in values if isinstance(value, str | int | UUID)]
    return Column(name, commonest(map(_kind_of, values)), sample)


def key_bytes(value: object, unit: str, position: int) -> bytes:
    if isinstance(value, bytes):
        return value
    if value is None or value != value:  # pandas writes a missing text as NaN
        return b""
    if isinstance(value, str | int | UUID) and not isinstance(value, bool):
        return str(value).encode(errors="surrogatepass")
    raise FormatError(f"{unit} {position:,} has the key {str(value)[:40]}, which is neither text nor a whole number")


def _kind_of(value: object) -> Kind:
    match value:
        case None | "" | []:
            return Kind.EMPTY
        case bool():
            return Kind.OTHER
        case int():
            return Kind.WHOLE
        case float():
            return Kind.NUMBER if value == value else Kind.EMPTY
        case str():
            return Kind.LIST if is_list(value) else Kind.TEXT
        case bytes() | UUID():
            return Kind.TEXT
        case [str(first), *_]:
            return Kind.LIST if is_list(f"[{first}]") else Kind.OTHER
        case [first, *_] if _kind_of(first) is not Kind.OTHER:
            return Kind.LIST
    return Kind.OTHER
