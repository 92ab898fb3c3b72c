"""Which of a search's conditions the proxy can keep the rows of, and which of them come with values that repeat.

A condition can be kept if only a change to the row itself can change its result. So it reads nothing but that row's
stored columns and constants, by Postgres's own immutable operators and functions, on types that no setting bears on.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from weproxy.mirror.kept import KeptRows, KeptSets
from weproxy.mirror.mirror import Mirror
from weproxy.operators.pgvector.following import constants_at
from weproxy.operators.pgvector.searches import Search
from weproxy.operators.values import Values
from weproxy.sql.constants import Constant
from weproxy.sql.lexer import Kind, tokenize
from weproxy.sql.shape import placeholder_of

_TEXTS = frozenset({"text", "varchar", "bpchar", "char", "character", "varying"})
_FLOATS = frozenset({"float", "float4", "float8", "real", "double", "precision"})
_TYPES = {*_TEXTS, *_FLOATS, "bool", "boolean", "uuid", "json", "jsonb", "jsonpath", "numeric", "decimal"}
_TYPES |= {"int", "int2", "int4", "int8", "smallint", "integer", "bigint", "double precision", "character varying"}
_OPERATORS = frozenset({*"=<>+-*/%~?", "<>", "!=", "<=", ">=", "->", "->>", "#>", "#>>", "@>", "<@", "?|", "?&", "&&"})
_OPERATORS |= {"~*", "!~", "!~*", "~~", "~~*", "!~~", "!~~*", "^@", "@?"}
_KEYWORDS = frozenset(
    {"and", "or", "not", "is", "null", "true", "false", "in", "any", "all", "like", "ilike", "between"}
)
_KEYWORDS |= {"distinct", "from", "cast", "as", "array", "coalesce", "nullif", "case", "when", "then", "else", "end"}
_NULL_TESTS = ("is", "null"), ("is", "not", "null")
_MOST_SIGHTINGS = 10_000
_REFETCH_SECONDS = 60  # so that sets which do not fit in memory together do not keep replacing each other

Identities = Sequence[Hashable]
"""For each condition, its values in one execution. None if they cannot be told apart from others."""


@dataclass(frozen=True)
class Condition:
    span: range
    constants: tuple[Constant, ...]
    columns: Mapping[str, str]  # the table's name for each, by the one that the search has


class Kept(NamedTuple):
    conditions: tuple[int, ...]
    key: Hashable
    rows: KeptRows


class RepeatingFilters:
    """Of one search. A set is kept for one `owner`, as it tells of columns that other roles may not read."""

    def __init__(self, search: Search, sets: KeptSets) -> None:
        self.conditions = [condition for span in search.filters if (condition := _keepable(search, span))]
        self.sets = sets
        self._sightings = LRUCache[Hashable, int](_MOST_SIGHTINGS)
        self._fetched = TTLCache[Hashable, bool](_MOST_SIGHTINGS, _REFETCH_SECONDS)
        self._combinations: list[tuple[int, ...]] = []  # that have had a set, the longest first

    def identities(self, values: Values) -> Identities:
        return [values.identity(condition.constants) for condition in self.conditions]

    def note(self, identities: Identities) -> None:
        for sighting in enumerate(identities):
            self._sightings[sighting] = self._sightings.get(sighting, 0) + 1

    def find(self, owner: Hashable, identities: Identities, mirror: Mirror) -> Kept | None:
        for conditions in self._combinations:
            if (rows := self.sets.get(key := self._key(owner, conditions, identities))) and rows.fits(mirror):
                return Kept(conditions, key, rows)
        return None

    def due(
        self, owner: Hashable, identities: Identities, mirror: Mirror, patience: int, kept: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The conditions that are `kept`, with those whose values have been seen so many times.

        Empty if there are no more of them, or if their rows were fetched lately.
        """
        seen = (
            n for n, one in enumerate(identities) if one is not None and self._sightings.get((n, one), 0) >= patience
        )
        if (conditions := tuple(sorted({*kept, *seen}))) == kept:
            return ()
        return (
            ()
            if (self._key(owner, conditions, identities), mirror.history.touched.lineage) in self._fetched
            else conditions
        )

    def note_fetch(
        self, owner: Hashable, conditions: tuple[int, ...], identities: Identities, mirror: Mirror
    ) -> Hashable:
        """Returns the key for their set."""
        self._fetched[key := self._key(owner, conditions, identities), mirror.history.touched.lineage] = True
        return key

    def keep(self, kept: Kept) -> None:
        self.sets.pop(kept.key, None)
        if kept.rows.bytes <= self.sets.maxsize:
            self.sets[kept.key] = kept.rows
            self._combinations = sorted({*self._combinations, kept.conditions}, key=len, reverse=True)

    def drop(self, kept: Kept, may_fetch_again: bool) -> None:
        self.sets.pop(kept.key, None)
        if may_fetch_again:
            self._fetched.pop((kept.key, kept.rows.lineage), None)
        else:
            self._fetched[kept.key, kept.rows.lineage] = True

    def _key(self, owner: Hashable, conditions: tuple[int, ...], identities: Identities) -> Hashable:
        return self, owner, conditions, *[identities[number] for number in conditions]


def _keepable(search: Search, span: range) -> Condition | None:
    tracer, target, catalog = search.tracer, search.traced.target, search.tracer.scopes.catalog
    words, relation, names = tracer.words, catalog.relation(target.table), tracer.column_spans(span)
    constants, columns, types = list[Constant](), dict[str, str](), set[str]()
    for name in names:
        if (column := tracer.table_column(name, target)) and relation:
            columns[tokenize(words[name[-1]])[0].name or ""] = column
            is_null_test = name.start == span.start and words[name.stop : span.stop] in _NULL_TESTS
            if column != search.column.vector and not (is_null_test and column in relation.stored_types):
                types.add(relation.stored_types.get(column, "").removeprefix("_"))
        elif (followed := constants_at(tracer, name)) and len(followed) == 1:
            constants += followed
            types.update(cast.removesuffix("[]") for cast in followed[0].casts)
        else:
            return None
    for at in (at for at in span if not any(at in name for name in names)):
        (token,) = tokenize(word := words[at])
        if placeholder := placeholder_of(token):
            constants.append(Constant(word, placeholder))
        elif token.kind is Kind.OPERATOR:
            if word not in _OPERATORS and not (word == "@@" and "jsonpath" in words[span.start : span.stop]):
                return None
        elif token.name is not None and word not in _KEYWORDS:
            is_call = words[at + 1 : at + 2] == ("(",) and words[at - 1] not in ("::", "as", ".")
            if not (is_call and token.name in catalog.immutable and token.name not in ("date", "time", "timestamp")):
                types.add(token.name)
    overloaded = catalog.users_operators & (_OPERATORS | {"@@"}) - ({"%"} - set(words[span.start : span.stop]))
    is_printed = types & _FLOATS and types & _TEXTS  # a float's text depends on extra_float_digits
    return None if overloaded or is_printed or not types <= _TYPES else Condition(span, tuple(constants), columns)
