"""Where, in a line of text, the key ends and the numbers begin."""

import re
from dataclasses import dataclass
from itertools import takewhile
from statistics import mode

from weproxy.formats.reader import FormatError, carriage_return, excerpt

_DECIMAL = rb"[-+]?(\d++\.?\d*+|\.\d++)(e[-+]?\d++)?"
_NUMBER = re.compile(_DECIMAL + rb"|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_FINITE_NUMBER = re.compile(_DECIMAL, re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    dimensions: int
    after_key: bytes  # a tab in Wikipedia2Vec's files, otherwise a space
    origin: str  # what the width is known from, for messages

    def split(self, line: bytes, position: int) -> tuple[bytes, list[bytes]]:
        """Split any line, whatever spaces its key holds, into the key and `dimensions` fields."""
        if self.after_key == b"\t" and b"\t" in line:
            key, _, numbers = line.partition(b"\t")
            fields = numbers.split()
            if len(fields) != self.dimensions:
                raise self._wrong_width(line, position)
            return key, fields

        fields = line.rsplit(None, self.dimensions)
        if len(fields) == self.dimensions and line[:1].isspace():
            return b"", fields
        key = fields.pop(0) if fields else b""
        if len(fields) < self.dimensions or _holds_stray_numbers(key, fields):
            raise self._wrong_width(line, position)
        return key, fields

    def _wrong_width(self, line: bytes, position: int) -> FormatError:
        if b"\r" in line:
            return carriage_return(position)
        fields = _after_first_field(line, self.after_key)
        found = sum(1 for field in fields if _NUMBER.fullmatch(field))
        if found == self.dimensions and (stray := next((field for field in fields if not is_number(field)), None)):
            return FormatError(f"line {position} has {excerpt(stray)} where a number should be")
        advice = "; a word that holds spaces and numbers needs a tab after it, on every line"
        return FormatError(
            f"line {position} has {found:,} number{'s' * (found != 1)}, but {self.origin} {self.dimensions:,}: "
            f"{excerpt(line)}{advice if found > self.dimensions and self.after_key == b' ' else ''}"
        )


def guess_layout(sample: dict[int, bytes], declared_dimensions: int | None) -> Layout:
    """Take the layout from the majority of the first lines, so that a faulty one is blamed and not copied."""
    lines = list(sample.values())
    after_key = b"\t" if mode(b"\t" in line for line in lines) else b" "
    if declared_dimensions is not None:
        return Layout(declared_dimensions, after_key, "the header says")

    position, line = next(iter(sample.items()))
    widths = [_trailing_numbers(line, after_key) for line in lines]
    if 2 * widths.count(0) > len(widths):
        position = list(sample)[widths.index(0)]
        raise FormatError(
            f"line {position} is not a word followed by numbers, with spaces, tabs, commas or semicolons between them: "
            f"{excerpt(sample[position])}"
        )
    if all(_is_fraction(line.split(None, 1)[0]) for line in lines):
        raise FormatError(f"line {position} has numbers but no word before them: {excerpt(line)}")
    dimensions = mode(width for width in widths if width)
    return Layout(dimensions, after_key, f"line {list(sample)[widths.index(dimensions)]} has")


def is_number(field: bytes) -> bool:
    return _NUMBER.fullmatch(field) is not None


def check_numbers(fields: list[bytes], position: int) -> None:
    for field in fields:
        if not _NUMBER.fullmatch(field):
            raise FormatError(f"line {position} has {excerpt(field)} where a number should be")


def ends_in_number(key: bytes) -> bool:
    return b" " in key and key.rpartition(b" ")[2].isdigit()


def _after_first_field(line: bytes, after_key: bytes) -> list[bytes]:
    if after_key == b"\t" and b"\t" in line:
        return line.partition(b"\t")[2].split()
    fields = line.split()
    return fields if line[:1].isspace() else fields[1:]


def _trailing_numbers(line: bytes, after_key: bytes) -> int:
    return len(list(takewhile(_NUMBER.fullmatch, reversed(_after_first_field(line, after_key)))))


def _is_fraction(field: bytes) -> bool:
    return b"." in field and _FINITE_NUMBER.fullmatch(field) is not None


def _holds_stray_numbers(key: bytes, numbers: list[bytes]) -> bool:
    """Tell a key with spaces ("Apollo 11") from a row with numbers to spare, or from two rows run together."""
    extra = key.split()[1:]
    if not extra:
        return False
    if b"\r" in key or sum(map(_is_fraction, extra)) > 1:
        return True
    if extra[-1].isdigit() and extra[-1] != b"0":
        return any(number.lstrip(b"-").isdigit() for number in numbers)  # else it is written unlike the vector
    return _FINITE_NUMBER.fullmatch(extra[-1]) is not None
