"""A spaCy model's vocab folder: `vectors` is a .npy table, `key2row` maps hashes of `strings.json` to its rows."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import orjson

from weproxy.formats.arrays import npy_header
from weproxy.formats.reader import FormatError, FormatReader, RawRows
from weproxy.formats.spacy_names import RowNames, load_table, read_names

VOCAB_FILES = ("vectors", "key2row", "strings.json", "vectors.cfg")


def find_vocab(folder: Path) -> Path:
    """Return the vocab folder of the one model at or below a folder."""
    vocab = vocab_among(PurePosixPath(path.relative_to(folder)) for path in folder.rglob("key2row"))
    if vocab is None:
        raise FormatError("is a folder without a spaCy model in it; give a model's folder or a vector file")
    return folder / vocab


def check_complete(vocab: Path) -> None:
    for name in ("vectors", "strings.json"):
        if not (vocab / name).is_file():
            raise FormatError(f"the spaCy model lacks its file vocab/{name}")


def vocab_among(files: Iterable[PurePosixPath]) -> PurePosixPath | None:
    folders = sorted(path.parent for path in files if path.name == "key2row")
    if len(folders) > 1:
        raise FormatError(f"holds several spaCy models; give the folder of one: {', '.join(map(str, folders))}")
    return folders[0] if folders else None


class SpacyReader(FormatReader):
    """Gives each vector once, under one word.

    Records follow key2row, which lists the commonest words first, so that a limit keeps the useful ones.
    The table's own order is arbitrary.
    """

    def __init__(self, vocab: Path, vectors: IO[bytes], prefix: bytes) -> None:
        _refuse_floret(vocab / "vectors.cfg")
        table_rows, dimensions, self._dtype = _read_table_header(vectors)
        super().__init__(dimensions, prefix)
        self._vectors = vectors
        self._table_start = vectors.tell()
        self._row_bytes = dimensions * self._dtype.itemsize
        whole_rows = (os.fstat(vectors.fileno()).st_size - self._table_start) // self._row_bytes
        if whole_rows < table_rows:
            raise FormatError(f"the model's vectors file is cut short after {whole_rows:,} of {table_rows:,} records")

        names = read_names(vocab, table_rows)
        self.records = len(names.rows)
        self._rows = self._wanted_rows(names)

    def take(self, count: int) -> RawRows | None:
        named = list(islice(self._rows, count))
        if not named:
            return None
        words, rows, positions = zip(*named, strict=True)
        descriptor, size = self._vectors.fileno(), self._row_bytes
        values = b"".join(os.pread(descriptor, size, self._table_start + row * size) for row in rows)
        with np.errstate(over="ignore"):  # what float32 cannot hold is skipped as non-finite
            vectors = np.frombuffer(values, self._dtype).astype(np.float32, copy=False)
        return RawRows(list(words), vectors.reshape(-1, self.dimensions), list(positions))

    def _wanted_rows(self, names: RowNames) -> Iterator[tuple[bytes, int, int]]:
        for row, word, borrowers in names.named_rows():
            self.position += 1
            if word is None:
                self.note("vectors without a word skipped", self.position)
            elif (key := word.encode()).startswith(self.prefix):
                # Pruned models point each rare word at a common word's row. Loaded, the two would tie in any search.
                for _ in range(borrowers):
                    self.note("words that borrow another word's vector skipped", self.position)
                yield key, row, self.position


def _refuse_floret(settings: Path) -> None:
    if settings.exists() and load_table(settings, orjson.loads, dict).get("mode") == "floret":
        raise FormatError(
            "the model has floret vectors, which belong to pieces of words and not to words; "
            "use a model with default vectors, or the .vec file that floret writes"
        )


def _read_table_header(vectors: IO[bytes]) -> tuple[int, int, np.dtype[Any]]:
    try:
        shape, by_column, dtype = npy_header(vectors)
    except ValueError as error:
        raise FormatError(f"the model's vectors file is damaged ({error})") from error
    if 0 in shape:
        raise FormatError("the spaCy model has no word vectors; the md and lg models do")
    if len(shape) != 2 or by_column or dtype.kind != "f":
        raise FormatError("the model's vectors file is not a table of floats stored row by row")
    return shape[0], shape[1], dtype
