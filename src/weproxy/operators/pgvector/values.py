"""The constants and parameters of one execution, as far as the proxy can read them without asking Postgres."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from weproxy.operators.pgvector.measures import Constant, Measure, read_constant
from weproxy.operators.pgvector.searches import Search
from weproxy.operators.probing import plain_value
from weproxy.postgres.vectors import encode_vector, sent_size
from weproxy.protocol.messages import Parameter
from weproxy.sql.lexer import Kind, Token
from weproxy.sql.shape import Gap

UNKNOWN_TYPE = 0

_WHOLE_NUMBERS = frozenset({"int", "int2", "int4", "int8", "smallint", "integer", "bigint"})
_LONGEST_FILTER_VALUE = 200  # a longer one is taken for a vector


@dataclass(frozen=True)
class Values:
    tokens: Sequence[Token]
    parameters: Sequence[Parameter]

    def __getitem__(self, gap: Gap) -> Token | Parameter:
        return self.parameters[gap.number - 1] if gap.is_parameter else self.tokens[gap.number]

    def has(self, gaps: Iterable[Gap]) -> bool:
        return all(0 < number <= len(self.parameters) for is_parameter, number in gaps if is_parameter)

    def without_vectors(self, gaps: Iterable[Gap]) -> Hashable:
        """Executions for which this is the same are likely to cost the same."""
        found = (given.text if isinstance(given := self[gap], Token) else given.value for gap in gaps)
        return hash(tuple(value for value in found if value is None or len(value) <= _LONGEST_FILTER_VALUE))

    def are_same(self, one: range, other: range) -> bool:
        return one == other or [*map(self._meaning, one)] == [*map(self._meaning, other)]

    def rises(self, measure: Measure) -> bool | None:
        """Whether it rises with the distance. None if that cannot be told."""
        flips = measure.flips
        for factor in measure.factors:
            if not (number := self._number(factor)) or not np.isfinite(number):
                return None
            flips += number < 0
        return flips % 2 == 0

    def count(self, search: Search, span: range) -> int | None:
        constant = read_constant(search.tracer.words, span)
        number = self._number(constant) if constant and _WHOLE_NUMBERS.issuperset(constant.casts) else None
        return int(number) if number is not None and number.is_integer() else None

    def vector(self, search: Search, width: int) -> bytes | None:
        """The query, as `weproxy.sent` will have it. It is looked up by its digest, so a slip costs only time."""
        constant, column = search.constant_query, search.column
        if not constant or not constant.gap or constant.is_negated:
            return None
        given, kind = self[constant.gap], "halfvec" if search.is_half else "vector"
        own_type = column.halfvec_type if search.is_half else column.vector_type
        if any(cast != kind for cast in constant.casts):
            return None
        if isinstance(given, Token):
            is_array = given.text[:5].lower() == "array" and bool(constant.casts)
            return _from_text(given.text[5:].strip() if is_array else given.text[1:-1], width, search.is_half, is_array)
        if given.value is None or given.type not in (own_type, UNKNOWN_TYPE):
            return None
        if given.is_binary:
            return given.value if len(given.value) == sent_size(width, search.is_half) else None
        return _from_text(given.value.decode("latin-1"), width, search.is_half, False)

    def _number(self, constant: Constant) -> float | None:
        with suppress(ValueError):
            text = constant.spelling if constant.gap is None else plain_value(self[constant.gap])
            return float(text or "") * (-1 if constant.is_negated else 1)
        return None

    def _meaning(self, at: int) -> object:
        token = self.tokens[at]
        return self.parameters[int(token.text[1:]) - 1] if token.kind is Kind.PARAMETER else token.text


def _from_text(text: str, width: int, is_half: bool, is_numeric: bool) -> bytes | None:
    if text[:1] != "[" or text[-1:] != "]" or text.count(",") != width - 1:
        return None
    with suppress(ValueError), np.errstate(over="ignore"):
        vector = np.array(text[1:-1].split(","), np.float32)
        return encode_vector(vector + np.float32(0) if is_numeric else vector, is_half)  # numeric has no -0
    return None
