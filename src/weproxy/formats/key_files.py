"""The file of keys that goes with a matrix: its first key names the first row, and so on."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import orjson

from weproxy.formats import archives, signatures
from weproxy.formats.arrays import npy_array
from weproxy.formats.columns import SAMPLE_ROWS, Column, Columns, Kind
from weproxy.formats.delimited import Record, Style, is_padded, tab_style
from weproxy.formats.json_lines import JsonLines
from weproxy.formats.reader import MAX_ROW_BYTES, FormatError, blaming, carriage_return, excerpt, numbered_lines
from weproxy.formats.tables import Table, key_bytes

Keys = Callable[[], Iterator[bytes]]


class KeyFile:
    """Text is told apart by the file's name, as any line could be a key."""

    def __init__(self, path: Path, column: str | None, resources: ExitStack) -> None:
        self.origin = str(path)
        self._path, self._column, self._resources = path, column, resources
        self._has_no_heading = False

    def keys(self, rows: int) -> Iterator[bytes]:
        """Count the keys first: with one too many or too few, every later vector might get the wrong one."""
        with blaming(str(self._path)):
            read = self._open()
            found = last_filled = 0
            for found, key in enumerate(read(), 1):
                last_filled = found if key.strip() else last_filled
            if not last_filled <= rows <= found:
                raise FormatError(self._mismatch(read, last_filled, rows))
        return islice(read(), rows)

    def _mismatch(self, read: Keys, found: int, rows: int) -> str:
        problem = f"has {found:,} keys, but there are {rows:,} vectors; each vector needs one key, in the same order"
        if blank := sum(not key.strip() for key in islice(read(), found)):
            return f"{problem} (empty lines count as keys, and it has {blank:,})"
        if found == rows + 1 and self._has_no_heading:
            return f"{problem}. If its first line is a column name, add --key {excerpt(next(read()))}"
        return problem

    def _open(self) -> Keys:
        file = archives.open_file(self._path, self._resources)
        stream = archives.decompressed(file, self._resources)
        head, suffixes = archives.peek(stream, MAX_ROW_BYTES), {suffix.lower() for suffix in self._path.suffixes}
        if signatures.NPY.match(head):
            return npy_array(stream, lambda source: source).keys
        if signatures.PARQUET.match(head):
            from weproxy.formats.parquet import Parquet

            return self._from_table(Parquet(archives.on_disk(stream, self._resources)))
        signatures.refuse_foreign(head)
        if signatures.is_binary(head):
            raise FormatError("is not a file of keys; give a text file with one key on each line")
        if suffixes & {".jsonl", ".ndjson"}:
            return self._from_table(JsonLines(stream))
        if ".json" in suffixes:
            return partial(iter, _from_json(stream.read().removeprefix(codecs.BOM_UTF8)))
        first_lines = [line.rstrip(b"\r") for line in head.split(b"\n")[:SAMPLE_ROWS] if line.strip()]
        is_tabbed = bool(first_lines) and all(b"\t" in line.strip() for line in first_lines)
        if ".csv" in suffixes and not is_tabbed:
            separator = ";" if all(b";" in line for line in first_lines) else ","
            return self._from_delimited(stream, Style(separator, is_padded=is_padded(head)))
        if is_tabbed or self._column is not None:
            return self._from_delimited(stream, tab_style(head) if is_tabbed else Style("\t", has_quotes=False))
        if first_lines and b"\r" in first_lines[0]:
            raise carriage_return(1)
        self._has_no_heading = True
        return lambda: (line.removesuffix(b"\n").removesuffix(b"\r") for _, line in numbered_lines(stream))

    def _from_table(self, table: Table) -> Keys:
        key = table.columns.choose_key(self._column)
        self.origin = f"{table.columns.named([key])} of {self._path}"
        return lambda: (word for _, word, _ in table.rows(key, []))

    def _from_delimited(self, stream: IO[bytes], style: Style) -> Keys:
        """--key names a cell of the first line, which is then no row, or else gives a column's number."""

        def records() -> Iterator[Record]:
            return style.records(line for _, line in numbered_lines(stream))

        first = [cell.strip() for cell in next(records(), (1, []))[1]]
        has_heading = self._column in first
        self._has_no_heading = self._column is None
        if self._column is None and len(first) > 1:
            raise FormatError(
                f"has several columns, as in {excerpt(style.separator.join(first).encode(errors='replace'))}; "
                "choose with --key NAME, or with --key NUMBER if the first line has no names"
            )
        names = first if has_heading or not (self._column or "1").isdigit() else map(str, range(1, len(first) + 1))
        key = Columns(Column(name, Kind.TEXT) for name in names).choose_key(self._column) if self._column else 0

        def keys() -> Iterator[bytes]:
            key_of = style.key_reader()
            for position, cells in islice(records(), has_heading, None):
                if len(first) > 1 and not "".join(cells).strip():
                    continue
                if cells and len(cells) != len(first):
                    raise FormatError(
                        f"line {position:,} does not have as many columns as line 1, which has {len(first)}"
                    )
                yield key_of(cells[key]) if cells else b""

        return keys


def _from_json(content: bytes) -> list[bytes]:
    """A list of keys, a map from keys to row numbers or the reverse, or a Hugging Face tokenizer.json."""
    try:
        document = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise FormatError(f"is not valid JSON ({error})") from error
    if isinstance(document, dict):
        document = _in_row_order(_vocabulary(document) if isinstance(document.get("model"), dict) else document)
    if not isinstance(document, list):
        raise FormatError("is neither a JSON list of keys nor a map from keys to row numbers")
    return [key_bytes(key, "item", position) for position, key in enumerate(document, 1)]


def _in_row_order(document: dict[str, Any]) -> list[Any]:
    is_by_key = all(isinstance(row, int) for row in document.values())
    by_row = {str(row): key for key, row in document.items()} if is_by_key else document
    if (gap := next((row for row in range(len(document)) if str(row) not in by_row), None)) is not None:
        raise FormatError(f"has no key for row {gap:,}; a JSON map must number its keys from 0, without gaps")
    return [by_row[str(row)] for row in range(len(document))]


def _vocabulary(tokenizer: dict[str, Any]) -> dict[str, int]:
    """A Unigram model lists its tokens in order, each with a score. The others map them to rows."""
    try:
        vocab = tokenizer["model"]["vocab"]
        rows = vocab if isinstance(vocab, dict) else {token: row for row, (token, _) in enumerate(vocab)}
        return rows | {added["content"]: added["id"] for added in tokenizer.get("added_tokens", ())}
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError("looks like a tokenizer, but has no vocabulary") from error
