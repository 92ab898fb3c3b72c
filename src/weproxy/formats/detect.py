"""Chooses the reader for a text file, or for word2vec's binary form, which starts like one."""

import codecs
import re
from collections.abc import Mapping
from typing import IO

from weproxy.formats import signatures
from weproxy.formats.binary import BinaryReader
from weproxy.formats.columns import Wanted
from weproxy.formats.delimited import find_table
from weproxy.formats.exports import Export, recognize
from weproxy.formats.json_lines import JsonLines, is_json, refuse_document
from weproxy.formats.reader import MAX_ROW_BYTES, FormatError, FormatReader, carriage_return
from weproxy.formats.text import TextReader
from weproxy.formats.text_layout import Layout, check_numbers, guess_layout

_SAMPLE_LINES = 20
_HEADER = re.compile(rb"\s*(?!0\s+1\s)(\d{1,18})[ \t]+(\d{1,18})[ \t\r]*(\n|\Z)")  # pandas names two columns 0 1
_NUMBER_AT_END = re.compile(rb"[ \t][-+.,\deE]*\d\Z")
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\N{REPLACEMENT CHARACTER}]")
_PADDED_CELLS = re.compile(rb"([,;]) .*\1\Z")  # in "a, b, 5", all but the 5 would pass for a word with spaces
_QUOTED_LIST = re.compile(rb'"(array\(|tensor\()?\[+\s*-?\d*\.\d')


def reader_for(stream: IO[bytes], head: bytes, wanted: Wanted, prefix: bytes) -> FormatReader:
    """Return the right reader for a decompressed stream that starts with `head`, set at its first row."""
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    if b"\r" in head.strip() and b"\n" not in head and not signatures.is_binary(head):
        raise carriage_return(1)
    if is_json(head[start:]):
        refuse_document(head[start:])
        return JsonLines(stream).reader(wanted, prefix)

    header = _HEADER.match(head, start)
    start = header.end() if header else start
    lines_before = head.count(b"\n", 0, start)
    sample = _first_lines(head[start:], lines_before + 1)
    if not sample:
        raise FormatError("has a header but no vectors" if header else "is empty")
    if header and wanted:
        raise FormatError("is a word2vec file, which has no columns to choose from; leave out --key and --vector")

    stream.read(start)
    count, dimensions = (int(header[1]), int(header[2])) if header else (None, None)
    if count is not None and dimensions is not None and _is_binary(list(sample.values())):
        return BinaryReader(stream, count, dimensions, prefix)
    if len(head) == MAX_ROW_BYTES and len(sample) > 1:
        sample.popitem()  # it may be only the start of a line

    def table_reader() -> FormatReader | None:
        signatures.refuse_unreadable(head, sample.values())
        table = None if header else find_table(stream, head, wanted)
        return None if table is None else table.reader(wanted, prefix)

    if wanted:
        if reader := table_reader():
            return reader
        raise FormatError("has no column of numbers or of lists, with commas, semicolons or tabs between the columns")
    # NumPy breaks a long list over many lines, which would pass for rows.
    if not header and any(map(_QUOTED_LIST.search, [*sample.values()][:2])) and (reader := table_reader()):
        return reader
    try:
        export, rows = _words_and_numbers(sample, dimensions)
        layout = guess_layout(rows, dimensions)
    except FormatError:
        if reader := table_reader():
            return reader
        raise
    # A faulty row in a plain file is left for TextReader to find, as a limit may stop short of it.
    if not _fits(layout, rows) and (reader := table_reader()):
        return reader
    return TextReader(stream, export, layout, count, lines_before, prefix)


def _words_and_numbers(sample: Mapping[int, bytes], dimensions: int | None) -> tuple[Export, dict[int, bytes]]:
    export = recognize(sample, dimensions)
    rows = {at: export.plain(line, at) for at, line in sample.items() if export.is_row(line)}
    if not rows:
        raise FormatError("has a header but no vectors")
    return export, rows


def _fits(layout: Layout, rows: Mapping[int, bytes]) -> bool:
    try:
        parts = {position: layout.split(line, position) for position, line in rows.items()}
        for position, (_, numbers) in parts.items():
            check_numbers(numbers, position)
    except FormatError:
        return False
    return (
        layout.after_key != b" " or len(parts) == 1 or not all(_PADDED_CELLS.search(key) for key, _ in parts.values())
    )


def _first_lines(content: bytes, first_number: int) -> dict[int, bytes]:
    sample = {}
    for number, line in enumerate(content.split(b"\n"), first_number):
        if line.strip():
            sample[number] = line.rstrip()
        if len(sample) == _SAMPLE_LINES:
            break
    return sample


def _is_binary(lines: list[bytes]) -> bool:
    # Odd bytes alone prove nothing, as the keys of text files have them too.
    ending_in_number = sum(1 for line in lines if _NUMBER_AT_END.search(line[-64:]))
    if 2 * ending_in_number > len(lines):
        return False
    return any(_NOT_TEXT.search(line.decode(errors="replace")) for line in lines)
