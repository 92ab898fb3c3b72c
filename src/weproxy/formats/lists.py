"""A vector written as text, the ways that pandas, NumPy, PyTorch, Postgres and pgvector print one."""

import re

import numpy as np

from weproxy.formats.decimals import parse_rows
from weproxy.formats.reader import SPARSE_ADVICE, FormatError, excerpt
from weproxy.formats.rows import Numbers
from weproxy.formats.text_layout import is_number

_NUMBER = r"(?:[-+\N{MINUS SIGN}]?\.?\d[\d.]*+(?:e[-+]?\d+)?|-?nan|-?inf)"
_OPENING = re.compile(r"\s*(?:array\(|tensor\()?[\[{(]+")
_BRACKETED = re.compile(rf"{_OPENING.pattern}\s*(?:np\.\w+\()?(?:{_NUMBER}|null)\s*[\s,;:\])}}]", re.IGNORECASE)
_ENDING = re.compile(r"([\])}]|\}/\d+)\s*\Z")  # pgvector's sparse form ends in its width
_BARE = re.compile(rf"\s*{_NUMBER}(?:[, ]+{_NUMBER})++[\s,]*", re.IGNORECASE)
_AFTER_LIST = re.compile(rb"[\])}\s]*(,\s*\w+=.*)?", re.DOTALL)  # as in array([...], dtype=float32)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^)]*)\)")
_DECIMAL_COMMAS = re.compile(rb"\s*(?=.*\d,\d)[^\s,;.]+(,\d[^\s,;.]*)?(,?[\s;]+[^\s,;.]+(,\d[^\s,;.]*)?)++\s*")
_GAP = re.compile(rb",\s*,")
_TO_SPACES = bytes.maketrans(b",;\r\n", b"    ")
_MINUS = "\N{MINUS SIGN}".encode()
_NULLS = {b"null", b"none"}


def is_list(text: str) -> bool:
    if _BRACKETED.match(text):
        return _ENDING.search(text[-20:]) is not None
    return _BARE.fullmatch(text) is not None


def parse_list(text: str) -> Numbers:
    if "np." in text:
        text = _NUMPY_SCALAR.sub(r"\1", text)
    opening = _OPENING.match(text)
    numbers = text[opening.end() if opening else 0 :].encode(errors="replace")
    if opening:
        if (end := min((at for mark in b"])}" if (at := numbers.find(mark)) >= 0), default=None)) is None:
            raise FormatError("its list of numbers has no closing bracket, so it is cut short")
        numbers, rest = numbers[:end], numbers[end:]
        if b":" not in numbers and not _AFTER_LIST.fullmatch(rest):
            raise FormatError("it has several lists, not one vector")
    if b"." not in numbers and _DECIMAL_COMMAS.fullmatch(numbers):
        numbers = numbers.replace(b", ", b" ").replace(b",", b".")
    if _GAP.search(numbers):
        raise FormatError("its list has two commas with no number between them")
    numbers = numbers.translate(_TO_SPACES).strip()
    return parse_numbers(numbers, len(numbers.split()))


def parse_numbers(numbers: bytes, count: int) -> Numbers:
    """`numbers` has `count` fields with spaces between them."""
    vectors, failed = parse_rows([numbers], count)
    if not failed:
        return np.asarray(vectors[0])
    return np.array([_number(field) for field in numbers.replace(_MINUS, b"-").split()])


def _number(field: bytes) -> float:
    if is_number(field):
        return float(field)
    if field.lower() in _NULLS:
        return np.nan
    if field == b"...":
        raise FormatError(
            "its vector was shortened with '...' when it was saved, so most numbers are lost; "
            "save it again after calling .tolist() on each vector, or as Parquet"
        )
    if re.match(rb"\d+:", field):
        raise FormatError(f"its vector is sparse (index:value pairs); {SPARSE_ADVICE}")
    raise FormatError(f"it has {excerpt(field)} where a number should be")
