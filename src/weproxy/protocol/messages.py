"""The protocol messages that the proxy reads or writes. A message is its whole bytes: tag, length and body."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from weproxy.errors import Refusal

HEADER = 5
LONGEST_AT_LOGIN = 1 << 16
STATEMENT, PORTAL = b"S", b"P"
_BYTEA = 17

Row = Sequence[bytes | None]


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
    return message(b"D", *_values(values))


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
            raise ProtocolError("a message is shorter than its fields")
        self._position += size
        return self._data[self._position - size : self._position]

    def string(self) -> bytes:
        return self.take(max(self._data.find(0, self._position) - self._position, -2) + 1)[:-1]

    def numbers(self, code: str) -> tuple[int, ...]:
        """A count, which is unsigned, and that many integers of the `struct` format `code`."""
        layout = struct.Struct(f"!{int.from_bytes(self.take(2))}{code}")
        return layout.unpack(self.take(layout.size))

    def values(self) -> Row:
        sizes = (int.from_bytes(self.take(4), signed=True) for _ in range(int.from_bytes(self.take(2))))
        return [None if size == -1 else self.take(size) for size in sizes]


def fields(data: bytes) -> dict[bytes, bytes]:
    """Those of an ErrorResponse or a NoticeResponse."""
    return {field[:1]: field[1:] for field in data[HEADER:].split(b"\0") if field}


@dataclass(frozen=True)
class Parameter:
    type: int  # an OID
    is_binary: bool
    value: bytes | None

    @classmethod
    def bytea(cls, value: bytes) -> "Parameter":
        return cls(_BYTEA, True, value)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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

    def parameters(self, types: Sequence[int]) -> list[Parameter]:
        """Empty if the counts disagree, which Postgres will report."""
        formats = self.formats if len(self.formats) > 1 else [*(self.formats or [0])] * len(self.values)
        if not len(types) == len(formats) == len(self.values):
            return []
        return [Parameter(oid, bool(code), value) for oid, code, value in zip(types, formats, self.values, strict=True)]

    def __bytes__(self) -> bytes:
        names = self.portal + b"\0" + self.statement + b"\0"
        return message(
            b"B", names, _numbers("h", self.formats), *_values(self.values), _numbers("h", self.result_formats)
        )


def _numbers(code: str, numbers: Sequence[int]) -> bytes:
    return struct.pack(f"!H{len(numbers)}{code}", len(numbers), *numbers)


def _values(values: Sequence[bytes | None]) -> Iterable[bytes]:
    yield len(values).to_bytes(2)
    for value in values:
        yield from (b"\xff\xff\xff\xff",) if value is None else (len(value).to_bytes(4), value)
