"""Finds the vectors behind a path: in a folder, an archive or a compressed file."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from weproxy.formats import archives, spacy
from weproxy.formats.detect import reader_for
from weproxy.formats.reader import FormatError, FormatReader, blaming
from weproxy.formats.vector_file import VectorFile

Progress = Callable[[], tuple[int, int]]


@contextmanager
def open_vectors(
    path: Path,
    *,
    limit: int | None = None,
    member: str | None = None,
    prefix: str = "",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[VectorFile]:
    """Open word vectors in any known format, which is told from the content and not from the name.

    limit: stop after this many usable rows; the rest of the file is not checked.
    member: the file to read from an archive that holds several.
    prefix: keep only the words that start with this, and remove it from them.
    on_progress: gets the amount done and the total, in bytes on disk or in records, after each batch.
    """
    name = str(path) if member is None else f"{path} ({member})"
    with ExitStack() as resources:
        with blaming(name):
            reader, progress = _open(path, member, os.fsencode(prefix), resources)
        yield VectorFile(name, reader, limit, lambda: on_progress(*progress()))


def _open(path: Path, member: str | None, prefix: bytes, resources: ExitStack) -> tuple[FormatReader, Progress]:
    if path.is_dir():
        if member is not None:
            raise FormatError("is a folder, not an archive; give the whole path instead of a member")
        return _open_spacy(spacy.find_vocab(path), prefix, resources)
    if path.exists() and not path.is_file():
        raise FormatError("is a pipe or a device; save the vectors to a file first")

    file = resources.enter_context(path.open("rb"))
    size = path.stat().st_size
    stream: IO[bytes] = archives.decompressed(file, resources)
    members = archives.members_of(stream, resources)
    if members is None:
        if member is not None:
            raise FormatError("is not an archive, so it has no members to choose from")
    elif member is None and (vocab := spacy.vocab_among(members)) is not None:
        # A model's rows are read out of order, which a compressed stream cannot do.
        scratch = Path(resources.enter_context(TemporaryDirectory(prefix="weproxy-")))
        archives.extract(members, vocab, spacy.VOCAB_FILES, scratch)
        return _open_spacy(scratch, prefix, resources)
    else:
        stream = archives.decompressed(resources.enter_context(archives.choose(members, member)()), resources)
    return reader_for(stream, prefix), lambda: (file.tell(), size)


def _open_spacy(vocab: Path, prefix: bytes, resources: ExitStack) -> tuple[FormatReader, Progress]:
    spacy.check_complete(vocab)
    vectors = resources.enter_context((vocab / "vectors").open("rb", buffering=0))
    reader = spacy.SpacyReader(vocab, vectors, prefix)
    return reader, lambda: (reader.position, reader.records)
