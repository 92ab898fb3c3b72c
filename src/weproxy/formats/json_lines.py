"""JSON Lines: an object or an array on each line. The fields of inner objects are named like meta.word."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any

import orjson

from weproxy.formats.columns import SAMPLE_ROWS
from weproxy.formats.reader import MAX_ROW_BYTES, FormatError, numbered_lines
from weproxy.formats.rows import Row
from weproxy.formats.tables import Table, column_of, key_bytes

_STRING = rb'"(?:[^"\\]|\\.)*+"'
_OBJECT = re.compile(rb"\s*\{\s*%b\s*:" % _STRING)
_ARRAY = re.compile(rb'\s*\[\s*(%b\s*,|[\[{]\s*[-"\d\[]|-?[\d.]+,)' % _STRING)
_WORD_AND_NUMBERS = re.compile(rb'[^\n]*\d"?[ \t\r,;]*\n')
_LIST_AND_CELLS = re.compile(rb"\[[^\n\]]*\]+([\t;|]|,\s*[^\s\[{][^\]\n]*\n)")
_SEVERAL_RECORDS = re.compile(rb'\[\s*[\[{]|\{\s*%b\s*:\s*\{\s*"\d+"\s*:' % _STRING)


def is_json(head: bytes) -> bool:
    """A word may start like JSON too, and so may a row of CSV."""
    starts_so = _OBJECT.match(head) or (_ARRAY.match(head) and not _LIST_AND_CELLS.match(head))
    return bool(starts_so) and not _WORD_AND_NUMBERS.match(head)


def refuse_document(head: bytes) -> None:
    """Refuse JSON that has all records in one value, as it cannot be read a part at a time."""
    first, _, rest = head.strip().partition(b"\n")
    if rest:
        is_document = first.rstrip().endswith((b"{", b"[", b","))
    else:
        is_document = len(head) == MAX_ROW_BYTES or bool(_SEVERAL_RECORDS.match(first)) or first.count(b"]") > 2
    if is_document:
        raise FormatError(
            "is one JSON document, not JSON Lines; save it with one whole record on each line, "
            'as pandas does with to_json(orient="records", lines=True)'
        )


class JsonLines(Table):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        sample = [record for _, record in islice(self._records(), SAMPLE_ROWS)]
        names = {name: None for record in sample for name in record}
        super().__init__([column_of(name, [record.get(name) for record in sample]) for name in names])

    def rows(self, key: int, vector: Sequence[int]) -> Iterator[Row]:
        key_name, names = self.columns[key].name, [self.columns[at].name for at in vector]
        holds_lists, known = self.holds_lists(vector), {column.name for column in self.columns}
        for position, record in self._records():
            if key_name not in record:
                raise FormatError(f'line {position:,} has no field "{key_name}"')
            values = [record.get(name) for name in names]
            if holds_lists:
                value = None if values[0] in ("", []) or values[0] != values[0] else values[0]
            elif late := [name for name in record.keys() - known if names and isinstance(record[name], float)]:
                raise FormatError(f'line {position:,} has a number in "{min(late)}", a field that the first lines lack')
            else:
                value = None if None in values else values
            yield position, key_bytes(record[key_name], self.unit, position), value

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for position, line in numbered_lines(self._stream):
            if line.strip():
                yield position, dict(_fields(_parsed(line, position)))


def _parsed(line: bytes, position: int) -> dict[str, Any] | list[Any]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:  # Python's own writer spells NaN and Infinity, which orjson refuses
            record = json.loads(line.decode(errors="surrogateescape"))
        except RecursionError:
            raise FormatError(f"line {position:,} is nested too deeply") from None
        except ValueError as error:
            cause = f"{error.msg}, at character {error.pos + 1:,}" if isinstance(error, json.JSONDecodeError) else error
            cut = "; the file ends there, so it may be cut short" * (not line.endswith(b"\n"))
            raise FormatError(f"line {position:,} is not valid JSON ({cause}){cut}") from None
    if not isinstance(record, dict | list):
        raise FormatError(f"line {position:,} is not a JSON object")
    return record


def _fields(record: dict[str, Any] | list[Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items() if isinstance(record, dict) else enumerate(record, 1):
        if isinstance(value, dict) and path.count(".") < 8:
            yield from _fields(value, f"{path}{name}.")
        else:
            yield f"{path}{name}", value
