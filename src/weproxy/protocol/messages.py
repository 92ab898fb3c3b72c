"""The protocol messages that the proxy reads or writes. A message is its whole bytes: tag, length and body."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from weproxy.errors import Refusal

HEADER = 5
LONGEST_AT_LOGIN = 1 << 16
STATEMENT, PORTAL = b"S", b"P"
BYTEA, INT4 = 17, 23  # type OIDs
_NULL = b"\xff\xff\xff\xff"

Row = Sequence[bytes | None]
FIRST_USER_OID = 16384  # the objects before it are Postgres's own


class ProtocolError(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__("08P01", message)


def message(tag: bytes, *parts: bytes) -> bytes:
    return b"".join((tag, (4 + sum(map(len, parts))).to_bytes(4), *parts))


SYNC, FLUSH, TERMINATE = message(b"S"), message(b"H"), message(b"X")


def query(sql: bytes) -> bytes:
    return message(b"Q", sql, b"\0")


def close(kind: bytes, name: bytes) -> bytes:
    return message(b"C", kind, name, b"\0")


def describe(kind: bytes, name: bytes) -> bytes:
    return message(b"D", kind, name, b"\0")


def execute(portal: bytes) -> bytes:
    return message(b"E", portal, b"\0", bytes(4))


def data_row(*values: bytes | None) -> bytes:
    return message(b"D", _values(values))


def notice(tag: bytes, fields: dict[bytes, bytes]) -> bytes:
    """An ErrorResponse or a NoticeResponse."""
    return message(tag, *(code + value + b"\0" for code, value in fields.items()), b"\0")


def report(tag: bytes, severity: bytes, sqlstate: bytes, text: bytes) -> bytes:
    return notice(tag, {b"S": severity, b"V": severity, b"C": sqlstate, b"M": text})


def fatal(refusal: Refusal) -> bytes:
    return report(b"E", b"FATAL", refusal.sqlstate.encode(), refusal.message.encode())


class Reader:
    """Reads a message's body from left to right."""

    def __init__(self, data: bytes, position: int = HEADER) -> None:
        self._data, self._position = data, position

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._data) - self._position:
            raise _too_short()
        self._position += size
        return self._data[self._position - size : self._position]

    def string(self) -> bytes:
        start, self._position = self._position, self._data.find(0, self._position) + 1
        if not self._position:
            raise _too_short()
        return self._data[start : self._position - 1]

    def numbers(self, code: str) -> tuple[int, ...]:
        """A count, which is unsigned, and that many integers of the `struct` format `code`."""
        layout = _counted(code, int.from_bytes(self._data[self._position : self._position + 2]))
        return layout.unpack(self.take(layout.size))[1:]

    def values(self) -> Row:
        data, position, found = self._data, self._position + 2, list[bytes | None]()
        for _ in range(int.from_bytes(data[position - 2 : position])):
            size, position = data[position : position + 4], position + 4
            found.append(None if size == _NULL else data[position : (position := position + int.from_bytes(size))])
        if position > len(data):
            raise _too_short()
        self._position = position
        return found


def _too_short() -> ProtocolError:
    return ProtocolError("a message is shorter than its fields")


def fields(data: bytes) -> dict[bytes, bytes]:
    """Those of an ErrorResponse or a NoticeResponse."""
    return {field[:1]: field[1:] for field in data[HEADER:].split(b"\0") if field}


class Parameter(NamedTuple):
    type: int  # an OID
    is_binary: bool
    value: bytes | None

    @classmethod
    def of(cls, value: bytes | int) -> "Parameter":
        return cls(INT4, True, value.to_bytes(4)) if isinstance(value, int) else cls(BYTEA, True, value)


@dataclass(slots=True)
class Parse:
    name: bytes
    sql: bytes
    types: Sequence[int]

    @classmethod
    def read(cls, data: bytes) -> "Parse":
        reader = Reader(data)
        return cls(reader.string(), reader.string(), reader.numbers("I"))

    def __bytes__(self) -> bytes:
        return message(b"P", self.name, b"\0", self.sql, b"\0", _numbers("I", self.types))


@dataclass(slots=True)
class Bind:
    portal: bytes
    statement: bytes
    formats: Sequence[int]  # none for all text, one for all parameters, or one each
    values: Row
    result_formats: Sequence[int]

    @classmethod
    def read(cls, data: bytes) -> "Bind":
        reader = Reader(data)
        return cls(reader.string(), reader.string(), reader.numbers("h"), reader.values(), reader.numbers("h"))

    @property
    def all_formats(self) -> Sequence[int]:
        return self.formats if len(self.formats) > 1 else [*(self.formats or [0])] * len(self.values)

    def parameters(self, types: Sequence[int]) -> list[Parameter]:
        """Empty if the counts disagree, which Postgres will report."""
        if not len(types) == len(formats := self.all_formats) == len(self.values):
            return []
        return [Parameter(oid, bool(code), value) for oid, code, value in zip(types, formats, self.values, strict=True)]

    def __bytes__(self) -> bytes:
        names = self.portal + b"\0" + self.statement + b"\0"
        return message(
            b"B", names, _numbers("h", self.formats), _values(self.values), _numbers("h", self.result_formats)
        )


def statement_of(data: bytes, bind: int = 0) -> bytes:
    """The statement's name in the Bind that starts there."""
    start = data.find(0, bind + HEADER) + 1
    return data[start : data.find(0, start)]


def split(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Whole messages, each with its tag."""
    end = 0
    while (start := end) < len(data):
        end = start + 1 + int.from_bytes(data[start + 1 : start + HEADER])
        yield data[start], data[start:end]


def _numbers(code: str, numbers: Sequence[int]) -> bytes:
    return _counted(code, len(numbers)).pack(len(numbers), *numbers)


@lru_cache(maxsize=256)
def _counted(code: str, count: int) -> struct.Struct:
    return struct.Struct(f"!H{count}{code}")


def _values(values: Sequence[bytes | None]) -> bytes:
    parts = [len(values).to_bytes(2)]
    for value in values:
        parts += (_NULL,) if value is None else (len(value).to_bytes(4), value)
    return b"".join(parts)


def without_origins(row_description: bytes) -> bytes:
    """Each column's name, type and format, without its table."""
    reader = Reader(row_description)
    return b"".join(reader.string() + reader.take(18)[6:] for _ in range(int.from_bytes(reader.take(2))))
