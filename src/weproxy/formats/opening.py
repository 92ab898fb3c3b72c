"""Finds the vectors behind a path: in a folder, an archive or a compressed file."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from weproxy.formats import archives, signatures, spacy
from weproxy.formats.arrays import Array, npy_array, safetensors_arrays
from weproxy.formats.columns import Wanted
from weproxy.formats.detect import reader_for
from weproxy.formats.key_files import KeyFile
from weproxy.formats.matrices import matrix_reader
from weproxy.formats.reader import MAX_ROW_BYTES, FormatError, FormatReader, blaming
from weproxy.formats.vector_file import VectorFile

Progress = Callable[[], tuple[int, int]]


@contextmanager
def open_vectors(
    path: Path,
    *,
    limit: int | None = None,
    member: str | None = None,
    prefix: str = "",
    key: str | None = None,
    vector: str | None = None,
    keys: Path | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[VectorFile]:
    """Open word vectors in any known format, which is told from the content and not from the name.

    limit: stop after this many usable rows; the rest of the file is not checked.
    member: the file to read from an archive that holds several.
    prefix: keep only the words that start with this, and remove it from them.
    key, vector: the columns or arrays to read, where the file leaves a choice. `vector` may be a range, FIRST:LAST.
    keys: the file of keys for a matrix. `key` then names a column of that file.
    on_progress: gets the amount done and the total, in bytes on disk or in records, after each batch.
    """
    name = str(path) if member is None else f"{path} ({member})"
    with ExitStack() as resources:
        key_file = None if keys is None else KeyFile(keys, key, resources)
        request = _Request(Wanted(key, vector), key_file, os.fsencode(prefix))
        with blaming(name):
            reader, progress = _open(path, member, request, resources)
        yield VectorFile(name, reader, limit, lambda: on_progress(*progress()))


@dataclass(frozen=True)
class _Request:
    wanted: Wanted
    key_file: KeyFile | None
    prefix: bytes

    def refuse_key_file(self) -> None:
        if self.key_file is not None:
            raise FormatError("is not a .npy, .npz or safetensors file, and only those take --keys")


def _open(path: Path, member: str | None, request: _Request, resources: ExitStack) -> tuple[FormatReader, Progress]:
    if path.is_dir():
        if member is not None:
            raise FormatError("is a folder, not an archive; give the whole path instead of a member")
        return _open_spacy(spacy.find_vocab(path), request, resources)

    file = archives.open_file(path, resources)
    size = path.stat().st_size

    stream = archives.decompressed(file, resources)
    members = archives.members_of(stream, resources)
    if members is None:
        if member is not None:
            raise FormatError("is not an archive, so it has no members to choose from")
    elif member is None and (vocab := spacy.vocab_among(members)) is not None:
        # A model's rows are read out of order, which a compressed stream cannot do.
        scratch = Path(resources.enter_context(TemporaryDirectory(prefix="weproxy-")))
        archives.extract(members, vocab, spacy.VOCAB_FILES, scratch)
        return _open_spacy(scratch, request, resources)
    elif member is None and members and all(name.suffix == ".npy" for name in members):
        seekable = partial(archives.on_disk, resources=resources)
        arrays = {
            str(name.with_suffix("")): npy_array(resources.enter_context(open_member()), seekable)
            for name, open_member in members.items()
        }
        return _open_arrays(arrays, request)
    else:
        if member is None:
            signatures.refuse_foreign_archive(members)
        stream = archives.decompressed(resources.enter_context(archives.choose(members, member)()), resources)
    return _open_stream(stream, lambda: (file.tell(), size), request, resources)


def _open_stream(
    stream: IO[bytes], progress: Progress, request: _Request, resources: ExitStack
) -> tuple[FormatReader, Progress]:
    head, seekable = archives.peek(stream, MAX_ROW_BYTES), partial(archives.on_disk, resources=resources)
    if signatures.NPY.match(head):
        return _open_arrays({"": npy_array(stream, seekable)}, request)
    if signatures.SAFETENSORS.match(head):
        return _open_arrays(safetensors_arrays(Path(seekable(stream).name)), request)
    if signatures.PARQUET.match(head):
        from weproxy.formats.parquet import Parquet

        request.refuse_key_file()
        table = Parquet(seekable(stream))
        reader = table.reader(request.wanted, request.prefix)
        return reader, lambda: (reader.position, table.length)
    signatures.refuse_foreign(head)
    request.refuse_key_file()
    return reader_for(stream, head, request.wanted, request.prefix), progress


def _open_arrays(arrays: Mapping[str, Array], request: _Request) -> tuple[FormatReader, Progress]:
    reader, rows = matrix_reader(arrays, request.key_file, request.wanted, request.prefix)
    return reader, lambda: (reader.position, rows)


def _open_spacy(vocab: Path, request: _Request, resources: ExitStack) -> tuple[FormatReader, Progress]:
    if request.wanted or request.key_file:
        raise FormatError("is a spaCy model, which has its own keys; leave out --key, --keys and --vector")
    spacy.check_complete(vocab)
    vectors = resources.enter_context((vocab / "vectors").open("rb", buffering=0))
    reader = spacy.SpacyReader(vocab, vectors, request.prefix)
    return reader, lambda: (reader.position, reader.records)
