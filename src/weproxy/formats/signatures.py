"""Tells formats by their first bytes, and names those that weproxy does not read."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from weproxy.formats.reader import SPARSE_ADVICE, FormatError

NPY = re.compile(rb"\x93NUMPY")
PARQUET = re.compile(rb"PAR1[\0-\x08\x0e-\x1f]")  # PAR1 is also a gene, and so a key
SAFETENSORS = re.compile(rb'.{4}\0{4}\{["}]', re.DOTALL)

_READABLE = "save the vectors as CSV, JSON Lines, Parquet, .npz or word2vec"
_SPREADSHEET = "is a spreadsheet or another office document; save the sheet as CSV in UTF-8"
_FOREIGN_FORMATS = {
    rb"\x80[\x02-\x05]": (
        "is a Python pickle, which is not safe to load; export it with gensim's save_word2vec_format, "
        "Wikipedia2Vec's save-text or pandas' to_parquet"
    ),
    rb"\xba\x16\x4f\x2f": "is a fastText model; load the .vec file that is published beside it",
    rb"\x89HDF": f"is an HDF5 file; {_READABLE}",
    rb"\xd0\xcf\x11\xe0": _SPREADSHEET,
    rb"ARROW1\0|FEA1\0|\xff{4}..\0\0": "is an Arrow or Feather file; save it as Parquet",
    rb"SQLite format 3\0": f"is an SQLite database; {_READABLE}",
    rb".{8}DUCK.\0": f"is a DuckDB database; {_READABLE}",
    rb"PGDMP\x01": "is a pg_dump archive; restore it, and then load from its table with --table",
    rb"GGUF[\1-\7]\0": f"is a GGUF model; {_READABLE}",
    rb"(RD[XA]\d\n)?X\n\0\0\0[\2\3]": "is an R data file; save it with write.csv",
    rb"MATLAB \d\.\d MAT-file": f"is a MATLAB file; {_READABLE}",
    rb"(Ix(F[2Il]|M[p2]|PQ|SQ)|Iw(Fl|PQ|Sq)|IHN[fps])..\0\0": f"is a Faiss index; {_READABLE}",
    rb"%PDF-\d": "is a PDF document, not a file of vectors",
    rb"\xff\xfe|\xfe\xff|([^\0]\0){3}|(\0[^\0]){3}": "is UTF-16 or UTF-32 text; save it as UTF-8",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "is packed with zstd, 7-Zip, RAR or LZ4; unpack it",
    rb"PK\x03\x04|\x1f\x8b": "is packed twice over; unpack it first",
    rb"(?i)\s*<(!doctype|html)[^>]*>\s*<": "is a web page; the download must have failed",
    rb"version \S+git-lfs": "is a Git LFS pointer; fetch the real file with git lfs pull",
}
_FOREIGN_MEMBERS = {
    "[Content_Types].xml": _SPREADSHEET,
    "content.xml": _SPREADSHEET,
    "data.pkl": "is a PyTorch file, a pickle that is not safe to load; save the tensor as safetensors or .npy",
}
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_LONE_LIST = re.compile(rb'"?\[[-+.,\deE ]+\]"?')
_NAMES = re.compile(rb"(?=.*[,;\t]\W?[A-Za-z])[^.\[{]*")
_SPARSE_ROW = re.compile(rb"""[\s,;{]["']?\d+["']?: ?[-+]?[\d.]+(e[-+]?\d+)?[\s,;]*(#.*)?\Z""")


def refuse_foreign(head: bytes) -> None:
    for signature, complaint in _FOREIGN_FORMATS.items():
        if re.match(signature, head):
            raise FormatError(complaint)


def refuse_foreign_archive(members: Iterable[PurePosixPath]) -> None:
    for member in members:
        if member.name in _FOREIGN_MEMBERS:
            raise FormatError(_FOREIGN_MEMBERS[member.name])


def refuse_unreadable(head: bytes, first_lines: Collection[bytes]) -> None:
    """Name the cause where the first lines have proved not to be words and numbers."""
    if is_binary(head):
        raise FormatError(f"is a binary file in a format that weproxy does not read; {_READABLE}")
    are_sparse = [_SPARSE_ROW.search(line[-200:]) is not None for line in first_lines]
    if 2 * sum(are_sparse) >= len(are_sparse):
        raise FormatError(f"has sparse vectors (index:value pairs); {SPARSE_ADVICE}")
    if 2 * sum(_LONE_LIST.fullmatch(line) is not None for line in first_lines) > len(first_lines):
        raise FormatError("has vectors, but no column of keys")
    if len(first_lines) == 1 and all(_NAMES.fullmatch(line) for line in first_lines):
        raise FormatError("has a header but no vectors")


def is_binary(head: bytes) -> bool:
    """Some keys hold control characters too, but far fewer."""
    start = head[:4096]
    return len(_CONTROL_BYTE.findall(start)) > max(2, len(start) // 25)
