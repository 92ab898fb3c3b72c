"""Tells word2vec binary from text, and names the formats that are only mistaken for them."""

import codecs
import re
from typing import IO

from weproxy.formats.archives import peek
from weproxy.formats.binary import BinaryReader
from weproxy.formats.exports import recognize
from weproxy.formats.reader import MAX_ROW_BYTES, FormatError, FormatReader
from weproxy.formats.text import TextReader
from weproxy.formats.text_layout import guess_layout

_SAMPLE_LINES = 20
_HEADER = re.compile(rb"\s*(?!0\s+1\s)(\d{1,18})[ \t]+(\d{1,18})[ \t\r]*(\n|\Z)")  # pandas names two columns 0 1
_NUMBER_AT_END = re.compile(rb"[ \t][-+.,\deE]*\d\Z")
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\N{REPLACEMENT CHARACTER}]")

_FOREIGN_FORMATS = {
    rb"\x80[\x02-\x05]": (
        "is a Python pickle, which is not safe to load; export it with gensim's save_word2vec_format "
        "or Wikipedia2Vec's save-text"
    ),
    rb"\xba\x16\x4f\x2f": "is a fastText model; load the .vec file that is published beside it",
    rb"\x93NUMPY": "is a NumPy array, which has no words; for a spaCy model, give its folder",
    rb"\x89HDF": "is an HDF5 file; use the text edition of these vectors",
    rb"\xff\xfe|\xfe\xff|([^\0]\0){3}|(\0[^\0]){3}": "is UTF-16 or UTF-32 text; save it as UTF-8",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "is packed with zstd, 7-Zip or RAR; unpack it first",
    rb"PK\x03\x04|\x1f\x8b": "is packed twice over; unpack it first",
    rb"(?i)\s*<(!doctype|html)[^>]*>\s*<": "is a web page; the download must have failed",
    rb"version \S+git-lfs": "is a Git LFS pointer; fetch the real file with git lfs pull",
}


def reader_for(stream: IO[bytes], prefix: bytes) -> FormatReader:
    """Return the right reader for a decompressed stream, set at its first row."""
    head = peek(stream, MAX_ROW_BYTES)
    for signature, complaint in _FOREIGN_FORMATS.items():
        if re.match(signature, head):
            raise FormatError(complaint)

    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    header = _HEADER.match(head, start)
    start = header.end() if header else start
    lines_before = head.count(b"\n", 0, start)
    sample = _first_lines(head[start:], lines_before + 1)
    if not sample:
        raise FormatError("has a header but no vectors" if header else "is empty")

    stream.read(start)
    count, dimensions = (int(header[1]), int(header[2])) if header else (None, None)
    if count is not None and dimensions is not None and _is_binary(list(sample.values())):
        return BinaryReader(stream, count, dimensions, prefix)
    if len(head) == MAX_ROW_BYTES and len(sample) > 1:
        sample.popitem()  # it may be only the start of a line
    export = recognize(sample, dimensions)
    rows = {at: export.plain(line, at) for at, line in sample.items() if export.is_row(line)}
    if not rows:
        raise FormatError("has a header but no vectors")
    return TextReader(stream, export, guess_layout(rows, dimensions), count, lines_before, prefix)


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
