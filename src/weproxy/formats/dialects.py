"""How a text file separates and quotes its cells. pandas, R and spreadsheets each have their own ways."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from statistics import mode

from weproxy.formats.text_layout import is_number

_MINUS = "\N{MINUS SIGN}".encode()  # of spreadsheets in some languages
_QUOTED = rb'"(?:[^"]|"")*+"|"(?:[^"]|(?<=\\)")*"'  # R writes a quote inside as \"
_DOUBLED = re.compile(rb'"((?:[^"]|"")*+)"')
_ESCAPED = re.compile(rb'"((?:[^"]|(?<=\\)")*)"')


@dataclass(frozen=True)
class Dialect:
    separator: bytes
    decimal_mark: bytes = b"."

    def cells(self, line: bytes) -> list[bytes]:
        """A line's cells, with their quotes. After a tab, the numbers may have spaces between them."""
        if self.separator == b" " or (self.separator == b"\t" and b"\t" not in line):
            return re.findall(rb"(?:%b)(?!\S)|\S+" % _QUOTED, line)
        cells = [cell.strip() for cell in self.raw_cells(line.rstrip(self.separator + b" "))]
        if self.separator == b"\t" and (len(cells) <= 2 or all(map(self.is_number, cells[-1].split()))):
            cells[-1:] = b"".join(cells[-1:]).split()
        return cells

    def raw_cells(self, line: bytes) -> list[bytes]:
        return self._cell.findall(line + self.separator)

    def number(self, cell: bytes) -> bytes:
        """A cell's number as a plain file has it."""
        return cell.strip(b'"').replace(self.decimal_mark, b".").replace(_MINUS, b"-")

    def is_number(self, cell: bytes) -> bool:
        return is_number(self.number(cell))

    def width(self, lines: Sequence[bytes]) -> int:
        """How many numbers most of the lines end in, besides their first cell."""
        return mode(len([*takewhile(self.is_number, self.cells(line)[:0:-1])]) for line in lines)

    def is_blank(self, line: bytes) -> bool:
        return not line.strip(self.separator + b" ")

    def plain(self, line: bytes) -> bytes:
        """The first cell, a tab, and the others as a plain file has its numbers."""
        key = self._cell.match(line + self.separator)
        assert key
        numbers = line[key.end() :]
        cells = self.cells(numbers) if b'"' in numbers else [numbers.replace(self.separator, b" ")]
        return (key[1] + b"\t" + b" ".join(map(self.number, cells))).rstrip()

    @cached_property
    def _cell(self) -> re.Pattern[bytes]:
        padding = b"" if self.separator == b" " else b" *"
        return re.compile(b"(%b(?:%b)%b|[^%b]*)%b" % (padding, _QUOTED, padding, self.separator, self.separator))


def guess_dialect(lines: Sequence[bytes]) -> Dialect:
    """The dialect that finds the most numbers, and of equals the plainest."""
    blank = b"\t" if mode(b"\t" in line for line in lines) else b" "
    dialects = (Dialect(separator, mark) for mark in (b".", b",") for separator in (blank, b";", b","))
    return max(dialects, key=lambda dialect: dialect.width(lines))


def unquoted(cell: bytes) -> bytes:
    if found := _DOUBLED.fullmatch(cell):
        return found[1].replace(b'""', b'"')
    if found := _ESCAPED.fullmatch(cell):
        return found[1].replace(b'\\"', b'"')
    return cell


class Quoting:
    """Tells the quotes that a writer put around a word from those that belong to it, as in GloVe's files."""

    def __init__(self, *, is_always: bool = False, needed_for: bytes = b"") -> None:
        """A writer quotes either all words, or those that hold one of the bytes `needed_for`."""
        self._is_always, self._needed_for = is_always, needed_for

    def word(self, key: bytes) -> bytes:
        word = unquoted(key)
        is_needed = any(byte in word or not word for byte in self._needed_for)
        if word != key and (self._is_always or is_needed):
            return word
        self._needed_for = b""  # no such writer leaves a quote as this key has it
        return key
