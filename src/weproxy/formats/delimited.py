"""CSV and TSV with any columns in any order. Files of a word and then its numbers are left to text.py."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import mode
from typing import IO, Any

from weproxy.formats.columns import SAMPLE_ROWS, Column, Kind, Wanted, commonest
from weproxy.formats.dialects import Quoting
from weproxy.formats.exports import LONGER_THAN_CHANCE, WORD_HEADING, end_in_a_dimension, unclear_heading
from weproxy.formats.lists import is_list, parse_list, parse_numbers
from weproxy.formats.reader import (
    MAX_ROW_BYTES,
    UNFINISHED,
    AnomalyCount,
    FormatError,
    carriage_return,
    excerpt,
    numbered_lines,
)
from weproxy.formats.rows import Numbers, Row
from weproxy.formats.tables import Table
from weproxy.formats.text_layout import is_number

Record = tuple[int, list[str]]  # the line that it starts on, and its cells

_MISSING = frozenset(["", "NA", "NULL", "null", "None", "\\N", "[]", "{}"])  # as a vector; a key is always text
_WHOLE = re.compile(r"[-+]?\d+", re.ASCII)
_QUOTED_BETWEEN_TABS = re.compile(rb'(?:^|\t)"(?:(?:[^"\t]|"")*+|(?:[^"\n]|"")*+)"(?:\t|\r?$)', re.MULTILINE)
_ROW_IN_A_CELL = re.compile(r"\t[\[{]?-?[.\d][-+.,\deE \t]*[\]}]?\r?\n")
_UNQUOTED_LIST = re.compile(r"(?<=[, ])([\[{][-+.\d\s][-+.,\w\s]*[\]}])(?=,|\s*\Z)")


@dataclass(frozen=True)
class Style:
    separator: str
    has_quotes: bool = True
    is_padded: bool = False  # with a space after each separator
    has_unquoted_lists: bool = False

    def key_reader(self) -> Callable[[str], bytes]:
        """A file with no quotes at its start may still have them, further down, around a key that holds one."""
        quoting = Quoting(needed_for=b"" if self.has_quotes else b'"')

        def key_of(cell: str) -> bytes:
            key = cell.encode(errors="surrogateescape")
            return quoting.word(key) if b'"' in key else key

        return key_of

    def records(self, raw_lines: Iterable[bytes]) -> Iterator[Record]:
        csv.field_size_limit(MAX_ROW_BYTES)
        lines: Iterable[str] = (line.decode(errors="surrogateescape") for line in raw_lines)
        if self.has_unquoted_lists:
            lines = (_UNQUOTED_LIST.sub(r'"\1"', line) for line in lines)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=True,
        )
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            if "new-line" in str(error):
                raise carriage_return(start) from None
            cut = ", or the file is cut short" * ("end of data" in str(error))
            raise FormatError(f"line {start:,} has a quote that is not closed at the end of its cell{cut}") from None


class Delimited(Table):
    def __init__(self, stream: IO[bytes], style: Style, sample: Sequence[Record], wanted: Wanted) -> None:
        self._stream, self._style = stream, style
        (position, first), rows = sample[0], _regular(sample[1:] or sample)
        self._width = len(rows[0])
        self._origin = next(at for at, cells in sample if len(cells) == self._width)
        kinds = _kinds(rows)
        names = first[: self._width] if _is_blank(first[self._width :]) else first
        if self._is_title(names, sample[1:2]):
            raise FormatError(f"line {position} is neither a row nor the columns' names; delete any title lines")
        if len(names) == self._width - 1:  # R names no column of row names, and only rows may end in a separator
            names = [*names, ""] if kinds[-1] is Kind.EMPTY else ["", *names]
        has_heading = len(names) == self._width and _names_columns(position, names, kinds, wanted)
        self._heading = first if has_heading else None
        if not has_heading:
            rows = [cells for _, cells in sample if len(cells) == self._width]
            names, kinds = [str(number + 1) for number in range(self._width)], _kinds(rows)
        columns = [
            Column(name.strip(), kind, () if kind in (Kind.LIST, Kind.EMPTY) else cells)
            for name, kind, cells in zip(names, kinds, zip(*rows, strict=True), strict=True)
        ]
        super().__init__(columns)
        self._has_decimal_commas = False

    def rows(self, key: int, vector: Sequence[int]) -> Iterator[Row]:
        holds_lists, key_of = self.holds_lists(vector), self._style.key_reader()
        needed, position, last_line = max(key, *vector), 0, b"\n"
        has_spare = all(column.kind is Kind.EMPTY for column in self.columns[needed + 1 :])
        numbers = [cell for at in vector for cell in self.columns[at].sample]
        self._has_decimal_commas = not any("." in cell for cell in numbers)
        lines = (last_line := line for _, line in numbered_lines(self._stream))
        for position, cells in self._style.records(lines):
            if cells == self._heading or _is_blank(cells):
                continue
            if len(cells) != self._width and not (
                _is_blank(cells[self._width :]) if len(cells) > self._width else has_spare and len(cells) > needed
            ):
                raise self._ragged(position, cells)
            if self._style.separator == "\t" and _ROW_IN_A_CELL.search(cells[key]):
                raise FormatError(f"line {position:,} has a quote that is not closed at the end of its cell")
            values = [cells[at].strip() for at in vector]
            value = None if not _MISSING.isdisjoint(values) else values[0] if holds_lists else values
            yield position, key_of(cells[key]), value
        if not last_line.endswith((b"\n", b'"', b"]", b"}")):
            self.anomalies[UNFINISHED] = AnomalyCount(1, position)

    def decode(self, value: Any) -> Numbers:
        if isinstance(value, str):
            return parse_list(value)
        numbers = " ".join(value)
        if numbers.count(" ") >= len(value) or "\n" in numbers or "\t" in numbers:
            odd = next(cell for cell in value if len(cell.split()) > 1)
            raise FormatError(f"it has {odd[:40]!r} where a number should be")
        if self._has_decimal_commas:
            numbers = numbers.replace(",", ".")
        return parse_numbers(numbers.encode(errors="replace"), len(value))

    def _is_title(self, cells: Sequence[str], following: Sequence[Record]) -> bool:
        """A spreadsheet pads a title with empty cells. With two columns, that may be a word without a vector."""
        if len(cells) == self._width == 2:
            return _is_blank(cells[1:]) and any(
                {*map(_kind_of, row)} <= {Kind.TEXT, Kind.EMPTY} and row[-1] for _, row in following
            )
        is_text = {*map(_kind_of, cells)} <= {Kind.TEXT, Kind.EMPTY}
        return is_text and (_is_blank(cells[1:]) or not 0 <= self._width - len(cells) <= 1)

    def _ragged(self, position: int, cells: Sequence[str]) -> FormatError:
        line = self._style.separator.join(cells).encode(errors="replace")
        cause = "it may be cut short" if len(cells) < self._width else "a cell that holds the separator needs quotes"
        return FormatError(
            f"line {position:,} has {len(cells):,} column{'s' * (len(cells) != 1)}, "
            f"but line {self._origin} has {self._width:,}: {excerpt(line)}; {cause}"
        )


def find_table(stream: IO[bytes], head: bytes, wanted: Wanted) -> Delimited | None:
    """Try the separators, the rarest in text first, until one gives a column of numbers or lists."""
    whole_lines = head[: head.rfind(b"\n") + 1] if len(head) == MAX_ROW_BYTES else head
    whole_lines = whole_lines.removeprefix(codecs.BOM_UTF8)
    for style in _styles(whole_lines):
        sample: list[Record] = []
        with suppress(FormatError):  # the rows before a fault still show the style
            records = (record for record in style.records(io.BytesIO(whole_lines)) if not _is_blank(record[1]))
            for record in islice(records, SAMPLE_ROWS):
                sample.append(record)
        if not sample or len((rows := _regular(sample[1:] or sample))[0]) < 2:
            continue
        kinds = _kinds(rows)
        if style.separator == " " and not (wanted or kinds[-1] is Kind.LIST):
            continue  # a word with spaces would look like several columns
        if kinds[1] is not Kind.TEXT and end_in_a_dimension(row[0].encode(errors="replace") for row in rows):
            continue
        if {Kind.LIST, Kind.NUMBER, Kind.WHOLE}.intersection(kinds):
            return Delimited(stream, style, sample, wanted)
    return None


def tab_style(head: bytes) -> Style:
    """Only some writers of tabs use quotes. Postgres does not, and leaves a word such as " as it is."""
    lines = [line for line in head.split(b"\n") if line.strip()]
    has_lone_quote = len({line.count(b"\t") for line in lines}) == 1 and any(line.count(b'"') % 2 for line in lines)
    return Style("\t", has_quotes=not has_lone_quote and _QUOTED_BETWEEN_TABS.search(head) is not None)


def is_padded(head: bytes) -> bool:
    lines = head.split(b"\n")[:SAMPLE_ROWS]
    return all(re.match(rb'("[^"]*"|[^,"]*), ', line) for line in lines if line.strip())


def _styles(head: bytes) -> Iterator[Style]:
    lines = head.decode(errors="replace").split("\n")[:SAMPLE_ROWS]
    yield tab_style(head)
    yield Style(";")
    yield Style("|")
    has_unquoted_lists = mode(
        _UNQUOTED_LIST.search(line) is not None for line in [*filter(str.strip, lines[1:])] or lines
    )
    yield Style(",", is_padded=is_padded(head), has_unquoted_lists=has_unquoted_lists)
    yield Style(" ", is_padded=True, has_unquoted_lists=has_unquoted_lists)


def _regular(sample: Sequence[Record]) -> list[list[str]]:
    """The rows that have the commonest number of cells."""
    width = mode(len(cells) for _, cells in sample)
    return [cells for _, cells in sample if len(cells) == width]


def _kinds(rows: Sequence[Sequence[str]]) -> list[Kind]:
    return [commonest(map(_kind_of, cells)) for cells in zip(*rows, strict=True)]


def _kind_of(cell: str) -> Kind:
    if (cell := cell.strip().replace("\N{MINUS SIGN}", "-")) in _MISSING:
        return Kind.EMPTY
    if _WHOLE.fullmatch(cell):
        return Kind.WHOLE
    if is_number(cell.replace(",", ".", 1).encode(errors="replace")):
        return Kind.NUMBER
    return Kind.LIST if is_list(cell) else Kind.TEXT


def _is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def _names_columns(position: int, cells: Sequence[str], kinds: Sequence[Kind], wanted: Wanted) -> bool:
    """Whether the first line has the names of the columns. pandas names them 0, 1, 2, which could be a vector too."""
    over_lists = [cell for cell, kind in zip(cells, kinds, strict=True) if kind is Kind.LIST]
    over_numbers = [cell.strip() for cell, kind in zip(cells, kinds, strict=True) if kind in (Kind.WHOLE, Kind.NUMBER)]
    if len(over_lists) == 1 and over_lists[0].startswith("0 1 "):
        over_numbers, kinds = over_lists[0].split(), [Kind.NUMBER]
    elif over_lists:
        return all(_kind_of(cell) in (Kind.TEXT, Kind.WHOLE) and cell[0] not in "[{" for cell in over_lists)
    has_names = any(_kind_of(cell) is Kind.TEXT for cell in over_numbers)
    numbers = [cell for cell in over_numbers if _kind_of(cell) in (Kind.WHOLE, Kind.NUMBER)]
    values = [float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")) for cell in numbers]
    if not all(value.is_integer() and value >= 0 for value in values) or any(a >= b for a, b in pairwise(values)):
        return False
    if has_names or len(values) < 2:
        return has_names
    counts_up = values[0] <= 1 and values[-1] - values[0] == len(values) - 1
    stands_out = Kind.NUMBER in kinds and all(map(str.isdigit, numbers))
    texts = [cell.strip() for cell in cells if _kind_of(cell) is Kind.TEXT]
    is_named = not texts or any(
        WORD_HEADING.fullmatch(cell.encode(errors="replace")) or cell == wanted.key for cell in texts
    )
    if is_named or len(values) >= LONGER_THAN_CHANCE:
        return counts_up or stands_out
    if counts_up and stands_out:
        raise unclear_heading(position, " ".join(cells).encode(errors="replace"), numbers[0])
    return False
