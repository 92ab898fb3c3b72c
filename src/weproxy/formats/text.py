"""One word and its numbers to a line: word2vec text, GloVe, fastText .vec, Wikipedia2Vec and exported tables."""

from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from weproxy.formats.decimals import parse_rows
from weproxy.formats.exports import Export
from weproxy.formats.reader import (
    MAX_ROW_BYTES,
    MISSING_VECTORS,
    UNFINISHED,
    FormatError,
    FormatReader,
    RawRows,
    overlong,
)
from weproxy.formats.text_layout import Layout, check_numbers, ends_in_number

_MAX_BATCH_TEXT_BYTES = 8 << 20
_NUMBERS_THAT_SHOW_A_PATTERN = 8


class TextReader(FormatReader):
    unit = "line"

    def __init__(
        self, stream: IO[bytes], export: Export, layout: Layout, count: int | None, lines_before: int, prefix: bytes
    ) -> None:
        super().__init__(layout.dimensions, prefix)
        self.position = lines_before
        self.columns_read = export.columns_read
        self._export = export
        self._layout = layout
        self._promised = count
        self._found = 0
        self._lines = self._wanted_lines(stream)

    def take(self, count: int) -> RawRows | None:
        lines, positions, size = [], [], 0
        for line in self._lines:
            lines.append(line)
            positions.append(self.position)
            size += len(line)
            if len(lines) == count or size > _MAX_BATCH_TEXT_BYTES:
                break
        if not lines:
            if self._promised is not None:
                self.check_count(self._promised, self._found)
            return None
        return self._with_words(self._parse(lines, positions))

    def _wanted_lines(self, stream: IO[bytes]) -> Iterator[bytes]:
        # Bytes, because keys hold characters that str takes for spaces and line ends, such as U+00A0 and U+0085.
        while raw := stream.readline(MAX_ROW_BYTES):
            self.position += 1
            if len(raw) == MAX_ROW_BYTES:
                raise overlong(self.position)
            line = raw.rstrip()
            if not self._export.is_row(line):
                if line == self._export.heading:
                    self.note("lines of column names skipped", self.position)
                continue
            self._found += 1
            if self._export.has_empty_cells(raw):
                self.note(MISSING_VECTORS, self.position)
                continue
            self._export.refuse_broken_cell(line, self.position)
            if self._export.numberings:
                self.note("row numbers dropped", self.position)
            line = self._export.plain(line, self.position)
            if not raw.endswith(b"\n"):
                self._check_unfinished(line, raw)
            if self.prefix in line:
                yield line

    def _with_words(self, rows: RawRows) -> RawRows:
        """Take padding and quotes from the keys, and only then look for the prefix."""
        keys = [key.strip(b" ") for key in rows.keys] if self._export.is_table else rows.keys
        for index, key in enumerate(keys):
            if b'"' in key and (word := self._export.quoting.word(key)) != key:
                keys[index] = word
                self.note("quotes around words removed", rows.positions[index])
        if not self.prefix:
            return RawRows(keys, rows.vectors, rows.positions)
        kept = [index for index, key in enumerate(keys) if key.startswith(self.prefix)]
        return RawRows([keys[index] for index in kept], rows.vectors[kept], [rows.positions[index] for index in kept])

    def _check_unfinished(self, line: bytes, raw: bytes) -> None:
        """Judge a last line without a line break, which an editor leaves as well as a broken download."""
        try:
            _, fields = self._layout.split(line, self.position)
            check_numbers(fields, self.position)
        except FormatError as error:
            raise FormatError(f"{error}; the file ends there, so it may be cut short") from error
        if raw[-1:].isspace():
            return
        *others, last = (len(field.partition(b".")[2]) for field in fields)
        if len(others) >= _NUMBERS_THAT_SHOW_A_PATTERN and len(set(others)) == 1 and last < others[0]:
            raise FormatError(f"line {self.position} ends in the middle of a number; the file is cut short")
        self.note(UNFINISHED, self.position)

    def _parse(self, lines: list[bytes], positions: list[int]) -> RawRows:
        """Guess that each key ends at the first separator, then go back to the lines where that failed."""
        halves = [line.partition(self._layout.after_key) for line in lines]
        keys = [key for key, _, _ in halves]
        # A tab in a key may hide a number, so such a line is made to fail.
        vectors, failed = parse_rows([b"" if b"\t" in key else numbers for key, _, numbers in halves], self.dimensions)
        for index in failed:
            keys[index], vectors[index] = self._parse_irregular(lines[index], positions[index])
        return RawRows(keys, vectors, positions)

    def _parse_irregular(self, line: bytes, position: int) -> tuple[bytes, NDArray[np.float32]]:
        key, fields = self._layout.split(line, position)
        if self._layout.after_key == b" " and ends_in_number(key):
            self.note("whole numbers taken as the end of a word with spaces", position)
        vectors, failed = parse_rows([b" ".join(fields)], self.dimensions)
        if not failed:
            return key, vectors[0]
        check_numbers(fields, position)
        with np.errstate(over="ignore"):  # what float32 cannot hold is skipped as non-finite
            return key, np.array([float(field) for field in fields], np.float32)
