"""Read a file of word pairs, for aligning two spaces."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mode

from weproxy.errors import UserError
from weproxy.settings import read_text

MOST_PAIRS = 200_000

_LARGEST, _MOST_TAGS = 32 << 20, 50
_ALL_QUOTED = re.compile(r'"[^\t]+"\t"[^\t]+"(\t.*)?\s*')  # by a spreadsheet; elsewhere a quote is part of a word
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)
_NOT_A_WORD = re.compile(r"[A-Za-z]{0,3}[-_]?\d+|[-=|>:]+")  # an id such as Q42, or a mark between the words
_COMMA = re.compile(r"(?<!\d),|,(?!\d)")  # not a decimal comma
_SEPARATOR_NAMES = {"\t": "a tab", ";": "a semicolon", ",": "a comma", None: "a tab or a space"}


def read_dictionary(file: Path) -> list[list[str]]:
    """The first two columns of words. Ids, scores, tags, further columns and # comments are left out."""
    if file.is_file() and file.stat().st_size > _LARGEST:
        raise UserError(f"{file}: a dictionary can have {_LARGEST >> 20} MB at most")
    text = read_text(file)
    if "\0" in text:
        raise UserError(f"{file}: this is not UTF-8 text; save it as UTF-8")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    separator = _separator([*lines.values()], is_csv=file.suffix.lower() == ".csv")
    lines = {number: line for number, line in lines.items() if not _is_comment(line, separator)}
    try:
        rows = {number: cells for number, line in lines.items() if any(cells := _cells(line, separator))}
    except csv.Error as error:
        raise UserError(f"{file}: this is not a file of word pairs ({error})") from error
    pairs = _pairs(file, lines, rows, separator) if rows else []
    if not 0 < len(pairs) <= MOST_PAIRS:
        raise UserError(f"{file}: it has {len(pairs):,} pairs, and a dictionary has 1 to {MOST_PAIRS:,}")
    return pairs


def unicode_forms(word: str) -> list[str]:
    """The word as it is, and then composed and decomposed: a dictionary and a space may write é differently."""
    return [*dict.fromkeys([word, unicodedata.normalize("NFC", word), unicodedata.normalize("NFD", word)])]


def _separator(lines: Sequence[str], is_csv: bool) -> str | None:
    """The one that most lines have. None stands for spaces."""
    if _mostly("\t" in line.strip() for line in lines):
        return "\t"
    if _mostly(";" in line and not (_COMMA.search(line.partition(";")[0]) and is_csv) for line in lines):
        return ";"
    first_cells = (_COMMA.split(line) for line in lines)
    return "," if is_csv or _mostly(rest and len(first.split()) == 1 for first, *rest in first_cells) else None


def _is_comment(line: str, separator: str | None) -> bool:
    return line.startswith("#") and (separator not in line if separator else len(line.split()) != 2)


def _cells(line: str, separator: str | None) -> list[str]:
    if separator in (",", ";") or _ALL_QUOTED.fullmatch(line):
        cells = next(csv.reader([line], delimiter=separator or "\t", skipinitialspace=True))
    else:
        cells = line.split("\t" if "\t" in line.strip() else None)
    return [cell.strip() for cell in cells]


def _pairs(file: Path, lines: dict[int, str], rows: dict[int, list[str]], separator: str | None) -> list[list[str]]:
    width = mode(len(cells) for cells in rows.values())
    has_only_pairs = mode(sum(map(bool, cells)) for cells in rows.values()) <= 2
    of_words = _columns_of_words(file, [cells for cells in rows.values() if len(cells) == width])
    pairs = []
    for number, cells in rows.items():
        if has_only_pairs or len(of_words) < 2:
            words = [*filter(None, cells)]
        else:
            words = [cells[column] for column in of_words if column < len(cells)]
        if len(words) < 2 or not all(words[:2]):
            raise UserError(f"{file}: line {number:,} is not two words with {_SEPARATOR_NAMES[separator]} between them")
        is_split_at_spaces = separator in (None, "\t") and "\t" not in lines[number]
        is_regular = separator is None and len(cells) == width and len(of_words) == 2
        if is_split_at_spaces and not (is_regular or all(map(_NUMBER.fullmatch, cells[2:]))):
            raise UserError(
                f"{file}: line {number:,} has more than two words; "
                "to keep the spaces in a phrase, put tabs between the columns of every line"
            )
        pairs.append(words[:2])
    return pairs


def _columns_of_words(file: Path, rows: Sequence[Sequence[str]]) -> list[int]:
    """A few values that repeat are tags, such as articles. Many that repeat may be the lemmas of inflected words."""
    columns = {at: cells for at, cells in enumerate(zip(*rows, strict=True)) if _mostly(map(_is_word, cells))}
    repeating = {at: count for at, cells in columns.items() if 10 * (count := len({*cells})) <= len(cells)}
    of_words = [at for at in columns if at not in repeating or repeating[at] > _MOST_TAGS]
    if len(columns) - len(repeating) >= 2 and (unclear := repeating.keys() & of_words[:2]):
        raise UserError(
            f"{file}: column {min(unclear) + 1} repeats its values, and may hold words or tags; "
            "keep only the two columns of words"
        )
    return of_words


def _is_word(cell: str) -> bool:
    return bool(cell) and not (_NUMBER.fullmatch(cell) or _NOT_A_WORD.fullmatch(cell))


def _mostly(truths: Iterable[object]) -> bool:
    counted = [*map(bool, truths)]
    return 2 * sum(counted) > len(counted)
