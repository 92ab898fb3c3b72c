"""Read a file of word pairs, for aligning two spaces."""

import csv
import re
from pathlib import Path

from weproxy.errors import UserError
from weproxy.settings import read_text

MOST_PAIRS = 200_000

_LARGEST = 32 << 20
_ALL_QUOTED = re.compile(r'"[^\t]+"\t"[^\t]+"\s*')  # by a spreadsheet; elsewhere a quote is part of a word


def read_dictionary(file: Path) -> list[list[str]]:
    """A pair on each line: with a comma in a .csv file, and else with a tab or spaces."""
    if file.is_file() and file.stat().st_size > _LARGEST:
        raise UserError(f"{file}: a dictionary can have {_LARGEST >> 20} MB at most")
    lines, is_csv, pairs = read_text(file).split("\n"), file.suffix.lower() == ".csv", []
    for number, line in enumerate(lines, 1):
        if is_csv or _ALL_QUOTED.fullmatch(line):
            fields = next(csv.reader([line], delimiter="," if is_csv else "\t"), [])
        else:
            fields = line.split("\t" if "\t" in line.strip() else None)
        if not (words := [word for field in fields if (word := field.strip())]):
            continue
        if len(words) != 2 or "\0" in line:
            separator = "a comma" if is_csv else "a tab or a space"
            raise UserError(f"{file}: line {number:,} is not two words with {separator} between them")
        pairs.append(words)
    if not 0 < len(pairs) <= MOST_PAIRS:
        raise UserError(f"{file}: it has {len(pairs):,} pairs, and a dictionary has 1 to {MOST_PAIRS:,}")
    return pairs
