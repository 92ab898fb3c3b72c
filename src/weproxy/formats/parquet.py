"""Parquet. Import this module only to read such a file, as pyarrow is slow to load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from weproxy.formats.columns import SAMPLE_ROWS, Column, Kind
from weproxy.formats.reader import FormatError
from weproxy.formats.rows import Row
from weproxy.formats.tables import Table, column_of, key_bytes

_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, pyarrow reads a whole row group at once


class Parquet(Table):
    unit = "row"

    def __init__(self, file: IO[bytes]) -> None:
        with _explaining():
            self._file = pq.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            schema = _flat(pa.Table.from_batches([], self._file.schema_arrow)).schema
            self.length = int(self._file.metadata.num_rows)
            kinds = {field.name: _kind_of(field.type) for field in schema}
            if len(kinds) < len(schema):
                raise FormatError("has several columns of the same name; rename them")
            sampled = [name for name, kind in kinds.items() if kind in (Kind.TEXT, Kind.WHOLE)]
            first = next(self._batches(sampled, SAMPLE_ROWS), None) if sampled else None
            sample = {} if first is None else first.to_pydict()
        super().__init__(
            [column_of(name, sample[name]) if name in sample else Column(name, kind) for name, kind in kinds.items()]
        )

    def rows(self, key: int, vector: Sequence[int]) -> Iterator[Row]:
        key_name, names = self.columns[key].name, [self.columns[at].name for at in vector]
        position = 0
        with _explaining():
            for batch in self._batches([key_name, *names], _BATCH_ROWS):
                if self.holds_lists(vector):
                    values = _lists(batch[names[0]])
                else:
                    values = (
                        [*np.column_stack([_floats(batch[name]) for name in names])] if names else [None] * len(batch)
                    )
                for word, value in zip(batch[key_name].to_pylist(), values, strict=True):
                    position += 1
                    yield position, key_bytes(word, self.unit, position), value

    def _batches(self, names: Sequence[str], rows: int) -> Iterator[Any]:
        for batch in self._file.iter_batches(rows, columns=names, use_threads=False):
            yield from _flat(pa.table(batch)).to_batches()


def _flat(table: Any) -> Any:
    """The fields of structs become columns, named like meta.word."""
    return _flat(table.flatten()) if any(map(types.is_struct, table.schema.types)) else table


def _lists(column: Any) -> list[Any]:
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if not (_is_list(column.type) and _kind_of(column.type.value_type) in (Kind.NUMBER, Kind.WHOLE)):
        return [value or None for value in column.to_pylist()]
    numbers = _floats(column.flatten())
    ends = np.cumsum([0, *(length or 0 for length in pc.list_value_length(column).to_pylist())])
    return [numbers[start:end] if end > start else None for start, end in pairwise(ends.tolist())]


def _floats(column: Any) -> Any:
    """A NULL becomes NaN."""
    return column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def _is_list(type_: Any) -> bool:
    return bool(types.is_list(type_) or types.is_large_list(type_) or types.is_fixed_size_list(type_))


def _kind_of(type_: Any) -> Kind:
    if isinstance(type_, pa.BaseExtensionType):
        return Kind.TEXT if type_ == pa.uuid() else _kind_of(type_.storage_type)
    if types.is_dictionary(type_):
        return _kind_of(type_.value_type)
    if _is_list(type_):
        return Kind.LIST if _kind_of(type_.value_type) in (Kind.NUMBER, Kind.WHOLE, Kind.LIST) else Kind.OTHER
    if types.is_integer(type_):
        return Kind.WHOLE
    if types.is_floating(type_) or types.is_decimal(type_):
        return Kind.NUMBER
    texts = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
    return Kind.TEXT if type_ in texts else Kind.OTHER


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = "".join(filter(str.isprintable, str(error)))
        raise FormatError(f"is a Parquet file that is cut short or damaged ({cause})") from error
