"""The constants and parameters of one execution, as far as the proxy can read them without asking Postgres.

Hints are filed under their texts and vectors, so misreading one of those costs only time. A number, such as a LIMIT,
is taken on trust, so it is read only where it is plain.
"""

import re
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import orjson

from weproxy.postgres.vectors import encode_vector, sent_size
from weproxy.protocol.messages import Parameter
from weproxy.sql.constants import Constant
from weproxy.sql.lexer import Kind, Token, array_items
from weproxy.sql.shape import Placeholder

UNKNOWN_TYPE = 0

_TEXTS, _INTEGERS, _FLOAT8, _NUMERIC = (UNKNOWN_TYPE, 25, 1043), (20, 21, 23), 701, 1700  # type OIDs
_TEXT_ARRAYS, _FLOAT_ARRAYS, _NUMERIC_ARRAY = (1009, 1015), {1021: ">f4", 1022: ">f8"}, 1231
_JSONB = 3802
_PLAIN_TYPES = frozenset({16, 20, 21, 23, 25, 114, 700, 701, 1042, 1043, 1700, 2950, _JSONB, 4072})
_PLAIN_TYPES |= {199, 1000, 1005, 1007, 1009, 1014, 1015, 1016, 1021, 1022, 1231, 2951, 3807}  # their arrays
_LONGEST_DOCUMENT = 1 << 18
_ARRAY_HEADER = 20  # bytes, with one dimension
_LONGEST_ARRAY = 1 << 16  # bytes; reading a longer one would hold up other clients
_LONGEST_FILTER_VALUE = 200
_PLAIN_CONSTANT = re.compile(r"'((?:[^'\\]|'')+)'|([0-9.]+)")
_ELEMENT = re.compile(r'\s*+(?:"((?:[^"\\]|\\.)*+)"|([^\s",{}\\]++(?:\s++[^\s",{}\\]++)*+))\s*+', re.ASCII | re.DOTALL)
_ELEMENTS = re.compile(rf"\{{{_ELEMENT.pattern}(?:,{_ELEMENT.pattern})*+\}}", re.ASCII | re.DOTALL)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


class Values(NamedTuple):
    tokens: Sequence[Token]
    parameters: Sequence[Parameter]
    codec: str

    def at(self, placeholder: Placeholder) -> Token | Parameter:
        return self.parameters[placeholder.number - 1] if placeholder.is_parameter else self.tokens[placeholder.number]

    def given(self, constant: Constant) -> Token | Parameter:
        """A field of a JSON object comes as the text from which json_to_record would make its value."""
        assert constant.placeholder
        given = self.at(constant.placeholder)
        if constant.field is None:
            return given
        value = self._document(given).get(constant.field)
        text = value if value is None or isinstance(value, str) else orjson.dumps(value).decode()
        return Parameter(UNKNOWN_TYPE, False, None if text is None else text.encode(self.codec, "replace"))

    def has(self, placeholders: Iterable[Placeholder]) -> bool:
        return all(0 < number <= len(self.parameters) for is_parameter, number in placeholders if is_parameter)

    def without_vectors(self, constants: Iterable[Constant]) -> Hashable:
        """Executions for which this is the same are likely to cost the same."""
        found = (self.given(constant) for constant in constants if constant.placeholder)
        return short_values(given.text if isinstance(given, Token) else given.value for given in found)

    def identity(self, constants: Iterable[Constant]) -> Hashable:
        """It is the same only for the same values. None if that cannot be told, or a setting may bear on one."""
        found = list[Hashable]()
        for constant in constants:
            if not constant.placeholder:
                continue
            given = self.at(constant.placeholder)
            if constant.field is not None:
                value = (document := self._document(given)).get(constant.field)
                is_json_text = (
                    isinstance(value, dict | list) and constant.casts[0] != "jsonb" and "[" not in constant.casts[0]
                )
                if not document or is_json_text or _has_fraction(value):
                    return None
                found.append(orjson.dumps(value))
            elif isinstance(given, Token):
                found.append(given.text)
            elif given.type in _PLAIN_TYPES:
                found.append(given)
            else:
                return None
        return (*found,)

    def are_same(self, one: range, other: range) -> bool:
        return one == other or [*map(self._meaning, one)] == [*map(self._meaning, other)]

    def text(self, placeholder: Placeholder) -> str | None:
        """None for NULL, and for whatever would need unescaping."""
        return self._text(self.at(placeholder))

    def number(self, constant: Constant) -> float | None:
        with suppress(ValueError):
            text = constant.spelling if constant.placeholder is None else self._text(self.given(constant))
            return float(text or "") * (-1 if constant.is_negated else 1)
        return None

    def texts(self, placeholder: Placeholder) -> set[str] | None:
        """The elements of an array, but for NULL."""
        given = self.at(placeholder)
        if len((given.text if isinstance(given, Token) else given.value) or "") > _LONGEST_ARRAY:
            return None
        if isinstance(given, Token):
            if "\\" not in given.text and (items := array_items(given)) is not None:
                found = {self._text(item) for item in items if item.text != "null"}
                return None if None in found else {text for text in found if text}
            return _text_elements(self._text(given) or "")
        with suppress(UnicodeDecodeError):
            if given.type in _TEXT_ARRAYS and given.value and given.is_binary:
                return {element.decode(self.codec) for element in _binary_elements(given.value)}
            if given.type in _TEXT_ARRAYS and given.value:
                return _text_elements(given.value.decode(self.codec))
        return None

    def vector(self, constant: Constant, own_type: int | None, width: int, is_half: bool) -> bytes | None:
        """In the binary form of `own_type`, which is pgvector's vector or halfvec."""
        kind = "halfvec" if is_half else "vector"
        if not constant.placeholder or constant.is_negated or constant.casts.count(kind) < len(constant.casts):
            return None
        given, is_cast = self.given(constant), bool(constant.casts)
        if isinstance(given, Token):
            is_array = given.text[0] != "'" and is_cast
            numbers = _numbers(given.text[5:] if is_array else given.text[1:-1], has_negative_zero=not is_array)
        elif given.value is None:
            return None
        elif given.type in (own_type, UNKNOWN_TYPE) and given.is_binary:
            return given.value if len(given.value) == sent_size(width, is_half) else None
        elif given.type in (own_type, UNKNOWN_TYPE) or (given.type in _TEXTS and is_cast):
            numbers = _numbers(given.value.decode("latin-1"), has_negative_zero=True)
        elif given.type in _FLOAT_ARRAYS and given.is_binary and is_cast:
            element = np.dtype([("size", ">i4"), ("number", _FLOAT_ARRAYS[given.type])])
            fits = len(given.value) == _ARRAY_HEADER + width * element.itemsize
            numbers = np.frombuffer(given.value, element, offset=_ARRAY_HEADER)["number"] if fits else None
        elif given.type in (*_FLOAT_ARRAYS, _NUMERIC_ARRAY) and not given.is_binary and is_cast:
            numbers = _numbers(f"[{given.value[1:-1].decode('latin-1')}]", given.type != _NUMERIC_ARRAY)
        else:
            return None
        if numbers is None or numbers.shape != (width,):
            return None
        with np.errstate(over="ignore"):
            return encode_vector(numbers.astype(np.float32), is_half)

    def _document(self, given: Token | Parameter) -> Mapping[str, object]:
        """Empty unless it is a JSON object."""
        if isinstance(given, Token):
            return _json_object(self._text(given) or "")
        is_versioned = given.type == _JSONB and given.is_binary
        return _json_object((given.value or b"")[is_versioned:].decode(self.codec, "replace"))

    def _text(self, given: Token | Parameter) -> str | None:
        if isinstance(given, Token):
            plain = _PLAIN_CONSTANT.fullmatch(given.text)
            return plain and (plain[2] or plain[1].replace("''", "'"))
        if not given.value:
            return None
        if given.is_binary and given.type in _INTEGERS:
            return str(int.from_bytes(given.value, signed=True))
        if given.is_binary and given.type == _FLOAT8:
            return repr(struct.unpack(">d", given.value)[0]) if len(given.value) == 8 else None
        if given.type in (*_TEXTS, *_INTEGERS, _FLOAT8) or (given.type == _NUMERIC and not given.is_binary):
            with suppress(UnicodeDecodeError):
                return given.value.decode(self.codec) if b"\0" not in given.value else None
        return None

    def _meaning(self, at: int) -> object:
        token = self.tokens[at]
        return self.parameters[int(token.text[1:]) - 1] if token.kind is Kind.PARAMETER else token.text


def short_values(values: Iterable[str | bytes | None]) -> Hashable:
    """A longer one is taken for a vector."""
    return tuple([value for value in values if value is None or len(value) <= _LONGEST_FILTER_VALUE])


@lru_cache(maxsize=4)
def _json_object(text: str) -> Mapping[str, object]:
    with suppress(orjson.JSONDecodeError):
        if len(text) <= _LONGEST_DOCUMENT and "\ufffd" not in text and isinstance(found := orjson.loads(text), dict):
            return found
    return {}


def _has_fraction(value: object) -> bool:
    """A float may stand for several numerics."""
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, float) or any(map(_has_fraction, parts))


def _numbers(text: str, has_negative_zero: bool) -> np.ndarray | None:
    """Those of a JSON list. JSON's -0 is the integer 0, and so is numeric's."""
    if has_negative_zero and ("-0," in text or text.endswith("-0]")):
        text = text.replace("-0,", "-0.0,").replace("-0]", "-0.0]")
    with suppress(ValueError, TypeError):
        numbers = np.array(orjson.loads(text), np.float64)
        return numbers if has_negative_zero else numbers + 0.0
    return None


def _text_elements(array: str) -> set[str] | None:
    """psycopg's reader would not do, as it takes only what Postgres itself writes, with no spaces."""
    if not _ELEMENTS.fullmatch(array):
        return None
    found = _ELEMENT.findall(array[1:-1])
    return {bare or _ESCAPED.sub(r"\1", quoted) for quoted, bare in found if bare.lower() != "null"}


def _binary_elements(array: bytes) -> Iterable[bytes]:
    position = 12 + 8 * int.from_bytes(array[:4])
    while position < len(array):
        size = int.from_bytes(array[position : position + 4], signed=True)
        position += 4 + max(size, 0)
        if size >= 0:
            yield array[position - size : position]
