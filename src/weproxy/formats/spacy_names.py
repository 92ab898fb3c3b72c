"""Finds the word for each row of a spaCy vector table, in which a word's spellings share one row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import msgpack
import numpy as np
import orjson
from numpy.typing import NDArray

from weproxy.formats.murmur import murmur64a
from weproxy.formats.reader import FormatError

_HASH_SEED = 1

# spaCy gives its own label names, among them "number", "agent" and "root", small fixed keys and no stored string.
_LABEL_KEYS = 1000

Table = TypeVar("Table")


@dataclass(frozen=True)
class RowNames:
    """The rows in the order of their first key. Row i is spelled spellings[bounds[i]:bounds[i + 1]]."""

    rows: list[int]
    bounds: list[int]
    spellings: list[str]
    label_rows: set[int]

    def named_rows(self) -> Iterator[tuple[int, str | None, int]]:
        """Yield each row, its commonest word (in lower case if that shares the row), and how many others use it."""
        for row, (start, stop) in zip(self.rows, pairwise(self.bounds), strict=True):
            spellings = self.spellings[start:stop]
            if not spellings:
                yield row, None, 0
                continue
            # str.lower gives İ a combining dot, which the models' makers did not.
            lowered = [spelling.replace("İ", "I").lower() for spelling in spellings]
            has_lower = lowered[0] in spellings or row in self.label_rows
            yield row, lowered[0] if has_lower else spellings[0], len(set(lowered)) - 1


def read_names(vocab: Path, table_rows: int) -> RowNames:
    keys, rows = _read_keys(vocab / "key2row", table_rows)
    _, first_keys, groups = np.unique(rows, return_index=True, return_inverse=True)
    leaders = first_keys[groups]
    first_keys.sort()

    strings, hashes = _read_strings(vocab / "strings.json")
    _, in_keys, in_strings = np.intersect1d(keys, hashes, return_indices=True)
    order = np.lexsort((in_keys, leaders[in_keys]))
    starts = np.searchsorted(leaders[in_keys[order]], first_keys)
    return RowNames(
        rows=rows[first_keys].tolist(),
        bounds=[*starts.tolist(), len(order)],
        spellings=np.array(strings, object)[in_strings[order]].tolist(),
        label_rows=set(rows[keys < _LABEL_KEYS].tolist()),
    )


def load_table(path: Path, parse: Callable[[bytes], object], expected: type[Table]) -> Table:
    try:
        table = parse(path.read_bytes())
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FormatError(f"the model's {path.name} is cut short or damaged ({error})") from error
    if not isinstance(table, expected):
        raise FormatError(f"the model's {path.name} does not hold a {expected.__name__}")
    return table


def _read_keys(path: Path, table_rows: int) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    table = load_table(path, lambda packed: msgpack.unpackb(packed, strict_map_key=False), dict)
    try:
        keys, rows = np.fromiter(table, np.uint64), np.fromiter(table.values(), np.int64)
    except (ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the model's {path.name} does not map hashes to rows ({error})") from error
    if ((rows < 0) | (rows >= table_rows)).any():
        raise FormatError(f"the model's {path.name} points outside its {table_rows:,} vectors")
    return keys, rows


def _read_strings(path: Path) -> tuple[list[str], NDArray[np.uint64]]:
    strings = load_table(path, orjson.loads, list)
    if not all(isinstance(string, str) for string in strings):
        raise FormatError(f"the model's {path.name} is not a list of strings")
    return strings, murmur64a([string.encode() for string in strings], _HASH_SEED)
