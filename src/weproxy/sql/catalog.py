"""What a statement's names mean on one connection, at one moment."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import orjson
from sqlglot import exp

from weproxy.metric import DISTANCES
from weproxy.sql.keys import Key
from weproxy.sql.lexer import Token, called_names, quoted, tokenize
from weproxy.sql.shape import parse, shape_of


@dataclass(frozen=True)
class Names:
    """The tables and functions that a query mentions, but for weproxy.name(...). Some may be CTEs or keywords."""

    tables: frozenset[str]
    functions: frozenset[str]
    distances: frozenset[str] = frozenset()  # operators and functions that pgvector has too

    @classmethod
    def of(cls, tokens: Sequence[Token], tree: exp.Expr | None) -> "Names":
        tables = (table_key(table) for table in tree.find_all(exp.Table) if table.name) if tree else ()
        distances = DISTANCES.intersection(token.name or token.text for token in tokens)
        return cls(frozenset(filter(None, tables)), frozenset(called_names(_without_our_names(tokens))), distances)

    def __or__(self, other: "Names") -> "Names":
        return Names(self.tables | other.tables, self.functions | other.functions, self.distances)

    @cached_property
    def as_json(self) -> dict[str, list[str]]:
        """The argument of weproxy.describe."""
        return {"tables": sorted(self.tables), "functions": sorted(self.functions), "distances": sorted(self.distances)}


@dataclass(frozen=True)
class MissingColumn:
    """A column that a rule lists, and that cannot be found."""

    context: str
    name: str


@dataclass(frozen=True)
class Relation:
    columns: Mapping[str, str | None]  # in order, each with the context that a rule gives it
    is_view: bool = False
    view_query: exp.Expr | None = None  # None for a view that sqlglot cannot read
    view_names: Names = Names(frozenset(), frozenset())
    suspects: Mapping[str, MissingColumn] = field(default_factory=dict)  # columns that may be a lost one, renamed
    keys: Mapping[int, Key] = field(default_factory=dict)  # by the space of each attached column
    is_temporary: bool = False


@dataclass(frozen=True)
class AttachedColumn:
    space: int
    name: str
    table: str  # without its schema
    key: Key
    vector: str
    is_half: bool
    schema: str  # pgvector's, quoted
    vector_type: int  # an OID
    halfvec_type: int | None


@dataclass(frozen=True, eq=False)
class Catalog:
    relations: Mapping[str, Relation]
    volatile: frozenset[str]  # names of functions
    visible: frozenset[str]  # names of functions on the search path that are not weproxy's
    ruled: frozenset[str]  # names of columns that have a rule in some table
    set_returning: frozenset[str] = frozenset()  # names of functions
    vector_schema: str | None = None  # pgvector's, if the query's distances are that extension's
    digest: str = ""

    def relation(self, table: exp.Table) -> Relation | None:
        return self.relations.get(table_key(table))

    @cached_property
    def names_in_views(self) -> Names:
        names = Names(frozenset(), frozenset())
        for relation in self.relations.values():
            names |= relation.view_names
        return names

    def volatile_parts(self, names: Names) -> Iterator[str]:
        """The volatile functions among `names` or behind their views, and views that cannot be checked."""
        waiting, seen = [names], set[str]()
        while waiting:
            names = waiting.pop()
            yield from sorted(names.functions & (self.volatile | {"bernoulli", "system"}))
            for key in sorted(names.tables - seen):
                seen.add(key)
                if (relation := self.relations.get(key)) and relation.is_view:
                    waiting.append(relation.view_names)
                    if relation.view_query is None:
                        yield key


@lru_cache(maxsize=1024)
def read_catalog(reply: bytes) -> Catalog:
    """Read weproxy.describe's reply. Equal replies give the same object, so it can key a cache."""
    found = orjson.loads(reply)
    relations = {key: _relation(table) for key, table in found["tables"].items() if table}
    for key, strays in (found.get("strays") or {}).items():
        if strays and (relation := relations.get(key)):
            ruled = strays["ruled"] or {}
            suspects = {column: MissingColumn(*missing) for column, missing in (strays["suspects"] or {}).items()}
            relations[key] = replace(relation, columns={**relation.columns, **ruled}, suspects=suspects)
            found["ruled"] += [*ruled, *suspects]
    kinds = ("volatile", "visible", "ruled", "set_returning")
    volatile, visible, ruled_names, set_returning = (frozenset(found.get(kind) or ()) for kind in kinds)
    return Catalog(
        relations, volatile, visible, ruled_names, set_returning, found.get("vector_schema"), short_digest(reply)
    )


def short_digest(content: bytes) -> str:
    """The same digest as the SQL function weproxy.short_digest gives."""
    return hashlib.sha256(content).hexdigest()[:24]


def table_key(table: exp.Table) -> str:
    """The table's name as to_regclass reads it, or "" for a function in FROM."""
    if not isinstance(table.this, exp.Identifier):
        return ""
    return ".".join(quoted(part) for part in (table.db, table.name) if part)


def _without_our_names(tokens: Sequence[Token]) -> Sequence[Token]:
    """The catalog goes by name, so a bound call would count as volatile if the user has a volatile namesake."""
    ours, open_calls = set[int](), list[str | None]()
    for at, token in enumerate(tokens[:-1]):
        if token.text == "(":
            is_ours = at >= 3 and tokens[at - 2].text == "." and tokens[at - 3].name == "weproxy"
            open_calls.append(tokens[at - 1].name if is_ours else None)
            if is_ours:
                ours.add(at - 1)
        elif token.text == ")" and open_calls and (name := open_calls.pop()) and tokens[at + 1].name == name:
            ours.add(at + 1)  # Postgres prints a view's call as weproxy.knn(...) knn(word, similarity)
    return [token for at, token in enumerate(tokens) if at not in ours]


def _relation(table: Mapping[str, Any]) -> Relation:
    columns, is_temporary = table["columns"] or {}, bool(table.get("is_temporary"))
    if (definition := table["view"]) is None:
        spaces = (table.get("spaces") or {}).items()
        keys = {int(space): Key(tuple(names), tuple(types)) for space, (names, types) in spaces if types}
        return Relation(columns, keys=keys, is_temporary=is_temporary)
    tokens = tokenize(definition.removesuffix(";"))
    parsed = parse(shape_of(tokens))
    tree = parsed.tree if parsed else None
    return Relation(columns, True, tree, Names.of(tokens, tree), is_temporary=is_temporary)
