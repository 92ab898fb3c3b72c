"""What a table's export has besides words and vectors: column names, row numbers and quotes.

    ""  "word"      "V1"  "V2"
    "1" "New York"  0.25  -1.5

Real words are numbers too, or hold spaces and quotes. So each is judged by all of the first lines together, and a file
that could be read in two ways is refused.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from weproxy.formats.columns import Column, Columns, Kind
from weproxy.formats.dialects import Dialect, Quoting, guess_dialect, unquoted
from weproxy.formats.reader import FormatError, excerpt
from weproxy.formats.text_layout import is_number

Cells = Sequence[bytes]

WORD_HEADING = re.compile(
    rb"(?i)#? *(|(word|token|term|key|vocab|label|name|text|phrase|lemma|item|node)s?(_?id)?|id|index)"
)
_NUMBERED_NAME = re.compile(rb"(\D*)(\d{1,9})")
_SERIES_NAME = re.compile(rb"(\D*)\d{1,9}|[A-Za-z]")
_NUMBER_IN_KEY = re.compile(rb"(?:[ ,;]\s*-?\d*(\.)|[,;]\s*-?)\d+(?:[eE][-+]?\d+)?\Z")
LONGER_THAN_CHANCE = 8  # numbers that count up
_ROW_NUMBER = {
    b" ": re.compile(rb' *(\d+|"\d+") '),
    **{mark: re.compile(rb' *(\d*|"\d*") *' + mark) for mark in (b"\t", b",", b";")},
}


@dataclass(frozen=True)
class Export:
    dialect: Dialect
    width: int = 0
    heading: bytes | None = None  # the line that names the columns
    numberings: int = 0  # columns of row numbers
    needs_translation: bool = False
    quoting: Quoting = field(default_factory=Quoting)

    @property
    def is_table(self) -> bool:
        """In a table, the spaces around a word only align it."""
        return bool(self.heading or self.numberings or self.needs_translation)

    @property
    def columns_read(self) -> str:
        cells = self.dialect.cells(self.heading or b"")[-self.width - 1 :]
        if len(cells) <= self.width or not self.width:
            return ""
        key, *names = (unquoted(cell).decode(errors="replace") for cell in cells)
        return f'keys from column "{key}", vectors from columns "{names[0]}" to "{names[-1]}"'

    def is_row(self, line: bytes) -> bool:
        """The heading comes again where a table was saved in parts."""
        return line != self.heading and not self.dialect.is_blank(line)

    def has_empty_cells(self, raw_line: bytes) -> bool:
        """Whether a whole row has cells in place of numbers that are empty, as pandas writes NaN, or R's NA."""
        separator, line = self.dialect.separator, raw_line.rstrip(b"\r\n")
        signs = (separator * 2, separator + b"NA", separator + b'""')
        if separator == b" " or not (line.endswith(separator) or any(sign in line for sign in signs)):
            return False
        if line == raw_line or (b'"' not in line and line.count(separator) != self.numberings + self.width):
            return False
        cells = self.dialect.raw_cells(line)[self.numberings :]
        if not cells or is_number(cells.pop(0).partition(b" ")[2].rpartition(b" ")[2]):
            return False  # its numbers follow the word after a space
        filled = [cell for cell in cells if cell.strip() not in (b"", b'""', b"NA")]
        return len(filled) < len(cells) == self.width and all(len(cell.split()) == 1 for cell in filled)

    def refuse_broken_cell(self, line: bytes, position: int) -> None:
        """Rows are read line by line here, unlike in delimited.py."""
        if self.is_table and b'"' in line and line.count(b'"') % 2 and not self.dialect.width([line]):
            raise FormatError(
                f"line {position} has a quote that is not closed: {excerpt(line)}; "
                "if its key goes on in the next line, name the column of keys with --key"
            )

    def plain(self, line: bytes, position: int) -> bytes:
        """A row as a plain file has it, but for the quotes around its word."""
        rest = line
        for _ in range(self.numberings):
            if not (number := _ROW_NUMBER[self.dialect.separator].match(rest)):
                raise FormatError(f"line {position} lacks the row number that the first lines have: {excerpt(line)}")
            rest = rest[number.end() :]
        if self.is_table and rest.startswith(b" ") and len(rest.split(None, self.width)) > self.width:
            rest = rest.lstrip(b" ")  # else the word is empty
        return self.dialect.plain(rest) if self.needs_translation else rest


def recognize(sample: Mapping[int, bytes], declared_dimensions: int | None) -> Export:
    """`sample` has the first lines by number. A file that declares its dimensions gets the benefit of a doubt."""
    dialect = guess_dialect([*sample.values()][1:] or [*sample.values()])
    lines = {position: line for position, line in sample.items() if not dialect.is_blank(line)} or sample
    (position, first), *_ = lines.items()
    others = [line for line in lines.values() if line != first]
    if not (width := declared_dimensions or dialect.width(others or [first])):
        return Export(dialect)

    is_declared = declared_dimensions is not None
    has_heading = _has_heading(dialect, lines, width, is_declared)
    heading = first if has_heading else None
    names = [unquoted(cell) for cell in dialect.cells(first)] if has_heading else []
    rows = [dialect.cells(line) for line in lines.values() if line != heading]
    if not (rows := [row for row in rows if len(row) > width]):
        return Export(dialect, width, heading)

    if not is_declared and _has_numbered_ids(names, rows, width):
        numberings, width = 1, width - 1
    else:
        numberings = _count_numberings(dialect, rows, width, has_heading, is_declared)
    if not is_declared:
        _check_columns(dialect, names, [row[numberings:] for row in rows if len(row) > numberings + width], width)
    if numberings and len(names) > width + 1:
        _check_key(names[-width - 2 : -width], [row[numberings - 1] for row in rows])
    if names and not numberings and (len(names) == width or not names[0]) and _counts_up([row[0] for row in rows]):
        raise FormatError(
            f"it has row numbers but no words; if the numbers are the words, name their column in line {position}"
        )

    is_plain = dialect.separator in b" \t" and all(dialect.number(c) == c for row in rows for c in row[-width:])
    quoting = _quoting(dialect, [row[-width - 1] for row in rows], has_heading, is_declared)
    return Export(dialect, width, heading, numberings, not is_plain, quoting)


def _has_heading(dialect: Dialect, lines: Mapping[int, bytes], width: int, is_declared: bool) -> bool:
    (position, first), *_ = lines.items()
    others = {at: line for at, line in lines.items() if line != first}
    is_heading = _names_columns(dialect, position, first, [*others.values()], width, is_declared)
    is_title = _has_heading(dialect, others, width, is_declared) if is_heading and others else False
    if is_title or not (is_heading or any(map(dialect.is_number, dialect.cells(first)[1:]))):
        raise FormatError(f"line {position} is neither a word with numbers nor the columns' names: {excerpt(first)}")
    return is_heading


def _names_columns(
    dialect: Dialect, position: int, line: bytes, others: Sequence[bytes], width: int, is_declared: bool
) -> bool:
    cells = [unquoted(cell) for cell in dialect.cells(line)]
    before, names = cells[:-width], cells[-width:]
    if len({*names}) < width or not (others or width >= LONGER_THAN_CHANCE):
        return False
    if not all(map(dialect.is_number, names)):
        has_fraction = any(dialect.is_number(name) and not name.isalnum() for name in names)
        return not has_fraction and not (dialect.is_number(names[0]) and dialect.is_number(names[-1]))

    # pandas names its columns by numbers, which could be a vector too.
    is_named = not before or WORD_HEADING.fullmatch(before[-1]) is not None or _counts_up([before[-1], *names])
    is_long = width >= LONGER_THAN_CHANCE
    if not all(name.isdigit() for name in names):  # a spreadsheet may have formatted them like the numbers below
        values = [float(dialect.number(name)) for name in names]
        starts = [] if is_declared else [0, 1] if is_long else [0] * is_named
        return any(values == [*range(start, start + width)] for start in starts)
    if not all(one < other for one, other in pairwise(map(float, names))):
        return False
    counts_up = _counts_up(names) and not is_declared
    stands_out = _mostly(not _is_whole(cell) for row in others for cell in dialect.cells(row)[-width:])
    if is_named or is_long:
        return stands_out or counts_up
    if stands_out and counts_up:
        raise unclear_heading(position, line, names[0].decode())
    return False


def unclear_heading(position: int, line: bytes, first_number: str) -> FormatError:
    return FormatError(
        f"line {position} could be a word or the columns' names: {excerpt(line)}; "
        f"delete it if it has the names, and else write its {first_number} as {first_number}.0"
    )


def _quoting(dialect: Dialect, keys: Cells, has_heading: bool, is_declared: bool) -> Quoting:
    if dialect.separator in b",;" or (len(keys) + has_heading > 1 and all(unquoted(key) != key for key in keys)):
        return Quoting(is_always=True)
    return Quoting(needed_for=b"" if is_declared else b'" ' if dialect.separator == b" " else b'",;')


def _count_numberings(dialect: Dialect, rows: Sequence[Cells], width: int, has_heading: bool, is_declared: bool) -> int:
    """pandas adds a column of row numbers each time that it saves a table which it has read."""
    count = 0
    while _mostly(len(row) > width + count + 1 for row in rows):
        numbers = [unquoted(row[count]) for row in rows]
        if not all(number.isdigit() or not number for number in numbers):
            break
        if _mostly(dialect.is_number(row[-width - 1]) for row in rows):  # the declared dimensions are too few
            break
        if dialect.separator == b" " and not has_heading and not _are_row_numbers(numbers, rows, width, is_declared):
            break
        count += 1
    return count


def _are_row_numbers(numbers: Cells, rows: Sequence[Cells], width: int, is_declared: bool) -> bool:
    """Judge numbers that only a space parts from the words, as the words might be "1 April" and "2 April"."""
    if len({*numbers}) < len(numbers) or 2 * len({row[-width - 1] for row in rows}) <= len(rows):
        return False
    if _counts_up(numbers):
        return True
    if is_declared or len(rows) < 3:
        return False
    raise FormatError(
        f"its lines start with numbers, as in {excerpt(b' '.join(rows[0][:-width]))}; if those are row numbers, "
        "add a first line that names the columns, and else put a tab after each word"
    )


def _has_numbered_ids(names: Cells, rows: Sequence[Cells], width: int) -> bool:
    """Whether what looks like the first dimension is the word, as an unnamed column of row numbers comes before it."""
    is_unnamed = len(names) == width or names[:1] == [b""]
    if not is_unnamed or not all(len(row) == width + 1 and unquoted(row[0]).isdigit() for row in rows):
        return False
    return all(_is_whole(row[1]) for row in rows) and (
        _odd_name(names[-width:]) == names[-width] or _stands_out(rows, width, -width)
    )


def _check_key(names: Cells, numbers: Cells) -> None:
    """Refuse a column of numbers before the words if it may be the key, as in a table of any other format."""
    of_numbers, of_words = (name.decode(errors="replace").strip() for name in names)
    sample = [unquoted(number).decode(errors="replace") for number in numbers]
    Columns([Column(of_numbers, Kind.WHOLE, sample), Column(of_words, Kind.TEXT)]).choose_key(None)


def _check_columns(dialect: Dialect, names: Cells, rows: Sequence[Cells], width: int) -> None:
    """Refuse a column that would end up in each word, or in each vector."""
    if dialect.separator != b"\t" and end_in_a_dimension(b" ".join(row[:-width]) for row in rows):
        raise FormatError(f"its numbers have two kinds of separator: {excerpt(dialect.separator.join(rows[0]))}")
    advice = "leave out all columns but the word and its vector"
    if odd := _odd_name(names[-width:]):
        raise FormatError(f"its column {excerpt(odd)} is named unlike the other dimensions; {advice}")
    numbers = [int(found[2]) for name in names[-width:] if (found := _NUMBERED_NAME.fullmatch(name))]
    if len(numbers) == width and numbers != sorted(numbers):
        raise FormatError("its columns are not in the order of their numbers; name the column of keys with --key")
    if len(names) > width + 1 and all(len(row) == width + 2 for row in rows) and names[-width - 2] not in (b"", b"#"):
        one, other = map(excerpt, names[-width - 2 : -width])
        raise FormatError(f"it has both the columns {one} and {other} before its numbers; {advice}")
    for place, which in ((-width, "first"), (-1, "last")):
        if _stands_out(rows, width, place):
            raise FormatError(
                f"the {which} number after each word is whole, as in {excerpt(b' '.join(rows[0]))}, and so looks like "
                f"a count or an id; {advice}, or start the file with a line of its number of words and of dimensions"
            )


def end_in_a_dimension(keys: Iterable[bytes]) -> bool:
    """Whether keys such as "dog,0.5" have taken in their vector's first number, which follows another separator."""
    found = [*map(_NUMBER_IN_KEY.search, keys)]
    return all(found) and any(number and number[1] for number in found)


def _odd_name(names: Cells) -> bytes | None:
    """A column name that does not belong to a series such as V1, V2, V3 or x, y, z."""
    if all(map(is_number, names)):
        return None
    stems = [found[1] or b"" if (found := _SERIES_NAME.fullmatch(name)) else None for name in names]
    for stem, count in Counter(stem for stem in stems if stem is not None).most_common(1):
        if count > 1:
            return next((name for name, own in zip(names, stems, strict=True) if own != stem), None)
    return None


def _stands_out(rows: Sequence[Cells], width: int, place: int) -> bool:
    """Whether a column has only whole numbers, not all of them small, while the others have fractions."""
    column = [unquoted(row[place]) for row in rows]
    if len(rows) < 3 or width < 2 or not all(cell.isdigit() for cell in column):
        return False
    rest = (cell for row in rows for at, cell in enumerate(row[-width:], -width) if at != place)
    return (_counts_up(column) or max(map(len, column)) > 1) and _mostly(not _is_whole(cell) for cell in rest)


def _counts_up(cells: Cells) -> bool:
    """Whether the cells are consecutive numbers from 0 or 1."""
    numbers = [unquoted(cell) for cell in cells]
    return len(numbers) > 1 and any(
        numbers == [b"%d" % number for number in range(start, start + len(numbers))] for start in (0, 1)
    )


def _is_whole(cell: bytes) -> bool:
    return cell.strip(b'"').lstrip(b"-").isdigit()


def _mostly(truths: Iterable[bool]) -> bool:
    counts = Counter(truths)
    return counts[True] > counts[False]
